"""What the attribution methods share: Δ · gradient, averaged over a path and over pairs."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from ..engine.attribute import attribute
from ..engine.batch import Batch
from ..engine.rules import PLAIN, Rules
from ..errors import InputError
from ..graph import Ranking
from ..runner.memory import token_bytes
from ..tasks.metrics import KL

if TYPE_CHECKING:
    from collections.abc import Iterator

    from ..runner.experiment import Experiment
    from ..runner.worker import State, Worker
    from ..tasks.metrics import Metric

MAX_PAIR_SCORES = 500_000_000


def refuse_kl(method: str, metric: Metric, instead: str | None) -> None:
    """`instead` names the methods that would work with the same task."""
    if metric is KL:
        remedy = f"Use {instead}, or give the task answers." if instead else "Give the task answers."
        raise InputError(f"{method} cannot use KL, whose gradient is zero on the clean run. {remedy}")


def methods_for_kl(experiment: Experiment) -> str:
    return "learned or eap-ig" if experiment.ablation == "corrupted" else "learned"


def midpoints(experiment: Experiment, steps: int = 4) -> list[float]:
    """The middles of the steps from the corrupted input to the clean one or, with no such input, a single point."""
    if experiment.ablation == "corrupted":
        return [(step + 0.5) / steps for step in range(steps)]
    return [0.5 if experiment.metric is KL else 1.0]  # KL has no gradient on the clean run itself.


def attribution(
    experiment: Experiment, metric: Metric, path: list[float], per_pair: bool = False, rules: Rules = PLAIN
) -> Ranking:
    """Rank edges by their estimated effect. A node's score is the sum over the edges that leave it."""
    graph, count = experiment.graph, len(experiment.examples)
    if per_pair and count * len(graph) > MAX_PAIR_SCORES:
        raise InputError(
            f"{count:,} pairs by {len(graph):,} edges is over {MAX_PAIR_SCORES:,} scores. Use fewer pairs."
        )
    each = np.zeros((count * per_pair, len(graph)), dtype=np.float32)
    total = experiment.run(
        "Attributing",
        _attribute,
        {"path": path, "per_pair": per_pair, "rules": rules},
        receive=(lambda piece: each.__setitem__(*piece)) if per_pair else None,
        sums=["total"],
        metric=metric,
        per_token=token_bytes(graph, experiment.config, steps=len(path)),
    )["total"]
    ranking = Ranking.by_magnitude(graph, graph.collect(total / count))
    nodes = dict(zip(graph.senders, graph.sent(ranking.scores).tolist(), strict=True))
    return replace(ranking, node_scores=nodes, pair_scores=each if per_pair else None)


def _attribute(worker: Worker, state: State, path: list[float], per_pair: bool, rules: Rules) -> Iterator[Any]:
    """Work that adds up the finest graph's scores. With `per_pair`, it yields each batch's indices and scores."""
    worker.need_gradients()
    worker.net.fuses_attention &= not rules["soften_attention"]
    net, n_spans = worker.net, worker.graph.shape[0]

    def work(batch: Batch) -> Tensor:
        groups = np.array(batch.spans) + per_pair * n_spans * np.array(batch.places)[: batch.n_live, 0]
        n_groups = n_spans * (batch.size if per_pair else 1)
        scores, finite = attribute(net, batch, worker.stored(batch), worker.metric, path, groups, n_groups, rules)
        worker.refuse_non_finite(batch, finite)
        return scores.unflatten(0, (-1, n_spans))

    for indices, scores in worker.batches(state, work):
        total = scores.sum(0) if per_pair else scores[0]
        state["total"] = total.add_(torch.as_tensor(state["total"]).to(total)) if "total" in state else total
        yield (indices, worker.graph.collect(scores.cpu().numpy())) if per_pair else None
