"""One layer of the user's model, as the engine drives it.

A layer is two sublayers, attention and an MLP. Each adds this to the residual stream:

    multiplier * norm_after(its own modules(norm_before(what it reads)))

Either norm may be absent. Attention's q, k and v vectors are numbered all q, then all k, then all v.
"""

from __future__ import annotations

from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ..errors import InputError
from .choice import picked
from .cpu import batched
from .mlp_parts import activations, down_projection, is_gated
from .nnsight_internals import module_of
from .norm import Norm
from .projections import Product, effective_weights, wide
from .rules import PLAIN, halved, with_held_gain

if TYPE_CHECKING:
    from collections.abc import Callable

    from jaxtyping import Float, Shaped

    from ..models.architecture import Layout, SublayerLayout
    from .batch import Batch
    from .cpu import FrozenProducts
    from .rules import Rules
    from .thrift import Thrift


class Sublayer:
    """Attention's `modules` are its q, k and v projections. The MLP's are all of it, in order."""

    def __init__(self, block: Any, layout: SublayerLayout, like: Tensor, unit: float) -> None:
        before, after = layout["norm_before"], layout["norm_after"]
        self.norm_before = Norm(block.get(before) if before else None, like, unit)
        self.modules = [block.get(path) for path in layout["modules"]]
        self.norm_after = Norm(block.get(after) if after else None, like)
        self.multiplier = layout["multiplier"] / unit
        self.entry = block.get(before or layout["modules"][0])
        """The module whose input is what this sublayer reads."""

    def multiplied(self, x: Tensor) -> Tensor:
        return x if self.multiplier == 1 else x * self.multiplier


class Layer:
    """Built inside a trace. It takes tensors from any device, and computes on its own."""

    own_width = 0
    """Of any embedding that only this layer's MLP reads."""

    def __init__(
        self,
        block: Any,
        index: int,
        layout: Layout,
        like: Tensor,
        products: FrozenProducts,
        thrift: Thrift,
        unit: float = 1.0,
    ) -> None:
        """The model's own residual stream is here `unit` times the engine's."""
        self.block, self.index, self.parallel = block, index, layout["parallel"]
        self.products, self.thrift, self.unit = products, thrift, unit
        self.n_heads, self.n_kv_heads = layout["n_heads"], layout["n_kv_heads"]
        self.n_qkv, self.n_queries = layout["n_qkv"], self.n_heads
        """Its inputs for attention, and how many of the first affect only their own position."""
        self.first_sender = 1 + index * (self.n_heads + 1)
        """The number of its first head. Its other heads follow, then its MLP."""
        self.first_receiver = index * (self.n_qkv + 1)
        """The number of its first q. Its other q, k and v inputs follow, then its MLP."""
        self.dtype = like.dtype
        self.device = next((p.device for p in module_of(block).parameters() if not p.is_meta), like.device)

        like = like.to(self.device)
        self.attention, self.mlp = (Sublayer(block, part, like, unit) for part in (layout["attention"], layout["mlp"]))
        self.mlp_paths = layout["mlp"]["modules"]
        self.mlp_shares_norm = self.mlp.entry is self.attention.entry
        outs = [path for path in layout["attention_outs"] if hasattr(module_of(block), path.partition(".")[0])]
        self.out = block.get(outs[0])
        self.attention.norm_before.measure()
        self.attention.norm_after.measure()
        self.mlp_returns_more = layout["mlp_returns_more"] and isinstance(
            self.mlp.modules[-1](like.new_zeros(1, 1, like.shape[-1])), tuple
        )
        self._kept: dict[str, Tensor] = {}
        self._constant: Tensor | None = None
        self._read_inputs(layout, like)
        self._read_output(like.new_zeros(self.n_heads * self.d_head))

    def local(self, x: Tensor) -> Tensor:
        """As the layer's own modules take it."""
        return x.to(self.device, self.dtype)

    def summable(self, x: Tensor) -> Tensor:
        """As the engine adds it up."""
        return x.to(self.device, wide(self.dtype))

    @property
    def store(self) -> torch.device:
        """Where what it has computed is kept."""
        return self.thrift.store(self.device)

    def heads_of(self, by_sender: Shaped[Tensor, "... sender"]) -> Shaped[Tensor, "... head"]:
        return by_sender[..., self.first_sender : self.first_sender + self.n_heads]

    def own_part(self, embedded: Float[Tensor, "... width"]) -> Float[Tensor, "... own_width"]:
        """Of the input's output, the embedding that only this layer's MLP reads."""
        return embedded[..., :0]

    def mlp_input(self, stream: Float[Tensor, "row d_model"], embedded: Float[Tensor, "row width"]) -> Tensor:
        """The residual stream, followed by that embedding."""
        return torch.cat([stream, self.own_part(embedded)[: len(stream)].to(stream)], -1) if self.own_width else stream

    # Running it

    def project(self, x: Float[Tensor, "token d_model"], rules: Rules = PLAIN) -> Float[Tensor, "token qkv d_head"]:
        """q, k and v when all read the same input."""

        def project(x: Tensor) -> Tensor:
            parts = self._qkv(self.attention.norm_before(self.local(x), rules))
            qkv = (parts[0] if len(parts) == 1 else torch.cat(parts, -1)).unflatten(-1, (self.n_qkv, -1))
            return qkv.index_select(1, self.to_numbers) if self.interleaved else qkv

        return self.thrift.by_rows(project, x)

    def project_each(
        self, x: Float[Tensor, "qkv token d_model"], numbers: list[int], rules: Rules = PLAIN
    ) -> Float[Tensor, "token qkv d_head"]:
        """The q, k and v vectors with these numbers, when each has an input of its own."""

        def weights() -> Tensor:
            return self._derived(f"reading {numbers}", lambda: torch.stack([self.qkv_weights[n] for n in numbers]).mT)

        def project(x: Tensor) -> Tensor:
            normed = self.attention.norm_before(self.local(x), rules)
            return Product.apply(normed, weights).transpose(0, 1) + picked(self.qkv_biases, numbers, 0)

        return self.thrift.by_rows(project, x)

    def attend(self, batch: Batch, qkv: Float[Tensor, "row qkv d_head"], rows: int) -> Float[Tensor, "row head d_head"]:
        """Let the model's attention run on these q, k and v, and skip the rest of the block. Gives the first `rows`."""
        qkv = self.local(qkv).index_select(1, self.to_slots) if self.interleaved else self.local(qkv)
        blank = self.attention.entry.input
        if self.attention.norm_before.is_present:
            self.attention.entry.skip(blank)
        for projection, part in zip(self.attention.modules, qkv.flatten(1).split(self.widths, -1), strict=True):
            projection.skip(batch.spread(part))  # A tensor of its own, which the model may change in place.
        return self._read_heads(batch, blank, rows)

    def _read_heads(self, batch: Batch, blank: Tensor, rows: int) -> Float[Tensor, "row head d_head"]:
        heads = self.out.input
        self.out.skip(blank)
        # A parallel block may have run its MLP's norm already.
        own_norm = self.mlp.norm_before.is_present and not self.parallel
        for module in [self.mlp.entry] * own_norm + self.mlp.modules:
            is_tuple = self.mlp_returns_more and module is self.mlp.modules[-1]
            module.skip((module.input, None) if is_tuple else module.input)
        return batch.gather(heads.reshape(-1, self.n_heads, self.d_head), rows)

    def attention_output(self, heads: Float[Tensor, "token head d_head"]) -> Float[Tensor, "token d_model"]:
        """Attention's own output, before any norm or multiplier."""
        return self._out(self.local(heads).flatten(1))

    def mlp_output(self, x: Float[Tensor, "token d_model"], rules: Rules = PLAIN) -> Float[Tensor, "token d_model"]:
        """The MLP's own output when it reads `x`, before any norm or multiplier."""
        return self.thrift.by_rows(lambda x: self._mlp(x, rules), x)

    def _mlp(self, x: Tensor, rules: Rules) -> Tensor:
        x = self.mlp.norm_before(self.local(x)[None], rules)
        if rules["halve_gates"] and is_gated(module_of(self.block), self.mlp_paths):
            x = halved(x)
        with self.products, self._holding_gains(rules):
            for module in self.mlp.modules:
                x = module(x)
        return (x[0] if self.mlp_returns_more else x).flatten(0, -2)

    def _holding_gains(self, rules: Rules) -> ExitStack:
        hooks = ExitStack()
        if rules["hold_activation_gain"] and torch.is_grad_enabled():
            for module in activations(module_of(self.block), self.mlp_paths):
                hooks.enter_context(module.register_forward_hook(with_held_gain))
        return hooks

    def mlp_by_neurons(
        self, x: Float[Tensor, "token d_model"], visit: Callable[[Tensor], Tensor], rules: Rules = PLAIN
    ) -> Float[Tensor, "token d_model"]:
        """As `mlp_output`, with the neurons replaced by what `visit` gives for them."""
        visits = []

        def replace(_: Any, inputs: tuple[Tensor, ...]) -> Tensor:
            visits.append(True)
            return visit(inputs[0].flatten(0, -2)).to(inputs[0]).view_as(inputs[0])

        with self.down_projection().register_forward_pre_hook(replace):
            output = self._mlp(x, rules)
        if not visits:
            raise InputError("Neurons cannot be read in a server's sandbox. Use a trusted key, or a local model.")
        return output

    def down_projection(self) -> Any:
        return down_projection(module_of(self.block), self.mlp_paths)

    def added(self, sublayer: Sublayer, own: Tensor, rules: Rules = PLAIN) -> Float[Tensor, "token d_model"]:
        """What a sublayer adds to the residual stream, if this is its own output."""
        if sublayer.norm_after.is_present:
            own = sublayer.norm_after(self.local(own)[None], rules)[0]
        return self.summable(sublayer.multiplied(own))

    # Heads as senders. A norm after attention is linear in them, once they carry its scale.

    def rescale(self, heads: Float[Tensor, "token head d_head"], rules: Rules = PLAIN) -> Tensor:
        """Heads' outputs as they are recorded: where a norm follows attention, with this run's scale."""
        if not self.attention.norm_after.is_present:
            return heads
        total = self.attention_output(heads).to(wide(self.dtype))
        return (self.local(heads) * self.attention.norm_after.scale(total, rules)[..., None]).to(self.dtype)

    def added_by_heads(self, heads: Float[Tensor, "token head d_head"]) -> Float[Tensor, "token d_model"]:
        """What recorded heads, and the output bias, add to the residual stream."""
        return self._into_residual(self.attention_output(heads))

    def writing(
        self, heads: list[int] | None = None, dtype: torch.dtype | None = None
    ) -> Float[Tensor, "head d_head d_model"]:
        """The weights that take these heads' recorded outputs to the residual stream."""
        weight = self.out_weight.T.unflatten(0, (self.n_heads, self.d_head))
        is_plain = not self.attention.norm_after.is_present and self.attention.multiplier == 1

        def make() -> Tensor:
            own = weight if heads is None else picked(weight, heads, 0)
            if is_plain and dtype == self.dtype and self.device.type != "cpu":
                return own
            return self._into_residual(own).to(dtype=dtype).contiguous()

        return self._derived(f"writing {heads} {dtype}", make)

    def sending(
        self, delta: Float[Tensor, "head token d_head"], heads: list[int]
    ) -> tuple[Tensor, Callable[[], Tensor] | None]:
        """What these heads' changes add to the residual stream: whole, or as a factor and what makes the other."""
        return delta, lambda: self.writing(heads)

    def sent(self, delta: Float[Tensor, "head token d_head"], heads: list[int]) -> Float[Tensor, "head token d_model"]:
        value, weight = self.sending(delta, heads)
        return value if weight is None else torch.bmm(value, weight())

    # Weights

    def constant_part(self) -> Float[Tensor, "qkv d_head"]:
        """q, k and v for an input of zeros: what the biases of the norm and the projections give."""
        if self._constant is None:
            self._constant = self.summable(self.project(torch.zeros_like(self.attention.norm_before.bias)[None])[0])
        return self._constant

    def folded(self, dtype: torch.dtype) -> Float[Tensor, "qkv d_head d_model"]:
        """The weights of every q, k and v vector, with the norm's gain and centring folded in."""
        norm = self.attention.norm_before

        def fold() -> Tensor:
            if not norm.centred:
                return torch.stack(self.qkv_weights).to(dtype).mul_(norm.gain)
            weights = self.summable(torch.stack(self.qkv_weights)).mul_(norm.gain)
            return weights.sub_(weights.mean(-1, keepdim=True)).to(dtype)

        return self._derived(f"folded {dtype}", fold)

    def at_inputs(self, at_vectors: Float[Tensor, "qkv token d_head"]) -> Float[Tensor, "qkv token d_model"]:
        """Gradients at the q, k and v vectors, taken back to the norm's scale."""
        return batched(at_vectors, self.folded(at_vectors.dtype))

    def _read_inputs(self, layout: Layout, like: Tensor) -> None:
        self.widths = self._read_projections(like)
        self.d_head = self.qkv_width = sum(self.widths) // self.n_qkv
        # slots[number] is where the model's own projections put that q, k or v vector.
        self.slots = list(range(self.n_qkv))
        self.interleaved = layout["qkv_layout"] == "interleaved"
        if self.interleaved:
            groups = torch.arange(self.n_qkv).view(self.n_kv_heads, -1)
            self.slots = torch.cat([groups[:, :-2].flatten(), groups[:, -2], groups[:, -1]]).tolist()
            self.to_numbers = torch.tensor(self.slots, device=self.device)
            self.to_slots = self.to_numbers.argsort()
        self._arrange()

    def _read_output(self, like: Tensor) -> None:
        self.out_weight, self.out_bias = effective_weights(self.out, like, self.products.packed)

    def _read_projections(self, like: Tensor) -> list[int]:
        """Give the width of each of the q, k and v projections."""
        self.projections = [effective_weights(module, like, self.products.packed) for module in self.attention.modules]
        return [len(weight) for weight, _ in self.projections]

    def _arrange(self) -> None:
        by_slot = [part for weight, _ in self.projections for part in weight.split(self.d_head)]
        self.qkv_weights = [by_slot[slot] for slot in self.slots]
        biases = torch.cat([bias for _, bias in self.projections])
        self.qkv_biases = biases.view(self.n_qkv, self.d_head)[self.to_numbers if self.interleaved else slice(None)]

    def _qkv(self, normed: Tensor) -> list[Tensor]:
        return [self.products.linear(normed, weight, bias) for weight, bias in self.projections]

    def _out(self, heads: Tensor) -> Tensor:
        return self.products.linear(heads, self.out_weight, self.out_bias)

    def _into_residual(self, x: Tensor) -> Tensor:
        norm = self.attention.norm_after
        return self.attention.multiplied(self.summable(x * norm.gain if norm.is_present else x))

    def _derived(self, key: str, make: Callable[[], Tensor]) -> Tensor:
        """A tensor made from the weights. A small model on a CPU keeps its latest, up to about its own size."""
        if key in self._kept:
            return self._kept[key]
        value = make()
        if self.products.names and self.device.type == "cpu":
            if sum(x.numel() for x in self._kept.values()) > 4 * self.out_weight.numel():
                self._kept.clear()
            self._kept[key] = value
        return value
