"""The progress of a long run, kept on disk so that it can go on after being killed."""

from __future__ import annotations

import time
from collections.abc import Callable
from io import BytesIO
from zipfile import BadZipFile

import numpy as np

from ..files import PathLike, atomic, make_folder
from ..graph.storage import FORMAT_VERSION

SECONDS_BETWEEN_SAVES = 20.0

State = dict[str, np.ndarray]


class Checkpoint:
    """Files are named by `key`, a digest of all that decides the result, so no run can take another's."""

    def __init__(self, folder: PathLike | None, key: str) -> None:
        self.folder = None if folder is None else make_folder(folder)
        self.key, self.saved_at = key, time.monotonic()

    def load(self, stage: str) -> State | None:
        if self.folder is None:
            return None
        try:
            with np.load(BytesIO((self.folder / self._name(stage)).read_bytes()), allow_pickle=False) as stored:
                return dict(stored)
        except (FileNotFoundError, BadZipFile, EOFError, ValueError):  # Damaged progress is only lost time.
            return None

    def save(self, stage: str, state: Callable[[], State], now: bool = False) -> None:
        """Write the state, unless one was written a moment ago."""
        if self.folder is not None and (now or time.monotonic() - self.saved_at >= SECONDS_BETWEEN_SAVES):
            with atomic(self.folder / self._name(stage)) as scratch, scratch.open("wb") as file:
                np.savez(file, allow_pickle=False, **state())
            self.saved_at = time.monotonic()

    def _name(self, stage: str) -> str:
        return f"{self.key}-{stage}.v{FORMAT_VERSION}.npz"

    def clear(self) -> None:
        for path in self.folder.glob(f"{self.key}-*.npz") if self.folder else ():
            path.unlink(missing_ok=True)
