"""An audit's overview, with links to the pages that its partitions have."""

from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import quote

from ..files import write_text
from .failures import Failure, not_audited
from .findings.banner import stamp_pages

if TYPE_CHECKING:
    from .audit import Audit, Partition

OVERVIEW = "index.html"


def write_overview(audit: Audit, failures: list[Failure] | None = None) -> Path:
    """`failures` are the partitions that could not be audited. By default, all that have no verdict."""
    from .overview import overview_page

    history = audit.history()
    failures = not_audited(history) if failures is None else failures
    reasons = {(failure["checkpoint"], failure["task"]): failure["reason"] for failure in failures}
    links = {}
    for partition in history.audit.partitions():
        where = partition.checkpoint.name, partition.task
        links[where] = _links(partition)
        if not history.has_current_findings(partition):
            stamp_pages(partition, [], reasons.get(where))
    methods = {name: method.name for name, method in audit.methods.items()}
    write_text(audit.output / OVERVIEW, overview_page(audit.path.name, history.findings, failures, links, methods))
    return audit.output / OVERVIEW


def _links(partition: Partition) -> dict[str, str]:
    """The address of each page that exists: a report by its method's name, "features" and "review"."""
    audit, settings = partition.audit, partition.audit.settings
    pages = {method: partition.folder / method / "report.html" for method in audit.methods}
    if settings.feature_circuit:
        pages["features"] = partition.folder / "features" / "report.html"
    if settings.shift:
        pages["review"] = partition.features.review_path.with_suffix(".html")
    return {name: quote(f"./{x.relative_to(audit.output).as_posix()}") for name, x in pages.items() if x.exists()}
