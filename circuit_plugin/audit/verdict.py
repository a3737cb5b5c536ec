"""From a checkpoint's figures and its baseline's to a status and the outcome of each check."""

from __future__ import annotations

from typing import TYPE_CHECKING

from .checkpoints import numerically

if TYPE_CHECKING:
    from .finding import Finding
    from .settings import Checks

CHECKS = {
    "behaviour": "The model does the task about as well as the baseline.",
    "faithfulness": "The baseline's circuit still carries the behaviour on these weights.",
    "circuit": "The circuit differs from the baseline's by no more than resampling the prompts explains.",
    "distinct_weights": "No earlier checkpoint has the same weights, or a shard of them.",
}
LEARNED_EFFECT = 0.5
"""A behaviour counts as learned when its mean gap is this many standard deviations of the pairs' gaps.
Mere significance would, among hundreds of early checkpoints, make a baseline of a fluke."""
STRONGER = 1.25
"""While no baseline is named, a checkpoint whose gap is this many times the baseline's takes its place."""
CHANGE_MARGIN = 0.1


def outgrows(finding: Finding, baseline: Finding | None) -> bool:
    return finding.learned and (baseline is None or finding.gap >= STRONGER * baseline.gap)


def retained(finding: Finding, baseline: Finding) -> float:
    """The share of the baseline's behaviour that is left: of its gap or, if less, of the metric itself."""
    fall = (baseline.model_metric - finding.model_metric) / baseline.gap
    return min(finding.gap / baseline.gap, 1 - fall) if fall > 0 else finding.gap / baseline.gap


def exempt_status(finding: Finding, baseline: Finding | None, limits: Checks) -> str | None:
    """The status of a finding that no check applies to."""
    if limits.baseline is None:
        if outgrows(finding, baseline):
            return "baseline" if baseline is None else "new baseline"
        return None if baseline else "not learned yet"
    if baseline is None or baseline.faithfulness is None:
        return "no baseline" if finding.learned else "not learned yet"
    if baseline.key == finding.key:
        return "baseline"
    mine, theirs = numerically(finding.origin.label), numerically(baseline.origin.label)
    # Only a lower step of the same series is known to be earlier: the order of other names means nothing.
    if mine[::2] == theirs[::2] and mine < theirs:
        return "before baseline" if finding.learned else "not learned yet"
    return None


def needs_resampling(finding: Finding, limits: Checks) -> bool:
    """False where the circuits agree so well that no figure from resampling could fail them."""
    least = min(finding.overlap or 0, finding.weighted_overlap or 0)
    return (finding.behaviour or 0) >= limits.min_behaviour and 1 - least > _margin(limits)


def judge(finding: Finding, baseline: Finding, limits: Checks) -> None:
    """Set the status, and what failed or is a warning."""
    assert finding.behaviour is not None and baseline.faithfulness is not None
    finding.notes["behaviour"] = (
        f"{finding.metric_name} is {finding.model_metric:.3g}, against {baseline.model_metric:.3g} for "
        f"{baseline.checkpoint}: {finding.behaviour:.0%} of the behaviour (limit {limits.min_behaviour:.0%})."
    )
    if finding.behaviour < limits.min_behaviour:
        finding.status, finding.failed = "behaviour lost", ["behaviour"]
        return
    if finding.baseline_faithfulness is not None:
        finding.notes["faithfulness"] = (
            f"The circuit of {baseline.checkpoint} has faithfulness {finding.baseline_faithfulness:.2f} here, "
            f"against {baseline.faithfulness:.2f} on its own weights."
        )
        # Far above 1 is no better than far below it.
        if abs(1 - finding.baseline_faithfulness) - abs(1 - baseline.faithfulness) > limits.max_faithfulness_loss:
            finding.failed.append("faithfulness")
    note = f"The circuit overlaps that of {baseline.checkpoint} by {finding.overlap:.2f}"
    note += f" ({finding.weighted_overlap:.2f} weighted)"
    if finding.resampled_overlap is not None and finding.resampled_weighted_overlap is not None:
        note += f"; resampled prompts give {finding.resampled_overlap:.2f} ({finding.resampled_weighted_overlap:.2f})"
        plain = finding.resampled_overlap - (finding.overlap or 0)
        weighted = finding.resampled_weighted_overlap - (finding.weighted_overlap or 0)
        if max(plain, weighted) > _margin(limits):
            # Other edges can do the same computation, so this alone fails an audit only when asked to.
            (finding.warned if limits.max_change is None else finding.failed).append("circuit")
    finding.notes["circuit"] = f"{note}."
    finding.status = "different circuit" if finding.failed else "edges changed" if finding.warned else "stable"


def _margin(limits: Checks) -> float:
    return CHANGE_MARGIN if limits.max_change is None else limits.max_change
