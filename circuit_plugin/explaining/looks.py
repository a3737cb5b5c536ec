"""Where heads look, on the task's prompts and on sequences made for the purpose. All of it travels to servers.

Attention to a prompt's first token is a resting state, and counts as looking nowhere.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from ..engine.batch import Batch
from ..engine.patterns import visit_patterns

if TYPE_CHECKING:
    from collections.abc import Iterator

    from jaxtyping import Bool

    from ..runner.worker import State, Worker

HABITS = ("previous token", "duplicate token", "induction")
"""From a token, a head may look at the one before it, at earlier copies of it, or at what followed those."""


def read_attention(worker: Worker, state: State, n_places: int) -> Iterator[None]:
    """Work that adds up, for each layer and head, with the examples' spans as the places:

    - "shares": the attention from each place to each, and "present", the pairs that have the first;
    - "mean" and "most": for each habit, the attention that follows it, averaged over a prompt's tokens that allow it,
      and at its best token; "allowed", the pairs that have such a token; and "habits", that attention by place.

    It notes in "looked_at" the token that gets most attention from each pair's first scored position, or -1.
    """
    net, shape = worker.net, (len(worker.net.layers), worker.net.n_heads)
    state.setdefault("looked_at", np.full((*shape, len(worker.examples)), -1))

    def work(batch: Batch) -> tuple[dict[str, Tensor], Tensor]:
        ids, real = batch.clean, batch.real_tokens()
        spans = torch.tensor([x["spans"] + [0] * (batch.width - len(x["spans"])) for x in batch.examples])
        is_in = (spans.to(net.device)[..., None] == torch.arange(n_places, device=net.device)) & real[..., None]
        is_in[:, 0] = False
        queries, keys = (is_in / is_in.sum(1, keepdim=True).clamp(min=1)).to(net.dtype), is_in.to(net.dtype)
        habits = _habits(ids) & real[:, :, None]
        allows = habits.any(-1)
        last = torch.tensor([example["positions"][0] for example in batch.examples], device=net.device)
        sums = {"present": is_in.any(1).sum(0), "allowed": allows.any(-1).sum(1)}
        sums["shares"] = torch.zeros(*shape, n_places, n_places, dtype=net.dtype, device=net.device)
        sums["mean"], sums["most"] = torch.zeros(2, *shape, len(HABITS), dtype=net.dtype, device=net.device)
        sums["habits"] = torch.zeros(*shape, len(HABITS), n_places, dtype=net.dtype, device=net.device)
        looked_at = torch.full((*shape, batch.size), -1, device=net.device)

        def visit(layer: int, weights: Tensor) -> None:
            weights = weights.to(net.device)
            sums["shares"][layer] = (queries.mT[:, None] @ (weights @ keys[:, None])).sum(0)
            for number, (wanted, allowed) in enumerate(zip(habits, allows, strict=True)):
                followed = weights.where(wanted[:, None], 0).sum(-1)
                sums["habits"][layer, :, number] = (followed @ queries).sum(0)
                sums["most"][layer, :, number] = followed.amax(-1).sum(0)
                sums["mean"][layer, :, number] = (followed.sum(-1) / allowed.sum(-1).clamp(min=1)[:, None]).sum(0)
            from_last = weights[torch.arange(batch.size, device=net.device), :, last] * is_in.any(-1)[:, None]
            looked_at[layer] = ids.gather(1, from_last.argmax(-1)).T

        visit_patterns(net, ids, visit)
        return sums, looked_at

    net.fuses_attention, fuses = False, net.fuses_attention
    try:
        for indices, (sums, looked_at) in worker.batches(state, work):
            state.update({name: state.get(name, 0) + total.cpu().numpy() for name, total in sums.items()})
            state["looked_at"][:, :, indices] = looked_at.cpu().numpy()
            yield None
    finally:
        net.fuses_attention = fuses


def _habits(ids: Tensor) -> Bool[Tensor, "habit pair query key"]:
    positions = torch.arange(ids.shape[1], device=ids.device)
    back = positions[:, None] - positions
    copies = (ids[:, :, None] == ids[:, None, :]) & (back > 0) & (positions > 0)
    previous = ((back == 1) & (positions > 0)).expand_as(copies)
    return torch.stack([previous, copies, copies.roll(1, -1) & (back > 0)])
