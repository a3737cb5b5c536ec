"""From a checkpoint's figures and its baseline's to a status and the outcome of each check."""

from typing import TYPE_CHECKING, Literal

from ..sources.checkpoints import numerically
from .baselines import outgrows

if TYPE_CHECKING:
    from ..sources.settings import Checks
    from .finding import Finding

type Outcome = Literal["passed", "warned", "failed", "not judged"]

CHECKS = {
    "behaviour": "The model does the task about as well as the baseline.",
    "faithfulness": "The baseline's circuit still carries the behaviour on these weights.",
    "circuit": "The circuit differs from the baseline's by no more than resampling the prompts explains.",
    "distinct_weights": "No earlier checkpoint has the same weights, or a shard of them.",
}
LEARNED_EFFECT = 0.5
"""A behaviour counts as learned when its mean gap is this many standard deviations of the pairs' gaps.
Mere significance would, among hundreds of early checkpoints, make a baseline of a fluke."""
CHANGE_MARGIN = 0.1


def retained(finding: Finding, baseline: Finding) -> float:
    """The share of the baseline's behaviour that is left: of its gap or, if less, of the metric itself."""
    fall = (baseline.model_metric - finding.model_metric) / baseline.gap
    return min(finding.gap / baseline.gap, 1 - fall) if fall > 0 else finding.gap / baseline.gap


def exempt_status(finding: Finding, baseline: Finding | None, named: str | None) -> str | None:
    """The status of a finding that no check applies to. `named` is the label of the named baseline."""
    if baseline is None:
        return ("baseline" if named is None else "no baseline") if finding.learned else "not learned yet"
    if baseline.key == finding.key:
        return "baseline"
    if baseline.origin.label != named:
        return "new baseline" if outgrows(finding, baseline) else None
    # Only a lower step of the same series is known to be earlier: the order of other names means nothing.
    mine, theirs = numerically(finding.origin.label), numerically(named)
    if len(mine) > 1 and (mine[:-2], mine[-1]) == (theirs[:-2], theirs[-1]) and mine < theirs:
        return "before baseline" if finding.learned else "not learned yet"
    return None


def needs_resampling(finding: Finding, limits: Checks) -> bool:
    """False where the circuits agree so well that no figure from resampling could fail them."""
    least = min(1 if value is None else value for value in (finding.overlap, finding.weighted_overlap))
    return (finding.behaviour or 0) >= limits.min_behaviour and 1 - least > _margin(limits)


def judge(finding: Finding, baseline: Finding, limits: Checks) -> None:
    """Set the status, and what failed or is a warning."""
    assert finding.behaviour is not None and baseline.faithfulness is not None
    finding.notes["behaviour"] = (
        f"{finding.metric_name} is {finding.model_metric:.3g}, against {baseline.model_metric:.3g} for "
        f"{_name(baseline)}. With everything ablated it is {finding.empty_metric:.3g}, against "
        f"{baseline.empty_metric:.3g}: {finding.behaviour:z.0%} of the behaviour (limit {limits.min_behaviour:z.0%})."
    )
    if finding.behaviour < limits.min_behaviour:
        finding.status, finding.failed = "behaviour lost", ["behaviour"]
        return
    if finding.baseline_faithfulness is not None:
        finding.notes["faithfulness"] = (
            f"The circuit of {_name(baseline)} has faithfulness {finding.baseline_faithfulness:.2f} here, "
            f"against {baseline.faithfulness:.2f} on its own weights."
        )
        # Far above 1 is no better than far below it.
        if abs(1 - finding.baseline_faithfulness) - abs(1 - baseline.faithfulness) > limits.max_faithfulness_loss:
            finding.failed.append("faithfulness")
    if finding.overlap is not None and finding.weighted_overlap is not None:
        note = f"The circuit overlaps that of {_name(baseline)} by {finding.overlap:.2f}"
        note += f" ({finding.weighted_overlap:.2f} weighted)"
        if (plain := finding.resampled_overlap) is not None and (
            weighted := finding.resampled_weighted_overlap
        ) is not None:
            note += f"; resampled prompts give {plain:.2f} ({weighted:.2f})"
            if max(plain - finding.overlap, weighted - finding.weighted_overlap) > _margin(limits):
                # Other edges can do the same computation, so this alone fails an audit only when asked to.
                (finding.warned if limits.max_change is None else finding.failed).append("circuit")
        finding.notes["circuit"] = f"{note}."
    finding.status = "different circuit" if finding.failed else "edges changed" if finding.warned else "stable"


def outcome(check: str, findings: list[Finding]) -> Outcome:
    """A check has passed only if it was made, for every one of these findings."""
    if any(check in finding.failed for finding in findings):
        return "failed"
    if any(check in finding.warned for finding in findings):
        return "warned"
    # Weights are always compared with the others', and get a note only if they are not distinct.
    judged = all(check == "distinct_weights" or check in finding.notes for finding in findings)
    return "passed" if findings and judged else "not judged"


def _name(baseline: Finding) -> str:
    remarks = {"gone": " (since deleted or overwritten)", "unknown": " (as it was when last audited)"}
    return baseline.checkpoint + remarks.get(baseline.state, "")


def _margin(limits: Checks) -> float:
    return CHANGE_MARGIN if limits.max_change is None else limits.max_change
