"""Matrix products through oneDNN, which is two to three times torch's default on some CPUs.

`torch.nn.functional.linear` defines the result, and serves every other device and type.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

MAX_PACKED_BYTES = 2**30
"""The weights of a model up to this size are copied into oneDNN's own layout, which is faster still."""
WIDENED_ROWS = 4096


def has_bfloat16(device: torch.device) -> bool:
    """Whether this is a CPU with instructions for it."""
    return device.type == "cpu" and any(torch.cpu.get_capabilities().get(x) for x in ("avx512_bf16", "amx_bf16"))


def suits_onednn(x: Tensor, weight: Tensor) -> bool:
    return (
        x.device.type == weight.device.type == "cpu"
        and x.dtype == weight.dtype
        and (x.dtype == torch.float32 or (x.dtype == torch.bfloat16 and has_bfloat16(x.device)))
        and weight.dim() == 2
        and x.numel() > 0
        and torch.backends.mkldnn.is_available()
        and torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
    )


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`x @ weight.T + bias`, without gradients."""
    if not suits_onednn(x, weight):
        return torch.nn.functional.linear(x, weight, bias)
    if not (weight.is_mkldnn or weight.is_contiguous() or weight.T.is_contiguous()):
        # For other strides oneDNN has only a kernel that is 1,000 times slower.
        weight = weight.contiguous()
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


def batched(x: Tensor, weight: Tensor, out: Tensor | None = None) -> Tensor:
    """`torch.bmm(x, weight, out=out)`, without gradients."""
    count, rows, inner = x.shape
    # oneDNN's only batched product in float32 is a grouped convolution. It is fast unless the rows are few, or are
    # a multiple of four, for which it first rearranges its operands.
    if rows < 24 or rows % 4 == 0 or x.dtype != torch.float32 or not suits_onednn(x, weight[0]):
        return torch.bmm(x, weight, out=out)
    flat = torch.conv1d(weight.reshape(1, count * inner, -1), x.reshape(-1, inner, 1), groups=count)
    return flat.view(count, rows, -1) if out is None else out.copy_(flat.view_as(out))


class Frozen(TorchFunctionMode):
    """Products with a model's frozen weights. In a `with` block, those of its own modules come here too.

    `packed` holds copies by parameter name. Its owner may keep it for as long as the weights are unchanged.
    """

    def __init__(self, module: torch.nn.Module, packed: dict[Any, Tensor] | None) -> None:
        named = [(name, weight) for name, weight in module.named_parameters() if _ordinary(weight)]
        small = sum(weight.nbytes for _, weight in named) <= MAX_PACKED_BYTES
        self.packed = {} if packed is None else packed
        self.names = {weight.data_ptr(): name for name, weight in named} if small and packed is not None else {}

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        """`x @ weight.T + bias`. Gradients flow to `x` alone."""
        if not suits_onednn(x, weight):
            return torch.nn.functional.linear(x, weight, bias)
        return _Linear.apply(x, weight, bias, self)

    def pack(self, weight: Tensor) -> Tensor:
        key = self.names.get(weight.data_ptr()), weight.shape, weight.stride()
        if key[0] is None:
            return weight
        if key not in self.packed:
            self.packed[key] = torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), 256)
        return self.packed[key]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not kwargs:
            if func is torch.nn.functional.linear and _ordinary(args[1]):
                return self.linear(*args)
            if func is torch.addmm and args[0].dim() == 1 and _ordinary(args[2]):  # GPT-2's Conv1D
                return self.linear(args[1], args[2].T, args[0])
        return func(*args, **(kwargs or {}))


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, frozen: Frozen) -> Tensor:
        ctx.weight, ctx.frozen = weight, frozen
        return linear(x, frozen.pack(weight), bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        return linear(gradient, ctx.frozen.pack(ctx.weight.T)), None, None, None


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


def _ordinary(weight: Tensor) -> bool:
    return type(weight) in (Tensor, torch.nn.Parameter) and not weight.requires_grad
