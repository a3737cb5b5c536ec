"""The default method: one run learns an order of edges that is good at every size near the one asked for.

It joins an EAP-IG prior with the budgeted mask of Matryoshka attribution (arXiv 2609.25518). An edge's score is

    θ = 0.4 log prior + its own term + its sender's + its receiver's.

The shared terms let a whole head rise or fall at once, and overfit less than edges alone. Each step takes a
budget k, and runs the model under the mask sigmoid((θ - t) / τ), with t set so that the mask sums to k.
The loss is log KL, plus the square of the circuit's mean miss on the task's metric: KL alone chooses small
circuits that get the task backwards.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from ..errors import positive
from ..evaluation.evaluate import measure
from ..tasks.metrics import KL
from .prior import prior
from .scales import empty_circuit, unrelated_tasks
from .training import EdgeMasks, Prepared, divergence, train

if TYPE_CHECKING:
    from ..engine.bench import Bench, State
    from ..evaluation.result import Result
    from ..graph import Circuit, Ranking
    from ..tasks.task import Task
    from .job import Job

STEPS, PAIRS_PER_STEP, PRIOR_PAIRS, PRIOR_WEIGHT = 340, 4, 128, 0.4
PRIOR_FLOOR = 0.03
"""This share of the prior is spread evenly. Otherwise rounding would decide among edges that it scores near zero."""
# As multiples of the size that is asked for.
SMALLEST, LARGEST, CANDIDATES = 0.3, 5.0, 20
SMALLEST_SHARE = 0.005
"""Budgets reach down to this share of the graph too, since the order below the smallest is not trained."""
EDGE_RATE, NODE_RATE = 0.07, 0.05
METRIC_WEIGHT = 0.35
BANDS = 8
"""Four pairs tell the mean miss poorly, so a running mean is kept for each band of budgets."""
KL_FLOOR = 0.03
"""The logarithm is of KL plus this share of the empty circuit's, which keeps its gradient bounded."""
TEMPERATURE = 2.0
"""Half of the KL is taken at this temperature, where each pair tells of more than its likeliest tokens."""
CAUTION = 0.6
"""Leaving out edges whose effects cancel fits the training pairs and no others. So at large budgets an edge is
also credited with this share of its gradient's size, whatever its sign."""
DRAFTS, DRAFT_SPACING, DRAFT_PAIRS = 6, 0.05, 64
"""The scores are kept at this many moments, this share of the run apart, up to its end."""
GOLDEN = (math.sqrt(5) - 1) / 2


def learned(
    job: Job, *, edges: int | None = None, effort: float = 1.0, unrelated: Sequence[Task] | None = None
) -> Ranking:
    experiment, graph, size = job.experiment, job.experiment.graph, job.size(edges)
    steps = math.ceil(STEPS * positive("effort", effort))
    others, penalties = unrelated_tasks(job, unrelated)
    empty, start = empty_circuit(experiment, job.seed), prior(job, PRIOR_PAIRS, steps=2)
    candidates = np.sort(start.order[: max(CANDIDATES * size, 200)])
    arguments = {
        "candidates": candidates,
        "base": PRIOR_WEIGHT * np.log(start.scores[candidates].astype(np.float64) + PRIOR_FLOOR / len(candidates)),
        "budgets": (min(SMALLEST * size, max(3, SMALLEST_SHARE * len(graph))), LARGEST * size),
        "gap": None if empty.faithfulness is None else empty.model_metric - empty.empty_metric,
        "floor": max(KL_FLOOR * empty.empty_kl, 1e-12),
        "penalties": penalties,
        "steps": steps,
        "seed": job.seed,
    }
    drafts = experiment.run("Learning masks", _learn, arguments, total=steps, others=others)["drafts"]
    scores = np.zeros((len(drafts), len(graph)))
    scores[:, candidates] = drafts - drafts.min(1, keepdims=True) + 1
    # The best draft's edges go first, in the last draft's order. With unrelated tasks, KL alone cannot judge drafts.
    circuits = [job.ranking(each, [each], "", start).top_or_empty(size) for each in scores]
    learnt = scores[-1] + (circuits[-1] if others else _best_circuit(job, circuits)).kept * scores[-1].max()
    ranking = job.ranking(learnt, [learnt], "learned score", start)
    return replace(ranking, circuit=ranking.top_or_empty(size))


def _best_circuit(job: Job, circuits: list[Circuit]) -> Circuit:
    """One edge on either side of the cut can matter much, and masks only estimate that. So drafts are really run."""

    def loss(result: Result) -> float:
        miss = 0 if result.faithfulness is None else result.faithfulness - 1
        return math.log(result.kl + KL_FLOOR * result.empty_kl + 1e-12) + METRIC_WEIGHT * miss**2

    return min(measure(job.experiment.sample(DRAFT_PAIRS, job.seed + 1), circuits[::-1]), key=loss).circuit


def _learn(
    bench: Bench,
    state: State,
    candidates: np.ndarray,
    base: np.ndarray,
    budgets: tuple[float, float],
    gap: float | None,
    floor: float,
    penalties: list[float],
    steps: int,
    seed: int,
) -> Iterator[None]:
    masks, (_, senders, receivers) = EdgeMasks(bench, PAIRS_PER_STEP, seed, penalties), bench.graph.ends(candidates)
    own, of_sender, of_receiver = (
        torch.zeros(count, dtype=torch.float64, requires_grad=True) for count in (len(base), *bench.graph.shape[1:])
    )
    optimizer = torch.optim.Adam([{"params": [own]}, {"params": [of_sender, of_receiver]}], betas=(0.5, 0.97))
    running = state.setdefault("running", np.zeros((BANDS, 2)))  # Each band's mean miss and mean KL.

    def scores() -> Tensor:
        return torch.tensor(base) + own + of_sender[senders] + of_receiver[receivers]

    def loss(prepared: Prepared, logits: Tensor, pull: float, seen: dict[int, list[float]]) -> Tensor:
        warm = prepared.batch.score(KL, logits / TEMPERATURE, prepared.model_logits / TEMPERATURE)
        values = (divergence(prepared, logits) + TEMPERATURE**2 * warm) / 2
        if gap is None:
            return values
        miss = (prepared.batch.score(bench.metric, logits, prepared.model_logits) - prepared.model_metric) / gap
        seen.update(zip(map(id, prepared.batch.examples), torch.stack([miss, values], 1).tolist(), strict=True))
        return values + pull * (miss - miss.detach())

    def step(number: int, _: torch.Generator) -> None:
        # Levels cover 0 to 1 more evenly than draws would. The first is high: a small circuit may be dead, and Adam
        # would make a full step of its gradient, which is then only rounding.
        done, level = number / steps, (0.9 + number * GOLDEN) % 1
        for group, rate in zip(optimizer.param_groups, (EDGE_RATE, NODE_RATE), strict=True):
            group["lr"] = rate * min(1, 2 * (1 - done))
        budget, theta = budgets[0] * (budgets[1] / budgets[0]) ** level, scores()
        # Edges far below the threshold stay out of this step, which keeps the run sparse.
        active = theta.topk(min(len(theta), int(3 * budget + 100))).indices.sort().values
        masks.restrict(candidates[active.numpy()])
        soft = _budgeted(theta.detach()[active] / (0.5 - 0.15 * done), min(budget, len(active) - 0.5))
        # A soft mask flatters a small circuit, so the model sees a steeper one. At large budgets it steadies.
        steepness = 1 + (3 + 7 * done) * max(0, 1 - level / 0.8)
        mask = ((soft - 0.5) * steepness + 0.5).clamp(0, 1)
        band, seen = running[int(level * BANDS)], dict[int, list[float]]()
        pull = 2 * METRIC_WEIGHT * float(band[0].clip(-0.5, 0.5) * (band[1] + floor))
        gradient, value = masks.backward(number, mask, partial(loss, pull=pull, seen=seen))
        band += max(0.3, BANDS / (number + BANDS)) * (np.mean([*seen.values()], axis=0) - band) if seen else 0
        gradient, slope = gradient - CAUTION * level**2 * gradient.abs(), soft * (1 - soft)
        theta[active].backward(slope * (gradient - gradient @ slope / slope.sum()) / (value + floor))

    state.setdefault("drafts", np.tile(base, (DRAFTS, 1)))
    for _ in train(bench, state, optimizer, steps, seed, step):
        left = (steps - int(state["steps"])) / steps
        state["drafts"][max(0, DRAFTS - 1 - math.ceil(left / DRAFT_SPACING)) :] = scores().detach().numpy()
        yield None


def _budgeted(logits: Tensor, budget: float) -> Tensor:
    """sigmoid(logits - t), with the t that makes it sum to `budget`. By bisection, as servers may lack scipy."""
    low, high = float(logits.min()) - 40, float(logits.max()) + 40
    while high - low > 1e-10:
        middle = (low + high) / 2
        low, high = (middle, high) if torch.sigmoid(logits - middle).sum() > budget else (low, middle)
    return torch.sigmoid(logits - low)
