"""What an audit adds to a checkpoint's pages: its own name, the checks' outcome, and the way back to the overview.

A stored page shows how well a circuit explains its model, which can be very well in a model that fails its audit.
"""

import re
from html import escape
from typing import TYPE_CHECKING, Any

from ...files import write_bytes

if TYPE_CHECKING:
    from ..sources.checkpoints import Checkpoint
    from ..sources.subject import Subject
    from .finding import Finding

_PLACE = re.compile(rb'<main>(<aside class="audit.*?</aside>)?', re.DOTALL)


def named_after(checkpoint: Checkpoint, data: Any) -> Any:
    """Stored figures, under this checkpoint's name. They may have been measured on a copy of it."""
    if isinstance(data, list):
        return [named_after(checkpoint, item) for item in data]
    if not isinstance(data, dict):
        return data
    if {"name", "revision", "weights"} <= data.keys():
        return data | {"name": checkpoint.label, "revision": checkpoint.commit}
    return {key: named_after(checkpoint, value) for key, value in data.items()}


def stamped(page: bytes, partition: Subject, findings: list[Finding], reason: str | None = None) -> bytes:
    """The page under a banner, in place of any earlier one. `reason` is why the partition could not be audited."""
    banner = _banner(partition, findings, reason).encode()
    return _PLACE.sub(lambda _: b"<main>" + banner, page, count=1)


def stamp_pages(partition: Subject, findings: list[Finding], reason: str | None = None) -> None:
    """Bring the banners of the partition's existing pages up to date."""
    shown = {method: [x for x in findings if x.method == method] for method in partition.audit.methods}
    for folder, its_findings in (shown | {"features": findings}).items():
        path = partition.folder / folder / "report.html"
        if path.exists() and (new := stamped(old := path.read_bytes(), partition, its_findings, reason)) != old:
            write_bytes(path, new)


def _banner(partition: Subject, findings: list[Finding], reason: str | None) -> str:
    name, failing = partition.checkpoint.name, [finding for finding in findings if finding.failed]
    statuses = ", ".join(dict.fromkeys(finding.status for finding in failing or findings))
    notes = [finding.notes[check] for finding in findings for check in finding.failed + finding.warned]
    if failing:
        tone, title = "bad", f"{name} failed its audit: {statuses}"
    elif not findings:
        tone, title = "warn", f"{name} is not audited"
        notes = [reason, "What follows may be about its earlier contents."] if reason else ["No check has been made."]
    else:
        tone = "warn" if notes else "good" if all(finding.notes for finding in findings) else "plain"
        title = f"{name} in its audit: {statuses}"
    notes += [change for finding in findings for change in finding.role_changes]
    back = '<a href="../../../index.html">Overview of the audit</a>' * partition.audit.settings.reports
    lines = "".join(f"<p>{escape(note)}</p>" for note in dict.fromkeys(notes))
    return f'<aside class="audit {tone}">{back}<strong>{escape(title)}</strong>{lines}</aside>'
