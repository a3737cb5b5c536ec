"""Some of a layer's heads or inputs, by number."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import numpy as np
    from torch import Tensor


class Choice(list):
    """A plan sends all its choices to the device at once. Indexing by a plain list would send it each time."""

    tensor: Tensor

    def __init__(self, numbers: np.ndarray) -> None:
        list.__init__(self, numbers.tolist())


def index_for(x: Tensor, numbers: list[int]) -> Any:
    """What picks these numbers from `x`."""
    return numbers.tensor.to(x.device) if isinstance(numbers, Choice) and x.device.type != "cpu" else list(numbers)


def picked(x: Tensor, numbers: list[int], axis: int = 1) -> Tensor:
    return x if len(numbers) == x.shape[axis] else x[(*[slice(None)] * axis, index_for(x, numbers))]
