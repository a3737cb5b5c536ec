"""How well a ranking recovers a reference circuit."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from ..errors import InputError, choose

if TYPE_CHECKING:
    from jaxtyping import Float

    from ..graph import Circuit, Ranking


@dataclass(frozen=True)
class Roc:
    false_positive_rate: Float[np.ndarray, "point"]
    true_positive_rate: Float[np.ndarray, "point"]

    @property
    def auc(self) -> float:
        """The usual area, with straight lines between points."""
        return float(np.trapezoid(self.true_positive_rate, self.false_positive_rate))

    @property
    def pessimistic_auc(self) -> float:
        """The ACDC paper's area, under the lower staircase. It is below `auc` only where scores tie."""
        return float((1 - self.false_positive_rate[1:]) @ np.diff(self.true_positive_rate))


def roc(ranking: Ranking, reference: Circuit, level: str = "edge") -> Roc:
    """The curve over every threshold of the ranking, for "edge" or for "node" (heads and MLPs).

    A node enters with the first edge that leaves or enters it. Equal scores are one threshold, unless the
    ranking orders them by a prior.
    """
    graph = ranking.graph
    if reference.graph != graph:
        raise InputError(
            "The ranking and the reference circuit are on different graphs. Use one model and granularity."
        )
    ordered = ranking.scores[ranking.order]
    new = np.append(True, ordered[1:] != ordered[:-1]) | ("then_by" in ranking.provenance)
    entry, truth = np.cumsum(new)[ranking.places()], reference.kept
    if choose("level", level, ("edge", "node")) == "node":
        leaving, entering = np.full(len(graph.senders), np.inf), np.zeros(len(graph.receivers))
        for receiver, entries in enumerate(graph.by_receiver(entry)):
            earliest = entries.min(axis=0)
            leaving[: len(earliest)], entering[receiver] = (
                np.minimum(leaving[: len(earliest)], earliest),
                earliest.min(),
            )
        entry = np.minimum(leaving, -graph.best_before(-entering, 0))[1:].astype(int)
        truth = np.isin(graph.senders[1:], reference.nodes)
    if truth.all() or not truth.any():
        raise InputError(f"The reference circuit has {'every' if truth.any() else 'no'} {level}, so there is no curve.")
    false_positives, true_positives = (
        np.bincount(entry[x], minlength=entry.max() + 1).cumsum() for x in (~truth, truth)
    )
    is_point = np.diff(false_positives + true_positives, prepend=-1) > 0
    return Roc(false_positives[is_point] / false_positives[-1], true_positives[is_point] / true_positives[-1])
