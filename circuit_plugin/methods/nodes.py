"""From scores for gates (on q, k and v vectors, and MLP outputs) to the edge ranking that they induce."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from ..errors import InputError

if TYPE_CHECKING:
    from jaxtyping import Float

    from ..graph import Graph, Ranking
    from .job import Job


def refuse_positions(method: str, graph: Graph) -> None:
    if graph.positions:
        raise InputError(f"{method} scores whole nodes, not positions. Leave positions out, or use an edge method.")


def induced_ranking(job: Job, gates: Float[np.ndarray, "gate"]) -> Ranking:
    """An edge lasts as long as both of its ends: a node lasts as long as any of its gates."""
    graph = job.experiment.graph
    receivers = np.append(gates, gates.max())
    senders = graph.best_before(receivers, gates.max())
    scores = np.concatenate([np.minimum(senders[:count], x) for count, x in zip(graph.n_read, receivers, strict=True)])
    ranking = job.ranking(scores, [scores], "the lower score of its two ends")
    return replace(ranking, node_scores=dict(zip(graph.senders[1:], senders[1:].tolist(), strict=True)))
