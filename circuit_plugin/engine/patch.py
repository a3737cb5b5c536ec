"""Run the model with each edge carrying a chosen share of its sender's change.

With Δ_u the output of sender u in this run less its output in a reference run, receiver v reads

    its input in the reference run + Σ_u mask[u, v] Δ_u

before its norm. With the ablated run as the reference, a mask of ones gives the model and a mask of
zeros the ablated run. Masks may be soft, and gradients flow to them.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from .stream import Stream

if TYPE_CHECKING:
    from jaxtyping import Float

    from .batch import Batch
    from .network import Network
    from .plan import Plan
    from .record import Run

    type Change = tuple[str, int, list[int] | None, Tensor]
    """A list of `Run`, an index into it, the heads or units that changed, and their first rows."""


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
    stream = Stream(net, batch, mask[:, plan.senders])
    note = (lambda change: None) if changes is None else changes.append

    def rows(everywhere: bool) -> int:
        return batch.n_live if everywhere else batch.n_answers

    def read(receivers: list[int], count: int, senders: int) -> Float[Tensor, "receiver row d_model"]:
        inputs = stream.read(receivers, count, senders)
        bases = [reference.inputs[receiver] for receiver in receivers]
        shared = all(base is bases[0] for base in bases)
        inputs = inputs + (bases[0][:count] if shared else torch.stack([base[:count] for base in bases]))
        if changes is not None:
            changes.extend(("inputs", receiver, None, x) for receiver, x in zip(receivers, inputs, strict=True))
        return inputs

    def forward() -> Tensor:
        embedded = batch.gather(net.take_input(), batch.n_live)
        stream.send((embedded - reference.embedded[: batch.n_live] if source is None else source)[None])
        for index, (layer, step) in enumerate(zip(net.layers, plan.steps, strict=True)):
            first, before = net.first_receiver(index), stream.count
            if step.heads:
                qkv = reference.qkv[index].clone()
                for units, everywhere in step.units:
                    inputs = read([first + unit for unit in units], rows(everywhere), before)
                    qkv[: rows(everywhere), units] = projected = layer.project_each(inputs, units)
                    note(("qkv", index, units, projected))
                count = rows(step.heads_everywhere)
                heads = layer.rescale(layer.attend(batch, qkv, count))[:, step.heads]
                note(("heads", index, step.heads, heads))
                delta = layer.summable(heads) - layer.summable(reference.heads[index][:count, step.heads])
                stream.send(*layer.sending(delta.transpose(0, 1), step.heads))
            else:
                net.bypass([layer])
            if step.mlp:
                count = rows(step.mlp_everywhere)
                senders = before if net.spec["parallel"] else stream.count
                mlp = layer.mlp(read([first + net.n_units], count, senders)[0])
                note(("mlps", index, None, mlp))
                stream.send((mlp - reference.mlps[index][:count])[None])
        return read([net.n_receivers - 1], batch.n_answers, stream.count)[0]

    return net.trace(batch.clean, forward)
