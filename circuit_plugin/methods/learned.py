"""The default method: one run learns an order of edges that is good at every size near the one asked for.

It joins an EAP-IG prior with the budgeted mask of Matryoshka attribution (arXiv 2609.25518). An edge's score is

    θ = 0.4 log prior + its own term + its sender's + its receiver's.

The shared terms let a whole head rise or fall at once, and overfit less than edges alone. Each step takes a
budget k, and runs the model under the mask sigmoid((θ - t) / τ), with t set so that the mask sums to k.
The loss is log KL, plus the square of the circuit's mean miss on the task's metric: KL alone chooses small
circuits that get the task backwards. recipe.py has the constants.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import asdict, replace
from functools import partial
from types import SimpleNamespace
from typing import TYPE_CHECKING, cast

import numpy as np
import torch
from torch import Tensor

from ..evaluation.evaluate import measure
from ..graph import Circuit
from ..graph.provenance import Provenance
from ..tasks.metrics import KL
from .prior import prior
from .recipe import RECIPE
from .scales import empty_circuit, unrelated_tasks
from .training import EdgeMasks, Prepared, divergence, train

if TYPE_CHECKING:
    from ..evaluation.result import Result
    from ..graph import Ranking
    from ..runner.experiment import Experiment
    from ..runner.worker import State, Worker
    from .job import Job
    from .options import LearnedOptions
    from .recipe import Recipe

ACCELERATOR_TOKENS, ACCELERATOR_PAIRS = 512, (8, 32)
GOLDEN = (math.sqrt(5) - 1) / 2
"""Steps of this size cover 0 to 1 more evenly than draws would."""


def learned(job: Job, options: LearnedOptions) -> Ranking:
    experiment, graph, size = job.experiment, job.experiment.graph, job.size(options["edges"])
    recipe = replace(RECIPE, pairs_per_step=options["pairs_per_step"] or _pairs_per_step(experiment))
    steps = math.ceil(recipe.steps * options["effort"])
    others, penalties = unrelated_tasks(job, options["unrelated"])
    empty, start = empty_circuit(experiment, job.seed), prior(job, recipe.prior_pairs, recipe.prior_steps)
    by_prior = start.order[: max(recipe.candidates_per_edge * size, recipe.least_candidates)]
    candidates = np.sort(by_prior)
    shares = start.scores[candidates].astype(np.float64) + recipe.prior_floor / len(candidates)
    share_of_graph = max(recipe.smallest_share_edges, recipe.smallest_share * len(graph))
    arguments = {
        "constants": asdict(recipe),
        "candidates": candidates,
        "base": recipe.prior_weight * np.log(shares),
        "budgets": (min(recipe.smallest_budget * size, share_of_graph), recipe.largest_budget * size),
        "gap": None if empty.faithfulness is None else empty.model_metric - empty.empty_metric,
        "floor": max(recipe.kl_floor * empty.empty_kl, 1e-12),
        "penalties": penalties,
        "steps": steps,
        "seed": job.seed,
    }
    drafts = experiment.run("Learning masks", _learn, arguments, total=steps, others=others, in_step=True)["drafts"]
    drafts = (drafts - drafts.min(1, keepdims=True) + 1)[:, np.searchsorted(candidates, by_prior)]
    orders, found_by = by_prior[np.argsort(-drafts, kind="stable")], Provenance(ablation=experiment.ablation)
    circuits = [Circuit(graph, order, None, found_by).top_or_empty(size) for order in orders]
    # With unrelated tasks, KL alone cannot judge drafts.
    best = circuits[-1] if others else _best_circuit(job, circuits, recipe)
    # The best draft's edges go first, in the last draft's order.
    learnt = np.zeros(len(graph))
    learnt[by_prior] = drafts[-1] + np.isin(by_prior, best.indices) * drafts[-1].max()
    ranking = job.ranking(learnt, [learnt], "learned score", start)
    return replace(ranking, circuit=ranking.top_or_empty(size)).with_provenance({"recipe": asdict(recipe)})


def _pairs_per_step(experiment: Experiment) -> int:
    """An accelerator takes hardly longer over a few hundred tokens than over a few."""
    if experiment.model.remote or experiment.host.net.device.type == "cpu":
        return RECIPE.pairs_per_step
    tokens = np.mean([len(example["clean"]) for example in experiment.examples])
    return int(np.clip(ACCELERATOR_TOKENS // tokens, *ACCELERATOR_PAIRS))


def _best_circuit(job: Job, circuits: list[Circuit], recipe: Recipe) -> Circuit:
    """One edge on either side of the cut can matter much, and masks only estimate that. So drafts are really run."""

    def loss(result: Result) -> float:
        miss = 0 if result.faithfulness is None else result.faithfulness - 1
        return math.log(result.kl + recipe.kl_floor * result.empty_kl + 1e-12) + recipe.metric_weight * miss**2

    return min(measure(job.experiment.sample(recipe.draft_pairs, job.seed + 1), circuits[::-1]), key=loss).circuit


def _learn(
    worker: Worker,
    state: State,
    constants: dict[str, float],
    candidates: np.ndarray,
    base: np.ndarray,
    budgets: tuple[float, float],
    gap: float | None,
    floor: float,
    penalties: list[float],
    steps: int,
    seed: int,
) -> Iterator[None]:
    """Work that leaves the candidates' scores at several moments in `state["drafts"]`.

    `gap` is the model's metric less the empty circuit's, or None if the model lacks the behaviour.
    """
    recipe = cast("Recipe", SimpleNamespace(**constants))  # A dataclass cannot travel.
    masks = EdgeMasks(worker, recipe.pairs_per_step, seed, penalties)
    _, senders, receivers = worker.graph.ends(candidates)
    own, of_sender, of_receiver = (
        torch.zeros(count, dtype=torch.float64, requires_grad=True) for count in (len(base), *worker.graph.shape[1:])
    )
    decays = recipe.first_moment_decay, recipe.second_moment_decay
    optimizer = torch.optim.Adam([{"params": [own]}, {"params": [of_sender, of_receiver]}], betas=decays)
    running = state.setdefault("running", np.zeros((recipe.bands, 2)))  # Each band's mean miss and mean KL.

    def scores() -> Tensor:
        return torch.tensor(base) + own + of_sender[senders] + of_receiver[receivers]

    def loss(prepared: Prepared, logits: Tensor, pull: float) -> Tensor:
        """With each pair's miss and KL. The miss adds only its gradient, times `pull`."""
        warm = prepared.batch.score(KL, logits / recipe.temperature, prepared.model_logits / recipe.temperature)
        (values,) = (divergence(prepared, logits) + recipe.temperature**2 * warm) / 2
        if gap is None:
            return values[None]
        miss = (prepared.batch.score(worker.metric, logits, prepared.model_logits) - prepared.model_metric) / gap
        return torch.stack([values + pull * (miss - miss.detach()), miss, values])

    def step(number: int, _: torch.Generator) -> None:
        done, level = number / steps, (recipe.first_level + number * GOLDEN) % 1
        for group, rate in zip(optimizer.param_groups, (recipe.edge_rate, recipe.node_rate), strict=True):
            group["lr"] = rate * min(1, (1 - done) / recipe.rate_falls_over)
        budget, theta = budgets[0] * (budgets[1] / budgets[0]) ** level, scores()
        n_active = min(len(theta), int(recipe.active_per_budget * budget + recipe.active_extra))
        active = theta.topk(n_active).indices.sort().values
        masks.restrict(candidates[active.numpy()])

        softness = recipe.first_softness - recipe.softness_fall * done
        soft = _budgeted(theta.detach()[active] / softness, min(budget, n_active - 0.5))
        steepening = recipe.first_steepening + recipe.steepening_rise * done
        steepness = 1 + steepening * max(0, 1 - level / recipe.steepening_ends)
        mask = ((soft - 0.5) * steepness + 0.5).clamp(0, 1)

        band = running[int(level * recipe.bands)]
        mean_miss, mean_kl = band[0].clip(-recipe.largest_miss, recipe.largest_miss), band[1]
        pull = 2 * recipe.metric_weight * float(mean_miss * (mean_kl + floor))
        gradient, (value, *seen) = masks.backward(number, mask, partial(loss, pull=pull))
        band += max(recipe.least_band_update, recipe.bands / (number + recipe.bands)) * (seen - band)

        gradient = gradient - recipe.caution * level**2 * gradient.abs()
        # The threshold moves to keep the budget, so only what sets an edge apart from the others counts.
        slope = soft * (1 - soft)
        relative = gradient - gradient @ slope / slope.sum()
        theta[active].backward(slope * relative / (value + floor))

    state.setdefault("drafts", np.tile(base, (recipe.drafts, 1)))
    for _ in train(worker, state, optimizer, steps, seed, step):
        left = (steps - int(state["steps"])) / steps
        first_open = max(0, recipe.drafts - 1 - math.ceil(left / recipe.draft_spacing))
        state["drafts"][first_open:] = scores().detach().numpy()
        yield None


def _budgeted(logits: Tensor, budget: float) -> Tensor:
    """sigmoid(logits - t), with the t that makes it sum to `budget`. By bisection, as servers may lack scipy."""
    low, high = float(logits.min()) - 40, float(logits.max()) + 40
    while high - low > 1e-10:
        middle = (low + high) / 2
        low, high = (middle, high) if torch.sigmoid(logits - middle).sum() > budget else (low, middle)
    return torch.sigmoid(logits - low)
