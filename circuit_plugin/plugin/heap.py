"""Keep glibc from returning freed memory to the system while the engine works.

Each batch frees hundreds of megabytes and then asks for them again. Fresh pages can make a step three times slower.
"""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager

TRIM_THRESHOLD, MMAP_THRESHOLD = -1, -3
"""Parameters of mallopt(3)."""
LARGEST_BLOCK = 2**25
"""Left alone, glibc raises the mmap threshold as far as this, and the trim threshold to twice as much."""


@contextmanager
def keeping_freed_memory() -> Iterator[None]:
    if platform.libc_ver()[0] != "glibc":
        yield
        return
    mallopt = ctypes.CDLL(None).mallopt
    mallopt(MMAP_THRESHOLD, LARGEST_BLOCK)
    mallopt(TRIM_THRESHOLD, 2**31 - 1)
    try:
        yield
    finally:
        mallopt(TRIM_THRESHOLD, 2 * LARGEST_BLOCK)
