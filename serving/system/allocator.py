"""Tunes glibc's malloc. With another C library, these functions do nothing."""

import ctypes
from contextlib import suppress

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3
KEPT_BYTES = 2**25
LARGE_BYTES = 2**20


def limit_fragmentation() -> None:
    """Keeps large blocks out of the heap, for a process that runs for months.

    By default, once a large block is freed, glibc puts the next one of that size in the heap. Python rebuilds
    its table of interned strings now and then, and each time would leave a hole of 2 MiB there.
    """
    with suppress(AttributeError):
        libc = ctypes.CDLL(None)
        libc.mallopt(M_MMAP_THRESHOLD, LARGE_BYTES)
        libc.mallopt(M_TRIM_THRESHOLD, LARGE_BYTES)


def tune_for_inference() -> None:
    """Releases the memory that loading a model used, and from then on keeps what inference frees."""
    with suppress(AttributeError):
        libc = ctypes.CDLL(None)
        libc.malloc_trim(0)
        # Otherwise each layer's tensors would be released, and the next layer would fault them in again.
        libc.mallopt(M_MMAP_THRESHOLD, KEPT_BYTES)
        libc.mallopt(M_TRIM_THRESHOLD, 2 * KEPT_BYTES)
