"""Layers whose attention's inputs cannot be split by head.

Their "q, k and v vectors" are the normalised inputs themselves: one for each projection, or one for the whole layer.
The model does all the rest, up to its output projection.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, override

from torch import Tensor

from .layer import Layer
from .mlp_parts import input_width
from .nnsight_internals import module_of
from .rules import PLAIN

if TYPE_CHECKING:
    from jaxtyping import Float

    from ..models.architecture import Layout
    from .batch import Batch
    from .rules import Rules


class CoarseLayer(Layer):
    @override
    def _read_inputs(self, layout: Layout, like: Tensor) -> None:
        width = input_width(module_of(self.out))
        self.d_head, self.qkv_width, self.n_queries = width // self.n_heads, like.shape[-1], 0

    @override
    def project(self, x: Float[Tensor, "token d_model"], rules: Rules = PLAIN) -> Float[Tensor, "token qkv d_model"]:
        return self.attention.norm_before(self.local(x), rules)[:, None].repeat(1, self.n_qkv, 1)

    @override
    def project_each(
        self, x: Float[Tensor, "qkv token d_model"], numbers: list[int], rules: Rules = PLAIN
    ) -> Float[Tensor, "token qkv d_model"]:
        return self.attention.norm_before(self.local(x), rules).transpose(0, 1)

    @override
    def attend(self, batch: Batch, qkv: Float[Tensor, "row qkv d_model"], rows: int) -> Tensor:
        blank, inputs = self.attention.entry.input, [batch.spread(x) for x in self.local(qkv).unbind(1)]
        if self.attention.norm_before.is_present:
            # Anything but the projections that reads the norm then gets zeros, which the self-check sees.
            self.attention.entry.skip(blank if self.attention.modules else inputs[0])
        for projection, x in zip(self.attention.modules, inputs, strict=False):
            projection.input = x
        return self._read_heads(batch, blank, rows)

    @override
    def at_inputs(self, at_vectors: Tensor) -> Tensor:
        norm = self.attention.norm_before
        return norm.centre(at_vectors * norm.gain.to(at_vectors)).contiguous()
