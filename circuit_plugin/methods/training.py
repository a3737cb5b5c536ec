"""What the mask-learning methods share: a stream of small batches, the loss, and a loop that can resume.

All of it is work for a `Worker`, and travels to servers.
"""

from __future__ import annotations

import random
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from ..engine.patch import patch
from ..engine.plan import Plan
from ..errors import InputError
from ..tasks.metrics import KL

if TYPE_CHECKING:
    from collections.abc import Callable, Iterator

    from jaxtyping import Float, Int

    from ..runner.worker import State, Worker
    from ..tasks.example import Example

    type Forward = Callable[[Prepared], Float[Tensor, "answer d_model"]]
    type Loss = Callable[[Prepared, Tensor], Float[Tensor, "pair"]]


class Prepared:
    """A batch with what no mask changes."""

    def __init__(self, worker: Worker, examples: list[Example]) -> None:
        self.batch = batch = worker.batch(examples)
        with torch.no_grad():
            self.ablated = run = worker.ablated(batch)
            model, empty = worker.net.logits(torch.cat([worker.clean_residual(batch, run), run.inputs[-1]])).chunk(2)
            self.model_logits = model.clone()
            self.model_metric, self.empty_metric = (batch.score(worker.metric, each, model) for each in (model, empty))
        worker.refuse_non_finite(batch, (self.model_metric + self.empty_metric).isfinite())
        held = {id(x): x.nbytes for x in (*run.heads, *run.mlps, *run.qkv, *run.inputs, self.model_logits)}
        self.nbytes = sum(held.values())


class Pairs:
    """A task's pairs in fixed random groups. Groups are prepared when first used, and kept while there is room."""

    def __init__(self, worker: Worker, size: int, seed: int) -> None:
        worker.need_gradients()
        self.worker, self.seed = worker, seed
        examples = random.Random(seed).sample(worker.examples, len(worker.examples))
        self.groups = [examples[start : start + size] for start in range(0, len(examples), size)]
        self.batcher = worker.batcher()
        self.kept: dict[tuple[int, ...], Prepared] = {}
        self.room = self.batcher.budget

    def backward(self, step: int, forward: Forward, loss: Loss) -> float:
        """Add the gradients of this step's group. `loss` maps logits to a value for each pair."""
        epoch, index = divmod(step, len(self.groups))
        # A rotation changes the order each epoch, without a shuffle of a list that may be long.
        shift = random.Random(f"{self.seed} {epoch}").randrange(len(self.groups))
        group = self.groups[(index + shift) % len(self.groups)]

        def work(examples: list[Example]) -> Tensor:
            prepared = self._prepare(examples)
            with torch.enable_grad():
                values = loss(prepared, self.worker.net.logits(forward(prepared)))
                self.worker.refuse_non_finite(prepared.batch, values.isfinite())
                (values.sum() / len(group)).backward()
            return values.detach().sum()

        return float(sum(total for _, total in self.batcher.map(group, work, self._release))) / len(group)

    def _release(self) -> None:
        self.kept.clear()
        self.room = 0
        self.worker.net.buffers.clear()

    def _prepare(self, examples: list[Example]) -> Prepared:
        key = tuple(map(id, examples))
        if key in self.kept:
            return self.kept[key]
        prepared = Prepared(self.worker, examples)
        if prepared.nbytes <= self.room:
            self.kept[key], self.room = prepared, self.room - prepared.nbytes
        return prepared


def divergence(prepared: Prepared, logits: Tensor) -> Float[Tensor, "pair"]:
    return prepared.batch.score(KL, logits, prepared.model_logits)


class EdgeMasks:
    """Runs the task under soft masks on edges, and the worker's other tasks in turn.

    Each of those costs its `penalty` times the square of what the masks recover of its metric.
    """

    def __init__(self, worker: Worker, size: int, seed: int, penalties: list[float]) -> None:
        self.net, self.graph, self.penalties = worker.net, worker.graph, penalties
        self.pairs, *self.others = (Pairs(each, size, seed) for each in (worker, *worker.others))

    def restrict(self, edges: Int[np.ndarray, "n"]) -> None:
        """From now on, masks have one value for each of these edges. All others are off."""
        slots = np.zeros(len(self.graph), dtype=np.int64)
        slots[edges] = np.arange(1, len(edges) + 1)
        numbers = self.graph.expand(slots) * self.net.layout["valid"]
        self.cells = torch.from_numpy(numbers).to(self.net.device)
        kinds = {pairs.worker.real for pairs in (self.pairs, *self.others)}
        self.plans = {real: Plan(self.net, numbers > 0, real) for real in kinds}

    def backward(self, step: int, mask: Tensor, loss: Loss) -> tuple[Tensor, float]:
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
                values = prepared.batch.score(other.worker.metric, logits, prepared.model_logits)
                return self.penalties[which] * (values - prepared.empty_metric).square()

            total += other.backward(turn, forward, recovered)
        assert leaf.grad is not None
        return leaf.grad.to(mask), total


def train(
    worker: Worker,
    state: State,
    optimizer: torch.optim.Optimizer,
    steps: int,
    seed: int,
    step: Callable[[int, torch.Generator], None],
) -> Iterator[None]:
    """Call `step`, which sets the gradients, then update. Each step's randomness depends on its number alone."""
    weights = [weight for group in optimizer.param_groups for weight in group["params"]]
    for key, value in state.items():
        index, _, name = key.partition(" ")
        if name == "weight":
            weights[int(index)].data = torch.tensor(value)
        elif name:
            optimizer.state[weights[int(index)]][name] = torch.tensor(value)
    for number in range(int(state.get("steps", 0)), steps):
        optimizer.zero_grad()
        with torch.enable_grad():
            step(
                number, torch.Generator().manual_seed(int(np.random.SeedSequence([seed, number]).generate_state(1)[0]))
            )
        if not all(weight.grad is None or weight.grad.isfinite().all() for weight in weights):
            raise InputError(f"The masks' gradient is not finite at step {number}. Load the model in float32.")
        optimizer.step()
        for place, weight in enumerate(weights):
            state.update({f"{place} {name}": x for name, x in {"weight": weight, **optimizer.state[weight]}.items()})
        state["steps"] = number + 1
        worker.advance(1)
        yield None


def hard_concrete(log_alpha: Tensor, generator: torch.Generator) -> Tensor:
    """A draw of gates that can be exactly 0 or 1 (Louizos et al., arXiv 1712.01312), at temperature 2/3."""
    noise = torch.logit(torch.rand(log_alpha.shape, generator=generator), eps=1e-6)
    return (1.2 * torch.sigmoid((log_alpha + noise) * 1.5) - 0.1).clamp(0, 1)
