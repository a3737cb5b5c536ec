"""An audit's pages: a report for each partition and method, and the overview."""

from pathlib import Path
from typing import TYPE_CHECKING

from ..files import write_text

if TYPE_CHECKING:
    from .audit import Audit

OVERVIEW = "index.html"


def write_overview(audit: Audit, failures: list[dict[str, str]] | None = None) -> Path:
    """`failures` are partitions that could not be audited. By default, those whose checkpoint is not whole."""
    from .overview import overview_page

    history = audit.history()
    if failures is None:
        broken = [each for each in history.audit.partitions() if each.checkpoint.problem]
        failures = [
            {"checkpoint": x.checkpoint.name, "task": x.task, "reason": str(x.checkpoint.problem)} for x in broken
        ]
    write_text(audit.output / OVERVIEW, overview_page(audit.path.name, history.findings, failures))
    return audit.output / OVERVIEW
