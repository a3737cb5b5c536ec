"""Run the model with each edge carrying a chosen share of its sender's change.

With Δ_u the output of sender u in this run less its output in a reference run, receiver v reads

    its input in the reference run + Σ_u mask[u, v] Δ_u

before its norm. With the ablated run as the reference, a mask of ones gives the model and a mask of
zeros the ablated run. Masks may be soft, and gradients flow to them.

Where a pair's prompts differ in length, the ablated run is gathered from other positions. A head that reads only
ablated values would then not give its ablated output, since it sees other neighbours. Its Δ is defined as zero.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, override

import torch
from torch import Tensor

from ..graph.liveness import reached
from .deltas import Deltas
from .walk import Walk

if TYPE_CHECKING:
    from jaxtyping import Bool, Float

    from .batch import Batch
    from .layer import Layer
    from .network import Network
    from .plan import Plan
    from .record import Run

    type Change = tuple[str, int, list[int] | None, Tensor]
    """A list of `Run`, an index into it, the heads or q, k and v vectors that changed, and their first rows."""


def patch(
    net: Network,
    batch: Batch,
    reference: Run,
    plan: Plan,
    mask: Float[Tensor, "span sender receiver"],
    source: Float[Tensor, "row d_model"] | None = None,
    changes: list[Change] | None = None,
) -> Float[Tensor, "answer d_model"]:
    """The final residual at the answer rows. `mask` must be zero outside the edges that `plan` allows.

    `source` stands in for the input's Δ. Everything that was computed is noted in `changes`, if given.
    """
    walk = _Patching(net, batch, reference, plan, Deltas(net, batch, mask[:, plan.senders]), changes)
    if batch.is_ragged and source is None:
        walk.unreached = _unreached(net, batch, mask)

    def forward() -> Tensor:
        embedded = batch.gather(net.take_input(), batch.n_live)
        walk.deltas.send((embedded - reference.embedded[: batch.n_live] if source is None else source)[None])
        senders = walk.through(net.layers, walk.deltas.count)
        return walk.read([net.n_receivers - 1], batch.n_answers, senders)[0]

    return net.trace(batch.clean, forward)


def _unreached(net: Network, batch: Batch, mask: Tensor) -> Bool[Tensor, "row sender"]:
    kept = (mask != 0).cpu().numpy() & net.layout["valid"]
    by_span = torch.from_numpy(~reached(kept, net.layout["feeds"], net.layout["crosses"], batch.ordered))
    return (by_span[batch.spans] if len(by_span) > 1 else by_span.expand(batch.n_live, -1)).to(net.device)


class _Patching(Walk):
    """Its stream is the number of live senders so far. A step that the plan leaves out gives None."""

    def __init__(
        self, net: Network, batch: Batch, reference: Run, plan: Plan, deltas: Deltas, changes: list[Change] | None
    ) -> None:
        self.net, self.batch, self.reference, self.deltas, self.changes = net, batch, reference, deltas, changes
        self.steps = plan.steps
        self.unreached: Tensor | None = None

    def read(self, receivers: list[int], rows: int, senders: int) -> Float[Tensor, "receiver row d_model"]:
        bases = [self.reference.inputs[receiver] for receiver in receivers]
        shared = all(base is bases[0] for base in bases)
        unpatched = bases[0][:rows] if shared else torch.stack([base[:rows] for base in bases])
        inputs = self.deltas.read(receivers, rows, senders) + unpatched
        if self.changes is not None:
            self.changes.extend(("inputs", receiver, None, x) for receiver, x in zip(receivers, inputs, strict=True))
        return inputs

    @override
    def qkv(self, layer: Layer, stream: int) -> Tensor | None:
        step = self.steps[layer.index]
        if not step.heads:
            return None
        qkv = self.reference.qkv[layer.index].clone()
        for numbers, everywhere in step.qkv:
            rows = self._rows(everywhere)
            inputs = self.read([layer.first_receiver + number for number in numbers], rows, stream)
            qkv[:rows, numbers] = projected = layer.project_each(inputs, numbers, self.rules)
            self._note(("qkv", layer.index, numbers, projected))
        return qkv

    @override
    def rows(self, layer: Layer) -> int:
        return self._rows(self.steps[layer.index].heads_everywhere)

    @override
    def heads(self, layer: Layer, qkv: Tensor | None) -> Tensor | None:
        if qkv is None:
            self.net.bypass([layer])
            return None
        return Walk.heads(self, layer, qkv)[:, self.steps[layer.index].heads]

    @override
    def add_heads(self, layer: Layer, stream: int, heads: Tensor | None) -> int:
        if heads is not None:
            live = self.steps[layer.index].heads
            unpatched = self.reference.heads[layer.index][: len(heads), live]
            delta = layer.summable(heads) - layer.summable(unpatched)
            if self.unreached is not None:
                idle = self.unreached[: len(heads), [layer.first_sender + head for head in live], None]
                # The gradient stays, so that mask learning can still switch such a head's inputs on.
                delta, heads = delta - delta.detach() * idle, torch.where(idle.to(heads.device), unpatched, heads)
            self._note(("heads", layer.index, live, heads))
            self.deltas.send(*layer.sending(delta.transpose(0, 1), live))
        return self.deltas.count

    @override
    def mlp(self, layer: Layer, stream: int) -> Tensor | None:
        step = self.steps[layer.index]
        if not step.mlp:
            return None
        inputs = self.read([layer.first_receiver + layer.n_qkv], self._rows(step.mlp_everywhere), stream)
        return Walk.mlp(self, layer, inputs[0])

    @override
    def add_mlp(self, layer: Layer, stream: int, mlp: Tensor | None) -> int:
        if mlp is not None:
            self._note(("mlps", layer.index, None, mlp))
            self.deltas.send((mlp - self.reference.mlps[layer.index][: len(mlp)])[None])
        return self.deltas.count

    def _rows(self, everywhere: bool) -> int:
        return self.batch.n_live if everywhere else self.batch.n_answers

    def _note(self, change: Change) -> None:
        if self.changes is not None:
            self.changes.append(change)
