"""Work in a process of its own, so that its peak memory is its own."""

from __future__ import annotations

import os
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryFile

CIRCUITS = str(Path(sys.executable).with_name("circuits"))
GIGABYTES_PER_RSS = (1 if sys.platform == "darwin" else 1024) / 1e9


def in_new_process[T](work: Callable[..., T], *arguments: object) -> T:
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(work, *arguments).result()


def command(*words: object, folder: Path | None = None) -> tuple[float, float, str]:
    """A command's seconds, its peak memory in gigabytes, and its last line. It may fail a check, but not crash."""
    start = time.perf_counter()
    with (
        TemporaryFile("w+") as errors,
        subprocess.Popen(list(map(str, words)), stdout=subprocess.PIPE, stderr=errors, text=True, cwd=folder) as child,
    ):
        output = child.stdout.read() if child.stdout else ""
        _, status, usage = os.wait4(child.pid, 0)
        seconds = time.perf_counter() - start
        if os.waitstatus_to_exitcode(status) not in (0, 1) or not output:
            errors.seek(0)
            raise RuntimeError(f"{words} failed:\n{errors.read()}")
    return seconds, usage.ru_maxrss * GIGABYTES_PER_RSS, output.splitlines()[-1]
