"""Runs in which whole vectors can be read and replaced where SAEs attach.

Sites are `input` and, for layer 3: `z3` (the heads' outputs, before their projection), `a3` (what attention adds),
`mid3` (the residual stream after that), `m3` (what the MLP adds) and `r3` (the residual stream after the block).
`ao3` and `mo3` are the own outputs of attention and the MLP, before any norm or multiplier that follows them.
"""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from .batch import Batch
from .places import place_of

if TYPE_CHECKING:
    from collections.abc import Callable

    from jaxtyping import Bool, Float

    from ..tasks.encoding import Example
    from .network import Network

    type Visit = Callable[[str, Tensor], Tensor]


def whole_batch(net: Network, examples: list[Example], side: str = "clean") -> Batch:
    """A row for every token of the clean or the corrupted prompts. Both have the same rows."""
    alone: list[Any] = [{**example, "clean": example[side], "corrupted": None} for example in examples]  # type: ignore[literal-required]
    return Batch(alone, net.device)


def ordinary_rows(batch: Batch, bos: int | None) -> Bool[Tensor, "row"]:
    """All but a leading BOS, whose huge activations are the same in every prompt and are left alone."""
    first = batch.clean[:, 0].to(batch.pair.device)[batch.pair]
    return (batch.position > 0) | (first != (-1 if bos is None else bos))


def run_sites(
    net: Network, batch: Batch, visit: Visit, start: tuple[int, Tensor] | None = None, layers: int | None = None
) -> Float[Tensor, "row d_model"]:
    """The residual stream after the first `layers` layers, with each site's value replaced by what `visit` gives.

    `start` is a layer and the residual stream that enters it. Earlier layers are then not run.
    """
    first, last = (start[0] if start else 0), len(net.layers) if layers is None else layers

    def forward() -> Tensor:
        embedded = batch.gather(net.take_input(), batch.n_rows)
        residual = start[1] if start else visit("input", embedded)
        net.bypass(net.layers[:first])
        for index in range(first, last):
            layer = net.layers[index]
            heads = layer.attend(batch, layer.project(residual), batch.n_rows)
            heads = layer.local(visit(f"z{index}", layer.summable(heads).flatten(1))).view(heads.shape)
            attention = visit(f"a{index}", layer.attention_through(heads, partial(visit, f"ao{index}")))
            middle = visit(f"mid{index}", residual + attention)
            mlp = visit(
                f"m{index}", layer.mlp(residual if net.spec["parallel"] else middle, partial(visit, f"mo{index}"))
            )
            residual = visit(f"r{index}", middle + mlp)
        net.bypass(net.layers[max(first, last) :])
        return residual

    return net.trace(batch.clean, forward)


def read_sites(net: Network, batch: Batch, sites: list[str]) -> dict[str, Tensor]:
    """The untouched model's values at these sites."""
    values: dict[str, Tensor] = {}

    def keep(site: str, x: Tensor) -> Tensor:
        if site in sites:
            values[site] = x
        return x

    with torch.no_grad():
        run_sites(net, batch, keep, layers=1 + max(place_of(site)[0] for site in sites))
    return values
