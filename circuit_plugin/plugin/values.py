"""Values that a trace hands to the user, who may change them in place or replace them."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def _broadcast(value: Any, like: Tensor) -> Tensor:
    return torch.as_tensor(value, dtype=like.dtype, device=like.device).expand_as(like).clone()


class Native:
    """One of the model's own tensors: a module's input or output."""

    def __init__(self, envoy: Any, side: str, shaped: Callable[[Tensor], Tensor]) -> None:
        self.envoy, self.side, self.raw = envoy, side, getattr(envoy, side)
        self.value = shaped(self.raw)

    def set(self, value: Any) -> None:
        setattr(self.envoy, self.side, _broadcast(value, self.value).view_as(self.raw))


class Held:
    """A value that the model never forms by itself. Its `change` is added where the model goes on."""

    def __init__(self, original: Tensor) -> None:
        self.original, self.value = original, original.clone()

    def set(self, value: Any) -> None:
        self.value = _broadcast(value, self.original)

    @property
    def change(self) -> Tensor:
        return self.value - self.original
