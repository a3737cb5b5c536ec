"""The default method: one run learns an order of edges that is good at every size near the one asked for.

It joins an EAP-IG prior with the budgeted mask of Matryoshka attribution (arXiv 2609.25518). Each step
draws a budget k and runs the model under the mask sigmoid((θ + noise - t) / τ), with t set so that the
mask sums to k.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
import torch
from scipy.optimize import brentq
from torch import Tensor

from .job import Job, positive
from .prior import prior
from .training import EdgeMasks, Prepared, divergence, train

if TYPE_CHECKING:
    from ..graph import Ranking
    from ..tasks.task import Task

H = dict(
    pp=64,
    ps=3,
    steps=400,
    pairs=4,
    cand=20,
    lo=0.3,
    hi=5.5,
    tau=0.5,
    lr=0.08,
    w=0.6,
    init=0.5,
    floor=0.1,
    b1=0.5,
    b2=0.97,
    hard=1,
    hard1=4,
    act=3,
    add=100,
    eps=1e-8,
    tau1=0.35,
    cap=0.5,
    wd=0.0,
    nlr=0.0,
)


def learned(
    job: Job, *, edges: int | None = None, effort: float = 1.0, unrelated: Sequence[Task] | None = None
) -> Ranking:
    graph, size = job.experiment.graph, job.size(edges)
    steps = math.ceil(H["steps"] * positive("effort", effort))
    start = prior(job, H["pp"], H["ps"])
    support = np.zeros(len(graph), dtype=bool)
    support[start.order[: int(H["cand"] * size)]] = True
    masks = EdgeMasks(job, H["pairs"], unrelated)
    pairs, metric = masks.pairs, job.experiment.metric
    theta = torch.tensor(H["init"] * np.log(start.scores[support] + 1e-12), dtype=torch.float64, requires_grad=True)
    base = theta.detach()
    _, u, v = map(torch.from_numpy, graph.ends(np.flatnonzero(support)))
    own, a, b = (torch.zeros(n, dtype=torch.float64, requires_grad=True) for n in (len(base), *graph.shape[1:]))
    optimizer = torch.optim.AdamW(
        [{"params": [own], "weight_decay": H["wd"]}, {"params": [a, b], "weight_decay": 0.0}],
        betas=(H["b1"], H["b2"]),
        eps=H["eps"],
    )

    candidates = np.flatnonzero(support)
    now, ema = {}, [0.0] * 4

    def loss(prepared: Prepared, logits: Tensor) -> Tensor:
        values = divergence(prepared, logits) / pairs.empty_kl
        if pairs.has_behaviour:
            miss = (prepared.batch.score(metric, logits, prepared.model_logits) - prepared.model_metric) / pairs.gap
            b = now["bin"]
            ema[b] += 0.25 * (float(miss.detach().mean()) - ema[b])
            values = values + H["w"] * 2 * max(-H["cap"], min(H["cap"], ema[b])) * (miss - miss.detach()) * (
                values.detach().mean() + H["floor"]
            )
        return values

    def step(number: int, generator: torch.Generator) -> None:
        optimizer.param_groups[0]["lr"] = H["lr"] * min(1, 2 * (1 - number / steps))
        optimizer.param_groups[1]["lr"] = H["nlr"] * min(1, 2 * (1 - number / steps))
        theta = base + own + a[u] + b[v]
        share = (number * 0.6180339887) % 1
        now["bin"] = int(share * 4)
        budget = min(size * H["lo"] * (H["hi"] / H["lo"]) ** share, len(theta) - 0.5)
        tau = H["tau"] + (H["tau1"] - H["tau"]) * number / steps
        count = min(len(theta), int(H["act"] * budget + H["add"]))
        active = theta.detach().topk(count).indices.sort().values
        on = np.zeros(len(graph), dtype=bool)
        on[candidates[active]] = True
        masks.restrict(on)
        mask = budgeted(theta.detach()[active] / tau, min(budget, count - 0.5))
        hard = H["hard"] + (H["hard1"] - H["hard"]) * number / steps
        gradient, value = masks.backward(number, ((mask - 0.5) * (1 + hard) + 0.5).clamp(0, 1), loss)
        slope = mask * (1 - mask)
        g = torch.zeros_like(theta)
        g[active] = slope * (gradient - gradient @ slope / slope.sum()) / (value + H["floor"])
        theta.backward(g)

    train(job, "Learning masks", optimizer, range(steps), step)
    theta = base + own + a[u] + b[v]
    scores = np.zeros(len(graph), dtype=np.float32)
    scores[support] = (theta.detach() - theta.detach().min()).numpy()
    ranking = job.ranking(scores, [support, scores], "learned score", start)
    return replace(ranking, circuit=ranking.top(size))


def budgeted(logits: Tensor, budget: float) -> Tensor:
    """sigmoid(logits - t), with the t that makes it sum to `budget`."""
    low, high = float(logits.min()) - 40, float(logits.max()) + 40
    return torch.sigmoid(logits - brentq(lambda t: float(torch.sigmoid(logits - t).sum()) - budget, low, high))
