"""What the attribution methods share: Δ · gradient, averaged over a path and over pairs."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from ..engine.attribute import attribute
from ..engine.batch import Batch
from ..errors import InputError, flag
from ..graph import Ranking
from ..plugin.budget import token_bytes
from ..tasks.metrics import KL

if TYPE_CHECKING:
    from ..plugin.experiment import Experiment
    from ..tasks.metrics import Metric

MAX_PAIR_SCORES = 500_000_000


def refuse_kl(method: str, metric: Metric) -> None:
    if metric is KL:
        raise InputError(
            f"{method} cannot use KL, whose gradient is zero on the clean run. "
            "Use learned or eap-ig, or give the task answers."
        )


def attribution(experiment: Experiment, metric: Metric, path: list[float], per_pair: bool = False) -> Ranking:
    """Rank edges by their estimated effect. A node's score is the sum over the edges that leave it."""
    net, graph, count = experiment.net, experiment.graph, len(experiment.examples)
    if flag("per_pair", per_pair) and count * len(graph) > MAX_PAIR_SCORES:
        raise InputError(
            f"{count:,} pairs by {len(graph):,} edges is over {MAX_PAIR_SCORES:,} scores. Use fewer pairs."
        )
    n_spans = graph.shape[0]
    stored = experiment.ablation != "corrupted" or experiment.activations is not None

    def work(batch: Batch) -> Tensor:
        groups = torch.tensor(batch.spans, device=net.device) + per_pair * n_spans * batch.pair[: batch.n_live]
        ablated = experiment.ablated(batch) if stored else None
        n_groups = n_spans * (batch.size if per_pair else 1)
        scores, finite = attribute(net, batch, ablated, metric, path, groups, n_groups)
        experiment.refuse_non_finite(batch, finite)
        return scores.unflatten(0, (-1, n_spans))

    total = torch.zeros(n_spans, net.n_senders, net.n_receivers, dtype=net.dtype, device=net.device)
    each = np.zeros((count * per_pair, len(graph)), dtype=np.float32)
    per_token = token_bytes(graph, experiment.config, steps=len(path))
    for indices, scores in experiment.batches("Attributing", work, per_token):
        total += scores.sum(0)
        if per_pair:
            each[indices] = [graph.collect(table) for table in scores.cpu().numpy()]
    ranking = Ranking.by_magnitude(graph, graph.collect((total / count).cpu().numpy()))
    nodes = dict(zip(graph.senders, graph.table(ranking.scores).sum(axis=(0, 2)).tolist(), strict=True))
    return replace(ranking, node_scores=nodes, pair_scores=each if per_pair else None)
