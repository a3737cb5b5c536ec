"""The memory of a process that is this project's own: a `circuits` command, or one that it started.

Each batch frees hundreds of megabytes and then asks for them again. Fresh pages are slow, so there glibc is kept from
returning them to the system. In any other process, nothing here has an effect.
"""

import ctypes
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager

OWN_PROCESS = "CIRCUITS_OWN_PROCESS"
TRIM_THRESHOLD, MMAP_THRESHOLD = -1, -3
"""Parameters of mallopt(3)."""
LARGEST_BLOCK = 2**25
"""Left alone, glibc raises the mmap threshold as far as this, and the trim threshold to twice as much."""


def claim_process() -> None:
    os.environ[OWN_PROCESS] = "1"
    # oneDNN, and torch's layer over it, keep a kernel for each of the last 1,024 shapes. Batches keep bringing new
    # ones. Both read their limit at the first product.
    for limit in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(limit, "256")


@contextmanager
def keeping_freed_memory() -> Iterator[None]:
    if OWN_PROCESS not in os.environ or platform.libc_ver()[0] != "glibc":
        yield
        return
    mallopt = ctypes.CDLL(None).mallopt
    mallopt(MMAP_THRESHOLD, LARGEST_BLOCK)
    mallopt(TRIM_THRESHOLD, 2**31 - 1)
    try:
        yield
    finally:
        mallopt(TRIM_THRESHOLD, 2 * LARGEST_BLOCK)
