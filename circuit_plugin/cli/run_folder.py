"""A command's --out folder, which holds one whole run.

Results are made in a hidden folder beside their place, and moved there when all are ready. That folder is named
for the run, and also holds its progress, so the same command goes on after a kill. A record says which run it is.
"""

import json
import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import xxhash
from filelock import FileLock, Timeout

from ..errors import InputError, listing
from ..files import make_folder, write_text

if TYPE_CHECKING:
    from ..graph.provenance import ModelIdentity, Provenance

CIRCUIT_FILES = ("ranking.parquet", "circuit.json", "evaluation.json", "study.json", "report.html")
REDRAWN = ("study.json", "report.html")
"""`circuits report` may write these again, for the same run."""
UNFINISHED = ".unfinished"


def is_follower() -> bool:
    """Under torchrun, all processes share the work, and only the first writes and prints the results."""
    return "TORCHELASTIC_RUN_ID" in os.environ and os.environ.get("RANK", "0") != "0"


@contextmanager
def alone_in(folder: Path) -> Iterator[None]:
    """Keep other commands from writing to the folder. The system frees the lock if this one is killed."""
    lock = FileLock(make_folder(folder) / ".lock", timeout=0)
    try:
        lock.acquire()
    except Timeout:
        raise InputError(f"Another command is writing to {folder}. Wait for it, or give another --out.") from None
    try:
        yield
    finally:
        lock.release()


class RunFolder:
    """Make one while `alone_in` the folder. It refuses the results of another run, unless `force` is set.

    Args:
        names: Every file that such a run may leave.
        settings: All that decides the results, under names that a message can use.
        costly: The settings that decide the run's costly first part, if not all of them do.
    """

    def __init__(
        self,
        folder: Path,
        names: Sequence[str],
        settings: dict[str, Any],
        force: bool,
        costly: Sequence[str] | None = None,
        record: str = "run.json",
    ) -> None:
        self.folder, self.names, self.force, self.record = folder, names, force, folder / record
        self.settings = {
            name: _digest(json.dumps(x, sort_keys=True, default=str).encode()) for name, x in settings.items()
        }
        self.first_part = _digest(repr([self.settings[name] for name in costly or settings]).encode())
        self.work = folder / UNFINISHED / self.first_part
        self.earlier = self._read_record()
        present = [name for name in names if (folder / name).exists()]
        if present and not force and (fault := self._difference(present)):
            raise InputError(
                f"{folder} holds {fault} ({listing(present)}). Give another --out, or replace them with --force."
            )
        self.is_finished = bool(present) and not force and set(present) == set(self.earlier["files"])
        """Whether the folder already holds all of this very run."""

    def kept(self, name: str) -> Path | None:
        """A file of the costly part, if a run that was killed, or that differs only after that part, has made it."""
        if (self.work / name).exists():
            return self.work / name
        return self.folder / name if self.earlier["first_part"] == self.first_part and self._is_intact(name) else None

    def publish(self) -> None:
        """Put the files of `work` in place. The old ones go first, so that a kill never leaves some of each."""
        made = {name: _digest((self.work / name).read_bytes()) for name in self.names if (self.work / name).exists()}
        record = {"settings": self.settings, "first_part": self.first_part, "files": made}
        write_text(self.work / self.record.name, json.dumps(record, indent=1))
        for name in reversed(self.names):
            (self.folder / name).unlink(missing_ok=True)
        for name in (self.record.name, *made):
            (self.work / name).replace(self.folder / name)
        shutil.rmtree(self.work.parent if self.force else self.work)
        with suppress(OSError):  # Another run's progress may be there.
            self.work.parent.rmdir()

    def _difference(self, present: list[str]) -> str | None:
        settings = self.earlier["settings"]
        if settings.keys() != self.settings.keys():
            return "other results"
        if differing := [name for name, digest in self.settings.items() if settings[name] != digest]:
            return f"the results of a run that differs in its {listing(differing)}"
        changed = [name for name in present if name not in REDRAWN and not self._is_intact(name)]
        return f"results of which {listing(changed)} has since been changed" if changed else None

    def _is_intact(self, name: str) -> bool:
        path = self.folder / name
        return path.is_file() and self.earlier["files"].get(name) == _digest(path.read_bytes())

    def _read_record(self) -> dict[str, Any]:
        try:
            stored = json.loads(self.record.read_bytes())
            return {
                "settings": {**stored["settings"]},
                "first_part": stored["first_part"],
                "files": {**stored["files"]},
            }
        except FileNotFoundError, ValueError, LookupError, TypeError:
            return {"settings": {}, "first_part": None, "files": {}}


def model_settings(identity: ModelIdentity) -> dict[str, Any]:
    """What makes two models the same, wherever they are stored."""
    return {"model": identity["weights"], "tokenizer": identity["tokenizer"]}


def experiment_settings(provenance: Provenance) -> dict[str, Any]:
    return {
        **model_settings(provenance["model"]),
        "pairs": provenance["task"]["data"],
        "metric": provenance["metric"],
        "ablation": provenance["ablation"],
        "version of circuit-plugin": provenance["versions"]["circuit-plugin"],
    }


def file_digest(path: Path | None) -> str | None:
    if path is not None and not path.is_file():
        raise InputError(f"There is no file {path}. Check the path.")
    return None if path is None else _digest(path.read_bytes())


def _digest(content: bytes) -> str:
    return xxhash.xxh3_64_hexdigest(content)
