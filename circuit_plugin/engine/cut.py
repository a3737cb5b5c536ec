"""Run the model with a few edges ablated: patch.py's result, for a circuit that has most of the graph.

The model runs as usual. A receiver with cut edges reads the residual stream less the Δ of their senders. That costs
little more than a forward pass, where adding up every kept edge would cost several.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, override

import numpy as np
import torch
from torch import Tensor

from .choice import index_for, picked
from .deltas import Deltas
from .plan import Mask, Plan, ones_at
from .walk import LiveWalk, Walk

if TYPE_CHECKING:
    from jaxtyping import Bool, Float

    from ..graph.liveness import Edges
    from .batch import Batch
    from .layer import Layer
    from .network import Network
    from .record import Run


class Cuts:
    """`unreached` are the senders that the other edges leave with no path from the input. Only batches with pairs of
    unequal length need them."""

    def __init__(
        self, net: Network, edges: Edges, n_spans: int, unreached: Bool[np.ndarray, "span sender"] | None
    ) -> None:
        senders, receivers = np.zeros((2, net.n_senders), dtype=bool), np.zeros(net.n_receivers, dtype=bool)
        senders[:, edges[1]] = receivers[edges[2]] = True
        plan = Plan(net, senders, receivers)
        self.mask = Mask(plan, ones_at(net, plan, edges, n_spans), None)
        self.unreached = None if unreached is None else torch.from_numpy(unreached).to(net.device)


def without(net: Network, batch: Batch, ablated: Run, cuts: Cuts) -> Float[Tensor, "answer d_model"]:
    """The final residual at the answer rows."""

    def forward() -> Tensor:
        embedded = batch.gather(net.take_input(), batch.n_live)
        walk = _Cutting(net, batch, ablated, cuts, embedded)
        final = walk.through(net.layers, embedded[:, : net.d_model])
        return final - walk.deltas.read(net.n_receivers - 1, batch.n_answers, final.device)[0]

    return net.trace(batch.clean, forward)


class _Cutting(LiveWalk):
    def __init__(self, net: Network, batch: Batch, ablated: Run, cuts: Cuts, embedded: Tensor) -> None:
        self.net, self.batch, self.ablated, self.steps, self.embedded = (
            net,
            batch,
            ablated,
            cuts.mask.plan.steps,
            embedded,
        )
        self.deltas = Deltas(net, batch, cuts.mask, embedded - ablated.embedded[: batch.n_live].to(embedded))
        self.unreached = batch.by_span(cuts.unreached) if cuts.unreached is not None and batch.is_ragged else None

    @override
    def qkv(self, layer: Layer, stream: Tensor) -> Tensor:
        prefixes = layer.local(self.ablated.qkv[layer.index][self.batch.n_live :])
        qkv = torch.cat([Walk.qkv(self, layer, stream), prefixes])
        for numbers, _ in self.steps[layer.index].qkv:
            cut = self.deltas.read(layer.first_receiver + numbers[0], len(stream), layer.store)
            qkv[: len(stream), index_for(qkv, numbers)] = layer.project_each(stream.to(cut) - cut, numbers)
        return qkv

    @override
    def add_heads(self, layer: Layer, stream: Tensor, heads: Tensor) -> Tensor:
        ablated = layer.local(self.ablated.heads[layer.index][: len(heads)])
        if self.unreached is not None:
            heads = torch.where(layer.heads_of(self.unreached)[: len(heads), :, None].to(layer.device), ablated, heads)
        if cut := self.steps[layer.index].heads:
            delta = layer.summable(picked(heads, cut)) - layer.summable(picked(ablated, cut))
            self.deltas.send(*layer.sending(delta.transpose(0, 1), cut))
        return Walk.add_heads(self, layer, stream, heads)

    @override
    def mlp(self, layer: Layer, stream: Tensor) -> Tensor:
        x = layer.mlp_input(stream[: self.rows(layer)], self.embedded)
        if self.steps[layer.index].reads_mlp:
            x = x - self.deltas.read_at_mlp(layer, len(x), x.device)
        return Walk.mlp(self, layer, x)

    @override
    def add_mlp(self, layer: Layer, stream: Tensor, mlp: Tensor) -> Tensor:
        if self.steps[layer.index].mlp:
            self.deltas.send((mlp - layer.summable(self.ablated.mlps[layer.index][: len(mlp)]))[None], None)
        return Walk.add_mlp(self, layer, stream, mlp)
