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

from .choice import index_for, picked
from .deltas import Deltas
from .walk import Walk

if TYPE_CHECKING:
    from jaxtyping import Float

    from .batch import Batch
    from .layer import Layer
    from .network import Network
    from .plan import Mask
    from .record import Run

    type Change = tuple[str, int, list[int] | None, Tensor]
    """A list of `Run`, an index into it, the heads or q, k and v vectors that changed, and their first rows."""


def patch(
    net: Network,
    batch: Batch,
    reference: Run,
    mask: Mask,
    source: Float[Tensor, "row width"] | None = None,
    changes: list[Change] | None = None,
) -> Float[Tensor, "answer d_model"]:
    """The final residual at the answer rows.

    `source` stands in for the input's Δ. Everything that was computed is noted in `changes`, if given.
    """

    def forward() -> Tensor:
        embedded = batch.gather(net.take_input(), batch.n_live)
        of_input = embedded - reference.embedded[: batch.n_live].to(embedded) if source is None else source
        walk = _Patching(net, batch, reference, mask, Deltas(net, batch, mask, of_input), changes)
        walk.unreached = mask.unreached(net, batch) if source is None else None
        walk.through(net.layers, None)
        return walk.read([net.n_receivers - 1], batch.n_answers)[0]

    return net.trace(batch.clean, forward)


class _Patching(Walk):
    """It has no stream, as `deltas` keeps the senders apart. A step that the plan leaves out gives None."""

    unreached: Tensor | None

    def __init__(
        self, net: Network, batch: Batch, reference: Run, mask: Mask, deltas: Deltas, changes: list[Change] | None
    ) -> None:
        self.net, self.batch, self.reference, self.deltas, self.changes = net, batch, reference, deltas, changes
        self.steps = mask.plan.steps

    def read(self, receivers: list[int], rows: int) -> Float[Tensor, "receiver row d_model"]:
        bases = [self.reference.inputs[receiver] for receiver in receivers]
        shared = all(base is bases[0] for base in bases)
        unpatched = bases[0][:rows] if shared else torch.stack([base[:rows] for base in bases])
        inputs = self.deltas.read(receivers[0], rows, unpatched.device) + unpatched
        if self.changes is not None:
            self.changes.extend(("inputs", receiver, None, x) for receiver, x in zip(receivers, inputs, strict=True))
        return inputs

    @override
    def qkv(self, layer: Layer, stream: None) -> Tensor | None:
        step = self.steps[layer.index]
        if not step.attends:
            return None
        qkv = self.reference.qkv[layer.index].to(layer.device, copy=True)
        for numbers, everywhere in step.qkv:
            rows = self._rows(everywhere)
            inputs = self.read([layer.first_receiver + number for number in numbers], rows)
            qkv[:rows, index_for(qkv, numbers)] = projected = layer.project_each(inputs, numbers, self.rules)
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
        return picked(Walk.heads(self, layer, qkv), self.steps[layer.index].heads)

    @override
    def add_heads(self, layer: Layer, stream: None, heads: Tensor | None) -> None:
        if heads is None or not (live := self.steps[layer.index].heads):
            return
        unpatched = layer.local(picked(self.reference.heads[layer.index][: len(heads)], live))
        delta = layer.summable(heads) - layer.summable(unpatched)
        if self.unreached is not None:
            idle = picked(layer.heads_of(self.unreached)[: len(heads)], live)[..., None].to(layer.device)
            # The gradient stays, so that mask learning can still switch such a head's inputs on.
            delta, heads = delta - delta.detach() * idle, torch.where(idle, unpatched, heads)
        self._note(("heads", layer.index, live, heads))
        self.deltas.send(*layer.sending(delta.transpose(0, 1), live))

    @override
    def mlp(self, layer: Layer, stream: None) -> Tensor | None:
        step, number = self.steps[layer.index], layer.first_receiver + layer.n_qkv
        if not step.mlp:
            return None
        unpatched = self.reference.inputs[number][: self._rows(step.mlp_everywhere)]
        inputs = self.deltas.read_at_mlp(layer, len(unpatched), unpatched.device) + unpatched
        self._note(("inputs", number, None, inputs))
        return Walk.mlp(self, layer, inputs)

    @override
    def add_mlp(self, layer: Layer, stream: None, mlp: Tensor | None) -> None:
        if mlp is not None:
            self._note(("mlps", layer.index, None, mlp))
            self.deltas.send((mlp - layer.summable(self.reference.mlps[layer.index][: len(mlp)]))[None], None)

    def _rows(self, everywhere: bool) -> int:
        return self.batch.n_live if everywhere else self.batch.n_answers

    def _note(self, change: Change) -> None:
        if self.changes is not None:
            self.changes.append(change)
