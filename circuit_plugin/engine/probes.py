"""What a projection or norm computes, read from its behaviour so that no wrapper can hide it.

The functions here call envoys, and run inside a trace.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from transformers.pytorch_utils import Conv1D

if TYPE_CHECKING:
    from jaxtyping import Float


def wide(dtype: torch.dtype) -> torch.dtype:
    """The type that sums are kept in: at least float32."""
    return torch.promote_types(dtype, torch.float32)


def magnifier(dtype: torch.dtype) -> int:
    """Without a large factor on a projection's input, its bias would swamp the rest. Float16 has less room for one."""
    return 256 if dtype == torch.float16 else 4096


def passes_gradients(norm: Any, like: Tensor) -> bool:
    """False in NDIF's sandbox, where each call of a module crosses to another process and cuts the graph."""
    with torch.enable_grad():
        x = like.detach().clone().requires_grad_()
        total = norm(x).sum()
        return total.requires_grad and torch.autograd.grad(total, x, allow_unused=True)[0] is not None


def stored_weights(envoy: Any) -> tuple[Float[Tensor, "out in"], Float[Tensor, "out"] | None] | None:
    """Views of a projection's weight and bias, if they are all there is to it."""
    module = envoy._module
    if type(module) not in (torch.nn.Linear, Conv1D) or module._forward_hooks or module._forward_pre_hooks:
        return None
    if type(module.weight) is not torch.nn.Parameter or module.weight.is_meta:
        return None
    weight = module.weight.detach()
    return weight.T if type(module) is Conv1D else weight, None if module.bias is None else module.bias.detach()


def weights(envoy: Any, like: Tensor) -> tuple[Float[Tensor, "out in"], Float[Tensor, "out"]]:
    """A projection's effective weight and bias. `like` is an input of the right width, type and device."""
    stored = stored_weights(envoy)
    if stored is not None:
        return stored[0], stored[0].new_zeros(len(stored[0])) if stored[1] is None else stored[1]
    factor, width = magnifier(like.dtype), like.shape[-1]
    outputs = envoy(factor * torch.eye(width + 1, width, dtype=like.dtype, device=like.device)[None])[0]
    total = outputs.to(wide(like.dtype))
    return ((total[:-1] - total[-1]) / factor).T.to(like.dtype), outputs[-1].clone()


class Norm:
    """A layer norm or RMS norm as `gain * centre(x) * scale(x) + bias`."""

    def __init__(self, envoy: Any, like: Tensor) -> None:
        signs = torch.ones(like.shape[-1], dtype=like.dtype, device=like.device)
        signs[1::2] = -1
        if len(signs) % 2:
            signs[-1] = 0
        large, small = 2.0**14, 2.0**-9
        # A second pattern covers the last dimension of an odd width.
        rows = [0 * signs, large * signs, large * signs.roll(1), small * signs, large * signs**0]
        outputs = envoy(torch.stack(rows)[None])[0].to(like.device, wide(like.dtype))
        self.bias = outputs[0]
        on_large, on_rolled, on_small, on_constant = outputs[1:] - self.bias
        power = float(signs.to(self.bias.dtype).square().mean())
        self.gain = torch.where(signs != 0, on_large * signs, on_rolled * signs.roll(1)) * power**0.5
        self.centred = bool(on_constant.norm() < 0.5 * on_large.norm())
        self.epsilon = max(0.0, small**2 * power * (float(on_large.norm() / on_small.norm()) ** 2 - 1))

    def centre(self, x: Tensor) -> Tensor:
        return x - x.mean(-1, keepdim=True) if self.centred else x

    def scale(self, centred: Float[Tensor, "... d_model"]) -> Float[Tensor, "... 1"]:
        return torch.rsqrt(centred.square().mean(-1, keepdim=True) + self.epsilon)
