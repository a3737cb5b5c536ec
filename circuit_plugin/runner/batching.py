"""Batches that fit a memory budget."""

from __future__ import annotations

from typing import TYPE_CHECKING, TypeVar

import torch

from ..errors import InputError, NotFiniteError

if TYPE_CHECKING:
    from collections.abc import Callable, Iterator

    from ..tasks.example import Example

OUT_OF_MEMORY = ("can't allocate memory", "not enough memory", "out of memory")

if TYPE_CHECKING:
    T = TypeVar("T")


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
