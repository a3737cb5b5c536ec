"""Where heads look on one prompt."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from ..engine.patterns import visit_patterns

if TYPE_CHECKING:
    import numpy as np
    from jaxtyping import Float

    from ..runner.experiment import Experiment
    from ..runner.worker import State, Worker


def attention(experiment: Experiment, heads: list[str], queries: int, keys: int) -> dict[str, Float[np.ndarray, "q k"]]:
    """On the first pair's clean prompt, among its last tokens up to the answer. Only for heads that have a pattern."""
    arguments = {"heads": heads, "queries": queries, "keys": keys}
    state = experiment.subset([0]).run("Reading attention", _patterns, arguments, gradients=False, ablates=False)
    return {name: state[name] for name in heads if name in state}


def _patterns(worker: Worker, state: State, heads: list[str], queries: int, keys: int) -> Iterator[None]:
    example, wanted = worker.examples[0], set(heads)

    def keep(layer: int, weights: Tensor) -> None:
        named = {f"a{layer}.h{head}": pattern for head, pattern in enumerate(weights[0, :, -queries:, -keys:].cpu())}
        state.update({name: pattern.clone() for name, pattern in named.items() if name in wanted})

    visit_patterns(worker.net, torch.tensor([example["clean"][: example["positions"][0] + 1]]), keep)
    yield from ()
