"""The two scores of the Mechanistic Interpretability Benchmark's circuit track (arXiv 2504.13151)."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from ..errors import InputError
from ..graph import Ranking
from .evaluate import evaluate

if TYPE_CHECKING:
    from ..plugin.model import Model
    from ..tasks.task import Task

SHARES = (0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1.0)


@dataclass(frozen=True)
class MibCurve:
    """Faithfulness at ten shares of the edges. Areas are by trapezoids, on a linear axis of the share asked for."""

    edges: list[int]
    faithfulness: list[float]

    @property
    def cpr(self) -> float:
        """The area under faithfulness. It rewards going far beyond the model, which is no better a circuit."""
        return float(np.trapezoid(self.faithfulness, SHARES))

    @property
    def cmd(self) -> float:
        """The area between faithfulness and 1. Lower is better."""
        return float(np.trapezoid(np.abs(1 - np.array(self.faithfulness)), SHARES))


def mib_curve(model: Model, task: Task, ranking: Ranking, signed: bool = False, **settings: Any) -> MibCurve:
    """MIB takes CPR from the curve of `signed` scores, and CMD from that of absolute ones."""
    if not isinstance(ranking, Ranking):
        raise InputError(f"MIB's curve needs a ranking of every edge, not a {type(ranking).__name__}.")
    scores = ranking.ordering_scores()
    ordered = replace(ranking, order=np.argsort(-(scores if signed else np.abs(scores)), kind="stable"))
    sizes = [int(share * len(ranking)) for share in SHARES]
    shares = [
        result.faithfulness
        for result in evaluate(model, task, [ordered.top_or_empty(size) for size in sizes], **settings)
    ]
    if shares[0] is None:
        raise InputError(f"The model lacks the behaviour on {task.name}, so there is no faithfulness to integrate.")
    return MibCurve(sizes, shares)  # type: ignore[arg-type]
