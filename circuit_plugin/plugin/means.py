"""From each sender's sums over a task's prompts to what it outputs under a mean ablation."""

from __future__ import annotations

import numpy as np

from ..errors import InputError


def refuse_own_values(prompts: list[list[int]], by_position: bool, ablation: str) -> None:
    """A mean over one value is that value: nothing would be ablated, and scores would be rounding error."""
    longest = max(prompts, key=len)
    if all(prompt == longest[: len(prompt)] for prompt in prompts) and (by_position or len(longest) <= 2):
        raise InputError(
            f"Under {ablation} ablation these prompts would be replaced by their own values, as there is no other to "
            "average over. Give several different prompts, or corrupted ones."
        )


def averaged(sums: list[np.ndarray], lengths: list[int], by_position: bool) -> list[np.ndarray]:
    """`sums` have a row for each position. So has the result, or else one row, which leaves first tokens out."""
    counts = (np.arange(len(sums[0]))[:, None] < np.array(lengths)).sum(1, keepdims=True).astype(sums[0].dtype)
    if by_position:
        return [total / counts for total in sums]
    return [total[1:].sum(0, keepdims=True) / max(1, counts[1:].sum()) for total in sums]
