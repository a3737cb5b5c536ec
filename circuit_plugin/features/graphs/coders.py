"""What splits each MLP into nodes: its own neurons, or a transcoder's features.

A node reads the stream that its MLP reads, and writes after its own layer and perhaps after later ones. A feature's
*reading* is its pre-activation. A neuron's is its activation, taken for linear by RelP's rules.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from ...engine.cpu import linear
from ...engine.mlp_parts import input_width
from ...engine.nnsight_internals import module_of
from ...engine.projections import effective_weights
from ...engine.rules import RELP
from ...errors import InputError
from .frozen import HeldNorm
from .transcoders import INPUT_HOOKS

if TYPE_CHECKING:
    from jaxtyping import Float

    from ...engine.layer import Layer
    from .frozen import Frozen, FrozenRun
    from .transcoders import Transcoders

NEURONS_AT_ONCE = 512


class Neurons:
    letter, name, writes_own_output = "n", "neurons", True

    def encode(self, layer: Layer, x: Float[Tensor, "row d_model"]) -> tuple[Tensor, Tensor]:
        """Every node's reading and activation, where the MLP reads this stream."""
        found: list[Tensor] = []
        layer.mlp_by_neurons(x, lambda neurons: found.append(neurons.to(x)) or neurons)  # type: ignore[func-returns-value]
        return found[0], found[0]

    def decoders(self, layer: Layer, features: Tensor) -> Float[Tensor, "node layers_written d_model"]:
        """What one unit of each adds to the MLPs' outputs."""
        like = layer.local(torch.zeros(self.width(layer)))
        weight, _ = effective_weights(layer.block.get(self._down_path(layer)), like, layer.products.packed)
        return layer.summable(weight.T[features.to(weight.device), None])

    def _down_path(self, layer: Layer) -> str:
        down = layer.down_projection()
        return next(path for path, part in module_of(layer.block).named_modules() if part is down)

    def width(self, layer: Layer) -> int:
        return input_width(layer.down_projection())

    def readers(self, frozen: Frozen, positions: Tensor, features: Tensor) -> Float[Tensor, "node d_model"]:
        """The gradient of each node's reading at the stream."""
        found = [frozen.mlp_input[:0]]
        for rows, chosen in zip(positions.split(NEURONS_AT_ONCE), features.split(NEURONS_AT_ONCE), strict=True):
            weights = torch.nn.functional.one_hot(chosen, self.width(frozen.layer))
            found.append(self._pulled(frozen.layer, frozen.mlp_input[rows], weights))
        return torch.cat(found)

    def _pulled(self, layer: Layer, x: Tensor, weights: Tensor) -> Tensor:
        found: list[Tensor] = []
        with torch.enable_grad():
            x = x.clone().requires_grad_()
            layer.mlp_by_neurons(x, lambda neurons: found.append(neurons) or neurons.detach(), RELP)  # type: ignore[func-returns-value]
            return torch.autograd.grad(found[0], x, weights.to(found[0]))[0]

    def pull(self, frozen: Frozen, at_nodes: Float[Tensor, "n pos node"]) -> Float[Tensor, "n pos d_model"]:
        """From gradients at every node to those at the stream."""
        return torch.stack([self._pulled(frozen.layer, frozen.mlp_input, each) for each in at_nodes])

    def prediction_offset(self, frozen: Frozen) -> Tensor:
        """What the MLP gives with every node at zero."""
        down = frozen.layer.down_projection()
        return down(frozen.layer.local(torch.zeros(1, self.width(frozen.layer)))).to(frozen.added)

    def attach(self, run: FrozenRun) -> None:
        """Neurons need nothing."""


class Features:
    letter = "f"

    def __init__(self, transcoders: Transcoders) -> None:
        self.transcoders, self.name = transcoders, transcoders.name
        self.writes_own_output = transcoders.output_hook == "mlp.hook_out"
        """Whether they predict an MLP's own output, before any norm or multiplier."""

    def attach(self, run: FrozenRun) -> None:
        """Check their shapes, and make their skip terms live."""
        if list(self.transcoders.layers) != list(range(len(run.layers))):
            have = len(self.transcoders.layers)
            raise InputError(
                f"{self.name} has {have} transcoders, and the model {len(run.layers)} layers. Give one each."
            )
        for frozen, transcoder in zip(run.layers, self.transcoders.layers.values(), strict=True):
            if (widths := {transcoder["W_enc"].shape[1], len(transcoder["b_dec"])}) != {width := run.net.d_model}:
                raise InputError(
                    f"{self.name} is for a width of {max(widths - {width})}, and the model has {width}. Give its own."
                )
            if (skip := transcoder.weight("W_skip")) is not None:
                frozen.skip = self._held_input(frozen), skip.to(frozen.added), *output_map(self, frozen)

    def input(self, layer: Layer, x: Tensor, hook: str | None = None) -> Tensor:
        norm, hook = layer.mlp.norm_before, hook or self.transcoders.input_hook
        if hook == INPUT_HOOKS[0]:
            return x
        norm.measure()
        return norm(layer.local(x)).to(x) if hook == INPUT_HOOKS[2] or norm.centred else x * norm.scale(x)

    def _held_input(self, frozen: Frozen) -> HeldNorm | None:
        norm, hook = frozen.layer.mlp.norm_before, self.transcoders.input_hook
        norm.measure()
        return (
            None if hook == INPUT_HOOKS[0] else HeldNorm(norm, frozen.mlp_input, hook == INPUT_HOOKS[2] or norm.centred)
        )

    def encode(self, layer: Layer, x: Tensor) -> tuple[Tensor, Tensor]:
        return self.transcoders.layers[layer.index].encode(self.input(layer, x))

    def decoders(self, layer: Layer, features: Tensor) -> Tensor:
        return layer.summable(self.transcoders.layers[layer.index].decoders(features))

    def width(self, layer: Layer) -> int:
        return len(self.transcoders.layers[layer.index]["b_enc"])

    def readers(self, frozen: Frozen, positions: Tensor, features: Tensor) -> Tensor:
        rows = self.transcoders.layers[frozen.layer.index]["W_enc"][features.cpu()].to(frozen.added)
        return held.pull(rows, positions) if (held := self._held_input(frozen)) else rows

    def prediction_offset(self, frozen: Frozen, hook: str | None = None) -> Tensor:
        transcoder = self.transcoders.layers[frozen.layer.index]
        bias, skip = transcoder["b_dec"].to(frozen.added), transcoder.weight("W_skip")
        return bias if skip is None else linear(self.input(frozen.layer, frozen.mlp_input, hook), skip.to(bias), bias)


type Coder = Neurons | Features


def output_map(coder: Coder, frozen: Frozen) -> tuple[HeldNorm | None, float]:
    """The frozen norm, if any, and the multiplier that take what the coder predicts to the residual stream."""
    mlp = frozen.layer.mlp
    if not coder.writes_own_output:
        return None, 1.0
    return HeldNorm(mlp.norm_after, frozen.own_output) if mlp.norm_after.is_present else None, mlp.multiplier
