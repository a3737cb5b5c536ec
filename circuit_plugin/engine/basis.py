"""A sparse autoencoder as plain tensors, so that it can travel to a server that has no sae-lens.

At its site a vector is `x = strengths(x) @ directions + rest`. Each strength is a feature node, and the rest is the
site's error node, so nothing is lost. A strength is sae-lens's activation, times the token's own scale if the SAE
normalises its input. Any decoder bias or mean is part of the rest, where it cancels in every difference.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, TypedDict

import torch
from torch import Tensor

if TYPE_CHECKING:
    from jaxtyping import Float

    from .network import Network

    type Vectors = Float[Tensor, "row width"]
    type Strengths = Float[Tensor, "row feature"]


class BasisSettings(TypedDict, total=False):
    size: int
    k: int | None
    """How many features a top-k SAE keeps."""
    norm: str | None
    """How it normalises its input, in sae-lens's words."""
    neurons: bool
    """Whether it is an MLP's neurons."""
    centred: bool
    without_value_bias: bool
    """These two say how TransformerLens had processed the model that it was trained on."""


class Basis:
    """`tensors` and `settings` come from `features.bases.saes`. With no tensors, each dimension is a node."""

    def __init__(self, net: Network, site: str, tensors: dict[str, Tensor], settings: BasisSettings) -> None:
        self.linear, self.settings, self.size = net.unpacked.linear, settings, settings["size"]
        self.tensors = {name: tensor.to(net.device, net.dtype) for name, tensor in tensors.items()}
        # TransformerLens centres what is written to the residual stream only where layer norms make that harmless.
        self.centred = settings.get("centred", False) and net.layers[0].attention.norm_before.centred
        self.shift: Tensor | float = 0.0
        if settings.get("without_value_bias"):
            layer, n_kv_heads = net.layers[int(site[1:])], net.layout["n_kv_heads"]
            values = net.in_trace(layer.constant_part)[-n_kv_heads:]
            self.shift = values.repeat_interleave(net.n_heads // n_kv_heads, 0).flatten()

    def activations(self, x: Vectors) -> Strengths:
        """What sae-lens's `encode` gives."""
        if not self.tensors:
            return x
        tensors, (normalised, _, _) = self.tensors, self._normalise(x)
        projected = self.linear(normalised - tensors["input_bias"], tensors["encoder"].T)
        values = (projected * tensors["gain"] if "gain" in tensors else projected) + tensors["bias"]
        if "gate_bias" in tensors:
            return values.relu() * (projected + tensors["gate_bias"] > 0)
        if "threshold" in tensors:
            return values.relu() * (values > tensors["threshold"])
        if self.settings["k"]:
            best, indices = values.topk(self.settings["k"], sorted=False)
            return torch.zeros_like(values).scatter(-1, indices, best.relu())
        return values.relu()

    def strengths(self, x: Vectors) -> Strengths:
        activations = self.activations(x)
        return activations if self.settings.get("norm") is None else activations * self._normalise(x)[1]

    def offset(self, x: Vectors) -> Vectors:
        """The vector with every feature and the error at zero."""
        if not self.tensors:
            return torch.zeros_like(x)
        _, scale, removed = self._normalise(x)
        return (self.tensors["output_bias"] * scale + removed).expand_as(x)

    def write(self, strengths: Strengths) -> Vectors:
        return self.linear(strengths, self.tensors["directions"].T) if self.tensors else strengths

    def read(self, gradient: Vectors) -> Strengths:
        """A gradient at the site, as one at each feature."""
        return self.linear(gradient, self.tensors["directions"]) if self.tensors else gradient

    def directions(self, features: Tensor) -> Float[Tensor, "feature width"]:
        if self.tensors:
            return self.tensors["directions"][features]
        return torch.nn.functional.one_hot(features, self.size).float()

    def _normalise(self, x: Vectors) -> tuple[Vectors, Any, Any]:
        """The SAE's input, and the scale and the offset that take its output back."""
        norm, removed = self.settings["norm"], self.shift
        if self.centred or norm == "layer_norm":
            removed = removed + (x - removed).mean(-1, keepdim=True)
        x = x - removed
        if norm == "layer_norm":
            scale = x.std(-1, keepdim=True)
            return x / (scale + 1e-5), scale, removed
        if norm == "constant_norm_rescale":
            scale = x.norm(dim=-1, keepdim=True) / x.shape[-1] ** 0.5
            scale = scale.masked_fill(scale == 0, 1.0)
            return x / scale, scale, removed
        return x, 1.0, removed
