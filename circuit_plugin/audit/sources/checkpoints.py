"""Find the checkpoints that an audit file names, in folders or on the hub, without reading their weights."""

import glob
import math
import re
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from ...errors import InputError
from . import folders, hub
from .store import Store, digest


@dataclass(frozen=True)
class Base:
    """The model on the hub that an adapter is applied to."""

    repository: str
    revision: str
    commit: str


@dataclass(frozen=True)
class Checkpoint:
    label: str
    """As the audit file would name it alone: a path from that file, or `hub/id@revision`."""
    pattern: str
    """The entry of the audit file that found it."""
    source: str
    commit: str | None = None
    """Only checkpoints on the hub have one."""
    signature: str = ""
    """Quick to find, and changes whenever the contents may have. Empty if nothing was found."""
    problem: str | None = None
    """Why it cannot be loaded now."""
    idle: float = float("inf")
    """Seconds since its files last changed."""
    name: str = ""
    """Safe as a folder and as a partition key."""
    base: Base | None = None

    @property
    def revision(self) -> str | None:
        return (self.commit and self.label.partition("@")[2]) or None

    def contents(self, store: Store) -> dict[str, str]:
        """A digest of each file that decides what is loaded. Each state of a checkpoint is read once."""

        def read() -> dict[str, str]:
            try:
                found = hub.digests(self.source, self.commit) if self.commit else folders.digests(Path(self.source))
            except OSError as error:
                raise InputError(f"Cannot read {self.label} ({error.strerror}). Audit it again.") from error
            if self.base:
                of_base = store.note("contents", digest(self.base.commit)).ensure(self._read_base)[0]
                found |= {folders.BASE + name: value for name, value in of_base.items()}
            self.refuse_if_changed()
            return found

        # A file can change again within one tick of the clock that stamps it, so fresh stamps prove nothing.
        if self.idle < folders.COARSEST_TICK:
            return read()
        return store.note("contents", self.signature).ensure(lambda _: read())[0]

    def refuse_if_changed(self) -> None:
        """Results are filed by contents, so none may come from files that changed under it."""
        if not self.commit and _with_base(folders.signature(Path(self.source))[0], self.base) != self.signature:
            raise InputError(f"{self.label} changed while it was being audited. Audit it again.")

    def refuse_another_base(self) -> None:
        """After loading, which looks the base's revision up again."""
        if self.base and hub.downloaded(self.base.repository, self.base.revision) not in (None, self.base.commit):
            raise InputError(f"The base of {self.label} changed while it was being audited. Audit it again.")

    def _read_base(self, _: Path) -> dict[str, str]:
        assert self.base is not None
        return hub.digests(self.base.repository, self.base.commit)


def find(pattern: str, home: Path, asked: hub.Hub, weights: bool = True) -> list[Checkpoint]:
    """What one entry of `checkpoints` stands for, in numeric order. If nothing, one checkpoint with a problem.

    Without `weights`, a folder need not hold any.
    """
    expanded = str(Path(pattern).expanduser())
    labels = [expanded] if (home / expanded).is_dir() else glob.glob(expanded, root_dir=home)  # noqa: PTH207
    found = [_folder(str(Path(label)), pattern, home / label, weights) for label in labels if (home / label).is_dir()]
    problem = f"No checkpoint folder matches {pattern!r} in {home}."
    repository, _, revision = pattern.partition("@")
    if not found and hub.is_id(repository) and not (home / repository.split("/")[0]).is_dir():
        try:
            found = [
                Checkpoint(f"{repository}@{name}" if name else repository, pattern, repository, commit, digest(commit))
                for name, commit in asked.commits(repository, revision).items()
            ]
        except InputError as error:
            problem += f" {error}"
    if not found:
        return [Checkpoint(pattern, pattern, pattern, problem=f"{problem} Correct that entry.")]
    return sorted(found, key=lambda checkpoint: training_order(checkpoint.label))


def on_its_base(checkpoint: Checkpoint, asked: hub.Hub) -> Checkpoint:
    """An adapter changes when the hub model under it does. A base in a folder is among a folder's files already."""
    if checkpoint.problem:
        return checkpoint
    try:
        if checkpoint.commit:
            config = asked.adapter_config(checkpoint.source, checkpoint.commit)
        else:
            config = Path(checkpoint.source, folders.ADAPTER_CONFIG)
        if config is None or (named := folders.adapter_base(config)) is None:
            return checkpoint
        if Path(named[0]).is_dir():
            if checkpoint.commit:
                raise InputError(f"Its base is the folder {named[0]}. Download the adapter, and audit that folder.")
            return checkpoint
        if not hub.is_id(named[0]):
            raise InputError(f"There is no folder {named[0]}, its base. Correct `base_model_name_or_path`.")
        base = Base(*named, asked.commit(*named))
    except InputError as error:
        return replace(checkpoint, problem=f"{checkpoint.label} cannot be loaded. {error}")
    return replace(checkpoint, base=base, signature=_with_base(checkpoint.signature, base))


def numerically(label: str) -> list[Any]:
    """Text and numbers in turn, which sorts step-2 before step-10."""
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"([0-9]+)", label))]


def training_order(label: str) -> tuple[bool, list[Any]]:
    """Names such as `latest` and `final` come after the steps."""
    return step_of(label) is None, numerically(label)


def step_of(label: str) -> int | None:
    """In the folder's own name or the revision: the number after a word such as "step", or else the last alone."""
    name = re.split(r"[/\\@]", label)[-1].lower()
    numbers = re.findall(r"(?:steps?|checkpoint|ckpt|iter)[-_=]?([0-9]{1,18})(?![0-9])", name)
    numbers = numbers or re.findall(r"(?<![a-z0-9])(?:epoch|v)?([0-9]{1,18})(?![a-z0-9])", name)
    return int(numbers[-1]) if numbers else None


def covers(pattern: str, label: str) -> bool:
    """Whether an entry of the audit file would find this checkpoint, if it were still there."""
    expanded = str(Path(pattern).expanduser())
    return label == expanded or fnmatchcase(label, expanded)


def _folder(label: str, pattern: str, path: Path, weights: bool) -> Checkpoint:
    signature, idle = folders.signature(path)
    return Checkpoint(label, pattern, str(path), None, signature, folders.problem(path) if weights else None, idle)


def _with_base(signature: str, base: Base | None) -> str:
    return digest(signature, base.commit) if base else signature


def spaced(found: list[Checkpoint], spacing: float) -> list[Checkpoint]:
    """The first checkpoint in each stretch between powers of `spacing`, and those that have no step."""
    if spacing == 1:
        return found
    first: dict[object, Checkpoint] = {}
    for checkpoint in found:
        step = step_of(checkpoint.label)
        stretch = math.floor(math.log(step, spacing) + 1e-9) if step else None
        first.setdefault((Path(checkpoint.label).parent if step else checkpoint.label, stretch), checkpoint)
    return list(first.values())
