"""What a projection computes, read from its behaviour so that no wrapper can hide it.

The functions here call envoys, and run inside a trace.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from transformers.pytorch_utils import Conv1D

from .cpu import linear
from .nnsight_internals import module_of
from .torch_internals import hooks_of

if TYPE_CHECKING:
    from collections.abc import Callable

    from jaxtyping import Float

WIDENED_ROWS = 4096


def wide(dtype: torch.dtype) -> torch.dtype:
    """The type that sums are kept in: at least float32."""
    return torch.promote_types(dtype, torch.float32)


def magnifier(dtype: torch.dtype) -> int:
    """Without a large factor on a projection's input, its bias would swamp the rest. Float16 has less room for one."""
    return 256 if dtype == torch.float16 else 4096


def stored_weights(envoy: Any) -> tuple[Float[Tensor, "out in"], Float[Tensor, "out"] | None] | None:
    """Views of a projection's weight and bias, if they are all there is to it."""
    module = module_of(envoy)
    if type(module) not in (torch.nn.Linear, Conv1D) or hooks_of(module):
        return None
    if type(module.weight) is not torch.nn.Parameter or module.weight.is_meta:
        return None
    weight = module.weight.detach()
    return weight.T if type(module) is Conv1D else weight, None if module.bias is None else module.bias.detach()


def effective_weights(
    envoy: Any, like: Tensor, known: dict[Any, Any]
) -> tuple[Float[Tensor, "out in"], Float[Tensor, "out"]]:
    """A projection's effective weight and bias. `like` is an input of the right width, type and device.

    Reading a wrapped one takes a row for each of its inputs. So it is kept in `known`, and used again for as long as
    the module gives the same for a row that mixes them all.
    """
    stored = stored_weights(envoy)
    if stored is not None:
        return stored[0], stored[0].new_zeros(len(stored[0])) if stored[1] is None else stored[1]
    factor, width = magnifier(like.dtype), like.shape[-1]
    mixed = torch.arange(width, device=like.device).square().remainder(1009).sin().to(like.dtype)
    sample, earlier = envoy(torch.stack([mixed, 0 * mixed])[None]), known.get(envoy.path)
    if earlier is None or earlier[0].device != sample.device or not torch.equal(earlier[0], sample):
        outputs = envoy(factor * torch.eye(width + 1, width, dtype=like.dtype, device=like.device)[None])[0]
        total = outputs.to(wide(like.dtype))
        known[envoy.path] = sample, ((total[:-1] - total[-1]) / factor).T.to(like.dtype), outputs[-1].clone()
    return known[envoy.path][1:]


class Product(torch.autograd.Function):
    """`bmm(x, weight())`. The weight is made again for the backward pass, as all layers' copies would be large."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Callable[[], Tensor]) -> Tensor:
        ctx.weight = weight
        return torch.bmm(x, weight())

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return torch.bmm(gradient, ctx.weight().mT), None


class Widened(torch.autograd.Function):
    """`x @ weight.T` in the type of `x`, for a frozen weight of a narrower type, which is never widened whole."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.parts = weight.split(WIDENED_ROWS)
        return torch.cat([linear(x, part.to(x.dtype)) for part in ctx.parts], -1)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Any, None]:
        pairs = zip(gradient.split(WIDENED_ROWS, -1), ctx.parts, strict=True)
        return sum(linear(some.contiguous(), part.to(some.dtype).T) for some, part in pairs), None
