"""Runs in which whole units are ablated: a head's q, k or v vector, or an MLP's output.

Each unit has the number of the receiver that computes it. The logits are not a unit.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from .record import Run, record

if TYPE_CHECKING:
    from jaxtyping import Float

    from .batch import Batch
    from .network import Network


def gated(
    net: Network, batch: Batch, ablated: Run, gates: Float[Tensor, "#pair unit"]
) -> Float[Tensor, "answer d_model"]:
    """The final residual when each unit is `gate · its own value + (1 - gate) · its ablated value`."""
    by_row = gates.expand(batch.size, -1)[batch.pair[: batch.n_live]]

    def edit(kind: str, index: int, value: Tensor) -> Tensor:
        first, rows = net.first_receiver(index), len(value)
        units, mlp = by_row[:, first : first + net.n_units, None], by_row[:rows, first + net.n_units, None]
        gate = units if kind == "qkv" else mlp
        return torch.lerp(getattr(ablated, kind)[index][:rows], value, gate.to(value))

    return record(net, batch, ablated.prefixes(batch), edit=edit).inputs[-1]
