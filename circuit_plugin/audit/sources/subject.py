"""What is audited at a time: one checkpoint, on one task."""

from functools import cached_property

from .audit_file import AuditFile
from .checkpoints import Checkpoint
from .weights import Weights


class Subject:
    def __init__(self, audit: AuditFile, checkpoint: Checkpoint, task: str) -> None:
        self.audit, self.checkpoint, self.task = audit, checkpoint, task
        self.folder = audit.output / checkpoint.name / task

    @cached_property
    def weights(self) -> Weights:
        return Weights(self.audit, self.checkpoint)
