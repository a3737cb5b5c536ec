"""Which finding is whose baseline."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .finding import Finding

STRONGER = 1.25
"""While no baseline is named, a checkpoint whose gap is this many times the baseline's takes its place."""


def outgrows(finding: Finding, baseline: Finding | None) -> bool:
    """A gap can also grow because the ablated run got worse, so the metric itself must not have fallen."""
    if baseline is None or not finding.learned:
        return finding.learned
    return finding.gap >= STRONGER * baseline.gap and finding.model_metric >= baseline.model_metric


def is_comparable(candidate: Finding, finding: Finding) -> bool:
    """Whether `candidate` may be a baseline. One that is present but outdated has to be audited again first."""
    if candidate.state == "gone":
        return candidate.origin.test == finding.origin.test
    return candidate.origin.settings == finding.origin.settings


def running_baseline(earlier: list[Finding]) -> Finding | None:
    """The last of these that outgrew those before it."""
    baseline = None
    for each in earlier:
        if outgrows(each, baseline):
            baseline = each
    return baseline


def named_baseline(versions: list[Finding]) -> Finding | None:
    """The first contents under the baseline's name that had the behaviour, so that overwriting it is noticed."""
    return min(
        (each for each in versions if each.faithfulness is not None), key=lambda x: x.first_audited, default=None
    )
