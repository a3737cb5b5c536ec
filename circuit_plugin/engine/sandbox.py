"""A layer whose weights cannot be read, driven only by calling its modules.

In NDIF's sandbox our code holds a weightless copy of the model: a call crosses to the real module, but a weight that
is read is empty memory, with no error. Reading the weights by calls would copy much of the model for each request.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, override

import torch
from torch import Tensor

from .layer import Layer
from .projections import magnifier
from .rules import PLAIN

if TYPE_CHECKING:
    from jaxtyping import Float

    from .rules import Rules


def passes_gradients(module: Any, like: Tensor) -> bool:
    """False in the sandbox, where each call of a module crosses to another process and cuts the graph."""
    with torch.enable_grad():
        x = like.detach().clone().requires_grad_()
        total = module(x).sum()
        return total.requires_grad and torch.autograd.grad(total, x, allow_unused=True)[0] is not None


class SandboxedLayer(Layer):
    """All its methods run inside a trace. Those that only attribution needs have no meaning here."""

    @override
    def _read_projections(self, like: Tensor) -> list[int]:
        return [projection(like[:1, :1]).shape[-1] for projection in self.attention.modules]

    @override
    def _arrange(self) -> None:
        pass

    @override
    def _read_output(self, like: Tensor) -> None:
        self.out_bias = self.out(like[None, None])[0, 0]

    @override
    def _qkv(self, normed: Tensor) -> list[Tensor]:
        return [self.local(projection(normed[None])[0]) for projection in self.attention.modules]

    @override
    def _out(self, heads: Tensor) -> Tensor:
        return self.local(self.out(heads[None])[0])

    @override
    def project_each(
        self, x: Float[Tensor, "qkv token d_model"], numbers: list[int], rules: Rules = PLAIN
    ) -> Float[Tensor, "token qkv d_head"]:
        every = self.project(x.flatten(0, 1)).unflatten(0, x.shape[:2])
        return every[range(len(numbers)), :, list(numbers)].transpose(0, 1)

    @override
    def sending(self, delta: Float[Tensor, "head token d_head"], heads: list[int]) -> tuple[Tensor, None]:
        alone = delta.new_zeros(*delta.shape[:2], self.n_heads, self.d_head)
        alone[range(len(heads)), :, list(heads)] = delta
        # Each row is brought to one large size, at which neither the bias nor an overflow spoils it.
        scale = magnifier(self.dtype) / delta.abs().amax(-1, keepdim=True).clamp(min=1e-20)
        outputs = self._out(self.local(alone.flatten(2) * scale).flatten(0, 1)).unflatten(0, delta.shape[:2])
        return self._into_residual(self.summable(outputs) - self.summable(self.out_bias)) / scale, None
