"""Attribution inside a circuit: the metric's gradient at the weight of each of its edges, with all others ablated."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from ..engine.batch import Batch
from ..engine.patch import patch
from ..engine.plan import SoftEdges
from ..errors import InputError
from ..graph import Circuit
from ..runner.memory import search_bytes

if TYPE_CHECKING:
    from collections.abc import Iterator

    from ..graph import Ranking
    from ..runner.worker import State, Worker
    from .job import Job


def attribution_within(job: Job, circuit: Circuit, path: list[float], per_pair: bool) -> Ranking:
    """The gradient is averaged over runs in which all the circuit's edges have each weight of `path`."""
    if per_pair or not isinstance(circuit, Circuit):
        raise InputError("within takes a circuit, such as ranking.top(300), and gives no scores per_pair.")
    experiment, kept = job.experiment, job.candidates(circuit, 0)
    arguments, per_token = (
        {"edges": np.flatnonzero(kept), "path": path},
        search_bytes(experiment.graph, experiment.config),
    )
    scores = np.zeros(len(kept))
    if len(circuit):
        state = experiment.run("Attributing", _attribute, arguments, sums=["total"], per_token=per_token)
        scores[kept] = state["total"] / len(experiment.examples)
    return job.ranking(scores, [kept, np.abs(scores)], "absolute score")


def _attribute(worker: Worker, state: State, edges: np.ndarray, path: list[float]) -> Iterator[None]:
    worker.need_gradients()
    net, metric = worker.net, worker.metric
    soft = SoftEdges(net, *worker.graph.expand(edges), worker.graph.shape[0], worker.real)

    def work(batch: Batch) -> Tensor:
        ablated, vocabulary = worker.ablated(batch), batch.vocabulary([metric])
        model_logits = net.logits(worker.clean_residual(batch, ablated), vocabulary)
        total = torch.zeros(len(edges), dtype=net.dtype, device=net.device)
        for point in path:
            with torch.enable_grad():
                weights = torch.full_like(total, point).requires_grad_()
                final = patch(net, batch, ablated, soft.mask(weights, np.ones(len(edges), dtype=bool)))
                values = batch.score(metric, net.logits(final, vocabulary), model_logits, vocabulary)
                total += torch.autograd.grad(values.sum() * (metric.sign / len(path)), weights)[0]
            worker.refuse_non_finite(batch, values.isfinite())
        return total

    for _, total in worker.batches(state, work):
        state["total"] = state.get("total", 0) + total.cpu().numpy()
        yield None
