"""How well a ranking recovers a reference circuit."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from sklearn.metrics import auc, roc_curve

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
        return float(auc(self.false_positive_rate, self.true_positive_rate))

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
    entry = np.cumsum(new)[np.argsort(ranking.order)]
    truth = reference.kept
    if choose("level", level, ("edge", "node")) == "node":
        table = np.where(graph.valid, graph.table(entry), np.inf).min(axis=0)
        entering = np.where(graph.computes, table.min(axis=0)[:, None], np.inf).min(axis=0)
        entry = np.minimum(table.min(axis=1), entering)[1:]
        truth = np.isin(graph.senders[1:], reference.nodes)
    if truth.all() or not truth.any():
        raise InputError(f"The reference circuit has {'every' if truth.any() else 'no'} {level}, so there is no curve.")
    false_positives, true_positives, _ = roc_curve(truth, -entry, drop_intermediate=False)
    return Roc(false_positives, true_positives)
