"""Runs in which whole vectors are ablated: a head's q, k or v, or an MLP's output.

Each has a *gate*, with the number of the receiver that computes the vector. The logits have none.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, override

import torch
from torch import Tensor

from .record import Recording

if TYPE_CHECKING:
    from jaxtyping import Float

    from .batch import Batch
    from .layer import Layer
    from .network import Network
    from .record import Run


class _Gated(Recording):
    ablated: Run
    gates: Float[Tensor, "row gate"]

    @override
    def qkv(self, layer: Layer, stream: Tensor) -> Tensor:
        gates = self.gates[:, layer.first_receiver : layer.first_receiver + layer.n_qkv]
        return _between(self.ablated.qkv[layer.index], Recording.qkv(self, layer, stream), gates)

    @override
    def mlp_output(self, layer: Layer, stream: Tensor) -> Tensor:
        gates = self.gates[:, layer.first_receiver + layer.n_qkv]
        return _between(self.ablated.mlps[layer.index], Recording.mlp_output(self, layer, stream), gates)


def _between(ablated: Tensor, own: Tensor, gates: Tensor) -> Tensor:
    return torch.lerp(ablated[: len(own)].to(own), own, gates[: len(own), ..., None].to(own))


def gated(
    net: Network, batch: Batch, ablated: Run, gates: Float[Tensor, "#pair gate"]
) -> Float[Tensor, "answer d_model"]:
    """The final residual when each vector is `gate · its own value + (1 - gate) · its ablated value`."""
    walk = _Gated(net, batch, ablated.prefixes(batch))
    walk.ablated, walk.gates = ablated, gates.expand(batch.size, -1)[batch.pair[: batch.n_live]]
    return walk.record().inputs[-1]
