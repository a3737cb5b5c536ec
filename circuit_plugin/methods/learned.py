"""The default method: one run learns an order of edges that is good at every size near the one asked for.

It joins an EAP-IG prior with the budgeted mask of Matryoshka attribution (arXiv 2609.25518). Each step
draws a budget k and runs the model under the mask sigmoid((θ + noise - t) / τ), with t set so that the
mask sums to k.
"""

from __future__ import annotations

import math
import os
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
import torch
from scipy.optimize import brentq
from torch import Tensor

from .job import Job, positive
from .prior import prior
from .training import EdgeMasks, Prepared, divergence, logistic_noise, train

if TYPE_CHECKING:
    from ..graph import Ranking
    from ..tasks.task import Task

H = dict(pp=32, ps=3, steps=400, pairs=4, cand=12, lo=0.25, hi=4.5, tau=0.5, noise=0.0, lr=0.2, w=0.1, init=0.5, floor=0.03, b1=0.9, b2=.99, hard=0.0, eps=1e-8, tau1=0.5, shared=0)


def learned(
    job: Job, *, edges: int | None = None, effort: float = 1.0, unrelated: Sequence[Task] | None = None
) -> Ranking:
    graph, size = job.experiment.graph, job.size(edges)
    steps = math.ceil(H["steps"] * positive("effort", effort))
    start = prior(job, H["pp"], H["ps"])
    support = np.zeros(len(graph), dtype=bool)
    support[start.order[: int(H["cand"] * size)]] = True
    masks = EdgeMasks(job, support, H["pairs"], unrelated)
    pairs, metric = masks.pairs, job.experiment.metric
    theta = torch.tensor(H["init"] * np.log(start.scores[support] + 1e-12), dtype=torch.float64, requires_grad=True)
    optimizer = torch.optim.Adam([theta], betas=(H["b1"], H["b2"]), eps=H["eps"])

    def loss(prepared: Prepared, logits: Tensor) -> Tensor:
        values = divergence(prepared, logits) / pairs.empty_kl
        if pairs.has_behaviour:
            miss = (prepared.batch.score(metric, logits, prepared.model_logits) - prepared.model_metric) / pairs.gap
            values = values + H["w"] * miss.square()
        return values

    def step(number: int, generator: torch.Generator) -> None:
        optimizer.param_groups[0]["lr"] = H["lr"] * min(1, 2 * (1 - number / steps))
        share = (number * 0.6180339887) % 1
        budget = min(size * H["lo"] * (H["hi"] / H["lo"]) ** share, len(theta) - 0.5)
        tau = H["tau"] + (H["tau1"] - H["tau"]) * number / steps
        noisy = theta.detach() + H["noise"] * logistic_noise(theta, generator)
        mask = budgeted(noisy / tau, budget)
        used = mask
        if H["hard"]:
            used = ((mask - 0.5) * (1 + H["hard"]) + 0.5).clamp(0, 1)
        gradient, value = masks.backward(number, used, loss)
        slope = mask * (1 - mask)
        theta.grad = slope * (gradient - gradient @ slope / slope.sum()) / (value + H["floor"])

    train(job, "Learning masks", optimizer, range(steps), step)
    scores = np.zeros(len(graph), dtype=np.float32)
    scores[support] = (theta.detach() - theta.detach().min()).numpy()
    ranking = job.ranking(scores, [support, scores], "learned score", start)
    return replace(ranking, circuit=ranking.top(size))


def budgeted(logits: Tensor, budget: float) -> Tensor:
    """sigmoid(logits - t), with the t that makes it sum to `budget`."""
    low, high = float(logits.min()) - 40, float(logits.max()) + 40
    return torch.sigmoid(logits - brentq(lambda t: float(torch.sigmoid(logits - t).sum()) - budget, low, high))
