"""`Audit`, and its partitions: the objects that scripts and Dagster hold."""

from ..errors import choose
from .findings.finding import Finding
from .findings.history import History, current_history
from .findings.webhook import is_unsent
from .sources.audit_file import AuditFile
from .sources.store import digest
from .steps.circuits import CircuitSteps
from .steps.drift import drift
from .steps.features import FeatureSteps


class Partition(CircuitSteps):
    """One checkpoint and task, with every step."""

    audit: Audit

    def __repr__(self) -> str:
        return f"Partition({self.checkpoint.name!r}, {self.task!r})"

    @property
    def features(self) -> FeatureSteps:
        return FeatureSteps(self)

    def drift(self) -> list[Finding]:
        """Compare each method's circuit with the baseline's, add that to the history, and raise any alert."""
        return drift(self)

    def is_current(self, history: History) -> bool:
        """Whether auditing it again would find and do nothing new. This reads no weights."""
        unsent = any(is_unsent(history.audit, finding) for finding in history.of(self))
        return history.has_current_findings(self) and not unsent and all(self.features.outcomes().values())

    def request_key(self, history: History) -> str:
        """Changes when a run of this partition could end differently."""
        baselines = [history.baseline_for(finding) for finding in history.of(self)]
        prints = [history.fingerprint(self.checkpoint, self.task, method) for method in history.audit.methods]
        # A partition may have been stopped for want of a baseline, and then has no finding to tell which.
        wanted = None if history.has_current_findings(self) else history.baselines_key
        circuits = [each.origin.circuit for each in baselines if each]
        return digest(prints, circuits, wanted, self.features.request_keys())


class Audit(AuditFile):
    """Made by `Audit.read`."""

    def partition(self, checkpoint: str, task: str) -> Partition:
        found = self.checkpoints[choose("checkpoint", checkpoint, self.checkpoints)]
        return Partition(self, found, choose("task", task, self._tasks))

    def partitions(self) -> list[Partition]:
        return [self.partition(checkpoint, task) for checkpoint in self.checkpoints for task in self._tasks]

    def history(self) -> History[Audit]:
        """All that has been found so far, against the checkpoints' folders as they stand now."""
        return current_history(self)
