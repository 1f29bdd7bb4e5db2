"""Settings of glibc's malloc. Other systems have neither function, and are left alone."""

import ctypes
from contextlib import suppress

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3
KEPT_BYTES = 2**25
LARGE_BYTES = 2**20


def keep_large_blocks_apart() -> None:
    """For a process that lives for months.

    Once a large block is freed, glibc puts the next of that size in the heap. Python rebuilds its table
    of interned strings now and then, and each time would leave a hole of 2 MiB there.
    """
    with suppress(AttributeError):
        libc = ctypes.CDLL(None)
        libc.mallopt(M_MMAP_THRESHOLD, LARGE_BYTES)
        libc.mallopt(M_TRIM_THRESHOLD, LARGE_BYTES)


def settle_allocator() -> None:
    """Once a model is loaded: gives back what loading used, and from then on keeps what steps use."""
    with suppress(AttributeError):
        libc = ctypes.CDLL(None)
        libc.malloc_trim(0)
        # Or each layer's tensors would be given back, and the next layer would fault them in again.
        libc.mallopt(M_MMAP_THRESHOLD, KEPT_BYTES)
        libc.mallopt(M_TRIM_THRESHOLD, 2 * KEPT_BYTES)
