"""The partitions that have no verdict, and why."""

from typing import TYPE_CHECKING

from .findings.banner import stamp_pages
from .sources.store import Entry, digest

if TYPE_CHECKING:
    from .audit import Partition
    from .findings.history import History

type Failure = dict[str, str]
"""Its `checkpoint`, `task` and `reason`."""


def record_failure(history: History, partition: Partition, reason: str) -> None:
    """Keep the reason for as long as another run would meet the same inputs, and put it on the partition's pages."""
    _note(partition).replace({"request": partition.request_key(history), "reason": reason})
    if not history.has_current_findings(partition):
        stamp_pages(partition, [], reason)


def reason_for(history: History, partition: Partition) -> str | None:
    """Why a partition is not audited, or None if it is."""
    has_findings = history.has_current_findings(partition)
    if has_findings and all(partition.features.outcomes().values()):
        return None
    if partition.checkpoint.problem:
        return partition.checkpoint.problem
    if (last := _note(partition).facts()) and last["request"] == partition.request_key(history):
        return last["reason"]
    return None if has_findings else "It is new, or something has changed since its last audit."


def not_audited(history: History) -> list[Failure]:
    reasons = {(x.checkpoint.name, x.task): reason_for(history, x) for x in history.audit.partitions()}
    for finding in history.out_of_reach():
        reasons[finding.checkpoint, finding.task] = (
            f"{finding.origin.label} cannot be reached, and may still exist. "
            "If it was deleted, run `circuits forget --unknown`."
        )
    return [{"checkpoint": name, "task": task, "reason": reason} for (name, task), reason in reasons.items() if reason]


def _note(partition: Partition) -> Entry:
    return partition.audit.store.note("failures", digest(partition.checkpoint.label, partition.task))
