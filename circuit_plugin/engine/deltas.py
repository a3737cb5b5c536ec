"""The senders' differences Δ during a patched run, and the sums of them that receivers read.

Δ lives in one buffer that fills as the run goes, and its gradient in another. Autograd cannot follow
writes into a shared buffer, and growing a tensor instead would copy it at every layer. So sending and
reading are functions with their own backward passes, kept in order by a scalar that each one hands on.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from .cpu import mix

if TYPE_CHECKING:
    from jaxtyping import Float

    from .batch import Batch
    from .network import Network


class Deltas:
    """The buffers belong to `net`: finish one run's backward pass before starting the next run."""

    def __init__(self, net: Network, batch: Batch, mask: Float[Tensor, "span sender receiver"]) -> None:
        self.batch, self.mask = batch, mask
        shape = mask.shape[1], batch.n_live, net.d_model
        self.values = net.buffer("deltas", *shape)
        self.gradients = net.buffer("gradients", *shape).zero_() if mask.requires_grad else None
        self.count = 0
        self.link = mask.new_zeros(())

    def send(self, delta: Float[Tensor, "sender row width"], weight: Tensor | None = None) -> None:
        """Add the next senders. `weight` takes heads to the residual stream."""
        part = slice(self.count, self.count + len(delta))
        gradients = None if self.gradients is None else self.gradients[part]
        self.link = _Send.apply(self.link, delta, weight, self.values[part], gradients)
        self.count = part.stop

    def read(self, receivers: list[int], rows: int, senders: int) -> Float[Tensor, "receiver row d_model"]:
        """Σ mask · Δ over the first `senders` senders, for each receiver."""
        runs = self.batch.segments(rows) if len(self.mask) > 1 else [(0, 0, rows)]
        weights = self.mask[:, :senders, receivers]
        gradients = None if self.gradients is None else self.gradients[:senders]
        return _Read.apply(self.link, weights, self.values[:senders], gradients, runs)


class _Send(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, link: Tensor, delta: Tensor, weight: Tensor | None, into: Tensor, gradients: Tensor | None
    ) -> Tensor:
        rows = delta.shape[1]
        ctx.weight, ctx.gradients, ctx.rows = weight, gradients, rows
        if weight is None:
            into[:, :rows] = delta
        else:
            torch.bmm(delta, weight, out=into[:, :rows])
        into[:, rows:] = 0
        return link.clone()

    @staticmethod
    def backward(ctx: Any, link: Tensor) -> tuple[Tensor | None, ...]:
        gradient = ctx.gradients[:, : ctx.rows]
        return link, gradient.clone() if ctx.weight is None else gradient @ ctx.weight.mT, None, None, None


class _Read(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, link: Tensor, weights: Tensor, deltas: Tensor, gradients: Tensor | None, runs: list[Any]
    ) -> Tensor:
        ctx.parts = weights, deltas, gradients, runs
        sums = [mix(weights[span].T, deltas[:, start:stop].flatten(1)) for span, start, stop in runs]
        return (sums[0] if len(sums) == 1 else torch.cat(sums, 1)).unflatten(1, (-1, deltas.shape[-1]))

    @staticmethod
    def backward(ctx: Any, incoming: Tensor) -> tuple[Tensor | None, ...]:
        weights, deltas, gradients, runs = ctx.parts
        at_weights = torch.zeros_like(weights)
        for span, start, stop in runs:
            gradient = incoming[:, start:stop].flatten(1)
            at_weights[span] += deltas[:, start:stop].flatten(1) @ gradient.T
            gradients[:, start:stop].flatten(1).addmm_(weights[span], gradient)
        return weights.new_zeros(()), at_weights, None, None, None
