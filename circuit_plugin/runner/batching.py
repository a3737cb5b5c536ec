"""Batches that fit a memory budget."""

from __future__ import annotations

from typing import TYPE_CHECKING, TypedDict, TypeVar

import torch

from ..errors import InputError, NotFiniteError

if TYPE_CHECKING:
    from collections.abc import Callable, Iterator

    from ..engine.network import Network
    from ..tasks.example import Example

OUT_OF_MEMORY = ("can't allocate memory", "not enough memory", "out of memory")
LEAST_ROWS = 4
CHUNK_TOKENS = 64
"""Of linear attention."""

if TYPE_CHECKING:
    T = TypeVar("T")


def is_out_of_memory(error: BaseException) -> bool:
    # Only accelerators have an exception class for it.
    plain = isinstance(error, RuntimeError) and any(words in str(error) for words in OUT_OF_MEMORY)
    return plain or isinstance(error, MemoryError | torch.OutOfMemoryError)


class Sizes(TypedDict):
    per_token: int
    per_pattern_cell: int
    per_chunk: int
    per_answer: int
    """The bytes that the work needs for each token, pair of a prompt's tokens, chunk, and scored position."""
    batch_size: int | None


class Batcher:
    """Cuts examples into batches of similar length, and halves its budget when memory runs out.

    A batch should cost about `budget` bytes. A pair that costs more than `limit` is run thriftily.
    """

    def __init__(self, net: Network, setup: Sizes, budget: float, limit: float) -> None:
        self.net, self.budget, self.limit, self.most_pairs = net, budget, limit, setup["batch_size"]
        self.per_token, self.per_chunk, self.per_answer = setup["per_token"], setup["per_chunk"], setup["per_answer"]
        self.per_pattern_cell = 0 if net.fuses_attention else setup["per_pattern_cell"]

    def cost(self, example: Example) -> int:
        tokens = max(len(example["clean"]), len(example["corrupted"] or ()))
        attention = tokens**2 * self.per_pattern_cell + -(-tokens // CHUNK_TOKENS) * self.per_chunk
        return tokens * self.per_token + attention + len(example["positions"]) * self.per_answer

    def map(
        self,
        examples: list[Example],
        work: Callable[[list[Example]], T],
        start: int = 0,
        release: Callable[[], None] | None = None,
    ) -> Iterator[tuple[list[int], T]]:
        """Yield the indices of each batch with its result. `work` must be safe to try again.

        The first `start` examples, in the order that they are taken, are left out. `release` frees memory.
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
            self.net.thrift.rows = max(LEAST_ROWS, int(self.limit / self.per_token / 2)) if spent > self.limit else 0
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
                if len(chosen) == 1 and self.net.thrift.rows:
                    raise InputError(
                        f"Row {chosen[0]['row']} alone, with {len(chosen[0]['clean']):,} tokens, does not fit in "
                        "memory. Shorten the prompts, or load the model in bfloat16 or on more devices."
                    ) from error
                self.budget = self.limit = spent / 2
                self.net.buffers.clear()
                if release is not None:
                    release()
                continue
            yield order[start:stop], result
            del result
            start, left = stop, left - spent
