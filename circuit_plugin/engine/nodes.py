"""Runs in which whole nodes, or the residual stream, take their values from another run.

A node's output is what it adds to the residual stream, so replacing it is the same as ablating all its edges.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, override

import numpy as np
import torch
from torch import Tensor

from .walk import LiveWalk, Walk

if TYPE_CHECKING:
    from jaxtyping import Bool, Float

    from .batch import Batch
    from .layer import Layer
    from .network import Network
    from .record import Run


def stream_at(net: Network, run: Run, layer: int) -> Float[Tensor, "row d_model"]:
    """The residual stream that enters this layer. After the last, it has the answer rows alone."""
    return run.inputs[layer * (net.n_qkv + 1)]


def swap_node(
    net: Network, batch: Batch, own: Run, other: Run, sender: int, chosen: Bool[np.ndarray, "live"]
) -> Float[Tensor, "answer d_model"]:
    """The final residual of the run `own`, if this sender has its output in `other` on the `chosen` rows."""
    index, head = divmod(sender - 1, net.n_heads + 1)
    where = torch.from_numpy(chosen)[:, None]
    if sender == 0:
        embedded = _mixed(own.embedded, other.embedded, where)
        return _Rerun(net, batch, own, chosen, embedded).starting(0, embedded[:, : net.d_model])
    walk = _Rerun(net, batch, own, chosen, own.embedded)
    if head < net.n_heads:
        heads = own.heads[index].clone()
        heads[:, head] = _mixed(heads[:, head], other.heads[index][:, head], where)
        return walk.starting(index, stream_at(net, own, index), heads)
    stream, mlp = stream_at(net, own, index + 1), own.mlps[index]
    return walk.starting(index + 1, stream + (_mixed(mlp, other.mlps[index], where) - mlp).to(stream))


def swap_stream(
    net: Network, batch: Batch, own: Run, other: Run, layer: int, chosen: Bool[np.ndarray, "live"]
) -> Float[Tensor, "answer d_model"]:
    """The same for the residual stream that enters a layer."""
    stream = _mixed(stream_at(net, own, layer), stream_at(net, other, layer), torch.from_numpy(chosen)[:, None])
    return _Rerun(net, batch, own, chosen, own.embedded).starting(layer, stream)


def _mixed(own: Tensor, other: Tensor, where: Tensor) -> Tensor:
    return torch.where(where[: len(own)].to(own.device), other[: len(own)].to(own), own)


class _Rerun(LiveWalk):
    """Computes a run again from some layer on, on the rows that a change at the `chosen` ones can reach."""

    def __init__(self, net: Network, batch: Batch, own: Run, chosen: np.ndarray, embedded: Tensor) -> None:
        self.net, self.batch, self.own = net, batch, own
        pairs, positions = np.array(batch.places[: batch.n_live]).T
        first = np.full(batch.size, batch.width)
        np.minimum.at(first, pairs[chosen], positions[chosen])
        is_reached = (positions >= first[pairs]) | (np.arange(batch.n_live) < batch.n_answers)
        self.active = None if is_reached.all() else torch.from_numpy(np.flatnonzero(is_reached)).to(net.device)
        self.embedded = self._active(embedded)

    def starting(self, first: int, stream: Tensor, heads: Tensor | None = None) -> Float[Tensor, "answer d_model"]:
        """From the stream that enters the layer `first` and, if they are known, its heads."""
        net = self.net
        if first == len(net.layers):
            return stream
        self.known = {} if heads is None else {first: heads}

        def forward() -> Tensor:
            net.take_input()
            for layer in net.layers[:first]:
                self._pass_over(layer)
            return self.through(net.layers[first:], self._active(stream))

        return net.trace(self.batch.clean, forward)

    def _active(self, x: Tensor) -> Tensor:
        if self.active is None or len(x) == self.batch.n_answers:
            return x[: self.batch.n_live]
        return x.index_select(0, self.active.to(x.device))

    def _pass_over(self, layer: Layer) -> None:
        if self.net.layout["key_layers"].count(layer.index) > 1:  # Later layers take its keys and values.
            layer.attend(self.batch, self.own.qkv[layer.index], 0)
        else:
            self.net.bypass([layer])

    @override
    def qkv(self, layer: Layer, stream: Tensor) -> Tensor | None:
        if layer.index in self.known:
            return None
        new, old = Walk.qkv(self, layer, stream), layer.local(self.own.qkv[layer.index])
        if self.active is None:
            return torch.cat([new, old[len(new) :]])
        return old.index_copy(0, self.active.to(old.device), new)

    @override
    def heads(self, layer: Layer, qkv: Tensor | None) -> Tensor:
        if qkv is None:
            self._pass_over(layer)
        return self._active(self.known[layer.index] if qkv is None else Walk.heads(self, layer, qkv))

    @override
    def mlp(self, layer: Layer, stream: Tensor) -> Tensor:
        rows = self.batch.n_answers if layer is self.net.layers[-1] else len(stream)
        return Walk.mlp(self, layer, layer.mlp_input(stream[:rows], self.embedded))


class Tapped(LiveWalk):
    """The clean run, with some nodes ablated, in which each node has a tap on each row.

    A tap is a zero that multiplies the node's Δ, so the metric's gradient at it is that row's Δ · gradient. There is
    one for each sender, and then one for the residual stream at each layer's start and at the end.
    """

    def __init__(self, net: Network, batch: Batch, ablated: Run, removed: list[int]) -> None:
        self.net, self.batch, self.ablated = net, batch, ablated
        self.taps = torch.zeros(batch.n_live, net.n_senders + len(net.layers) + 1, dtype=net.dtype, device=net.device)
        self.kept = torch.ones(net.n_senders, dtype=torch.bool).index_fill(0, torch.tensor(removed).long(), False)
        self.kept = self.kept.to(net.device)

    def run(self) -> Float[Tensor, "answer d_model"]:
        """Call it with gradients on."""
        net, batch, taps = self.net, self.batch, self.taps.requires_grad_()

        def forward() -> Tensor:
            clean = batch.gather(net.take_input(), batch.n_live)
            self.embedded = self._tapped(clean, self.ablated.embedded, taps[:, :1], self.kept[0])
            stream = self._tapped_stream(0, self.embedded[:, : net.d_model])
            return self.through(net.layers, stream)

        return net.trace(batch.clean, forward)

    def _tapped(self, own: Tensor, ablated: Tensor, taps: Tensor, kept: Tensor | None = None) -> Tensor:
        ablated = ablated[: len(own)].to(own)
        own = own if kept is None else torch.where(kept.to(own.device), own, ablated)
        return own + taps[: len(own)].to(own) * (own - ablated).detach()

    def _tapped_stream(self, layer: int, stream: Tensor) -> Tensor:
        taps = self.taps[:, self.net.n_senders + layer, None]
        return self._tapped(stream, stream_at(self.net, self.ablated, layer), taps)

    @override
    def heads(self, layer: Layer, qkv: Tensor) -> Tensor:
        prefixes = layer.local(self.ablated.qkv[layer.index][self.batch.n_live :])
        heads = layer.summable(Walk.heads(self, layer, torch.cat([qkv, prefixes])))
        taps, kept = layer.heads_of(self.taps)[..., None], layer.heads_of(self.kept)[:, None]
        return self._tapped(heads, self.ablated.heads[layer.index], taps, kept)

    @override
    def mlp(self, layer: Layer, stream: Tensor) -> Tensor:
        mlp = Walk.mlp(self, layer, layer.mlp_input(stream[: self.rows(layer)], self.embedded))
        sender = layer.first_sender + layer.n_heads
        return self._tapped(mlp, self.ablated.mlps[layer.index], self.taps[:, sender, None], self.kept[sender])

    @override
    def add_mlp(self, layer: Layer, stream: Tensor, mlp: Tensor) -> Tensor:
        return self._tapped_stream(layer.index + 1, Walk.add_mlp(self, layer, stream, mlp))
