"""Whether a checkpoint that is not as it was audited is really gone.

Not knowing is never "gone". The hub may not answer, a disk may not be mounted, and `chmod` or a copy changes a
folder's stamps but not its contents.
"""

from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from functools import cached_property
from typing import TYPE_CHECKING

from ...errors import InputError
from ..sources import folders
from ..sources.checkpoints import Checkpoint, covers
from ..sources.weights import Weights

if TYPE_CHECKING:
    from ..sources.audit_file import AuditFile
    from .finding import Finding


class Whereabouts:
    def __init__(self, audit: AuditFile, findings: Iterable[Finding]) -> None:
        self.audit = audit
        self._audited = {checkpoint.label: checkpoint for checkpoint in audit.checkpoints.values()}
        self._contents: dict[str, set[str]] = defaultdict(set)
        """What each checkpoint is known to hold now."""
        for finding in findings:
            checkpoint = self._audited.get(finding.origin.label)
            if checkpoint is not None and checkpoint.signature == finding.origin.signature:
                self._contents[checkpoint.label].add(finding.origin.contents)

    def is_gone(self, finding: Finding) -> bool:
        """Whether its checkpoint is known to be deleted or overwritten. This reads no weights."""
        label = finding.origin.label
        if label not in self._matched:
            return self._is_deleted(label)
        return bool(self._contents[label]) and finding.origin.contents not in self._contents[label]

    def is_still_there(self, finding: Finding) -> bool:
        """Whether its checkpoint is known to exist. This reads the weights if need be, which `is_gone` learns from."""
        label = finding.origin.label
        if label not in self._audited:
            return label in self._matched  # `spacing` passes over it.
        if not self._contents[label]:
            self._read(self._audited[label])
        return finding.origin.contents in self._contents[label]

    def is_hidden(self, label: str) -> bool:
        """Whether an entry that finds other checkpoints passes over this one, although it may still exist."""
        return label not in self._matched and bool(self._siblings(label)) and not self._is_deleted(label)

    def has_vanished(self, finding: Finding) -> bool:
        """For a checkpoint that the audit file no longer names: whether it was a folder, and none is there now."""
        return "@" not in finding.origin.label and not (self.audit.home / finding.origin.label).is_dir()

    @cached_property
    def _matched(self) -> set[str]:
        return {checkpoint.label for found in self.audit.matches.values() for checkpoint in found}

    def _siblings(self, label: str) -> list[Checkpoint]:
        """A checkpoint that is there, for each entry that would also find this one."""
        return [
            found[0] for pattern, found in self.audit.matches.items() if covers(pattern, label) and found[0].signature
        ]

    def _is_deleted(self, label: str) -> bool:
        """Only an entry that still finds others shows that the place where it looks can be seen."""
        return any(x.commit or folders.is_deleted(self.audit.home / label) for x in self._siblings(label))

    def _read(self, checkpoint: Checkpoint) -> None:
        with suppress(InputError):
            weights = Weights(self.audit, checkpoint)
            # Without the hub's answer, a revision's files are not known.
            if weights.shards or not checkpoint.commit:
                self._contents[checkpoint.label].add(weights.contents)
