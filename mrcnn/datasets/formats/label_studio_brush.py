"""The run-length code in which Label Studio stores a brush region, as the values of an RGBA picture.

The header holds the number of values (32 bits), the size of a value (5 bits) and four sizes for lengths (4 bits each).
Packets follow. Each has one bit that says whether it repeats one value or lists its values, its choice among the four
sizes (2 bits), its length, and then its values. Sizes and lengths are stored less one.
"""

import reprlib
from array import array

import numpy as np

from mrcnn.datasets.regions import Runs
from mrcnn.structures.patches import Placed

_LENGTH_BITS = (3, 4, 8, 16)  # the four sizes for lengths that we write


def decode_brush(code: list[int], pixels: int) -> Runs:
    """Decode a brush region of a photo of `pixels` pixels into those that are not wholly transparent."""
    try:
        data = bytes(code) + bytes(8)
    except ValueError:
        raise ValueError(f'should have bytes as its "rle", not {reprlib.repr(code)}') from None
    header = int.from_bytes(data[:8], "big")
    if header >> 32 != 4 * pixels or header >> 27 & 31 != 7:
        raise ValueError(f'has an "rle" that is not for the {pixels:,} pixels of its photo')
    length_sizes = [(header >> shift & 15) + 1 for shift in (23, 19, 15, 11)]
    run_bounds, inside, done, bit, last_bit = array("I"), False, 0, 53, 8 * len(code)
    while done < 4 * pixels:
        packet = int.from_bytes(data[bit >> 3 : (bit >> 3) + 5], "big") << (bit & 7)  # from bit 39 down
        repeats, size = packet >> 39 & 1, length_sizes[packet >> 37 & 3]
        length = (packet >> 37 - size & (1 << size) - 1) + 1
        values = bit + 3 + size
        bit = values + (8 if repeats else 8 * length)
        if bit > last_bit or done + length > 4 * pixels:
            raise ValueError('has an "rle" that is cut off or damaged')
        # Every fourth value is an alpha. Of repeated ones, only the first can switch the mask.
        for place in range(done | 3, done + length, length if repeats else 4):
            at = values if repeats else values + 8 * (place - done)
            if inside != bool((data[at >> 3] << 8 | data[(at >> 3) + 1]) >> 8 - (at & 7) & 255):
                inside = not inside
                run_bounds.append(place >> 2)
        done += length
    return Runs(np.array([*run_bounds, pixels] if inside else run_bounds, np.uint32))


def encode_brush(mask: Placed, size: tuple[int, int]) -> list[int]:
    """Encode a mask of an image of `size` (height, width). Every packet is one repeated value."""
    (height, width), (top, left, pixels) = size, mask
    rows, columns = np.nonzero(np.diff(pixels, axis=1, prepend=False, append=False))
    lengths = 4 * np.diff((rows + top) * width + columns + left, prepend=0, append=height * width)
    fields = [f"{4 * height * width:032b}{8 - 1:05b}", *(f"{bits - 1:04b}" for bits in _LENGTH_BITS)]
    longest = 2 ** _LENGTH_BITS[-1]
    for place, length in enumerate(lengths.tolist()):
        for done in range(0, length, longest):
            stored = min(length - done, longest) - 1
            choice = next(n for n, bits in enumerate(_LENGTH_BITS) if stored < 2**bits)
            fields.append(f"1{choice:02b}{stored:0{_LENGTH_BITS[choice]}b}{255 * (place % 2):08b}")
    return np.packbits(np.frombuffer("".join(fields).encode(), np.uint8) == ord("1")).tolist()
