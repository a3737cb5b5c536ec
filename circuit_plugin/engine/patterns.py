"""Where heads look: the attention weights that the model's own plain kernel gives."""

from __future__ import annotations

from typing import TYPE_CHECKING

from torch import Tensor

from .nnsight_internals import module_of

if TYPE_CHECKING:
    from collections.abc import Callable

    from jaxtyping import Float, Int

    from .network import Network


def visit_patterns(
    net: Network, ids: Int[Tensor, "pair pos"], visit: Callable[[int, Float[Tensor, "pair head query key"]], None]
) -> None:
    """Run the untouched model, and give `visit` each layer's number and weights. Linear attention has none."""
    path = net.layout["attention_outs"][0].rpartition(".")[0]

    def forward() -> None:
        for layer in net.layers:
            if hasattr(module_of(layer.block), path.partition(".")[0]):
                weights = layer.block.get(path).output[1]
                if isinstance(weights, Tensor) and weights.shape == (len(ids), net.n_heads, *ids.shape[1:] * 2):
                    visit(layer.index, weights.to(net.dtype))

    net.trace_plainly(ids, forward)
