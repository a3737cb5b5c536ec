"""Runs in which whole vectors can be read and replaced where SAEs attach.

Sites are `input` and, for layer 3: `z3` (the heads' outputs, before their projection), `a3` (what attention adds),
`mid3` (the residual stream after that), `m3` (what the MLP adds) and `r3` (the residual stream after the block).
In a run by `neurons`, `m3` is instead the input of the MLP's down projection.
`ao3` and `mo3` are the own outputs of attention and the MLP, before any norm or multiplier that follows them.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, override

import torch
from torch import Tensor

from .batch import Batch
from .rules import PLAIN
from .site_names import layer_and_kind
from .walk import Walk

if TYPE_CHECKING:
    from collections.abc import Callable

    from jaxtyping import Bool, Float

    from ..tasks.example import Example
    from .layer import Layer
    from .network import Network
    from .rules import Rules

    type Visit = Callable[[str, Tensor], Tensor]


def whole_batch(net: Network, examples: list[Example]) -> Batch:
    """A live row for every token of the clean prompts."""
    return Batch(examples, net.device, starts=[0] * len(examples))


def ordinary_rows(batch: Batch, bos: int | None) -> Bool[Tensor, "row"]:
    """All but a leading BOS, whose huge activations are the same in every prompt and are left alone."""
    first = batch.clean[batch.pair, 0]
    return (batch.position > 0) | (first != (-1 if bos is None else bos))


def run_sites(
    net: Network,
    batch: Batch,
    visit: Visit,
    start: tuple[int, Tensor] | None = None,
    layers: int | None = None,
    neurons: bool = False,
    rules: Rules = PLAIN,
) -> Float[Tensor, "row d_model"]:
    """The residual stream after the first `layers` layers, with each site's value replaced by what `visit` gives.

    `start` is a layer and the residual stream that enters it. Earlier layers are then not run.
    """
    first, last = (start[0] if start else 0), len(net.layers) if layers is None else layers

    def forward() -> Tensor:
        embedded = batch.gather(net.take_input(), batch.n_rows)
        residual = start[1] if start else visit("input", embedded)
        net.bypass(net.layers[:first])
        residual = _Visiting(batch, visit, neurons, rules).through(net.layers[first:last], residual)
        net.bypass(net.layers[max(first, last) :])
        return residual

    return net.trace_by(rules, batch.clean, forward)


class _Visiting(Walk):
    def __init__(self, batch: Batch, visit: Visit, neurons: bool, rules: Rules) -> None:
        self.batch, self.visit, self.neurons, self.rules = batch, visit, neurons, rules

    @override
    def heads(self, layer: Layer, qkv: Tensor) -> Tensor:
        heads = self.attend(layer, qkv)
        return self._at("z", layer, heads.flatten(1)).view(heads.shape)

    @override
    def add_heads(self, layer: Layer, stream: Tensor, heads: Tensor) -> Tensor:
        own = self._at("ao", layer, layer.attention_output(heads))
        added = self._at("a", layer, layer.added(layer.attention, own, self.rules))
        return self._at("mid", layer, stream + added.to(stream))

    @override
    def mlp(self, layer: Layer, stream: Tensor) -> Tensor:
        if self.neurons:
            own = layer.mlp_by_neurons(stream, lambda x: self._at("m", layer, x), self.rules)
            return layer.added(layer.mlp, own, self.rules).to(stream)
        own = self._at("mo", layer, layer.mlp_output(stream, self.rules))
        return self._at("m", layer, layer.added(layer.mlp, own, self.rules))

    @override
    def add_mlp(self, layer: Layer, stream: Tensor, mlp: Tensor) -> Tensor:
        return self._at("r", layer, stream + mlp)

    def _at(self, kind: str, layer: Layer, value: Tensor) -> Tensor:
        return self.visit(f"{kind}{layer.index}", layer.summable(value).to(self.batch.pair.device))


def read_sites(net: Network, batch: Batch, sites: list[str], neurons: bool = False) -> dict[str, Tensor]:
    """The untouched model's values at these sites."""
    values: dict[str, Tensor] = {}

    def keep(site: str, x: Tensor) -> Tensor:
        if site in sites:
            values[site] = x
        return x

    with torch.no_grad():
        run_sites(net, batch, keep, layers=1 + max(layer_and_kind(site)[0] for site in sites), neurons=neurons)
    return values


def read_corrupted_sites(net: Network, batch: Batch, sites: list[str], neurons: bool = False) -> dict[str, Tensor]:
    """The same on the corrupted prompts, for each row of a whole batch."""
    other, rows = batch.counterpart()
    return {site: x[rows] for site, x in read_sites(net, other, sites, neurons).items()}
