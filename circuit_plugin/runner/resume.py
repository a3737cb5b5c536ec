"""The progress of a long run, kept on disk so that it can go on after being killed."""

from __future__ import annotations

import time
from inspect import getclosurevars, isfunction
from io import BytesIO
from pathlib import Path
from pickle import PicklingError
from typing import TYPE_CHECKING, Any
from uuid import uuid4
from zipfile import BadZipFile

import cloudpickle
import numpy as np
import xxhash

from ..files import PathLike, atomic, make_folder
from ..graph.storage import FORMAT_VERSION
from ..graph.tables import EdgeTables
from ..tasks.metrics import METRICS, Metric
from ..versions import VERSIONS
from .worker import as_arrays

if TYPE_CHECKING:
    from .worker import State

SECONDS_BETWEEN_SAVES = 20.0


class SavedStates:
    """Files are named by a digest of all that decides the work's result, so no run can take another's."""

    def __init__(self, folder: PathLike) -> None:
        self.folder, self.saved_at = make_folder(folder), time.monotonic()
        self.used: set[Path] = set()

    def path(self, *deciding: object) -> Path:
        self.used.add(path := self.folder / f"{digest_of(*deciding)}.v{FORMAT_VERSION}.npz")
        return path

    def load(self, path: Path) -> State:
        try:
            with np.load(BytesIO(path.read_bytes()), allow_pickle=False) as stored:
                return dict(stored)
        except (FileNotFoundError, BadZipFile, EOFError, ValueError):  # Damaged progress is only lost time.
            return {}

    def save(self, path: Path, state: State, now: bool = False) -> None:
        """Write the state, unless one was written a moment ago."""
        if now or time.monotonic() - self.saved_at >= SECONDS_BETWEEN_SAVES:
            with atomic(path) as scratch, scratch.open("wb") as file:
                np.savez(file, allow_pickle=False, **as_arrays(state))
            self.saved_at = time.monotonic()

    def clear(self) -> None:
        for path in self.used:
            path.unlink(missing_ok=True)


def digest_of(*deciding: object) -> str:
    digest = xxhash.xxh3_128()
    _feed(digest, (VERSIONS, *deciding))
    return digest.hexdigest()


def _feed(digest: Any, value: Any) -> None:
    if isinstance(value, np.ndarray):
        digest.update(f"{value.dtype}{value.shape}".encode() + value.tobytes())
    elif isinstance(value, dict | EdgeTables):
        items = value if isinstance(value, dict) else vars(value)
        _feed(digest, [item for item in items.items() if not item[0].startswith("_")])
    elif isinstance(value, list | tuple) and value and not isinstance(value[0], int):
        for part in (len(value), *value):
            _feed(digest, part)
    elif isinstance(value, Metric):
        digest.update(value.code().encode() + (b"" if value in METRICS.values() else _closure(value.function)))
    else:
        digest.update(repr(value).encode() + b"\0")


def _closure(function: Any) -> bytes:
    """What a user's function holds besides its code. If that cannot be told, no other run will match."""
    try:
        # A function that can be imported is pickled by its name alone.
        return cloudpickle.dumps((function, getclosurevars(function).globals if isfunction(function) else None))
    except (TypeError, PicklingError):
        return uuid4().bytes
