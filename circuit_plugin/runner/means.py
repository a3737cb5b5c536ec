"""What each sender outputs under a mean ablation."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
import torch

from ..engine.ablation import sum_by_position, zeros
from ..errors import InputError

if TYPE_CHECKING:
    from collections.abc import Iterator

    from ..engine.ablation import Means
    from ..tasks.example import Example
    from .worker import State, Worker


def refuse_own_values(prompts: list[list[int]], by_position: bool, ablation: str) -> None:
    """A mean over one value is that value: nothing would be ablated, and scores would be rounding error."""
    longest = max(prompts, key=len)
    if all(prompt == longest[: len(prompt)] for prompt in prompts) and (by_position or len(longest) <= 2):
        raise InputError(
            f"Under {ablation} ablation these prompts would be replaced by their own values, as there is no other to "
            "average over. Give several different prompts, or corrupted ones."
        )


def add_up(worker: Worker, state: State) -> Iterator[None]:
    """Work that leaves in `state`, under its number, each sender's sum over the clean prompts at each position."""
    net = worker.net
    for index, zero in enumerate(zeros(net, max(len(example["clean"]) for example in worker.examples))):
        state[str(index)] = torch.as_tensor(state.get(str(index), zero), device=net.device)

    def add(examples: list[Example]) -> Means:
        prompts = [example["clean"] for example in examples]
        return sum_by_position(net, prompts) if worker.cache is None else worker.cache.sum_by_position(net, prompts)

    for indices, sums in worker.map(state, add):
        for index, more in enumerate(sums):
            state[str(index)][: len(more)] += more
        worker.advance(len(indices))
        yield None


def averaged(sums: list[np.ndarray], lengths: list[int], by_position: bool) -> list[np.ndarray]:
    """`sums` have a row for each position. So has the result, or else one row, which leaves first tokens out."""
    counts = (np.arange(len(sums[0]))[:, None] < np.array(lengths)).sum(1, keepdims=True).astype(sums[0].dtype)
    if by_position:
        return [total / counts for total in sums]
    return [total[1:].sum(0, keepdims=True) / max(1, counts[1:].sum()) for total in sums]
