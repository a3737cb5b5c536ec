"""The senders' differences Δ during a patched run, and the sums of them that receivers read.

On each device, Δ lives in one buffer that fills as the run goes, and its gradient in another. Autograd cannot follow
writes into a shared buffer, and growing a tensor instead would copy it at every layer. So sending and
reading are functions with their own backward passes, kept in order by a scalar that each one hands on.
"""

from __future__ import annotations

from itertools import groupby
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from .cpu import mix

if TYPE_CHECKING:
    from collections.abc import Callable

    from jaxtyping import Float

    from .batch import Batch
    from .layer import Layer
    from .network import Network
    from .plan import Mask


class Deltas:
    """The buffers belong to `net`: finish one run's backward pass before starting the next run."""

    def __init__(self, net: Network, batch: Batch, mask: Mask, of_input: Float[Tensor, "row width"]) -> None:
        self.batch, self.blocks, self.of_input = batch, mask.blocks(), of_input
        self.shelves: list[_Shelf] = []
        for device, layers in groupby(net.layers, lambda layer: layer.store):
            first = self.shelves[-1].stop if self.shelves else 0
            stop = int(mask.plan.places[max(layer.first_sender for layer in layers) + net.n_heads])
            if stop > first:
                shape = stop - first, batch.n_live, net.d_model
                self.shelves.append(shelf := _Shelf(net, len(self.shelves), shape, device, mask.weights.requires_grad))
                shelf.first, shelf.stop = first, stop
        self.count = 0
        self.send(of_input[None, :, : net.d_model], None)

    def send(self, delta: Float[Tensor, "sender row width"], weight: Callable[[], Tensor] | None) -> None:
        """Add the next senders. `weight` makes what takes heads to the residual stream."""
        shelf = next(shelf for shelf in self.shelves if self.count < shelf.stop)
        part = slice(self.count - shelf.first, self.count - shelf.first + len(delta))
        gradients = None if shelf.gradients is None else shelf.gradients[part]
        shelf.link = _Send.apply(shelf.link, delta, weight, shelf.values[part], gradients)
        self.count += len(delta)

    def read(self, first: int, rows: int, device: torch.device) -> Float[Tensor, "receiver row d_model"]:
        """Σ mask · Δ for each receiver of the group that starts at `first`, with the result on `device`."""
        weights = self.blocks[first]
        runs = self.batch.segments(rows) if len(weights) > 1 else [(0, 0, rows)]
        sums = []
        for shelf in self.shelves:
            if count := (own := weights[..., shelf.first : shelf.stop]).shape[-1]:
                gradients = None if shelf.gradients is None else shelf.gradients[:count]
                own = own.to(shelf.values.device)
                sums.append(_Read.apply(shelf.link, own, shelf.values[:count], gradients, runs).to(device))
        return sum(sums[1:], sums[0])

    def read_at_mlp(self, layer: Layer, rows: int, device: torch.device) -> Float[Tensor, "row width"]:
        """The same for a layer's MLP, with any embedding of its own, which its edge from the input carries."""
        number = layer.first_receiver + layer.n_qkv
        total = self.read(number, rows, device)[0]
        if not layer.own_width:
            return total
        share = self.batch.by_span(self.blocks[number][:, 0, :1])[:rows]
        return torch.cat([total, share.to(device) * layer.own_part(self.of_input)[:rows].to(device)], -1)


class _Shelf:
    """The senders from `first` to `stop`, which are on one device."""

    first: int
    stop: int

    def __init__(self, net: Network, number: int, shape: tuple[int, ...], device: torch.device, backward: bool) -> None:
        self.values = net.buffer(f"deltas {number}", *shape, device=device)
        self.gradients = net.buffer(f"gradients {number}", *shape, device=device).zero_() if backward else None
        self.link = self.values.new_zeros(())


class _Send(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, link: Tensor, delta: Tensor, weight: Any, into: Tensor, gradients: Tensor | None) -> Tensor:
        rows = delta.shape[1]
        ctx.weight, ctx.gradients, ctx.rows, ctx.device = weight, gradients, rows, delta.device
        if weight is None:
            into[:, :rows] = delta
        elif into.device == delta.device:
            torch.bmm(delta, weight(), out=into[:, :rows])
        else:
            for each, own, matrix in zip(into, delta, weight(), strict=True):
                each[:rows] = own @ matrix
        into[:, rows:].zero_()
        return link.clone()

    @staticmethod
    def backward(ctx: Any, link: Tensor) -> tuple[Tensor | None, ...]:
        gradient = ctx.gradients[:, : ctx.rows]
        if ctx.weight is None:
            gradient = gradient.to(ctx.device, copy=True)
        elif gradient.device == ctx.device:
            gradient = gradient @ ctx.weight().mT
        else:
            parts = zip(gradient, ctx.weight(), strict=True)
            gradient = torch.stack([each.to(ctx.device) @ matrix.T for each, matrix in parts])
        return link, gradient, None, None, None


class _Read(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, link: Tensor, weights: Tensor, deltas: Tensor, gradients: Tensor | None, runs: list[Any]
    ) -> Tensor:
        ctx.parts = weights, deltas, gradients, runs
        sums = [mix(weights[span], deltas[:, start:stop].flatten(1)) for span, start, stop in runs]
        return (sums[0] if len(sums) == 1 else torch.cat(sums, 1)).unflatten(1, (-1, deltas.shape[-1]))

    @staticmethod
    def backward(ctx: Any, incoming: Tensor) -> tuple[Tensor | None, ...]:
        weights, deltas, gradients, runs = ctx.parts
        at_weights = torch.zeros_like(weights)
        for span, start, stop in runs:
            gradient = incoming[:, start:stop].flatten(1)
            at_weights[span] += gradient @ deltas[:, start:stop].flatten(1).T
            gradients[:, start:stop].flatten(1).addmm_(weights[span].T, gradient)
        return weights.new_zeros(()), at_weights, None, None, None
