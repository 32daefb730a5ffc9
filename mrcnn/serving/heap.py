"""Keeping the server's memory from growing. glibc keeps freed blocks, and images of many sizes fragment its heap."""

import ctypes
import os
import platform

_glibc = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
# Each key is a threshold's environment variable. Its value is (mallopt's number for the threshold, bytes).
_THRESHOLDS = {
    # Larger blocks get a mapping of their own. By default glibc raises this to the largest block freed.
    "MALLOC_MMAP_THRESHOLD_": (-3, 2**20),
    # With the other threshold fixed, this would stay at 128 KiB, and the heap would shrink after each request.
    "MALLOC_TRIM_THRESHOLD_": (-1, 8 * 2**20),
}


def keep_large_blocks_out_of_heap() -> None:
    """Set glibc's thresholds. They hold for the whole process from now on."""
    for variable, (parameter, size) in _THRESHOLDS.items():
        if _glibc and variable not in os.environ:
            _glibc.mallopt(parameter, size)


def trim_heap() -> None:
    """Return the heap's free memory to the system."""
    if _glibc:
        _glibc.malloc_trim(ctypes.c_size_t(0))
