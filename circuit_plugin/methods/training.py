"""What the mask-learning methods share: a stream of small batches, the loss, and a loop that can resume."""

from __future__ import annotations

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from ..engine.batch import Batch
from ..engine.patch import patch
from ..engine.plan import Plan
from ..errors import InputError
from ..evaluation.result import has_behaviour
from ..plugin.experiment import task_list
from ..progress import progress
from ..tasks.metrics import KL

if TYPE_CHECKING:
    from jaxtyping import Float, Int

    from ..engine.record import Run
    from ..plugin.experiment import Experiment
    from ..tasks.encoding import Example
    from ..tasks.task import Task
    from .job import Job

    Forward = Callable[["Prepared"], Float[Tensor, "answer d_model"]]

SCALE_PAIRS = 32
"""Losses are scaled by figures from about this many pairs."""
UNRELATED_WEIGHT = 0.25
"""Recovering all of an unrelated task costs this share of the empty circuit's KL."""


@dataclass
class Prepared:
    """A batch with what no mask changes."""

    batch: Batch
    ablated: Run
    model_logits: Float[Tensor, "answer vocab"]
    model_metric: Float[Tensor, "pair"]
    empty_metric: Float[Tensor, "pair"]
    empty_kl: Float[Tensor, "pair"]

    @property
    def nbytes(self) -> int:
        run = self.ablated
        held = {id(x): x.nbytes for x in (*run.heads, *run.mlps, *run.qkv, *run.inputs, self.model_logits)}
        return sum(held.values())


class Pairs:
    """A task's pairs in fixed random groups. Groups are prepared when first used, and kept while there is room."""

    def __init__(self, experiment: Experiment, size: int, seed: int) -> None:
        self.experiment, self.seed = experiment, seed
        examples = random.Random(seed).sample(experiment.examples, len(experiment.examples))
        self.groups = [examples[start : start + size] for start in range(0, len(examples), size)]
        self.batcher = experiment.batcher()
        self.kept: dict[tuple[int, ...], Prepared] = {}
        self.room = self.batcher.budget
        experiment.means()

        rows = []
        for group in self.groups[: -(-SCALE_PAIRS // size)]:
            for _, values in self.batcher.map(group, lambda part: self._figures(self._prepare(part)), self._release):
                rows.append(values)
        model, empty, empty_kl = torch.cat(rows, 1).double().cpu().numpy()
        self.has_behaviour = has_behaviour(experiment.metric.name, model, empty)
        self.gap, self.empty_kl = float((model - empty).mean()), float(empty_kl.mean())

    def backward(self, step: int, forward: Forward, loss: Callable[[Prepared, Tensor], Tensor]) -> float:
        """Add the gradients of this step's group. `loss` maps logits to a value for each pair."""
        epoch, index = divmod(step, len(self.groups))
        # A rotation changes the order each epoch, without a shuffle of a list that may be long.
        shift = random.Random(f"{self.seed} {epoch}").randrange(len(self.groups))
        group = self.groups[(index + shift) % len(self.groups)]

        def work(examples: list[Example]) -> Tensor:
            prepared = self._prepare(examples)
            with torch.enable_grad():
                values = loss(prepared, self.experiment.net.logits(forward(prepared)))
                self.experiment.refuse_non_finite(prepared.batch, values.isfinite())
                (values.sum() / len(group)).backward()
            return values.detach().sum()

        return float(sum(total for _, total in self.batcher.map(group, work, self._release))) / len(group)

    def _release(self) -> None:
        self.kept.clear()
        self.room = 0
        self.experiment.net.buffers.clear()

    def _figures(self, prepared: Prepared) -> Tensor:
        return torch.stack([prepared.model_metric, prepared.empty_metric, prepared.empty_kl])

    def _prepare(self, examples: list[Example]) -> Prepared:
        key = tuple(map(id, examples))
        if key in self.kept:
            return self.kept[key]
        experiment, net = self.experiment, self.experiment.net
        batch = Batch(examples, net.device)
        with torch.no_grad():
            ablated = experiment.ablated(batch)
            residuals = torch.cat([experiment.clean_residual(batch, ablated), ablated.inputs[-1]])
            model, empty = net.logits(residuals).chunk(2)
            figures = [(experiment.metric, model), (experiment.metric, empty), (KL, empty)]
            prepared = Prepared(batch, ablated, model.clone(), *(batch.score(*each, model) for each in figures))
        experiment.refuse_non_finite(batch, self._figures(prepared).isfinite().all(0))
        if prepared.nbytes <= self.room:
            self.kept[key], self.room = prepared, self.room - prepared.nbytes
        return prepared


def divergence(prepared: Prepared, logits: Tensor) -> Float[Tensor, "pair"]:
    return prepared.batch.score(KL, logits, prepared.model_logits)


class EdgeMasks:
    """Runs the task, and any unrelated ones, under soft masks on edges."""

    def __init__(self, job: Job, size: int, unrelated: Sequence[Task] | None) -> None:
        experiment = job.experiment
        self.net, graph = experiment.net, experiment.graph
        self.others = [Pairs(experiment.sibling(task), size, job.seed) for task in task_list(unrelated)]
        for other in self.others:
            if not other.has_behaviour:
                raise InputError(f"The model lacks the behaviour of {other.experiment.task.name}. Leave that task out.")
        self.pairs = Pairs(experiment, size, job.seed)
        self.graph = graph

    def restrict(self, edges: Int[np.ndarray, "n"]) -> None:
        """From now on, masks have one value for each of these edges. All others are off."""
        places = np.zeros(len(self.graph), dtype=np.int64)
        places[edges] = np.arange(1, len(edges) + 1)
        numbers = self.graph.expand(places) * self.net.spec["valid"]
        self.cells = torch.from_numpy(numbers).to(self.net.device)
        kinds = {pairs.experiment.ablation == "corrupted" for pairs in (self.pairs, *self.others)}
        self.plans = {real: Plan(self.net, numbers > 0, real) for real in kinds}

    def backward(self, step: int, mask: Tensor, loss: Callable[[Prepared, Tensor], Tensor]) -> tuple[Tensor, float]:
        """The gradient of the loss with respect to `mask`, and the loss."""
        leaf = mask.detach().to(self.net.device, self.net.dtype).requires_grad_()

        def forward(prepared: Prepared) -> Tensor:
            table = torch.nn.functional.pad(leaf, (1, 0))[self.cells]
            return patch(self.net, prepared.batch, prepared.ablated, self.plans[prepared.ablated.real], table)

        total = self.pairs.backward(step, forward, loss)
        if self.others:
            turn, which = divmod(step, len(self.others))
            other = self.others[which]

            def recovered(prepared: Prepared, logits: Tensor) -> Tensor:
                values = prepared.batch.score(other.experiment.metric, logits, prepared.model_logits)
                return UNRELATED_WEIGHT * self.pairs.empty_kl * ((values - prepared.empty_metric) / other.gap).square()

            total += other.backward(turn, forward, recovered)
        assert leaf.grad is not None
        return leaf.grad.to(mask), total


def train(
    job: Job,
    label: str,
    optimizer: torch.optim.Optimizer,
    steps: int,
    step: Callable[[int, torch.Generator], None],
) -> None:
    """Call `step`, which sets the gradients, then update. Each step's randomness depends on its number alone."""
    weights = [weight for group in optimizer.param_groups for weight in group["params"]]
    start = 0

    def state(done: int) -> dict[str, np.ndarray]:
        values = {f"{index} weight": weight.detach() for index, weight in enumerate(weights)}
        values |= {f"{i} {name}": x for i, w in enumerate(weights) for name, x in optimizer.state[w].items()}
        return {"done": np.array(done), **{name: x.numpy() for name, x in values.items()}}

    if stored := job.checkpoint.load("masks"):
        start = int(stored.pop("done"))
        for key, value in stored.items():
            index, name = key.split()
            if name == "weight":
                weights[int(index)].data = torch.from_numpy(value)
            else:
                optimizer.state[weights[int(index)]][name] = torch.from_numpy(value)
    with progress(label, steps, start) as advance, torch.enable_grad():
        for number in range(start, steps):
            optimizer.zero_grad()
            seed = int(np.random.SeedSequence([job.seed, number]).generate_state(1)[0])
            step(number, torch.Generator().manual_seed(seed))
            if not all(weight.grad is None or weight.grad.isfinite().all() for weight in weights):
                raise InputError(f"The masks' gradient is not finite at step {number}. Load the model in float32.")
            optimizer.step()
            job.checkpoint.save("masks", partial(state, number + 1))
            advance(1)


def hard_concrete(log_alpha: Tensor, generator: torch.Generator) -> Tensor:
    """A draw of gates that can be exactly 0 or 1 (Louizos et al., arXiv 1712.01312), at temperature 2/3."""
    noise = torch.logit(torch.rand(log_alpha.shape, generator=generator), eps=1e-6)
    return (1.2 * torch.sigmoid((log_alpha + noise) * 1.5) - 0.1).clamp(0, 1)
