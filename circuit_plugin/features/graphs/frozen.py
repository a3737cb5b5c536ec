"""One prompt's run, and the affine network that is left when its attention, norms' scales and MLPs are frozen.

What stays live is attention's path through its values, and a transcoder's skip term. `Frozen.push` takes changes to
the residual stream up through a layer, and `pull` takes gradients down. Both need only the positions that can matter.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from ...engine.batch import Batch, unscored
from ...engine.cpu import linear
from ...engine.nnsight_internals import module_of
from ...engine.projections import effective_weights
from ...engine.sites import run_sites
from ...errors import InputError

if TYPE_CHECKING:
    from jaxtyping import Float

    from ...engine.layer import Layer
    from ...engine.network import Network
    from ...engine.norm import Norm

    type Streams = Float[Tensor, "n pos d_model"]


def in_order(net: Network, prompts: list[list[int]]) -> Batch:
    """Every token is a row, by prompt and then by position."""
    return Batch([unscored(ids, ids, list(range(len(ids)))) for ids in prompts], net.device, starts=[0] * len(prompts))


class HeldNorm:
    """A norm's linear part, at the scale that it has on these inputs."""

    def __init__(self, norm: Norm, x: Float[Tensor, "pos d_model"], with_gain: bool = True) -> None:
        norm.measure()
        self.centre, self.scale = norm.centre, norm.scale(norm.centre(x))
        self.gain = norm.gain.to(x) if with_gain else torch.ones_like(x[0])

    def push(self, x: Tensor, at: Tensor | slice) -> Tensor:
        return self.centre(x) * self.scale[at] * self.gain

    def pull(self, gradient: Tensor, at: Tensor | slice) -> Tensor:
        return self.centre(gradient * self.gain) * self.scale[at]


class Frozen:
    """One layer of it. Everything is on the first device, in the type that sums are kept in."""

    def __init__(self, layer: Layer, sites: dict[str, Tensor], pattern: Float[Tensor, "head query key"]) -> None:
        self.layer, index, like = layer, layer.index, sites["input"]
        stream = sites[f"r{index - 1}"] if index else like
        self.mlp_input = stream if layer.parallel else sites[f"mid{index}"]
        self.own_output, self.added = sites[f"mo{index}"], sites[f"m{index}"]
        before = HeldNorm(layer.attention.norm_before, stream)
        weight, self.value_bias = (x.to(like) for x in _value_weights(layer))
        self.value_weight, self.values = weight, before.centre(weight * before.gain)
        self.n_groups = len(weight) // layer.d_head
        after = layer.attention.norm_after.scale(sites[f"ao{index}"])
        self.pattern = pattern.to(like).unflatten(0, (self.n_groups, -1))
        self.weights = self.pattern * after * before.scale[:, 0]
        """[key-value head, query head, query, key], with both norms' scales."""
        is_plain = not layer.attention.norm_after.is_present and layer.attention.multiplier == 1
        self.writing = (layer.out_weight.T if is_plain else layer.writing().flatten(0, 1)).to(like)
        self.skip: tuple[HeldNorm | None, Tensor, HeldNorm | None, float] | None = None
        """How a transcoder's skip term reads, its weight, how it writes, and the multiplier."""
        heads = sites[f"z{index}"]
        if (self.heads(stream[None])[0] - heads).norm() > (0.05 if layer.dtype.itemsize == 2 else 1e-3) * heads.norm():
            raise InputError(f"In layer {index}, heads are not their attention times a linear value, as a graph needs.")

    def heads(self, streams: Streams) -> Float[Tensor, "n pos heads_width"]:
        """What the heads give for these streams under the frozen pattern, with the norm live."""
        normed = self.layer.attention.norm_before(self.layer.local(streams)).to(streams)
        values = linear(normed, self.value_weight, self.value_bias).unflatten(-1, (self.n_groups, -1))
        return torch.einsum("ghqk,nkgd->nqghd", self.pattern, values).flatten(2)

    def push_attention(self, changes: Streams, first: int) -> Streams:
        """What attention adds for changes to the stream at the positions from `first` on."""
        values = linear(changes, self.values).unflatten(-1, (self.n_groups, -1))
        heads = torch.einsum("ghqk,nkgd->nqghd", self.weights[..., first:, first:], values)
        return linear(heads.flatten(2), self.writing.T)

    def pull_attention(self, gradients: Streams) -> Streams:
        """What attention adds to gradients at the first positions."""
        at_heads = linear(gradients, self.writing).unflatten(-1, (*self.weights.shape[:2], -1))
        end = gradients.shape[1]
        return linear(
            torch.einsum("ghqk,nqghd->nkgd", self.weights[..., :end, :end], at_heads).flatten(2), self.values.T
        )

    def _spread(self, changes: Float[Tensor, "n d_model"], at: int) -> Streams:
        """`push_attention` for changes at one position. Each head writes one vector, which the queries share out."""
        values = linear(changes, self.values).unflatten(-1, (self.n_groups, -1))
        written = torch.einsum("ngd,ghdm->ghnm", values, self.writing.unflatten(0, (*self.weights.shape[:2], -1)))
        return torch.einsum("ghq,ghnm->nqm", self.weights[..., at:, at], written)

    def _gather(self, gradients: Float[Tensor, "n d_model"], at: int) -> Streams:
        """`pull_attention` for gradients at one position, likewise."""
        at_heads = linear(gradients, self.writing).unflatten(-1, (*self.weights.shape[:2], -1))
        read = torch.einsum("nghd,gdm->ghnm", at_heads, self.values.unflatten(0, (self.n_groups, -1)))
        return torch.einsum("ghk,ghnm->nkm", self.weights[..., at, : at + 1], read)

    def push(self, changes: Streams, first: int, new: int = 0) -> tuple[Streams, Streams]:
        """The changes that the MLP reads, and those after the layer. The last `new` rows are zero after `first`."""
        attended, old = changes.clone(), len(changes) - new
        if old:
            attended[:old] += self.push_attention(changes[:old], first)
        if new:
            attended[old:] += self._spread(changes[old:, 0], first)
        read = changes if self.layer.parallel else attended
        if self.skip is None:
            return read, attended
        (reads, weight, writes, multiplier), at = self.skip, slice(first, None)
        skipped = linear(reads.push(read, at) if reads else read, weight) * multiplier
        return read, attended + (writes.push(skipped, at) if writes else skipped)

    def pull(self, gradients: Streams, readers: Float[Tensor, "new d_model"]) -> Streams:
        """From gradients after the layer to those before it. `readers` at the last position join as further rows."""
        joining = gradients.new_zeros(len(readers), *gradients.shape[1:])
        joining[:, -1] = readers
        at_mlp = None
        if self.skip is not None and len(gradients):
            (reads, weight, writes, multiplier), at = self.skip, slice(gradients.shape[1])
            at_mlp = linear(writes.pull(gradients, at) if writes else gradients, weight.T) * multiplier
            at_mlp = reads.pull(at_mlp, at) if reads else at_mlp
        if self.layer.parallel:
            before = gradients + self.pull_attention(gradients)
            return torch.cat([before if at_mlp is None else before + at_mlp, joining])
        attended = torch.cat([gradients if at_mlp is None else gradients + at_mlp, joining])
        if old := len(gradients):
            attended[:old] += self.pull_attention(attended[:old])
        if len(readers):
            attended[old:] += self._gather(readers, gradients.shape[1] - 1)
        return attended


class FrozenRun:
    def __init__(self, net: Network, ids: list[int]) -> None:
        if net.layout["attention_inputs"] == "layer":
            raise InputError("A graph needs attention with plain values, and this model's is latent, linear or shared.")
        self.net, self.ids, sites, patterns = net, ids, dict[str, Tensor](), list[Tensor]()
        batch, attention = in_order(net, [ids]), net.layout["attention_outs"][0].rpartition(".")[0]
        # From the same run as the rest: Pythia's attention scores are so large that another's rounding would show.
        with net.plain_attention() as hooks:
            for layer in net.layers:
                module = module_of(layer.block).get_submodule(attention)
                hooks.enter_context(module.register_forward_hook(lambda _, __, output: patterns.append(output[1])))
            self.final = run_sites(net, batch, sites.setdefault)
        if not self.final.isfinite().all():
            raise InputError("The prompt gave a value that is not finite. Load the model in float32 or bfloat16.")
        if [getattr(x, "shape", None) for x in patterns] != [(1, net.n_heads, len(ids), len(ids))] * len(net.layers):
            raise InputError("This model's attention does not give its weights, which a graph needs.")
        self.layers = [Frozen(layer, sites, patterns.pop(0)[0]) for layer in net.layers]
        self.last_norm = HeldNorm(net.last_norm, self.final)
        module = module_of(net.model)
        # Position embeddings have no node. Without them, all that enters the first block is the token's.
        names = [name.rpartition(".")[2] for name, _ in module.named_modules()]
        has_positions = any(name in ("wpe", "embed_positions", "position_embeddings") for name in names)
        self.inputs = module.get_input_embeddings()(batch.clean[0]).to(self.final) if has_positions else sites["input"]


def _value_weights(layer: Layer) -> tuple[Tensor, Tensor]:
    if layer.n_qkv == 3 and layer.n_queries == 0:
        return effective_weights(layer.attention.modules[2], layer.attention.norm_before.like, layer.products.packed)
    return torch.cat(layer.qkv_weights[-layer.n_kv_heads :]), layer.qkv_biases[-layer.n_kv_heads :].flatten()
