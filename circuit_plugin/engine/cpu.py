"""All that is particular to a CPU. Each function here also serves any other device, in the plain way.

Matrix products go through oneDNN, which is two to three times torch's default on some CPUs.
`torch.nn.functional.linear` defines their result.
"""

from __future__ import annotations

from contextlib import nullcontext
from typing import TYPE_CHECKING, Any

import numpy as np
import psutil
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .torch_internals import onednn_layout, onednn_linear

if TYPE_CHECKING:
    from contextlib import AbstractContextManager

    from jaxtyping import Float

MAX_PACKED_BYTES = 2**30
"""The weights of a model up to this size are copied into oneDNN's own layout, which is faster still."""
BATCH_BYTES = 0.5e9
"""Larger batches are no faster."""
LEAST_BATCH_TOKENS = 256
"""With fewer tokens a batch, reading a large model's weights takes longer than computing with them."""
CHUNK_BYTES = 10 * 2**20
"""What stays in cache."""
ACCELERATOR_ROWS = 512
"""Enough for its products to run at full speed."""
SHORT_PROMPT = 128
"""Up to this many tokens, the fused attention kernel is slower in bfloat16 than the plain one."""


def memory_available(device: torch.device) -> int:
    if device.type == "cpu":
        return psutil.virtual_memory().available
    free, total = torch.accelerator.get_memory_info(device)
    # A server holds each model to a share of its card.
    share = torch.cuda.get_per_process_memory_fraction(device) if device.type == "cuda" else 1.0
    return max(1, min(free, int(share * total) - torch.accelerator.memory_allocated(device)))


def useful_budget(device: torch.device, limit: float, token_bytes: int) -> float:
    """The bytes that a batch should work in, if it may take up to `limit`."""
    return min(limit, max(BATCH_BYTES, LEAST_BATCH_TOKENS * token_bytes)) if device.type == "cpu" else limit


def rows_at_once(device: torch.device, row_bytes: int) -> int:
    """How many rows to contract together."""
    return max(16, CHUNK_BYTES // row_bytes) if device.type == "cpu" else ACCELERATOR_ROWS


def packs_weights(device: torch.device, weight_bytes: int) -> bool:
    return device.type == "cpu" and weight_bytes <= MAX_PACKED_BYTES


def empty_bytes(size: int) -> Tensor:
    """numpy asks the system for huge pages, and torch does not."""
    return torch.from_numpy(np.empty(size, np.uint8))


def attention_kernel(in_cpu_bfloat16: bool, tokens: int) -> AbstractContextManager[Any]:
    plain, attention = in_cpu_bfloat16 and tokens <= SHORT_PROMPT, torch.nn.attention
    return attention.sdpa_kernel(attention.SDPBackend.MATH) if plain else nullcontext()


def mix(weights: Float[Tensor, "receiver sender"], deltas: Float[Tensor, "sender flat"]) -> Tensor:
    """`weights @ deltas`. A few long rows are quicker to add one by one."""
    # Not through oneDNN: it compiles and keeps a kernel for each shape, and these shapes keep changing.
    if deltas.device.type != "cpu" or deltas.shape[1] < 2**14 or weights.count_nonzero() > 2 * len(deltas):
        return weights @ deltas
    sums = deltas.new_zeros(len(weights), deltas.shape[1])
    for (receiver, sender), weight in zip(weights.nonzero().tolist(), weights[weights != 0].tolist(), strict=True):
        sums[receiver].add_(deltas[sender], alpha=weight)
    return sums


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
    # Without AVX-512, oneDNN gains less than it takes to rearrange a weight that is not packed.
    if not suits_onednn(x, weight) or not (weight.is_mkldnn or torch.backends.cpu.get_cpu_capability() == "AVX512"):
        return torch.nn.functional.linear(x, weight, bias)
    if not (weight.is_mkldnn or weight.is_contiguous() or weight.T.is_contiguous()):
        # For other strides oneDNN has only a kernel that is 1,000 times slower.
        weight = weight.contiguous()
    return onednn_linear(x, weight, bias)


def batched(x: Tensor, weight: Tensor, out: Tensor | None = None) -> Tensor:
    """`torch.bmm(x, weight, out=out)`, without gradients."""
    count, rows, inner = x.shape
    # oneDNN's only batched product in float32 is a grouped convolution. It is fast unless the rows are few, or are
    # a multiple of four, for which it first rearranges its operands.
    if rows < 24 or rows % 4 == 0 or x.dtype != torch.float32 or not suits_onednn(x, weight[0]):
        return torch.bmm(x, weight, out=out)
    flat = torch.conv1d(weight.reshape(1, count * inner, -1), x.reshape(-1, inner, 1), groups=count)
    return flat.view(count, rows, -1) if out is None else out.copy_(flat.view_as(out))


class FrozenProducts(TorchFunctionMode):
    """Products with a model's frozen weights. In a `with` block, those of its own modules come here too.

    `packed` holds copies by parameter name. Its owner may keep it for as long as the weights are unchanged.
    """

    def __init__(self, module: torch.nn.Module, packed: dict[Any, Any] | None) -> None:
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
            self.packed[key] = onednn_layout(weight, LEAST_BATCH_TOKENS)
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
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, products: FrozenProducts) -> Tensor:
        ctx.weight, ctx.products = weight, products
        return linear(x, products.pack(weight), bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        return linear(gradient, ctx.products.pack(ctx.weight.T)), None, None, None


def _ordinary(weight: Tensor) -> bool:
    return type(weight) in (Tensor, torch.nn.Parameter) and not weight.requires_grad
