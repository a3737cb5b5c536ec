"""How much memory a token costs, and batches that fit a budget."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, TypeVar

import psutil
import torch

from ..errors import InputError, NotFiniteError

if TYPE_CHECKING:
    from ..graph import Graph
    from ..tasks.encoding import Example

CPU_BUDGET = 0.6e9
"""Bytes. On a CPU, larger batches are no faster."""
CPU_LEAST_TOKENS = 256
"""With fewer tokens a batch, reading a large model's weights takes longer than computing with them."""

T = TypeVar("T")


def recorded_width(config: Any) -> int:
    """The numbers that stand for one token's senders: the input, and each layer's heads and MLP."""
    text = config.get_text_config()
    d_head = getattr(text, "head_dim", None) or text.hidden_size // text.num_attention_heads
    return text.hidden_size + text.num_hidden_layers * (text.num_attention_heads * d_head + text.hidden_size)


def token_bytes(graph: Graph, config: Any, gradients: bool = True, steps: int = 1) -> int:
    """An estimate of the working memory that each token needs."""
    text = config.get_text_config()
    d_model = text.hidden_size
    d_mlp = getattr(text, "intermediate_size", None) or 4 * d_model
    per_layer = (20 + steps) * d_model + 2 * d_mlp if gradients else 14 * d_model
    return 4 * (graph.n_layers * per_layer + (len(graph.finest.senders) + graph.n_units) * d_model)


def search_bytes(graph: Graph, config: Any) -> int:
    """The most that ACDC holds for each token: two runs, and an input of its own for each receiver."""
    inputs = len(graph.finest.receivers) * config.get_text_config().hidden_size
    return token_bytes(graph, config, gradients=False) + 4 * inputs


def pair_bytes(example: Example, per_token: int, config: Any) -> int:
    return len(example["clean"]) * per_token + 24 * len(example["positions"]) * config.get_text_config().vocab_size


def memory_available(device: torch.device) -> int:
    if device.type == "cpu":
        return psutil.virtual_memory().available
    return torch.accelerator.get_memory_info(device)[0]


def default_budget(device: torch.device, per_token: int) -> float:
    half = 0.5 * memory_available(device)
    return min(half, max(CPU_BUDGET, CPU_LEAST_TOKENS * per_token)) if device.type == "cpu" else half


def is_out_of_memory(error: BaseException) -> bool:
    # Only accelerators have an exception class for it.
    plain = isinstance(error, RuntimeError) and any(
        words in str(error) for words in ("can't allocate memory", "not enough memory", "out of memory")
    )
    return plain or isinstance(error, MemoryError | torch.OutOfMemoryError)


class Batcher:
    """Cuts examples into batches of similar length, and halves its budget when memory runs out."""

    def __init__(self, budget: float, cost: Callable[[Example], int], most_pairs: int | None) -> None:
        self.budget, self.cost, self.most_pairs = budget, cost, most_pairs

    def map(
        self, examples: list[Example], work: Callable[[list[Example]], T], release: Callable[[], None]
    ) -> Iterator[tuple[list[int], T]]:
        """Yield the indices of each batch with its result. `work` must be safe to try again."""
        order = sorted(range(len(examples)), key=lambda index: -len(examples[index]["clean"]))
        costs = [self.cost(examples[index]) for index in order]
        start, left = 0, sum(costs)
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
