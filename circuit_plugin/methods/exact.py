"""True one-edge patching: how far the metric falls when an edge alone is ablated in the whole model.

This is the quantity that EAP estimates, with the same sign. It costs up to one forward pass an edge.
"""

from __future__ import annotations

from functools import partial
from itertools import groupby
from typing import TYPE_CHECKING

import numpy as np

from ..errors import InputError
from ..runner.memory import search_bytes
from .job import Job
from .removal import Removal, after_receiver

if TYPE_CHECKING:
    from collections.abc import Iterator

    from ..graph import Ranking
    from ..runner.worker import State, Worker
    from ..tasks.example import Example
    from .options import ExactOptions

MAX_WITHOUT_CANDIDATES = 2000


def exact(job: Job, options: ExactOptions) -> Ranking:
    """With `within`, each edge is ablated in that circuit instead of in the whole model: its minimality."""
    experiment, graph = job.experiment, job.experiment.graph
    candidates, within = options["candidates"], options["within"]
    if candidates is None and within is None and len(graph) > MAX_WITHOUT_CANDIDATES:
        raise InputError(f"exact would patch all {len(graph):,} edges. Give candidates=, a ranking or a circuit.")
    chosen = job.candidates(candidates, options["keep"]) & job.candidates(within, len(graph))
    edges, count = np.flatnonzero(chosen), len(experiment.examples)
    scores = np.zeros(len(graph))
    scores[edges] = (
        experiment.run(
            "Patching edges",
            _patch,
            {"edges": edges, "kept": job.candidates(within, len(graph))},
            total=len(edges) * count,
            sums=["totals"],
            gradients=False,
            per_token=search_bytes(graph, experiment.config),
        )["totals"]
        / count
    )
    return job.ranking(scores, [chosen, np.abs(scores)], "absolute score", candidates)


def _patch(worker: Worker, state: State, edges: np.ndarray, kept: np.ndarray) -> Iterator[None]:
    receivers = worker.graph.ends(edges)[2]
    state.setdefault("totals", np.zeros(len(edges)))

    def work(numbers: np.ndarray, examples: list[Example]) -> list[float]:
        removal = Removal(worker, worker.batch(examples))
        whole, effects = removal.start(kept), []
        for receiver, group in groupby(numbers, lambda number: int(receivers[number])):
            after = after_receiver(worker, kept, receiver)
            for number in group:
                effects.append(removal.without(edges[number], after)[0] - whole)
                worker.advance(len(examples))
        return effects

    numbers, at_once = np.arange(len(edges)), worker.stretch or len(edges)
    for part, effects in worker.stretches(state, len(edges), at_once, lambda part: partial(work, numbers[part])):
        state["totals"][part] += effects
        yield None
