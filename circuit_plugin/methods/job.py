"""What a method is given, and how it hands back a ranking."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from ..errors import InputError
from ..graph import Circuit, Ranking
from ..graph.ranking import DEFAULT_EDGES

if TYPE_CHECKING:
    from jaxtyping import Bool

    from ..graph.provenance import Provenance
    from ..runner.experiment import Experiment


@dataclass(frozen=True)
class Job:
    experiment: Experiment
    seed: int

    def size(self, edges: int | None) -> int:
        """The circuit size that a method aims at. The default is 300, or a tenth of a small graph."""
        total = len(self.experiment.graph)
        return min(DEFAULT_EDGES, math.ceil(total / 10)) if edges is None else min(int(edges), total)

    def same_graph(self, name: str, edges: Ranking | Circuit) -> None:
        if not isinstance(edges, Ranking | Circuit):
            raise InputError(f"{name} is a {type(edges).__name__}. Give a ranking or a circuit.")
        self.experiment.check_edges(edges.graph)
        if edges.graph != self.experiment.graph:
            raise InputError(
                f"{name} has granularity {edges.graph.granularity!r} and positions {edges.graph.positions!r}. "
                "Give this run the same."
            )

    def candidates(self, given: Ranking | Circuit | None, keep: int) -> Bool[np.ndarray, "edge"]:
        """All edges, a circuit's, or the best `keep` of a ranking."""
        if given is None:
            return np.ones(len(self.experiment.graph), dtype=bool)
        given = given.on(self.experiment.graph) if isinstance(given, Circuit) else given
        self.same_graph("candidates", given)
        if isinstance(given, Ranking):
            given = Circuit(given.graph, given.order[:keep])
        return given.kept

    def ranking(self, scores: np.ndarray, keys: list[np.ndarray], rule: str, prior: object = None) -> Ranking:
        """Order the edges by `keys`, highest first and the first key first, then as a `prior` ranking does."""
        provenance: Provenance = {"ranked_by": rule, "ablation": self.experiment.ablation}
        order = np.arange(len(scores))
        if isinstance(prior, Ranking):
            order, provenance["then_by"] = prior.order, "the prior's order"
        # Most edges of a large graph have only zeros, and stay together as they are. One of them stands for all.
        is_sorted = np.any([key != 0 for key in keys], axis=0)[order]
        some, rest = order[is_sorted], order[~is_sorted]
        places = np.lexsort([-np.append(key[some], 0).astype(np.float64) for key in reversed(keys)])
        at = int(places.argmax())
        order = np.concatenate([some[places[:at]], rest, some[places[at + 1 :]]])
        return Ranking(self.experiment.graph, scores, order, provenance)
