"""Which finding is whose baseline."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .finding import Finding

STRONGER = 1.25
"""While no baseline is named, a checkpoint whose gap is this many times the baseline's takes its place."""
LEADING = ("baseline", "new baseline")
"""The statuses of findings that later ones are compared with."""


def outgrows(finding: Finding, baseline: Finding | None) -> bool:
    """A gap can also grow because the ablated run got worse, so the metric itself must not have fallen."""
    if baseline is None or not finding.learned:
        return finding.learned
    return finding.gap >= STRONGER * baseline.gap and finding.model_metric >= baseline.model_metric


def is_same_test(first: Finding, second: Finding) -> bool:
    """Whether their figures come from the same tokens, the same metric and the same meaning of the ablation."""
    step = f"{first.origin.ablation or second.origin.ablation} ablation"
    return first.origin.test == second.origin.test and first.origin.version(step) == second.origin.version(step)


def is_comparable(candidate: Finding, finding: Finding) -> bool:
    """Whether `candidate` may be a baseline. One that is present but outdated has to be audited again first."""
    if candidate.is_absent:
        return is_same_test(candidate, finding)
    return (candidate.origin.settings, candidate.origin.versions) == (finding.origin.settings, finding.origin.versions)


def has_taken_over(finding: Finding, before: Finding | None) -> bool:
    """`before` is the finding on the same checkpoint that this one replaces."""
    if before is None or is_same_test(before, finding):
        return before is not None and before.origin.took_over
    return before.status == "new baseline" or (before.status == "baseline" and before.origin.took_over)


def unmeasured_baseline(earlier: list[Finding], finding: Finding) -> Finding | None:
    """The checkpoint that was the baseline, if it has no figures that `finding` can be compared with.

    Passing over it would make a baseline of the very checkpoint that failed against it.
    """
    for each in reversed([*earlier, finding]):
        if not is_comparable(each, finding):
            if each.status in LEADING:
                return each
        elif each.origin.took_over:
            break
    return None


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
