"""Plain runs of the model, with every sender's output kept.

Heads are kept before the output projection: 2 × d_model a layer with the MLP, not (heads + 1) × d_model.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, override

import torch
from torch import Tensor

from .rules import PLAIN
from .walk import Walk

if TYPE_CHECKING:
    from collections.abc import Callable

    from jaxtyping import Float, Int

    from .batch import Batch
    from .layer import Layer
    from .network import Network
    from .rules import Rules


class Run:
    """What a run computed, by rows. The last layer's outputs may cover the answer rows alone."""

    def __init__(self, embedded: Float[Tensor, "row d_input"], real: bool) -> None:
        self.embedded = embedded
        self.real = real
        """Whether each node's output follows from its inputs, which is false of means and zeros."""
        self.heads: list[Float[Tensor, "row head d_head"]] = []
        self.mlps: list[Float[Tensor, "row d_model"]] = []
        self.qkv: list[Float[Tensor, "row qkv d_head"]] = []
        self.inputs: list[Float[Tensor, "row d_model"]] = []
        """What each receiver read, before its norm. The logits come last."""

    def outputs(self) -> list[Tensor]:
        """The input, then each layer's heads and MLP, each as [row, width]: all that `rebuild` needs."""
        layers = zip(self.heads, self.mlps, strict=True)
        return [self.embedded, *(output.flatten(1) for layer in layers for output in layer)]

    def gathered(self, rows: Int[Tensor, "row"], n_answers: int) -> Run:
        """The run with these of its rows. The first `n_answers` are among its own answer rows."""
        taken: dict[int, Tensor] = {}

        def take(values: list[Tensor], for_answers: int) -> list[Tensor]:
            """The last `for_answers` of them are only needed at the answer rows."""
            for index, x in enumerate(values):
                if id(x) not in taken:  # Receivers that read one tensor still do.
                    chosen = rows if index < len(values) - for_answers else rows[:n_answers]
                    taken[id(x)] = x.index_select(0, chosen.to(x.device))
            return [taken[id(x)] for x in values]

        run = Run(take([self.embedded], 0)[0], self.real)
        run.heads, run.mlps, run.qkv = take(self.heads, 1), take(self.mlps, 1), take(self.qkv, 0)
        run.inputs = take(self.inputs, 2)
        return run

    def prefixes(self, batch: Batch) -> list[Float[Tensor, "row qkv d_head"]]:
        """Each layer's q, k and v on the prefix rows, which every other run of the batch shares."""
        return [qkv[batch.n_live :].detach().clone() for qkv in self.qkv]


class Recording(Walk):
    """A forward pass of the corrupted prompts or, given the ablated run's `prefixes`, of the clean ones."""

    def __init__(
        self,
        net: Network,
        batch: Batch,
        prefixes: list[Tensor] | None = None,
        whole: bool = False,
        rules: Rules = PLAIN,
    ) -> None:
        """`whole` computes the last layer on every row."""
        self.net, self.batch, self.prefixes, self.whole, self.rules = net, batch, prefixes, whole, rules
        self.keep = net.thrift.keep
        self.count = batch.n_rows if prefixes is None else batch.n_live

    def record(self, embedded: Callable[[Tensor], Tensor] | None = None) -> Run:
        """`embedded` replaces the first layer's input."""

        def forward() -> Run:
            stream = self.batch.gather(self.net.take_input(), self.count)
            return self.walk(stream if embedded is None else embedded(stream), real=True)

        return self.net.trace_by(
            self.rules, self.batch.corrupted if self.prefixes is None else self.batch.clean, forward
        )

    def walk(self, embedded: Tensor, real: bool) -> Run:
        self.run = Run(self.keep(embedded), real)
        final = self.through(self.net.layers, self.run.embedded[:, : self.net.d_model])
        self.run.inputs.append(self.keep(final[: self.batch.n_answers]))
        return self.run

    @override
    def rows(self, layer: Layer) -> int:
        return self.count if self.whole or layer is not self.net.layers[-1] else self.batch.n_answers

    @override
    def qkv(self, layer: Layer, stream: Tensor) -> Tensor:
        self.run.inputs += [stream.to(layer.store)] * layer.n_qkv
        return Walk.qkv(self, layer, self.run.inputs[-1])

    @override
    def heads(self, layer: Layer, qkv: Tensor) -> Tensor:
        if self.prefixes is not None and len(self.prefixes[layer.index]):
            qkv = torch.cat([qkv, layer.local(self.prefixes[layer.index])])
        self.run.qkv.append(self.keep(qkv))
        heads = self.head_outputs(layer, self.run.qkv[-1])
        self.run.heads.append(self.keep(heads))
        return heads

    @override
    def mlp(self, layer: Layer, stream: Tensor) -> Tensor:
        # A slice is a tensor of its own, so its gradient is that of the MLP's branch alone.
        self.run.inputs.append(layer.mlp_input(stream[: len(self.run.heads[-1])].to(layer.store), self.run.embedded))
        mlp = self.mlp_output(layer, self.run.inputs[-1])
        self.run.mlps.append(self.keep(mlp))
        return mlp

    def head_outputs(self, layer: Layer, qkv: Tensor) -> Tensor:
        return Walk.heads(self, layer, qkv)

    def mlp_output(self, layer: Layer, stream: Tensor) -> Tensor:
        return Walk.mlp(self, layer, stream)


def record(net: Network, batch: Batch, prefixes: list[Tensor] | None = None) -> Run:
    if prefixes is None and batch.is_ragged:
        other, rows = batch.counterpart()
        return Recording(net, other).record().gathered(rows, batch.n_answers)
    return Recording(net, batch, prefixes).record()


class _Rebuilding(Recording):
    """As a recording, but the senders' outputs are given."""

    outputs: list[Tensor]

    @override
    def head_outputs(self, layer: Layer, qkv: Tensor) -> Tensor:
        return layer.local(self.outputs[1 + 2 * layer.index]).unflatten(1, (layer.n_heads, -1))

    @override
    def mlp_output(self, layer: Layer, stream: Tensor) -> Tensor:
        return layer.summable(self.outputs[2 + 2 * layer.index])


def rebuild(net: Network, batch: Batch, outputs: list[Tensor], real: bool) -> Run:
    """The run in which the senders have these `outputs`, listed as `Run.outputs` lists them."""
    walk = _Rebuilding(net, batch)
    walk.outputs = outputs
    return walk.walk(outputs[0].to(net.device, net.dtype), real)


class GivenOutputs(Walk):
    """A walk that computes no sender. `outputs` are listed as `Run.outputs` lists them."""

    def __init__(self, outputs: list[Tensor]) -> None:
        self.outputs = outputs

    @override
    def qkv(self, layer: Layer, stream: object) -> None:
        return None

    @override
    def heads(self, layer: Layer, qkv: None) -> Float[Tensor, "row head d_head"]:
        return self.outputs[1 + 2 * layer.index].unflatten(-1, (layer.n_heads, -1))

    @override
    def mlp(self, layer: Layer, stream: object) -> Float[Tensor, "row d_model"]:
        return layer.summable(self.outputs[2 + 2 * layer.index])


def final_residual(net: Network, outputs: list[Tensor]) -> Float[Tensor, "row d_model"]:
    """The sum of these senders' outputs and the attention biases."""
    return GivenOutputs(outputs).through(net.layers, outputs[0][:, : net.d_model])
