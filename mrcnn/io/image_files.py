"""Opening image files, with errors that name the file and the fix, and remembering what their headers say."""

import functools
import io
import os
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import BinaryIO, TypeVar

from PIL import Image

TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_URL_TIMEOUT_SECONDS = 60
_REMEMBERED_FILES = 4096
_CHECKED_BYTES = 4096
_Parsed = TypeVar("_Parsed")


class StackError(OSError):
    """A TIFF stack was taken for one image, or does not have the plane that was asked for."""


@contextmanager
def opened(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """Open a file, and turn whatever goes wrong while it is read into an OSError that names it."""
    name = os.fsdecode(path)
    try:
        if name.startswith(("http://", "https://")):
            import urllib.request  # It is imported late, because it is slow to load.

            with urllib.request.urlopen(name, timeout=_URL_TIMEOUT_SECONDS) as response:
                file: BinaryIO = io.BytesIO(response.read())
        else:
            file = open(name, "rb")  # noqa: SIM115
    except OSError as error:
        where = "" if os.path.isabs(name) or "://" in name else f", which is relative to {os.getcwd()}"
        kind = type(error) if type(error).__module__ == "builtins" else OSError
        raise kind(f"Cannot open the image {name}: {error.strerror or error}. Check the path{where}.") from error
    with explaining(name), file:
        yield file


@contextmanager
def explaining(name: str) -> Iterator[None]:
    """Turn a decoder's error into an OSError that names the image and the fix."""
    try:
        yield
    except MemoryError:
        raise
    except StackError as error:
        raise StackError(f"The image {name} {error}.") from None
    except Image.DecompressionBombError as error:
        raise OSError(
            f"The image {name} is too large: {error} Cut it into tiles, or raise PIL.Image.MAX_IMAGE_PIXELS."
        ) from error
    except Exception as error:  # Decoders report damage with a dozen exception types.
        raise OSError(
            f"Cannot read the image {name}: {str(error).rstrip('.')}. "
            "If it is damaged or cut off, copy it again; otherwise save it as PNG or JPEG."
        ) from error


def once_for_each_file(parse: Callable[[BinaryIO, str | None], _Parsed]) -> Callable[[BinaryIO, str | None], _Parsed]:
    """Cache the result of `parse(file, option)` while the file is unchanged. The result must not hold the file."""

    # Each version of a file has a list, which is empty until it is parsed. No lock is needed, so forking is safe.
    @functools.lru_cache(_REMEMBERED_FILES)
    def results(_version: tuple[object, ...], _option: str | None) -> list[_Parsed]:
        return []

    @functools.wraps(parse)
    def remembering(file: BinaryIO, option: str | None) -> _Parsed:
        known = [] if isinstance(file, io.BytesIO) else results(_version_of(file), option)
        if not known:
            known.append(parse(file, option))
        return known[0]

    return remembering


def _version_of(file: BinaryIO) -> tuple[object, ...]:
    """Identify a file's content. Its two ends are hashed too, since it may be rewritten within one clock tick."""
    status, checksum = os.fstat(file.fileno()), 0
    for start in (0, max(status.st_size - _CHECKED_BYTES, 0)):
        file.seek(start)
        checksum = zlib.crc32(file.read(_CHECKED_BYTES), checksum)
    return file.name, status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns, checksum
