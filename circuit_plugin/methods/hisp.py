"""Head importance scores for pruning (Michel et al., arXiv 1905.10650), as the ACDC paper uses them.

A gate's score is the sum over pairs of |(clean - ablated value) · gradient of the metric|, divided by the
L2 norm of its layer's scores.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from ..engine.batch import Batch
from ..engine.gates import gated
from .attribution import methods_for_kl, refuse_kl
from .job import Job
from .nodes import induced_ranking, refuse_positions

if TYPE_CHECKING:
    from collections.abc import Iterator

    from ..graph import Ranking
    from ..runner.worker import State, Worker
    from .options import HispOptions


def hisp(job: Job, options: HispOptions) -> Ranking:
    refuse_kl("hisp", job.experiment.metric, methods_for_kl(job.experiment))
    refuse_positions("hisp", job.experiment.graph)
    by_layer = job.experiment.run("Scoring gates", _score, {}, sums=["total"])["total"].reshape(
        job.experiment.graph.n_layers, -1
    )
    norms = np.linalg.norm(by_layer, axis=1, keepdims=True)
    return induced_ranking(job, (by_layer / np.where(norms > 0, norms, 1)).reshape(-1))


def _score(worker: Worker, state: State) -> Iterator[None]:
    worker.need_gradients()
    net, graph, metric = worker.net, worker.graph, worker.metric

    def work(batch: Batch) -> Tensor:
        gates = torch.ones(batch.size, graph.shape[2] - 1, dtype=net.dtype, device=net.device)
        with torch.enable_grad():
            residual = gated(
                net, batch, worker.ablated(batch), gates.requires_grad_()[:, torch.from_numpy(graph.receiver_of[:-1])]
            )
            vocabulary = batch.vocabulary([metric])
            logits = net.logits(residual, vocabulary)
            (gradient,) = torch.autograd.grad(batch.score(metric, logits, logits.detach(), vocabulary).sum(), gates)
        worker.refuse_non_finite(batch, gradient.isfinite().all(1))
        return gradient.abs().sum(0)

    for _, scores in worker.batches(state, work):
        state["total"] = state.get("total", 0) + scores.cpu().numpy()
        yield None
