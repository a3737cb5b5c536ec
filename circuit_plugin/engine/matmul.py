"""Float32 matrix products through oneDNN, which is two to three times torch's default on some CPUs.

`torch.nn.functional.linear` defines the result, and serves every other device and type.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode


def suits_onednn(x: Tensor, weight: Tensor) -> bool:
    return (
        x.device.type == weight.device.type == "cpu"
        and x.dtype == weight.dtype == torch.float32
        and weight.dim() == 2
        and x.numel() > 0
        and torch.backends.mkldnn.is_available()
        and torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
    )


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`x @ weight.T + bias`. Gradients flow to `x` alone."""
    if not suits_onednn(x, weight):
        return torch.nn.functional.linear(x, weight, bias)
    if x.requires_grad and torch.is_grad_enabled():
        return _Linear.apply(x, weight, bias)
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.weight = weight
        return linear(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return linear(gradient, ctx.weight.T), None, None


class FastLinear(TorchFunctionMode):
    """While active, the products of a module's frozen weights go through `linear`."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not kwargs:
            if func is torch.nn.functional.linear and _frozen(args[1]):
                return linear(*args)
            if func is torch.addmm and args[0].dim() == 1 and _frozen(args[2]):  # GPT-2's Conv1D
                return linear(args[1], args[2].T, args[0])
        return func(*args, **(kwargs or {}))


def _frozen(weight: Tensor) -> bool:
    return type(weight) in (Tensor, torch.nn.Parameter) and not weight.requires_grad
