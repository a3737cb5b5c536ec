"""What the mask-learning methods share: a stream of small batches, the loss, and a loop that can resume.

All of it is work for a `Worker`, and travels to servers.
"""

from __future__ import annotations

import math
import random
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from ..engine.patch import patch
from ..engine.plan import SoftEdges
from ..errors import InputError
from ..tasks.metrics import KL

if TYPE_CHECKING:
    from collections.abc import Callable, Iterator

    from jaxtyping import Float, Int

    from ..runner.worker import State, Worker
    from ..tasks.example import Example

    type Forward = Callable[[Prepared], Float[Tensor, "answer d_model"]]
    type Loss = Callable[[Prepared, Tensor], Float[Tensor, "figure pair"]]
    """From logits: each pair's loss, and below it any other figures whose means are wanted."""

FIGURES = 3
"""The most that a loss gives for each pair."""
KEPT_SHARE = 0.3
"""Of the memory, for prepared groups."""
VECTORS_PER_SENDER, VECTORS_PER_RECEIVER = 2, 1.5
"""What each that is live adds to a token's memory: its Δ and that's gradient; its input, before and inside its norm."""


class Prepared:
    """A batch with what no mask changes."""

    def __init__(self, worker: Worker, examples: list[Example]) -> None:
        self.batch = batch = worker.batch(examples)
        with torch.no_grad():
            self.ablated = run = worker.ablated(batch)
            finals = [x.to(worker.net.device) for x in (worker.clean_residual(batch, run), run.inputs[-1])]
            model, empty = worker.net.logits(torch.cat(finals)).chunk(2)
            self.model_logits = model.clone()
            self.model_metric, self.empty_metric = (batch.score(worker.metric, each, model) for each in (model, empty))
        held = {id(x): x.nbytes for x in (*run.heads, *run.mlps, *run.qkv, *run.inputs, self.model_logits)}
        self.nbytes = sum(held.values())


class Pairs:
    """A task's pairs in fixed random groups. Groups are prepared when first used, and kept while there is room."""

    def __init__(self, worker: Worker, size: int, seed: int) -> None:
        worker.need_gradients()
        self.worker, self.seed = worker, seed
        examples = random.Random(seed).sample(worker.examples, len(worker.examples))
        self.groups = [examples[start : start + size] for start in range(0, len(examples), size)]
        self.kept: dict[tuple[int, ...], Prepared] = {}
        self.batcher = worker.batcher()
        self.room = min(self.batcher.budget, KEPT_SHARE * self.batcher.limit)
        self.batcher.budget = self.batcher.limit = self.batcher.limit - self.room

    def backward(
        self, step: int, leaf: Tensor, forward: Forward, loss: Loss, like: Tensor
    ) -> tuple[Tensor, list[float]]:
        """For this step's group: the mean loss's gradient at `leaf`, made `like` this, and the figures' means."""
        epoch, index = divmod(step, len(self.groups))
        # A rotation changes the order each epoch, without a shuffle of a list that may be long.
        shift = random.Random(f"{self.seed} {epoch}").randrange(len(self.groups))
        group, worker = self.groups[(index + shift) % len(self.groups)], self.worker

        def work(examples: list[Example], check: bool = False) -> Tensor:
            prepared = self._prepare(examples)
            with torch.enable_grad():
                values = loss(prepared, worker.net.logits(forward(prepared)))
                (gradient,) = torch.autograd.grad(values[0].sum(), leaf)
            values = values.detach() + 0 * (prepared.model_metric + prepared.empty_metric)  # Passes on an overflow.
            if check:
                worker.refuse_non_finite(prepared.batch, values.isfinite().all(0))
            return torch.cat([gradient.flatten(), torch.nn.functional.pad(values.sum(1), (0, FIGURES - len(values)))])

        # All comes to the host at once, so that a step waits for the device only here.
        total = leaf.new_zeros(leaf.numel() + FIGURES)
        for _, part in self.batcher.map(list(worker.own(group)), work, release=self._release):
            total += part
        total = (total if worker.team is None else worker.team.add_up(total)).to(like.device).to(like.dtype) / len(
            group
        )
        if not all(map(math.isfinite, means := total[-FIGURES:].tolist())):
            list(self.batcher.map(group, partial(work, check=True)))
        return total[:-FIGURES].view(leaf.shape), means

    def _release(self) -> None:
        self.kept.clear()
        self.room = 0

    def _prepare(self, examples: list[Example]) -> Prepared:
        key = tuple(map(id, examples))
        if key in self.kept:
            return self.kept[key]
        prepared = Prepared(self.worker, examples)
        if prepared.nbytes <= self.room:
            self.kept[key], self.room = prepared, self.room - prepared.nbytes
        return prepared


def divergence(prepared: Prepared, logits: Tensor) -> Float[Tensor, "1 pair"]:
    return prepared.batch.score(KL, logits, prepared.model_logits)[None]


class EdgeMasks:
    """Runs the task under soft masks on edges, and the worker's other tasks in turn.

    Each of those costs its `penalty` times the square of what the masks recover of its metric.
    """

    def __init__(self, worker: Worker, size: int, seed: int, penalties: list[float]) -> None:
        self.net, self.graph, self.penalties = worker.net, worker.graph, penalties
        self.pairs, *self.others = (Pairs(each, size, seed) for each in (worker, *worker.others))

    def restrict(self, edges: Int[np.ndarray, "n"]) -> None:
        """From now on, masks have one value for each of these edges. All others are off."""
        finest, every = self.graph.expand(edges), (self.pairs, *self.others)
        kinds = {pairs.worker.real for pairs in every}
        self.edges = {real: SoftEdges(self.net, *finest, self.graph.shape[0], real) for real in kinds}
        for pairs in every:
            plan = self.edges[pairs.worker.real].plan
            vectors = VECTORS_PER_SENDER * plan.n_senders + VECTORS_PER_RECEIVER * plan.n_receivers
            pairs.batcher.per_token = pairs.worker.setup["per_token"] + int(4 * self.net.d_model * vectors)

    def backward(self, step: int, mask: Tensor, loss: Loss) -> tuple[Tensor, list[float]]:
        """The gradient of the loss with respect to `mask`, and the means of the loss and the other figures."""
        leaf = mask.detach().to(self.net.dtype).to(self.net.device).requires_grad_()

        def forward(prepared: Prepared) -> Tensor:
            is_on = (mask != 0).cpu().numpy() if prepared.batch.is_ragged else None
            return patch(
                self.net, prepared.batch, prepared.ablated, self.edges[prepared.ablated.real].mask(leaf, is_on)
            )

        gradient, means = self.pairs.backward(step, leaf, forward, loss, mask)
        if self.others:
            turn, which = divmod(step, len(self.others))
            other = self.others[which]

            def recovered(prepared: Prepared, logits: Tensor) -> Tensor:
                values = prepared.batch.score(other.worker.metric, logits, prepared.model_logits)
                return self.penalties[which] * (values - prepared.empty_metric).square()[None]

            more, (penalty, *_) = other.backward(turn, leaf, forward, recovered, mask)
            gradient, means[0] = gradient + more, means[0] + penalty
        return gradient, means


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
            weights[int(index)].data = torch.tensor(value, device=weights[int(index)].device)
        elif name:
            weight = weights[int(index)]  # torch counts an optimizer's steps on the host.
            optimizer.state[weight][name] = torch.tensor(value, device="cpu" if name == "step" else weight.device)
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
    noise = torch.logit(torch.rand(log_alpha.shape, generator=generator).to(log_alpha.device), eps=1e-6)
    return (1.2 * torch.sigmoid((log_alpha + noise) * 1.5) - 0.1).clamp(0, 1)
