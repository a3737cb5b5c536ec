"""Whether a circuit's figures support the claim that it carries a behaviour, and whether it is all that does."""

from __future__ import annotations

from typing import Any, NamedTuple

from .limits import FAITHFUL, LEAST_AGREEMENT, MOST_LEFT, OVER_OPTIMISED, PARTLY_FAITHFUL

type Figures = dict[str, Any]
"""A result as it is stored: its means, and their `intervals`."""


class Verdict(NamedTuple):
    tone: str
    """One of "good", "warn" and "bad"."""
    headline: str

    @property
    def passed(self) -> bool:
        return self.tone == "good"


def figure(value: float | None, places: int = 2) -> str:
    """A number as it is printed: with a real minus, and none before a zero."""
    return "–" if value is None else f"{value:z,.{places}f}".replace("-", "−")


def percent(share: float) -> str:
    return f"{figure(100 * share, 0)}%"


def verdict(result: Figures, random: list[Figures], noun: str = "edge") -> Verdict:
    """`random` has the figures of the circuit's random controls."""
    share, count = result["faithfulness"], result[f"{noun}s"]
    if share is None:
        return Verdict("bad", "The model does not show this behaviour, so there is no circuit to find")
    if not count:
        why = result.get("discovery", {}).get("why_empty")
        return Verdict("bad", f"The circuit is empty: {why}" if why else f"The circuit is empty. Ask for more {noun}s")
    these = f"These {count:,} {noun}s" if count > 1 else f"This {noun}"
    carry, overshoot, do = ("carry", "overshoot", "do") if count > 1 else ("carries", "overshoots", "does")
    if share > OVER_OPTIMISED:
        how_far = f"{percent(share)} of the behaviour"
        return Verdict("warn", f"{these} {overshoot} the model ({how_far}): the circuit is over-optimised")
    if share < PARTLY_FAITHFUL:
        return Verdict("bad", f"{these} {do} not carry the behaviour ({percent(share)} of it)")
    if share < FAITHFUL:
        return Verdict("warn", f"{these} {carry} only part of the behaviour ({percent(share)})")
    if doubt := _doubt(result, random):
        return Verdict("warn", f"{these} may carry the behaviour ({percent(share)}), but {doubt}")
    return Verdict("good", f"{these} {carry} the behaviour ({percent(share)} of it)")


def _doubt(result: Figures, random: list[Figures]) -> str | None:
    """What speaks against a circuit whose faithfulness is within bounds."""
    # Even untrained SAEs give faithful circuits, through their error nodes.
    if (alone := result.get("faithfulness_without_errors", 1)) < PARTLY_FAITHFUL:
        return f"only {percent(alone)} without error nodes"
    if "agreement" not in result:
        return "this result is from before likeliest tokens and matched controls were tested. Measure it again"
    if not (ends := result["intervals"]["faithfulness"]):
        return "one pair gives no interval"
    if ends[0] < FAITHFUL or ends[1] > OVER_OPTIMISED:
        return f"the 95% interval runs from {percent(ends[0])} to {percent(ends[1])}"
    if result["agreement"] < LEAST_AGREEMENT:
        return f"the likeliest token is the model's on only {percent(result['agreement'])} of the pairs"
    for control in random:
        if control["faithfulness"] is None:
            return "the behaviour is too weak on the controls' pairs to test against random circuits"
        if _highest(control) >= ends[0]:
            return f"a random circuit of the same shape does about as well ({percent(control['faithfulness'])})"
    return None


def completeness(passed: bool, without: Figures, without_random: list[Figures]) -> tuple[bool, str]:
    """Whether the circuit is complete, and a sentence on it.

    `without` is the model with the circuit knocked out, and `without_random` with each control knocked out.
    """
    if (left := without["faithfulness"]) is None:
        return False, "The behaviour is too weak on these pairs to tell what is left without the circuit."
    seen = f"Knocking it out leaves {percent(left)} of the behaviour"
    if not without_random:
        return False, f"{seen}. That took the first MLP's edges too, which ends nearly any behaviour."
    least = min(control["faithfulness"] for control in without_random)
    seen += f", and knocking out a random circuit of its shape at least {percent(least)}"
    if _highest(without) > MOST_LEFT:
        return False, f"{seen}. Other edges {'carry' if left > MOST_LEFT else 'may carry'} some of it."
    if left >= least:
        return False, f"{seen}. That is no more than chance does."
    if without["kl"] <= (most := max(control["kl"] for control in without_random)):
        return False, f"{seen}. But by KL it does no more than chance: {figure(without['kl'])}, against {figure(most)}."
    if not passed:
        return False, f"{seen}. Its edges are needed, but are not shown to be enough."
    return True, f"The circuit is complete. {seen}."


def _highest(figures: Figures) -> float:
    return (figures["intervals"]["faithfulness"] or [figures["faithfulness"]])[-1]
