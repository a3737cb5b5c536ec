"""What the engine does when even one pair is too much for its memory budget.

It then keeps recorded runs, and what a backward pass needs, on the host. It takes a sublayer's positions a few at a
time, and computes them again in the backward pass. No result changes, beyond rounding.
"""

from __future__ import annotations

from contextlib import nullcontext
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

if TYPE_CHECKING:
    from collections.abc import Callable
    from contextlib import AbstractContextManager

HOST = torch.device("cpu")


class Thrift:
    """A network and its layers share one. While it is off, each method does the plain thing."""

    def __init__(self) -> None:
        self.rows = 0
        """How many rows to take at once. With 0, it is off."""

    def store(self, device: torch.device) -> torch.device:
        """Where to keep what is computed on this device."""
        return HOST if self.rows else device

    def keep(self, x: Tensor) -> Tensor:
        """Gradients flow through the copy."""
        return x.to(HOST) if self.rows else x

    def by_rows(self, function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        """`function(x)`, which treats each row alone. Rows are the last axis but one of `x`, and its result's first."""
        if not self.rows:
            return function(x)
        parts = x.split(self.rows, -2)
        if not (x.requires_grad and torch.is_grad_enabled()):
            return torch.cat([function(part) for part in parts])
        return torch.cat([checkpoint(function, part, use_reentrant=False, preserve_rng_state=False) for part in parts])

    def saving(self) -> AbstractContextManager[Any]:
        """For a forward pass."""
        return torch.autograd.graph.saved_tensors_hooks(_to_host, _from_host) if self.rows else nullcontext()


def _to_host(x: Tensor) -> tuple[Tensor, torch.device]:
    # Weights are frozen, so this leaves them where they are.
    return x.detach().to(HOST if x.requires_grad else x.device), x.device


def _from_host(saved: tuple[Tensor, torch.device]) -> Tensor:
    return saved[0].to(saved[1])
