"""The activation caches of an audit. They only save time: any of them can be deleted at any moment."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ...errors import UnfitCacheError
from ...files import sizes
from ...versions import versions
from ..findings.history import current_history
from ..sources.store import Entry, Facts, digest
from .prompts import PARTS

if TYPE_CHECKING:
    from ...runner.cache import Activations
    from ..sources.audit_file import AuditFile
    from .prompts import PromptSteps

KIND = "activations"


class Cache:
    """The activations of a partition's "train" or "test" prompts. They depend on tokens, not on answers or metric."""

    def __init__(self, partition: PromptSteps, part: str) -> None:
        self.partition, self.part = partition, part
        tokens = partition.prompts(part).facts["tokens"]
        self.key = digest(KIND, partition.weights.key, tokens, versions(KIND))
        self.folder = partition.audit.store.folder / KIND / self.key
        self.entry = _entry(partition.audit, self.folder)

    def is_whole(self) -> bool:
        """Whether every shard has its length. Their contents are checked as they are read."""
        facts = self.entry.facts()
        return facts is not None and facts["shards"].items() <= sizes(self.folder).items()

    def is_damaged(self) -> bool:
        return self.entry.receipt.exists() and not self.is_whole()

    def ensure(self) -> tuple[Facts, bool]:
        if self.is_damaged():
            self.entry.discard()
        if not self.is_whole():
            self._make_room()
        return self.entry.ensure(self._record)

    def open(self) -> Activations:
        from ...runner.cache import Activations

        self.ensure()
        return Activations(self.folder)

    def use[T](self, work: Callable[[Activations], T]) -> T:
        """Do `work` with the cache. If that finds it altered, record it again and start over."""
        try:
            return work(self.open())
        except UnfitCacheError:
            self.entry.discard()
            return work(self.open())

    def _make_room(self) -> None:
        """Delete the oldest caches, until this partition's will fit under the limit."""
        audit, mine = self.partition.audit, {Cache(self.partition, part).key for part in PARTS}
        room = audit.settings.cache_gigabytes * 1e9 - sum(self.partition.prompts(x).facts["cache_bytes"] for x in PARTS)
        held = [(folder, _entry(audit, folder).facts()) for folder in _folders(audit) if folder.name not in mine]
        for _, folder, facts in sorted(
            ((-facts["time"], folder, facts) for folder, facts in held if facts), key=lambda each: each[0]
        ):
            if (room := room - sum(facts["shards"].values())) < 0:
                _delete(audit, folder)

    def _record(self, _: Path) -> Facts:
        from ...runner.recording import record_activations

        weights = self.partition.weights
        given = [method.options for method in self.partition.audit.methods.values()]
        limits: Any = {
            name: min((x[name] for x in given if name in x), default=None) for name in ("batch_size", "memory")
        }
        cache = record_activations(weights.model(), self.partition.pairs(self.part), self.folder, **limits)
        weights.checkpoint.refuse_if_changed()
        shards = {name: shard["bytes"] for name, shard in cache.shards.items()}
        return {"prompts": len(cache), "shards": shards, "time": time.time()}


def prune(audit: AuditFile, keep: int = 0, dry_run: bool = False) -> int:
    """Delete the caches of all but the last `keep` checkpoints, and give the bytes that this frees.

    A checkpoint that cannot be found just now may well come back, so it keeps its caches, and takes no other's place.
    """
    history = current_history(audit)
    findings = [finding for finding in history.known if finding.state != "gone"]
    audited = list(dict.fromkeys(finding.origin.label for finding in findings))[::-1]
    found = {checkpoint.label for checkpoint in history.audit.checkpoints.values() if not checkpoint.problem}
    labels = {*audited[:keep], *[label for label in audited if label in found][:keep]}
    kept = {key for finding in findings if finding.origin.label in labels for key in finding.origin.caches}
    doomed = [folder for folder in _folders(audit) if folder.name not in kept]
    return sum(sum(sizes(folder).values()) if dry_run else _delete(audit, folder) for folder in doomed)


def _entry(audit: AuditFile, folder: Path) -> Entry:
    return Entry(audit.store, folder.name, folder / "index.json")


def _folders(audit: AuditFile) -> list[Path]:
    root = audit.store.folder / KIND
    return [folder for folder in root.iterdir() if folder.is_dir()] if root.exists() else []


def _delete(audit: AuditFile, folder: Path) -> int:
    with audit.store.lock(folder.name):
        files = sizes(folder)
        _entry(audit, folder).discard()  # First, so that a cache that is half deleted is absent, not damaged.
        for name in files:
            (folder / name).unlink(missing_ok=True)
    return sum(files.values())
