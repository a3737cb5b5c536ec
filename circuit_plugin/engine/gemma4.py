"""Gemma 4, whose blocks are more than two sublayers.

A block ends by multiplying the whole residual stream by a constant. The engine's stream leaves those factors out, so
that it stays a plain sum, and each layer has the *unit* that takes it back to the model's own.

All that a block adds after attention is its MLP node: the MLP proper, any experts beside it, and any gated embedding
after it. The input's output holds those embeddings too, after the residual stream. Each reaches its layer by the edge
from the input to that layer's MLP.
"""

from __future__ import annotations

import math
from itertools import accumulate
from operator import mul
from typing import TYPE_CHECKING, Any, override

import torch
from torch import Tensor

from .coarse import CoarseLayer
from .nnsight_internals import module_of
from .norm import Norm
from .rules import PLAIN, halved

if TYPE_CHECKING:
    from jaxtyping import Float, Int

    from ..models.architecture import Layout
    from .batch import Batch
    from .layer import Sublayer
    from .rules import Rules

NORMS = (
    "pre_feedforward_layernorm",
    "post_feedforward_layernorm",
    "pre_feedforward_layernorm_2",
    "post_feedforward_layernorm_1",
    "post_feedforward_layernorm_2",
    "post_per_layer_input_norm",
)


def stream_units(blocks: list[Any], layout: Layout) -> list[float]:
    """For each layer and then the logits. They lie around 1, since together the factors may be as small as 1e-13."""
    if not layout["gemma4"]:
        return [1.0] * (len(blocks) + 1)
    factors = torch.cat([module_of(block).layer_scalar.cpu() for block in blocks]).tolist()
    if not min(factors) > 0:
        raise ValueError("a block multiplies the residual stream by zero or less")
    return list(accumulate(factors, mul, initial=1 / math.sqrt(math.prod(factors))))


def own_embeddings(decoder: Any, ids: Int[Tensor, "pair pos"], embedded: Tensor) -> Float[Tensor, "pair pos width"]:
    """Every layer's, side by side. `embedded` is what enters the first block."""
    return decoder.project_per_layer_inputs(embedded, decoder.get_per_layer_inputs(ids, embedded)).flatten(-2)


class Gemma4Layer(CoarseLayer):
    @override
    def _read_inputs(self, layout: Layout, like: Tensor) -> None:
        CoarseLayer._read_inputs(self, layout, like)
        block = module_of(self.block)
        self.norms = {name: Norm(self.block.get(name), like) for name in NORMS if hasattr(block, name)}
        self.own_width, self.has_experts = (
            getattr(block, "hidden_size_per_layer_input", 0) or 0,
            hasattr(block, "experts"),
        )
        self.d_model = like.shape[-1]

    @override
    def own_part(self, embedded: Tensor) -> Tensor:
        return embedded[..., self.d_model + self.index * self.own_width :][..., : self.own_width]

    @override
    def _read_heads(self, batch: Batch, blank: Tensor, rows: int) -> Tensor:
        heads = CoarseLayer._read_heads(self, batch, blank, rows)
        if self.has_experts:
            self.block.experts.skip(self.block.experts.input)
        return heads

    @override
    def _mlp(self, x: Tensor, rules: Rules) -> Tensor:
        block, stream = self.block, self.local(x[:, : self.d_model] * self.unit)

        def norm(name: str, x: Tensor) -> Tensor:
            normed = self.norms[name](x, rules)
            return halved(normed) if rules["halve_gates"] and name.startswith("pre") else normed

        with self.products, self._holding_gains(rules):
            added = block.mlp(norm("pre_feedforward_layernorm", stream))
            if self.has_experts:
                _, shares, chosen = block.router(stream)
                routed = block.experts(norm("pre_feedforward_layernorm_2", stream), chosen, shares)
                added = norm("post_feedforward_layernorm_1", added) + norm("post_feedforward_layernorm_2", routed)
            added = norm("post_feedforward_layernorm", added)
            if not self.own_width:
                return added
            gated = block.act_fn(block.per_layer_input_gate(stream + added)) * self.local(x[:, self.d_model :])
            return self.summable(added) + norm("post_per_layer_input_norm", block.per_layer_projection(gated))

    @override
    def added(self, sublayer: Sublayer, own: Tensor, rules: Rules = PLAIN) -> Tensor:
        if sublayer is self.mlp:  # Its norms are inside it.
            return self.summable(own) / self.unit
        return CoarseLayer.added(self, sublayer, own, rules)
