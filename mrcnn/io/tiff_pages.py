"""Reading one page of a TIFF without parsing the others.

A TIFF is a chain of directories, one for each page. `page_table` notes where each lies, so that a later read can go
straight there. The table holds only numbers, so threads and forked processes share it, and it keeps no file open.
"""

import io
import struct
from dataclasses import dataclass
from typing import TYPE_CHECKING, BinaryIO, cast

import numpy as np
from PIL import Image, TiffImagePlugin, TiffTags

if TYPE_CHECKING:
    import tifffile
    from _typeshed import WriteableBuffer

# From this many pages on, tifffile's comparison of every series with every other costs more than the parsing.
_MANY_SERIES = 256
# A decoder needs these tags for size, sample format and compression, besides those that locate the strips or tiles.
_DECODING_TAGS = (256, 257, 258, 259, 262, 266, 277, 278, 284, 292, 293, 317, 320, 322, 323, 338, 339, 347, 530)
_STRIP_TAGS, _TILE_TAGS = (273, 279), (324, 325)
_HEADER_BYTES = 8


@dataclass(frozen=True, eq=False)
class PageTable:
    """Where the pages of a stack lie, through all of its series.

    Attributes:
        shape, dtype: the shape and type of one page. The dtype has the file's byte order.
        offsets: int64 [pages], the position of each page's directory or pixels. It is 0 where only tifffile knows.
        is_raw: bool [pages], whether the position is that of uncompressed pixels.
        series: how many of the file's series the pages make up.
    """

    shape: tuple[int, ...]
    dtype: np.dtype
    offsets: np.ndarray
    is_raw: np.ndarray
    series: int


def open_tiff(file: BinaryIO) -> "tifffile.TiffFile":
    import tifffile  # Imported late, since few datasets need it.

    file.seek(0)
    tiff = tifffile.TiffFile(file)
    if _is_written_page_by_page(tiff):
        tiff.is_shaped = False  # type: ignore[attr-defined]
    return tiff


def _is_written_page_by_page(tiff: "tifffile.TiffFile") -> bool:
    """Whether tifffile wrote many equal pages as a series each. They are then better read as one series."""
    if not tiff.is_shaped:
        return False
    first = cast("tifffile.TiffPage", tiff.pages[0])
    describes_one_page = first.description == f'{{"shape": {list(first.shape)}}}'
    return describes_one_page and len(tiff.pages) > _MANY_SERIES and tiff.is_uniform


def page_table(tiff: "tifffile.TiffFile", series_count: int) -> PageTable:
    """Build the table of the first `series_count` series, which have one shape."""
    first, offsets, is_raw = tiff.series[0].keyframe, list[int](), list[bool]()
    count = int(np.prod(tiff.series[0].shape)) // max(first.size, 1)
    for series in tiff.series[:series_count]:
        # ImageJ's large files describe only their first page.
        if (start := series.dataoffset) is not None:
            offsets += [start + number * first.nbytes for number in range(count)]
        else:
            # An OME-TIFF may keep pages in other files, and tifffile corrects the directories of Zeiss's LSM files.
            own = [page.offset if page and page.parent is tiff and not tiff.is_lsm else 0 for page in series]
            offsets += (own + [0] * count)[:count]
        is_raw += [start is not None] * count
    dtype = tiff.series[0].dtype.newbyteorder(tiff.byteorder)
    return PageTable(tuple(first.shape), dtype, np.array(offsets, np.int64), np.array(is_raw), series_count)


def read_page(file: BinaryIO, table: PageTable, number: int) -> np.ndarray:
    """Return the pixels of a page as they are stored, in the shape `table.shape`."""
    import tifffile

    offset = int(table.offsets[number])
    if table.is_raw[number]:
        file.seek(offset)
        size = int(np.prod(table.shape)) * table.dtype.itemsize
        return np.frombuffer(file.read(size), table.dtype).reshape(table.shape)
    if offset > 0:
        # tifffile would list all the frames of a ScanImage file on opening it.
        with tifffile.TiffFile(cast(BinaryIO, _StartingAt(file, offset)), is_scanimage=False) as tiff:
            return _decoded(tiff.pages[0], table)
    with open_tiff(file) as tiff:
        series, place = divmod(number, len(table.offsets) // table.series)
        if (page := tiff.series[series][place]) is None:
            raise ValueError("some of its pages are in other files")
        return _decoded(page, table)


def can_decode(page: "tifffile.TiffPage") -> bool:
    """Whether tifffile can decompress the page. Without the imagecodecs package, it lacks LZW and JPEG."""
    import tifffile

    return page.compression in tifffile.TIFF.DECOMPRESSORS and page.predictor in tifffile.TIFF.UNPREDICTORS


def _decoded(page: "tifffile.TiffPage | tifffile.TiffFrame", table: PageTable) -> np.ndarray:
    if tuple(page.shape) != table.shape:
        raise ValueError("its pages differ in size")
    if can_decode(cast("tifffile.TiffPage", page.keyframe)):
        return page.asarray()
    with Image.open(io.BytesIO(_as_own_file(page))) as picture:
        pixels = np.asarray(picture)
    if pixels.shape != table.shape or pixels.itemsize < table.dtype.itemsize:
        raise ValueError("its compression needs `pip install imagecodecs`")
    return pixels.astype(table.dtype)


def _as_own_file(page: "tifffile.TiffPage | tifffile.TiffFrame") -> bytes:
    """Copy this page, still compressed, into a TIFF of its own, so that Pillow need not walk the earlier pages."""
    keyframe, handle, order = cast("tifffile.TiffPage", page.keyframe), page.parent.filehandle, page.parent.byteorder
    if sum(page.databytecounts) > handle.size:
        raise ValueError("a page is larger than the whole file")
    segments = []
    for offset, length in zip(page.dataoffsets, page.databytecounts, strict=True):
        handle.seek(offset)
        segments.append(handle.read(length))
    prefix = b"II" if order == "<" else b"MM"
    directory = TiffImagePlugin.ImageFileDirectory_v2(prefix=prefix)
    for code in _DECODING_TAGS:
        if tag := keyframe.tags.get(code):
            directory[code] = tag.value if isinstance(tag.value, bytes) else tuple(np.ravel(tag.value).tolist())
    offsets_tag, lengths_tag = _TILE_TAGS if keyframe.is_tiled else _STRIP_TAGS
    starts = np.cumsum([0, *map(len, segments[:-1])])
    directory.tagtype[offsets_tag] = directory.tagtype[lengths_tag] = TiffTags.LONG
    directory[offsets_tag], directory[lengths_tag] = tuple(starts.tolist()), tuple(map(len, segments))
    # The pixels follow the directory. Pillow moves the offsets of strips past it, but not those of tiles.
    if keyframe.is_tiled:
        directory[offsets_tag] = tuple((starts + _HEADER_BYTES + len(directory.tobytes(_HEADER_BYTES))).tolist())
    return b"".join([prefix, struct.pack(f"{order}HI", 42, _HEADER_BYTES), directory.tobytes(_HEADER_BYTES), *segments])


class _StartingAt(io.RawIOBase):
    """A view of a TIFF in which the header names the directory at `offset` as the first."""

    def __init__(self, file: BinaryIO, offset: int) -> None:
        file.seek(0)
        start = file.read(_HEADER_BYTES)
        order, is_big_tiff = "<" if start.startswith(b"II") else ">", b"+" in start[:4]
        kept, pointer = (start, "Q") if is_big_tiff else (start[:4], "I")
        self._file, self._header = file, kept + struct.pack(order + pointer, offset)
        file.seek(0)

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        return self._file.seek(offset, whence)

    def readinto(self, buffer: "WriteableBuffer") -> int:
        target, position = memoryview(buffer).cast("B"), self._file.tell()
        data = self._file.read(len(target))
        header = self._header[position : position + len(data)]
        target[: len(data)] = data
        target[: len(header)] = header
        return len(data)
