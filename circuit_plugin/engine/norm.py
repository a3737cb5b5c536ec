"""A norm, read from its behaviour."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from .projections import wide
from .rules import PLAIN

if TYPE_CHECKING:
    from jaxtyping import Float

    from .rules import Rules


class Norm:
    """A layer norm or an RMS norm: `gain * centre(x) * scale(centre(x)) + bias`. With no `envoy`, the identity.

    Its parts are read from its behaviour by `measure`, so that no wrapper can hide them. Calls run inside a trace.
    """

    def __init__(self, envoy: Any | None, like: Tensor, unit: float = 1.0) -> None:
        """The model's own norm reads `unit` times what this one is given."""
        self.envoy, self.is_present, self.is_measured, self.unit = envoy, envoy is not None, envoy is None, unit
        self.like = like.new_empty(like.shape[-1])
        self.gain = torch.ones_like(self.like, dtype=wide(like.dtype))
        self.bias, self.centred, self.epsilon = torch.zeros_like(self.gain), False, 0.0

    def measure(self) -> None:
        if self.envoy is None or self.is_measured:
            return
        signs = torch.ones(len(self.like))
        signs[1::2] = -1
        signs[len(signs) // 2 * 2 :] = 0
        large, small = 2.0**14, 2.0**-9
        # A second pattern covers the last dimension of an odd width.
        rows = [0 * signs, large * signs, large * signs.roll(1), small * signs, large * signs**0]
        outputs = self.envoy(torch.stack(rows)[None].to(self.like))[0].to("cpu", self.gain.dtype)
        on_large, on_rolled, on_small, on_constant = outputs[1:] - outputs[0]
        power = float(signs.to(outputs).square().mean())
        gain = torch.where(signs != 0, on_large * signs, on_rolled * signs.roll(1)) * power**0.5
        self.gain, self.bias = torch.stack([gain, outputs[0]]).to(self.gain)
        self.centred = bool(on_constant.norm() < 0.5 * on_large.norm())
        self.epsilon = max(0.0, small**2 * power * (float(on_large.norm() / on_small.norm()) ** 2 - 1)) / self.unit**2
        self.is_measured = True

    def __call__(self, x: Tensor, rules: Rules = PLAIN) -> Tensor:
        if self.envoy is None:
            return x
        if not (rules["hold_norm_scale"] and x.requires_grad):
            return self.envoy(x if self.unit == 1 else x * self.unit)
        self.measure()
        centred = self.centre(x.to(self.gain.dtype))
        linear = centred * self.scale(centred, rules) * self.gain
        return self(x.detach()) + (linear - linear.detach()).to(x.dtype)

    def centre(self, x: Tensor) -> Tensor:
        return x - x.mean(-1, keepdim=True) if self.centred else x

    def scale(self, centred: Float[Tensor, "... d_model"], rules: Rules = PLAIN) -> Float[Tensor, "... 1"]:
        if not self.is_present:
            return torch.ones_like(centred[..., :1])
        scale = torch.rsqrt(centred.square().mean(-1, keepdim=True) + self.epsilon)
        return scale.detach() if rules["hold_norm_scale"] else scale
