"""The run that edges outside a circuit carry: the corrupted prompts', the task's mean, or zeros.

A prompt's first token has activations up to a hundred times the size of the others'. So a mean leaves it out, and
does not replace it: in the ablated run it has the model's own values.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from .batch import Batch, unscored
from .record import Recording

if TYPE_CHECKING:
    from jaxtyping import Float

    from .network import Network

    type Means = list[Float[Tensor, "pos width"]]
    """Outputs as `Run.outputs` lists them, with a row for each position or one row for all."""


MEANS = ("mean", "position-mean")


def record_prompts(net: Network, prompts: list[list[int]]) -> tuple[Batch, list[Tensor]]:
    """Every sender's output on every token of these prompts, by rows of the batch that is returned."""
    batch = Batch([unscored(ids, ids, [len(ids) - 1]) for ids in prompts], net.device)
    with torch.no_grad():
        return batch, [x.to(net.device) for x in Recording(net, batch, whole=True).record().outputs()]


def sum_by_position(net: Network, prompts: list[list[int]]) -> Means:
    batch, outputs = record_prompts(net, prompts)
    real = batch.real_tokens()[..., None]
    return [batch.spread(output).to(net.dtype).where(real, 0).sum(0) for output in outputs]


def zeros(net: Network, positions: int) -> Means:
    widths = [net.d_input]
    for layer in net.layers:
        widths += [layer.n_heads * layer.d_head, net.d_model]
    return [torch.zeros(positions, width, dtype=net.dtype, device=net.device) for width in widths]


def by_rows(means: Means, batch: Batch, first_tokens: dict[int, list[Tensor]]) -> list[Tensor]:
    """Each sender's ablated output on the batch's rows. Those of prefix rows are among `first_tokens`."""
    positions = batch.position[: batch.n_live].clamp(max=len(means[0]) - 1)
    outputs = [torch.as_tensor(mean, device=positions.device)[positions] for mean in means]
    spared = [first_tokens[batch.examples[pair]["clean"][0]] for pair, _ in batch.places[batch.n_live :]]
    return [torch.cat([output, *(own[sender] for own in spared)]) for sender, output in enumerate(outputs)]


def record_first_tokens(net: Network, tokens: list[int]) -> dict[int, list[Tensor]]:
    """For each of these tokens, every sender's output on it where it starts a prompt, as one row."""
    _, outputs = record_prompts(net, [[token] for token in tokens])
    return {token: [output[row, None].to(net.dtype) for output in outputs] for row, token in enumerate(tokens)}
