"""The activation caches of an audit. They only save time: any of them can be deleted at any moment."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from ..errors import UnfitCacheError
from ..files import sizes
from .store import Entry, Facts, code_version, digest

if TYPE_CHECKING:
    from ..plugin.activations import Activations
    from .audit import Audit
    from .partition import Partition

T = TypeVar("T")
KIND = "activations"


class Cache:
    """The activations of a partition's "train" or "test" prompts. They depend on tokens, not on answers or metric."""

    def __init__(self, partition: Partition, part: str) -> None:
        self.partition, self.part = partition, part
        tokens = partition.prompts(part).facts["tokens"]
        self.key = digest(KIND, partition.weights.key, tokens, code_version("engine", "models", "plugin"))
        self.folder = partition.audit.store.folder / KIND / self.key
        self.entry = Entry(partition.audit.store, self.key, self.folder / "index.json")

    def is_whole(self) -> bool:
        """Whether every shard has its length. Their contents are checked as they are read."""
        facts = self.entry.facts()
        return facts is not None and facts["shards"].items() <= sizes(self.folder).items()

    def is_damaged(self) -> bool:
        return self.entry.receipt.exists() and not self.is_whole()

    def ensure(self) -> tuple[Facts, bool]:
        if self.is_damaged():
            self.entry.discard()
        return self.entry.ensure(self._record)

    def open(self) -> Activations:
        from ..plugin.activations import Activations

        self.ensure()
        return Activations(self.folder)

    def use(self, work: Callable[[Activations], T]) -> T:
        """Do `work` with the cache. If that finds it altered, record it again and start over."""
        try:
            return work(self.open())
        except UnfitCacheError:
            self.entry.discard()
            return work(self.open())

    def _record(self, _: Path) -> Facts:
        from ..plugin.activations import record_activations

        weights = self.partition.weights
        cache = record_activations(weights.model(), self.partition.pairs(self.part), self.folder)
        weights.checkpoint.refuse_if_changed()
        return {"prompts": len(cache), "shards": {name: shard["bytes"] for name, shard in cache.shards.items()}}


def prune(audit: Audit, keep: int = 0, dry_run: bool = False) -> int:
    """Delete the caches of all but the last `keep` checkpoints, and give the bytes that this frees."""
    history, root = audit.history(), audit.store.folder / KIND
    present = [finding for finding in history.findings if finding.state != "gone"]
    names = list(dict.fromkeys(finding.checkpoint for finding in present))[::-1][:keep]
    kept = {key for finding in present if finding.checkpoint in names for key in finding.origin.caches}
    freed = 0
    for folder in root.iterdir() if root.exists() else ():
        if folder.name not in kept and folder.is_dir():
            with audit.store.lock(folder.name):
                files = sizes(folder)
                freed += sum(files.values())
                # The receipt goes first, so that a cache that is half deleted counts as absent, not damaged.
                for name in () if dry_run else sorted(files, key=lambda name: not name.endswith(".receipt")):
                    (folder / name).unlink(missing_ok=True)
    return freed
