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

    def prefixes(self, batch: Batch) -> list[Float[Tensor, "row unit d_head"]]:
        """Each layer's q, k and v on the prefix rows, which every other run of the batch shares."""
        return [qkv[batch.n_live :].detach().clone() for qkv in self.qkv]


def record(
    net: Network,
    batch: Batch,
    prefixes: list[Tensor] | None = None,
    embedded: Callable[[Tensor], Tensor] | None = None,
    edit: Callable[[str, int, Tensor], Tensor] | None = None,
    whole: bool = False,
) -> Run:
    """Run the corrupted prompts or, given the ablated run's `prefixes`, the clean ones.

    `embedded` edits the first block's input, and `edit` each layer's "qkv" and "mlps" values.
    `whole` computes the last layer on every row.
    """
    count = batch.n_rows if prefixes is None else batch.n_live
    edit = edit or (lambda kind, index, value: value)

    def forward() -> Run:
        residual = batch.gather(net.take_input(), count)
        if embedded is not None:
            residual = embedded(residual)
        run = Run(residual, real=True)
        for index, layer in enumerate(net.layers):
            qkv = edit("qkv", index, layer.project(residual))
            if prefixes is not None and len(prefixes[index]):
                qkv = torch.cat([qkv, prefixes[index]])
            rows = count if whole or layer is not net.layers[-1] else batch.n_answers
            heads = layer.rescale(layer.attend(batch, qkv, rows))
            attended = residual[:rows] + layer.attention_output(heads)
            # A slice is a tensor of its own, so its gradient is that of the MLP's branch alone.
            mlp_input = (residual if net.spec["parallel"] else attended)[:rows]
            mlp = edit("mlps", index, layer.mlp(mlp_input))
            _append(run, net, residual, qkv, heads, mlp_input, mlp)
            residual = attended + mlp
        run.inputs.append(residual[: batch.n_answers])
        return run

    return net.trace(batch.corrupted if prefixes is None else batch.clean, forward)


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
