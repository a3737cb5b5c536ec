"""The run that edges outside a circuit carry: the corrupted prompts', the task's mean, or zeros."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from .batch import Batch, unscored
from .record import Run, rebuild, record

if TYPE_CHECKING:
    from jaxtyping import Float

    from .network import Network

    Means = list[Float[Tensor, "pos width"]]
    """Outputs as `Run.outputs` lists them, with a row for each position or one row for all."""


def record_prompts(net: Network, prompts: list[list[int]]) -> tuple[Batch, list[Tensor]]:
    """Every sender's output on every token of these prompts, by rows of the batch that is returned."""
    batch = Batch([unscored(ids, ids, [len(ids) - 1]) for ids in prompts], net.device)
    with torch.no_grad():
        return batch, [x.to(net.device) for x in record(net, batch, whole=True).outputs()]


def sum_by_position(net: Network, prompts: list[list[int]]) -> Means:
    batch, outputs = record_prompts(net, prompts)
    real = batch.real_tokens()[..., None]
    return [batch.spread(output).to(net.dtype).where(real, 0).sum(0) for output in outputs]


def zeros(net: Network, positions: int) -> Means:
    widths = [net.d_model]
    for layer in net.layers:
        widths += [layer.n_heads * layer.d_head, net.d_model]
    return [torch.zeros(positions, width, dtype=net.dtype, device=net.device) for width in widths]


def ablated_run(net: Network, batch: Batch, means: Means | None) -> Run:
    """The run that `means` stand for or, with None, that of the corrupted prompts."""
    with torch.no_grad():
        if means is None:
            return record(net, batch)
        positions = batch.position.clamp(max=len(means[0]) - 1)
        return rebuild(net, batch, [mean.to(net.device)[positions] for mean in means], real=False)
