"""Backward rules: what a backward pass holds constant, or shares out differently. No rule changes a forward value.

RelP is from arXiv 2508.21258, and GIM from arXiv 2505.17630. Both are as the defaults of their authors' code.
"""

from __future__ import annotations

from typing import Any, TypedDict

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode


class Rules(TypedDict):
    hold_norm_scale: bool
    """The scale of each norm on the residual stream's way in or out of a sublayer, and of the final one."""
    hold_activation_gain: bool
    """An MLP's activation function counts as its input times a constant."""
    halve_gates: bool
    """The two factors of a gated MLP's product get half the gradient each."""
    soften_attention: bool
    """Softmax is differentiated at temperature 2. Queries and keys get a quarter of the gradient, and values half."""


PLAIN: Rules = {
    "hold_norm_scale": False,
    "hold_activation_gain": False,
    "halve_gates": False,
    "soften_attention": False,
}
RELP: Rules = {**PLAIN, "hold_norm_scale": True, "hold_activation_gain": True, "halve_gates": True}
GIM: Rules = {**PLAIN, "hold_norm_scale": True, "halve_gates": True, "soften_attention": True}
NAMED_RULES = {"relp": RELP, "gim": GIM}
TEMPERATURE = 2.0
SOFTMAXES = (torch.softmax, torch.nn.functional.softmax, Tensor.softmax)


def halved(x: Tensor) -> Tensor:
    """`x`, through which half the gradient flows."""
    return x.detach() + (x - x.detach()) / 2 if x.requires_grad else x


def with_held_gain(module: Any, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
    """A forward hook for an activation function."""
    return _HeldGain.apply(inputs[0], output.detach())


class _HeldGain(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, output: Tensor) -> Tensor:
        # At exactly zero, the gain of GELU and SiLU tends to a half.
        ctx.save_for_backward((output / x).nan_to_num_(0.5))
        return output.view_as(output)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient * ctx.saved_tensors[0], None


class SoftAttention(TorchFunctionMode):
    """While the model's plain attention kernel runs. With heads' outputs `halved` too, it gives GIM's shares."""

    def __init__(self) -> None:
        self.was_used = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func in SOFTMAXES and result.dim() == 4:
            self.was_used = True
            if result.requires_grad:
                soft = (args[0].to(result.dtype) / TEMPERATURE).softmax(-1) * (TEMPERATURE / 2)
                return result.detach() + (soft - soft.detach())
        return result
