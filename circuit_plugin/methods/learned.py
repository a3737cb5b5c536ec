"""The default method: one run learns an order of edges that is good at every size near the one asked for.

It joins an EAP-IG prior with the budgeted mask of Matryoshka attribution (arXiv 2609.25518). An edge's score is

    θ = ½ log prior + its own term + its sender's + its receiver's.

The shared terms let a whole head rise or fall at once, and overfit less than edges alone. Each step takes a
budget k, and runs the model under the mask sigmoid((θ - t) / τ), with t set so that the mask sums to k.
The loss is log KL, plus the square of the circuit's mean miss on the task's metric: KL alone chooses small
circuits that get the task backwards.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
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

STEPS, PAIRS_PER_STEP, PRIOR_PAIRS = 380, 4, 48
# As multiples of the size that is asked for.
SMALLEST, LARGEST, CANDIDATES = 0.3, 5.0, 20
SMALLEST_SHARE = 0.005
"""Budgets reach down to this share of the graph too, since the order below the smallest is not trained."""
EDGE_RATE, NODE_RATE = 0.07, 0.05
METRIC_WEIGHT = 0.5
BANDS = 4
"""Four pairs tell the mean miss poorly, so a running mean is kept for each band of budgets."""
KL_FLOOR = 0.1
"""The logarithm is of KL plus this share of the empty circuit's, which keeps its gradient bounded."""
GOLDEN = (math.sqrt(5) - 1) / 2


def learned(
    job: Job, *, edges: int | None = None, effort: float = 1.0, unrelated: Sequence[Task] | None = None
) -> Ranking:
    graph, size, metric = job.experiment.graph, job.size(edges), job.experiment.metric
    steps = math.ceil(STEPS * positive("effort", effort))
    smallest = min(SMALLEST * size, max(3, SMALLEST_SHARE * len(graph)))
    masks = EdgeMasks(job, PAIRS_PER_STEP, unrelated)
    start = prior(job, PRIOR_PAIRS, steps=3)
    candidates = np.sort(start.order[: max(CANDIDATES * size, 200)])
    _, senders, receivers = graph.ends(candidates)
    base = torch.from_numpy(0.5 * np.log(start.scores[candidates].astype(np.float64) + 1e-12))
    own, of_sender, of_receiver, misses = (
        torch.zeros(count, dtype=torch.float64) for count in (len(base), *graph.shape[1:], BANDS)
    )
    # `misses` gets no gradient. The optimizer holds it so that it is saved with a run's progress.
    groups = [{"params": [own]}, {"params": [of_sender, of_receiver, misses]}]
    optimizer = torch.optim.Adam(groups, betas=(0.5, 0.97))
    for weights in (own, of_sender, of_receiver):
        weights.requires_grad_()

    def scores() -> Tensor:
        return base + own + of_sender[senders] + of_receiver[receivers]

    def loss(prepared: Prepared, logits: Tensor, band: int) -> Tensor:
        values = divergence(prepared, logits)
        if not masks.pairs.has_behaviour:
            return values
        miss = (prepared.batch.score(metric, logits, prepared.model_logits) - prepared.model_metric) / masks.pairs.gap
        misses[band] += 0.25 * (miss.mean().item() - misses[band])
        pull = 2 * METRIC_WEIGHT * float(misses[band].clamp(-0.5, 0.5)) * (values.detach().mean() + floor)
        return values + pull * (miss - miss.detach())

    def step(number: int, _: torch.Generator) -> None:
        done, level = number / steps, number * GOLDEN % 1  # Levels cover 0 to 1 more evenly than draws would.
        for group, rate in zip(optimizer.param_groups, (EDGE_RATE, NODE_RATE), strict=True):
            group["lr"] = rate * min(1, 2 * (1 - done))
        budget, theta = smallest * (LARGEST * size / smallest) ** level, scores()
        # Edges far below the threshold stay out of this step, which keeps the run sparse.
        active = theta.topk(min(len(theta), int(3 * budget + 100))).indices.sort().values
        masks.restrict(candidates[active.numpy()])
        soft = _budgeted(theta.detach()[active] / (0.5 - 0.15 * done), min(budget, len(active) - 0.5))
        # A soft mask flatters a small circuit, so the model sees a steeper one. At large budgets it steadies.
        steepness = 1 + (3 + 7 * done) * max(0, 1 - level / 0.8)
        mask = ((soft - 0.5) * steepness + 0.5).clamp(0, 1)
        gradient, value = masks.backward(number, mask, partial(loss, band=int(level * BANDS)))
        slope = soft * (1 - soft)
        theta[active].backward(slope * (gradient - gradient @ slope / slope.sum()) / (value + floor))

    floor = max(KL_FLOOR * masks.pairs.empty_kl, 1e-12)
    train(job, "Learning masks", optimizer, steps, step)
    learnt, final = np.zeros(len(graph)), scores().detach().numpy()
    learnt[candidates] = final - final.min() + 1
    ranking = job.ranking(learnt, [learnt], "learned score", start)
    return replace(ranking, circuit=ranking.top(size))


def _budgeted(logits: Tensor, budget: float) -> Tensor:
    """sigmoid(logits - t), with the t that makes it sum to `budget`."""
    low, high = float(logits.min()) - 40, float(logits.max()) + 40
    return torch.sigmoid(logits - brentq(lambda t: float(torch.sigmoid(logits - t).sum()) - budget, low, high))
