"""Batches that fit a memory budget."""

from __future__ import annotations

from typing import TYPE_CHECKING, TypeVar

import psutil
import torch

from ..errors import InputError, NotFiniteError

if TYPE_CHECKING:
    from collections.abc import Callable, Iterator

    from ..tasks.encoding import Example

CPU_BUDGET = 0.6e9
"""Bytes. On a CPU, larger batches are no faster."""
CPU_LEAST_TOKENS = 256
"""With fewer tokens a batch, reading a large model's weights takes longer than computing with them."""

OUT_OF_MEMORY = ("can't allocate memory", "not enough memory", "out of memory")

if TYPE_CHECKING:
    T = TypeVar("T")


def memory_available(device: torch.device) -> int:
    if device.type == "cpu":
        return psutil.virtual_memory().available
    free, total = torch.accelerator.get_memory_info(device)
    # A server holds each model to a share of its card.
    share = torch.cuda.get_per_process_memory_fraction(device) if device.type == "cuda" else 1.0
    return max(1, min(free, int(share * total) - torch.accelerator.memory_allocated(device)))


def default_budget(device: torch.device, per_token: int) -> float:
    half = 0.5 * memory_available(device)
    return min(half, max(CPU_BUDGET, CPU_LEAST_TOKENS * per_token)) if device.type == "cpu" else half


def is_out_of_memory(error: BaseException) -> bool:
    # Only accelerators have an exception class for it.
    plain = isinstance(error, RuntimeError) and any(words in str(error) for words in OUT_OF_MEMORY)
    return plain or isinstance(error, MemoryError | torch.OutOfMemoryError)


class Batcher:
    """Cuts examples into batches of similar length, and halves its budget when memory runs out."""

    def __init__(self, budget: float, cost: Callable[[Example], int], most_pairs: int | None) -> None:
        self.budget, self.cost, self.most_pairs = budget, cost, most_pairs

    def map(
        self, examples: list[Example], work: Callable[[list[Example]], T], release: Callable[[], None], start: int = 0
    ) -> Iterator[tuple[list[int], T]]:
        """Yield the indices of each batch with its result. `work` must be safe to try again.

        The first `start` examples, in the order that they are taken, are left out.
        """
        order = sorted(range(len(examples)), key=lambda index: -len(examples[index]["clean"]))
        costs = [self.cost(examples[index]) for index in order]
        left = sum(costs[start:])
        while start < len(order):
            # Batches of equal cost, so that the last is not a small one.
            share = left / -(-left // self.budget)
            stop, spent = start + 1, costs[start]
            while stop < len(order) and stop - start != self.most_pairs and spent < share:
                if spent + costs[stop] > self.budget or 2 * costs[stop] < costs[start]:
                    break
                stop, spent = stop + 1, spent + costs[stop]
            chosen = [examples[index] for index in order[start:stop]]
            try:
                result = work(chosen)
            except NotFiniteError:
                # Pairs share their prefixes, so one overflow can reach others. Alone, only the cause fails.
                for example in chosen if len(chosen) > 1 else ():
                    work([example])
                raise
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
                if len(chosen) == 1:
                    raise InputError(
                        f"Row {chosen[0]['row']} alone, with {len(chosen[0]['clean']):,} tokens, does not fit in "
                        "memory. Shorten the prompts, or load the model in bfloat16 or on more devices."
                    ) from error
                self.budget = spent / 2
                release()
                continue
            yield order[start:stop], result
            start, left = stop, left - spent
