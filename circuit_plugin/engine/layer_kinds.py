"""Which class drives a model's layers."""

from __future__ import annotations

from typing import TYPE_CHECKING

from .coarse import CoarseLayer
from .gemma4 import Gemma4Layer
from .layer import Layer
from .sandbox import SandboxedLayer

if TYPE_CHECKING:
    from ..models.architecture import Layout


class SandboxedCoarseLayer(CoarseLayer, SandboxedLayer):
    pass


def layer_class(layout: Layout, sandboxed: bool = False) -> type[Layer]:
    if layout["gemma4"]:
        return Gemma4Layer
    if layout["attention_inputs"] == "head":
        return SandboxedLayer if sandboxed else Layer
    return SandboxedCoarseLayer if sandboxed else CoarseLayer
