"""What a patched run has to compute, and the weights with which its receivers read its senders.

Weights are one vector for each span, with a stretch for each receiver that is computed: a weight for each of the
plan's senders that comes before it. So a small circuit costs little, however large the graph.
"""

from __future__ import annotations

from itertools import accumulate
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from ..graph.liveness import leading, only, reached
from .choice import Choice

if TYPE_CHECKING:
    from jaxtyping import Bool, Float, Int

    from ..graph.liveness import Edges
    from .batch import Batch
    from .network import Network


class Step:
    """One layer's share of a plan. `everywhere` is false for work that only the answer rows need."""

    def __init__(self, senders: np.ndarray, receivers: np.ndarray, n_queries: int) -> None:
        self.heads, self.heads_everywhere = Choice(np.flatnonzero(senders[1, :-1])), bool(senders[0, :-1].any())
        self.mlp, self.mlp_everywhere = bool(senders[1, -1]), bool(senders[0, -1])
        self.reads_mlp, self.attends = bool(receivers[-1]), bool(self.heads)
        qkv = np.flatnonzero(receivers[:-1])
        only_at_answers = (qkv < n_queries) & (not self.heads_everywhere)
        groups = [(Choice(qkv[only_at_answers]), False), (Choice(qkv[~only_at_answers]), True)]
        self.qkv = [group for group in groups if group[0]]


class Plan:
    """Row 0 of `senders` says which the other rows need, and row 1 which the answer rows need."""

    def __init__(
        self, net: Network, senders: Bool[np.ndarray, "2 sender"], receivers: Bool[np.ndarray, "receiver"]
    ) -> None:
        senders[:, 0] = receivers[-1] = True
        self.n_senders, self.n_receivers = int(senders[1].sum()), int(receivers.sum())
        self.senders = senders[1]
        self.steps: list[Step] = []
        self.blocks: dict[int, int] = {}
        """For each group of receivers that read together, the number of its first, and how many it has."""
        for layer in net.layers:
            first, mlp = layer.first_receiver, layer.first_receiver + layer.n_qkv
            own = senders[:, layer.first_sender :][:, : layer.n_heads + 1]
            self.steps.append(step := Step(own, receivers[first : mlp + 1], layer.n_queries))
            self.blocks |= {first + numbers[0]: len(numbers) for numbers, _ in step.qkv}
            self.blocks |= {mlp: 1} if step.reads_mlp else {}
        self.blocks[len(receivers) - 1] = 1
        for step, source in zip(self.steps, net.layout["key_layers"], strict=False):
            self.steps[source].attends |= step.attends
        self.places = senders[1].cumsum()
        """For each sender, how many of the plan's there are up to it."""
        self.lengths = self.places[net.graph.n_read - 1] * receivers
        self.size = int(self.lengths.sum())

        choices = [choice for step in self.steps for choice in (step.heads, *(numbers for numbers, _ in step.qkv))]
        together = torch.tensor([number for choice in choices for number in choice], dtype=torch.long).to(net.device)
        for choice, stop in zip(choices, accumulate(map(len, choices)), strict=True):
            choice.tensor = together[stop - len(choice) : stop]

    def cells(self, edges: Edges) -> Int[np.ndarray, "n"]:
        """Where the weights of these edges stand, with the spans' vectors end to end."""
        spans, senders, receivers = edges
        return (
            spans * np.int64(self.size) + (self.lengths.cumsum() - self.lengths - 1)[receivers] + self.places[senders]
        )


class Mask:
    """The weights of a plan. `edges` are those whose weight is not zero, or None if they are all but a few."""

    def __init__(self, plan: Plan, weights: Float[Tensor, "span cell"], edges: Edges | None) -> None:
        self.plan, self.weights, self.edges = plan, weights, edges
        self._unreached: Tensor | None = None

    def blocks(self) -> dict[int, Float[Tensor, "span receiver sender"]]:
        """The weights of each group of receivers, by the number of its first."""
        groups = self.plan.blocks.items()
        parts = self.weights.split([count * int(self.plan.lengths[first]) for first, count in groups], 1)
        return {first: part.unflatten(1, (count, -1)) for (first, count), part in zip(groups, parts, strict=True)}

    def unreached(self, net: Network, batch: Batch) -> Bool[Tensor, "row sender"] | None:
        """The senders that read only ablated values, where that has to be known."""
        if self.edges is None or not batch.is_ragged:
            return None
        if self._unreached is None:
            found = reached(net.graph, self.edges, len(self.weights), batch.ordered)
            self._unreached = torch.from_numpy(~found).to(net.device)
        return batch.by_span(self._unreached)


def live_plan(net: Network, edges: Edges, real: bool) -> tuple[Plan, Bool[np.ndarray, "n"]]:
    """The plan for these edges, and which of them are live. With a `real` reference run, unreached nodes are not."""
    graph, (spans, senders, receivers) = net.graph, edges
    anywhere = np.broadcast_to(np.int32(0), spans.shape), senders, receivers
    live = reached(graph, anywhere, 1, False)[0, senders] if real else np.ones(len(spans), dtype=bool)
    anywhere, logits = only(anywhere, live), np.arange(net.n_receivers)[None] == net.n_receivers - 1
    at_answers, wanted = leading(graph, anywhere, logits, False)
    elsewhere, _ = leading(graph, anywhere, wanted & graph.crosses, False)
    live &= wanted[0, receivers]
    read = wanted[0] & ((np.bincount(receivers[live], minlength=net.n_receivers) > 0) | net.is_mlp)
    return Plan(net, np.concatenate([elsewhere, at_answers]), read), live


def circuit_mask(net: Network, edges: Edges, n_spans: int, real: bool) -> Mask:
    """With these edges on, and all others off."""
    plan, live = live_plan(net, edges, real)
    return Mask(plan, ones_at(net, plan, only(edges, live), n_spans), edges)


def whole_mask(net: Network, weight: float) -> Mask:
    """With one weight for every edge, and every node computed on every row that can matter."""
    senders = np.ones((2, net.n_senders), dtype=bool)
    senders[0, net.layers[-1].first_sender :] = False
    plan = Plan(net, senders, np.ones(net.n_receivers, dtype=bool))
    return Mask(plan, torch.full((1, plan.size), weight, dtype=net.dtype, device=net.device), None)


def ones_at(net: Network, plan: Plan, edges: Edges, n_spans: int) -> Float[Tensor, "span cell"]:
    weights = torch.zeros(n_spans * plan.size, dtype=net.dtype, device=net.device)
    return weights.index_fill_(0, torch.from_numpy(plan.cells(edges)).to(net.device), 1).view(n_spans, -1)


class SoftEdges:
    """Edges whose weights change from run to run. `owners` says which of a mask's values each one takes."""

    def __init__(self, net: Network, edges: Edges, owners: np.ndarray, n_spans: int, real: bool) -> None:
        self.edges, self.owners, self.n_spans = edges, owners, n_spans
        self.plan, live = live_plan(net, edges, real)
        places = np.stack([self.plan.cells(only(edges, live)), owners[live]])
        self.cells, self.picks = torch.from_numpy(places).to(net.device)

    def mask(self, values: Float[Tensor, "n"], is_on: Bool[np.ndarray, "n"] | None) -> Mask:
        """Gradients flow to `values`. Batches with pairs of unequal length need `is_on`: which are not zero."""
        weights = values.new_zeros(self.n_spans * self.plan.size)
        weights = weights.index_copy(0, self.cells, values.index_select(0, self.picks)).view(self.n_spans, -1)
        return Mask(self.plan, weights, None if is_on is None else only(self.edges, is_on[self.owners]))
