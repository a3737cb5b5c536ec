"""Where heads look on one prompt.

A head's output is its attention times its values, so values that mark each position give the pattern back. That holds
for every kind of attention kernel, none of which has to return its weights.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np
import torch

from ..engine.record import Recording
from ..engine.sites import whole_batch

if TYPE_CHECKING:
    from jaxtyping import Float

    from ..runner.experiment import Experiment
    from ..runner.worker import State, Worker


def attention(
    experiment: Experiment, heads: list[tuple[int, int]], queries: int, keys: int
) -> Float[np.ndarray, "head query key"]:
    """On the first pair's clean prompt, for these (layer, head), among its last tokens up to the answer."""
    arguments = {"heads": heads, "queries": queries, "keys": keys}
    return experiment.subset([0]).run("Reading attention", _patterns, arguments, ablates=False)["patterns"]


def _patterns(worker: Worker, state: State, heads: list[tuple[int, int]], queries: int, keys: int) -> Iterator[None]:
    net, end = worker.net, worker.examples[0]["positions"][0] + 1
    first = max(0, end - keys)
    batch, d_head = whole_batch(net, worker.examples), net.layers[0].d_head
    vectors = Recording(net, batch, [torch.zeros(0)] * len(net.layers)).record().qkv  # No row is a prefix.

    def marked(start: int) -> torch.Tensor:
        marks = batch.position.cpu()[:, None] == start + torch.arange(d_head)
        outputs = []
        for layer, qkv in zip(net.layers, vectors, strict=True):
            qkv = qkv.clone()
            qkv[:, -net.layout["n_kv_heads"] :] = marks[:, None].to(qkv)
            outputs.append(
                batch.spread(layer.attend(batch, qkv, batch.n_rows))[0, max(0, end - queries) : end].float().cpu()
            )
        return torch.stack([outputs[layer][:, head] for layer, head in heads])

    parts = [net.trace(batch.clean, lambda start=start: marked(start)) for start in range(first, end, d_head)]  # type: ignore[misc]
    state["patterns"] = torch.cat(parts, -1)[..., : end - first]
    yield from ()
