"""Weight files, downloaded whole or not at all."""

import os
from collections.abc import Callable
from pathlib import Path

from mrcnn.io.files import atomic_path
from mrcnn.weights.sniffing import TENSOR_FILES, sniff

COCO_MODEL_URL = "https://github.com/matterport/Mask_RCNN/releases/download/v2.0/mask_rcnn_coco.h5"
IMAGENET_FILE = "resnet50_weights_tf_dim_ordering_tf_kernels_notop.h5"
IMAGENET_URL = f"https://github.com/fchollet/deep-learning-models/releases/download/v0.2/{IMAGENET_FILE}"
IMAGENET_MD5 = "a268eb855778b3df3c7506639542a6af"
# The server may stay silent for this long. The whole download may take longer.
TIMEOUT_SECONDS = 60.0

_CHUNK_BYTES = 1 << 18


def download_trained_weights(coco_model_path: str | os.PathLike[str], verbose: int = 1) -> None:
    """Download matterport's COCO weights (ResNet-101, 81 classes) to a path. `verbose=0` hides the progress bar.

    Raises:
        OSError: The download failed. The path is as it was.
    """
    if os.path.isdir(coco_model_path):
        raise IsADirectoryError(
            f"Expected the path of the file to write, but {os.fspath(coco_model_path)} is a folder. "
            "Add a name, such as mask_rcnn_coco.h5."
        )
    _download(COCO_MODEL_URL, Path(coco_model_path), _verify_hdf5, show_progress=verbose > 0)


def keras_cache() -> Path:
    return Path(os.environ.get("KERAS_HOME") or "~/.keras").expanduser() / "models"


def imagenet_weights_path() -> str:
    """Return the path of the ImageNet ResNet-50 weights in Keras's cache, downloading them if absent or damaged."""

    def verify(file: Path) -> None:
        _verify_hdf5(file)
        _verify_digest(file, "md5", IMAGENET_MD5)

    path = keras_cache() / IMAGENET_FILE
    if not path.is_file() or digest_of(path, "md5") != IMAGENET_MD5:
        _download(IMAGENET_URL, path, verify)
    return str(path)


def download_checked(url: str, path: Path, sha256_start: str) -> None:
    """Download a file of PyTorch or Detectron, whose SHA-256 checksum must begin with `sha256_start`."""

    def verify(file: Path) -> None:
        _verify_kind(file, TENSOR_FILES, "a weights file")
        _verify_digest(file, "sha256", sha256_start)

    _download(url, path, verify)


def _download(url: str, path: Path, verify: Callable[[Path], None], show_progress: bool = True) -> None:
    import pooch  # Imported late, since most loads download nothing.

    receive = pooch.HTTPDownloader(show_progress, _CHUNK_BYTES, timeout=TIMEOUT_SECONDS)
    try:
        # pooch.retrieve would check only whole checksums, and torchvision publishes just their starts.
        with atomic_path(path) as scratch:
            receive(url, scratch, None)
            verify(scratch)
    except OSError as error:
        raise OSError(
            f"Could not download {url} to {path}: {error}. Nothing was kept. Try again, or fetch the file "
            "another way and put it at that path."
        ) from error


def _verify_kind(path: Path, kinds: tuple[str, ...], expected: str) -> None:
    if sniff(path) not in kinds:
        with open(path, "rb") as file:
            start = file.read(40)
        raise OSError(f"expected {expected}, but the answer starts with {start!r}; a proxy may be in the way")


def _verify_hdf5(path: Path) -> None:
    import h5py

    _verify_kind(path, ("hdf5",), "HDF5")
    try:
        # HDF5 records its own length, which shows a cut even when the server announced none.
        with open(path, "rb") as file:
            h5py.File(file, "r").close()
    except OSError as error:
        raise OSError(f"it is damaged or cut off ({error})") from error


def _verify_digest(path: Path, algorithm: str, start: str) -> None:
    if not (found := digest_of(path, algorithm)).startswith(start):
        raise OSError(f"expected the {algorithm.upper()} checksum {start}, got {found}")


def digest_of(path: Path, algorithm: str) -> str:
    import pooch

    return str(pooch.file_hash(path, algorithm))
