"""Telling what a file is from its first bytes, since names mislead."""

import os

_HDF5_SIGNATURE = b"\x89HDF\r\n\x1a\n"

TENSOR_FILES = ("safetensors", "zip", "tar", "pickle")
_DESCRIPTIONS = {
    "safetensors": "a safetensors file. Pass it to load_weights.",
    "zip": "a zip archive, such as a PyTorch file. Pass that to load_weights.",
    "pickle": "a pickle, such as a PyTorch or Detectron file. Pass that to load_weights.",
    "tar": "a tar archive, such as an early PyTorch file. Pass that to load_weights.",
    "onnx": "an ONNX export, which can only detect, and only under a name that ends in .onnx. Use its checkpoint.",
    "empty": "empty, as a cut-off download or copy leaves it. Delete it and fetch it again.",
    "page": "a web page, as a login, an error or a share link gives. Download the file itself.",
    "lfs": "a Git LFS pointer. Run `git lfs pull` to get the file.",
    "unknown": "not HDF5: it is damaged or in another format. Check the path, or fetch the file again.",
}


def sniff(path: str | os.PathLike[str]) -> str:
    """Return "hdf5", or a kind that `describe` knows. A folder or a missing file is an OSError."""
    source = os.fspath(path)
    if os.path.isdir(path):
        raise IsADirectoryError(
            f"Expected a weights file, but {source} is a folder. Name a file in it; model.find_last() gives the "
            "newest checkpoint of a run."
        )
    if not os.path.exists(path):
        raise FileNotFoundError(
            f"There is no weights file {source} (looked for {os.path.abspath(path)}). Check the path."
        )
    with open(path, "rb") as file:
        head = file.read(512)
    if not head:
        return "empty"
    if _HDF5_SIGNATURE.startswith(head[:8]):
        return "hdf5"
    # A safetensors file begins with its JSON header's length, as eight little-endian bytes, and then that header.
    if head[4:9] == b"\0\0\0\0{":
        return "safetensors"
    if head.lstrip().startswith(b"<"):
        return "page"
    if head.startswith(b"version https://git-lfs"):
        return "lfs"
    if head.startswith(b"PK\x03\x04"):
        return "zip"
    # The first start is that of protocol 2 and later. The others begin a dict or an OrderedDict in protocols 0 and 1.
    if head.startswith((b"\x80", b"(dp", b"}q", b"ccollections\n")):
        return "pickle"
    # An ONNX file begins with its format's version and the name of the program that wrote it.
    if head.startswith(b"\x08") and head[4:].startswith((b"mask-rcnn", b"tf2onnx")):
        return "onnx"
    if head[257:262] == b"ustar":
        return "tar"
    return "unknown"


def describe(kind: str) -> str:
    """Finish the sentence "The file is ...", and add the fix."""
    return _DESCRIPTIONS[kind]
