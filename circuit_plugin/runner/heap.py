"""The process's memory while the engine works on a CPU.

Each batch frees hundreds of megabytes and then asks for them again. Fresh pages can make a step three times slower,
so glibc is kept from returning them to the system.
"""

import ctypes
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager

TRIM_THRESHOLD, MMAP_THRESHOLD = -1, -3
"""Parameters of mallopt(3)."""
LARGEST_BLOCK = 2**25
"""Left alone, glibc raises the mmap threshold as far as this, and the trim threshold to twice as much."""

# oneDNN, and torch's layer over it, keep a kernel for each of the last 1,024 shapes. Batches keep bringing new ones,
# which would come to 0.3 GB. Both read their limit at the first product.
for _limit in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
    os.environ.setdefault(_limit, "256")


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
