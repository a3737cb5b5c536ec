"""Head importance scores for pruning (Michel et al., arXiv 1905.10650), as the ACDC paper uses them.

A unit's score is the sum over pairs of |(clean - ablated value) · gradient of the metric|, divided by the
L2 norm of its layer's scores.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from ..engine.batch import Batch
from ..engine.units import gated
from .attribution import refuse_kl
from .job import Job
from .nodes import induced_ranking, refuse_positions

if TYPE_CHECKING:
    from ..graph import Ranking


def hisp(job: Job) -> Ranking:
    experiment = job.experiment
    net, graph, metric = experiment.net, experiment.graph, experiment.metric
    refuse_kl("hisp", metric)
    refuse_positions("hisp", graph)

    def work(batch: Batch) -> Tensor:
        gates = torch.ones(batch.size, len(graph.receivers) - 1, dtype=net.dtype, device=net.device)
        with torch.enable_grad():
            residual = gated(net, batch, experiment.ablated(batch), gates.requires_grad_()[:, graph.receiver_of[:-1]])
            vocabulary = batch.vocabulary([metric])
            logits = net.logits(residual, vocabulary)
            (gradient,) = torch.autograd.grad(batch.score(metric, logits, logits.detach(), vocabulary).sum(), gates)
        experiment.refuse_non_finite(batch, gradient.isfinite().all(1))
        return gradient.abs().sum(0)

    total = sum(scores.cpu().numpy() for _, scores in experiment.batches("Scoring units", work))
    by_layer = np.reshape(total, (graph.n_layers, -1))
    norms = np.linalg.norm(by_layer, axis=1, keepdims=True)
    return induced_ranking(job, (by_layer / np.where(norms > 0, norms, 1)).reshape(-1))
