"""Named nodes and receivers, read and set inside a trace like any nnsight value.

Values are [prompt, position, d_model], in the residual stream's own space, and follow forward order.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from torch import Tensor

from .wiring import Wiring

if TYPE_CHECKING:
    from jaxtyping import Float

    from ..runner.model import RunnableModel


class Node:
    __slots__ = ("index", "model")

    def __init__(self, model: RunnableModel, index: int) -> None:
        self.model, self.index = model, index

    @property
    def output(self) -> Float[Tensor, "prompt pos d_model"]:
        """What the node adds to the residual stream."""
        return Wiring.current(self.model).output(self.index).value

    @output.setter
    def output(self, value: Any) -> None:
        Wiring.current(self.model).output(self.index).set(value)


class Receiver:
    __slots__ = ("index", "model")

    def __init__(self, model: RunnableModel, index: int) -> None:
        self.model, self.index = model, index

    @property
    def input(self) -> Float[Tensor, "prompt pos d_model"]:
        """What the receiver reads, before its norm. A change reaches no other receiver."""
        return Wiring.current(self.model).input(self.index).value

    @input.setter
    def input(self, value: Any) -> None:
        Wiring.current(self.model).input(self.index).set(value)
