"""One block of the user's model, as the engine drives it.

A layer's q, k and v inputs are its *units*, numbered all q, then all k, then all v.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from .matmul import Frozen
from .probes import Norm, weights, wide

if TYPE_CHECKING:
    from collections.abc import Callable

    from jaxtyping import Float

    from .batch import Batch


class Layer:
    """Built inside a trace. Results come back in the wide type, on the device of the first block."""

    def __init__(self, block: Any, spec: dict[str, Any], like: Tensor, frozen: Frozen) -> None:
        self.block, self.frozen = block, frozen
        self.attention_norm = block.get(spec["attention_norm"])
        self.projections = [block.get(path) for path in spec["qkv"]]
        self.out = block.get(spec["attention_out"])
        self.post_norm = block.get(spec["attention_post_norm"]) if spec["attention_post_norm"] else None
        self.mlp_norm = block.get(spec["mlp_norm"]) if spec["mlp_norm"] else self.attention_norm
        self.mlp_parts = [block.get(path) for path in spec["mlp"]]
        self.residual_scale = spec["residual_scale"]
        self.n_heads, n_kv_heads = spec["n_heads"], spec["n_kv_heads"]
        self.n_units = self.n_heads + 2 * n_kv_heads
        self.dtype, self.home = like.dtype, like.device
        self.device = next((p.device for p in block._module.parameters() if not p.is_meta), like.device)

        like = like.to(self.device)
        self.norm = Norm(self.attention_norm, like)
        self.widths = self._read_projections(like)
        self.d_head = sum(self.widths) // self.n_units
        self.post = None if self.post_norm is None else Norm(self.post_norm, like)

        # slots[unit] is where the model's own projections put that unit.
        self.slots = list(range(self.n_units))
        self.interleaved = spec["qkv_layout"] == "interleaved"
        if self.interleaved:
            groups = torch.arange(self.n_units).view(n_kv_heads, -1)
            self.slots = torch.cat([groups[:, :-2].flatten(), groups[:, -2], groups[:, -1]]).tolist()
        self.units_by_slot = sorted(range(self.n_units), key=self.slots.__getitem__)
        self._kept: dict[str, Tensor] = {}
        self._arrange(like)

    def _read_projections(self, like: Tensor) -> list[int]:
        """Give the width of each of the q, k and v projections."""
        self.qkv_weights = [weights(projection, like) for projection in self.projections]
        return [len(weight) for weight, _ in self.qkv_weights]

    def _arrange(self, like: Tensor) -> None:
        self.out_weight, self.out_bias = weights(self.out, like.new_empty(self.n_heads * self.d_head))
        blocks = [part for weight, _ in self.qkv_weights for part in weight.split(self.d_head)]
        self.unit_weights = [blocks[slot] for slot in self.slots]
        biases = torch.cat([bias for _, bias in self.qkv_weights])
        self.unit_biases = biases.view(self.n_units, self.d_head)[self.slots]

    def _qkv(self, normed: Tensor) -> list[Tensor]:
        return [self.frozen.linear(normed, weight, bias) for weight, bias in self.qkv_weights]

    def _out(self, heads: Tensor) -> Tensor:
        return self.frozen.linear(heads, self.out_weight, self.out_bias)

    def local(self, x: Tensor) -> Tensor:
        return x.to(self.device, self.dtype)

    def summable(self, x: Tensor) -> Tensor:
        return x.to(self.home, wide(self.dtype))

    def project(self, x: Float[Tensor, "token d_model"]) -> Float[Tensor, "token unit d_head"]:
        """q, k and v when every unit reads the same input."""
        parts = self._qkv(self.attention_norm(self.local(x)))
        qkv = (parts[0] if len(parts) == 1 else torch.cat(parts, -1)).unflatten(-1, (self.n_units, -1))
        return qkv[:, self.slots] if self.interleaved else qkv

    def project_each(
        self, x: Float[Tensor, "unit token d_model"], units: list[int]
    ) -> Float[Tensor, "token unit d_head"]:
        """q, k and v when each of `units` has an input of its own."""
        normed = self.attention_norm(self.local(x))
        weights = self._derived(f"reading {units}", lambda: torch.stack([self.unit_weights[u].T for u in units]))
        return torch.baddbmm(self.unit_biases[units, None], normed, weights).transpose(0, 1)

    def constant_part(self) -> Float[Tensor, "unit d_head"]:
        """q, k and v for an input of zeros: what the biases of the norm and the projections give."""
        zeros = self.norm.bias.new_zeros(1, len(self.norm.bias))
        return self._derived("constant", lambda: self.summable(self.project(zeros)[0]))

    def folded(self, dtype: torch.dtype) -> Float[Tensor, "unit d_head d_model"]:
        """Every unit's weights, with the norm's gain and centring folded in."""

        def fold() -> Tensor:
            weights = self.summable(torch.stack(self.unit_weights)).mul_(self.summable(self.norm.gain))
            return weights.sub_(weights.mean(-1, keepdim=True) * self.norm.centred).to(dtype)

        return self._derived(f"folded {dtype}", fold)

    def writing(
        self, heads: list[int] | None = None, dtype: torch.dtype | None = None
    ) -> Float[Tensor, "head d_head d_model"]:
        """The weights that take these heads' recorded outputs to the residual stream."""
        weight = self.out_weight.T.unflatten(0, (self.n_heads, self.d_head))
        chosen = slice(None) if heads is None or len(heads) == self.n_heads else heads
        return self._derived(
            f"writing {chosen} {dtype}", lambda: self._into_residual(weight[chosen]).to(dtype=dtype).contiguous()
        )

    def sending(self, delta: Float[Tensor, "head token d_head"], heads: list[int]) -> tuple[Tensor, Tensor | None]:
        """What these heads' changes add to the residual stream: as the two factors of a product, or else whole."""
        return delta, self.writing(heads)

    def sent(self, delta: Float[Tensor, "head token d_head"], heads: list[int]) -> Float[Tensor, "head token d_model"]:
        value, weight = self.sending(delta, heads)
        return value if weight is None else torch.bmm(value, weight)

    def _derived(self, key: str, make: Callable[[], Tensor]) -> Tensor:
        """A tensor made from the weights. A small model keeps its latest, up to about its own size."""
        if key in self._kept:
            return self._kept[key]
        value = make()
        if self.frozen.names:
            if sum(x.numel() for x in self._kept.values()) > 4 * self.out_weight.numel():
                self._kept.clear()
            self._kept[key] = value
        return value

    def attend(
        self, batch: Batch, qkv: Float[Tensor, "row unit d_head"], rows: int
    ) -> Float[Tensor, "row head d_head"]:
        """Let the model's attention run on these q, k and v, and skip the rest of the block. Gives the first `rows`."""
        if self.interleaved:
            qkv = qkv[:, self.units_by_slot]
        blank = self.attention_norm.input
        self.attention_norm.skip(blank)
        for projection, part in zip(self.projections, qkv.flatten(1).split(self.widths, -1), strict=True):
            projection.skip(batch.spread(part))  # A tensor of its own, which the model may change in place.
        heads = self.out.input
        self.out.skip(blank)
        for module in [self.mlp_norm] * (self.mlp_norm is not self.attention_norm) + self.mlp_parts:
            module.skip(module.input)
        return batch.gather(heads.reshape(-1, self.n_heads, self.d_head), rows)

    def rescale(self, heads: Float[Tensor, "token head d_head"]) -> Float[Tensor, "token head d_head"]:
        """Heads' outputs as they are recorded: where a norm follows attention, with this run's scale."""
        if self.post is None:
            return heads
        total = self._out(heads.flatten(1)).to(wide(self.dtype))
        return (heads * self.post.scale(total)[..., None]).to(self.dtype)

    def attention_output(self, heads: Float[Tensor, "token head d_head"]) -> Float[Tensor, "token d_model"]:
        """What recorded heads, and the output bias, add to the residual stream."""
        return self._into_residual(self._out(self.local(heads).flatten(1)))

    def attention_through(self, heads: Float[Tensor, "token head d_head"], visit: Callable[[Tensor], Tensor]) -> Tensor:
        """What attention adds to the residual stream, if `visit` may replace its own output first."""
        own = visit(self.summable(self._out(self.local(heads).flatten(1))))
        return self.followed("a", own)

    def followed(self, sublayer: str, own: Float[Tensor, "token d_model"]) -> Float[Tensor, "token d_model"]:
        """What attention ("a") or the MLP ("m") adds to the residual stream, if this is its own output."""
        if self.post_norm is None:
            return self._added(own)
        return self._added((self.post_norm if sublayer == "a" else self.mlp_parts[-1])(self.local(own)[None])[0])

    def mlp(
        self, x: Float[Tensor, "token d_model"], visit: Callable[[Tensor], Tensor] | None = None
    ) -> Float[Tensor, "token d_model"]:
        """What the MLP adds to the residual stream when it reads `x`. `visit` may replace its own output first."""
        x, last = self.mlp_norm(self.local(x)[None]), len(self.mlp_parts) - 1 - (self.post_norm is not None)
        for place, part in enumerate(self.mlp_parts):
            with self.frozen:
                x = part(x)
            if visit is not None and place == last:
                x = self.local(visit(self.summable(x[0])))[None]
        return self._added(x[0])

    def _added(self, x: Tensor) -> Tensor:
        return self.summable(x if self.residual_scale == 1 else x * self.residual_scale)

    def _into_residual(self, x: Tensor) -> Tensor:
        x = self.summable(x if self.post is None else x * self.post.gain)
        return x if self.residual_scale == 1 else x * self.residual_scale
