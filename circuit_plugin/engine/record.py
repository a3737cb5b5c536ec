"""Plain runs of the model, with every sender's output kept.

Heads are kept before the output projection: 2 × d_model a layer with the MLP, not (heads + 1) × d_model.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from torch import Tensor

if TYPE_CHECKING:
    from collections.abc import Callable

    from jaxtyping import Float

    from .batch import Batch
    from .network import Network


class Run:
    """What a run computed, by rows. The last layer's outputs may cover the answer rows alone."""

    def __init__(self, embedded: Float[Tensor, "row d_model"], real: bool) -> None:
        self.embedded = embedded
        self.real = real
        """Whether each node's output follows from its inputs, which is false of means and zeros."""
        self.heads: list[Float[Tensor, "row head d_head"]] = []
        self.mlps: list[Float[Tensor, "row d_model"]] = []
        self.qkv: list[Float[Tensor, "row unit d_head"]] = []
        self.inputs: list[Float[Tensor, "row d_model"]] = []
        """What each receiver read, before its norm. The logits come last."""

    def outputs(self) -> list[Tensor]:
        """The input, then each layer's heads and MLP, each as [row, width]: all that `rebuild` needs."""
        layers = zip(self.heads, self.mlps, strict=True)
        return [self.embedded, *(output.flatten(1) for layer in layers for output in layer)]


def record(
    net: Network,
    batch: Batch,
    ablated: Run | None = None,
    embedded: Callable[[Tensor], Tensor] | None = None,
    gates: Float[Tensor, "receiver"] | None = None,
    whole: bool = False,
) -> Run:
    """Run the corrupted prompts or, given the `ablated` run for their prefixes, the clean ones.

    `embedded` edits the first block's input. `gates` mixes each q, k and v vector and each MLP output
    with its ablated value. `whole` computes the last layer on every row.
    """
    count = batch.n_rows if ablated is None else batch.n_live

    def gated(value: Tensor, old: Tensor, gate: Tensor) -> Tensor:
        return torch.lerp(old[: len(value)], value, gate.to(value))

    def forward() -> Run:
        residual = batch.gather(net.take_input(), count)
        if embedded is not None:
            residual = embedded(residual)
        run = Run(residual, real=True)
        for index, layer in enumerate(net.layers):
            first = net.first_receiver(index)
            qkv = layer.project(residual)
            if ablated is not None:
                if gates is not None:
                    qkv = gated(qkv, ablated.qkv[index], gates[first : first + net.n_units, None])
                qkv = torch.cat([qkv, ablated.qkv[index][count:]])
            rows = count if whole or layer is not net.layers[-1] else batch.n_answers
            heads = layer.rescale(batch.gather(layer.attend(batch.spread(qkv)), rows))
            attended = residual[:rows] + layer.attention_output(heads)
            # A slice is a tensor of its own, so its gradient is that of the MLP's branch alone.
            mlp_input = (residual if net.spec["parallel"] else attended)[:rows]
            mlp = layer.mlp(mlp_input)
            if ablated is not None and gates is not None:
                mlp = gated(mlp, ablated.mlps[index], gates[first + net.n_units])
            _append(run, net, residual, qkv, heads, mlp_input, mlp)
            residual = attended + mlp
        run.inputs.append(residual[: batch.n_answers])
        return run

    return net.trace(batch.corrupted if ablated is None else batch.clean, forward)


def rebuild(net: Network, batch: Batch, outputs: list[Tensor], real: bool) -> Run:
    """The run in which the senders have these `outputs`, listed as `Run.outputs` lists them."""
    residual = outputs[0].to(net.device, net.dtype)
    run = Run(residual, real)
    for layer, flat, mlp in zip(net.layers, outputs[1::2], outputs[2::2], strict=True):
        heads, mlp = layer.local(flat).unflatten(1, (net.n_heads, -1)), layer.summable(mlp)
        attended = residual + layer.attention_output(heads)
        mlp_input = residual if net.spec["parallel"] else attended
        _append(run, net, residual, layer.project(residual), heads, mlp_input, mlp)
        residual = attended + mlp
    run.inputs.append(residual[: batch.n_answers])
    return run


def final_residual(net: Network, outputs: list[Tensor]) -> Float[Tensor, "row d_model"]:
    """The sum of these senders' outputs and the attention biases."""
    residual = outputs[0].to(net.device, net.dtype)
    for layer, heads, mlp in zip(net.layers, outputs[1::2], outputs[2::2], strict=True):
        residual = residual + layer.attention_output(heads) + layer.summable(mlp)
    return residual


def _append(
    run: Run, net: Network, residual: Tensor, qkv: Tensor, heads: Tensor, mlp_input: Tensor, mlp: Tensor
) -> None:
    run.inputs += [residual] * net.n_units + [mlp_input]
    run.qkv.append(qkv)
    run.heads.append(heads)
    run.mlps.append(mlp)
