"""True one-edge patching: how far the metric falls when an edge alone is ablated in the whole model.

This is the quantity that EAP estimates, with the same sign. It costs up to one forward pass an edge.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
import torch

from ..engine.batch import Batch
from ..errors import InputError
from ..progress import progress
from .job import Job
from .removal import Removal, downstream

if TYPE_CHECKING:
    from ..graph import Circuit, Ranking

MAX_WITHOUT_CANDIDATES = 2000


def exact(job: Job, *, candidates: Ranking | Circuit | None = None, keep: int = 100) -> Ranking:
    experiment, graph = job.experiment, job.experiment.graph
    if candidates is None and len(graph) > MAX_WITHOUT_CANDIDATES:
        raise InputError(f"exact would patch all {len(graph):,} edges. Give candidates=, a ranking or a circuit.")
    chosen = job.candidates(candidates, keep)
    everything, edges = np.ones(len(graph), dtype=bool), np.flatnonzero(chosen)
    receivers = graph.ends(edges)[2]
    state = job.checkpoint.load("exact") or {
        "totals": np.zeros(len(graph)),
        "done": np.zeros(len(experiment.examples), bool),
    }
    left = np.flatnonzero(~state["done"])

    def work(examples: list) -> np.ndarray:
        removal = Removal(experiment, Batch(examples, experiment.net.device), experiment.metric)
        whole, effects = removal.start(everything), np.zeros(len(graph))
        for receiver in np.unique(receivers):
            after = downstream(experiment, everything, receiver)
            for edge in edges[receivers == receiver]:
                effects[edge] = removal.without(edge, after)[0] - whole
                advance(len(examples))
        return effects

    total = len(edges) * len(state["done"])
    with torch.no_grad(), progress("Patching edges", total, total - len(edges) * len(left)) as advance:
        batches = experiment.batcher().map([experiment.examples[at] for at in left], work, experiment.net.buffers.clear)
        for indices, effects in batches:
            state["totals"] += effects
            state["done"][left[indices]] = True
            job.checkpoint.save("exact", lambda: state)
    scores = state["totals"] / len(experiment.examples)
    return job.ranking(scores, [chosen, np.abs(scores)], "absolute score", candidates)
