"""What a run will cost, worked out from the model's shapes and the task's lengths."""

from __future__ import annotations

import time
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch

from ..engine.cpu import linear, memory_available, packs_weights, useful_budget
from .memory import recorded_width, token_bytes

if TYPE_CHECKING:
    from ..graph import Graph

# Forward passes over the task's tokens, at the device's rate for large products. Measured on GPT-2.
PASSES = {"evaluate": 3.5, "eap": 5.0, "eap-ig": 14.0}
LEARNED_PASSES_PER_PAIR_LENGTH = 14_000
LIBRARY_BYTES, BYTES_PER_EDGE = 0.95e9, 75
"""What a process holds beside its tensors, at the most, on its way to a report."""


@dataclass(frozen=True)
class Cost:
    nodes: int
    edges: int
    tokens: int
    weight_bytes: int
    memory_bytes: int
    """The peak on the device: the weights, a batch's working memory, and the scores."""
    cache_bytes: int
    """The activation cache for these prompts, clean and corrupted."""
    seconds: dict[str, float]
    """For each kind of run, on this device. Good to about a factor of two."""
    device: str


def estimate(module: Any, graph: Graph, lengths: list[int], paired: bool, device: torch.device, itemsize: int) -> Cost:
    """`module` may be on the meta device. `itemsize` is the bytes of one weight."""
    config, tokens = module.config, sum(lengths)
    weights = module.num_parameters() * itemsize
    per_token = token_bytes(graph, config)
    cache = tokens * (1 + paired) * recorded_width(config) * itemsize
    if device.type == "meta":  # A server's speed and room are its own.
        return Cost(len(graph.nodes), len(graph), tokens, weights, weights, cache, {}, "a server")
    limit = max(memory_available(device) - (weights if module.device.type == "meta" else 0), weights / 10) / 2
    together = min(tokens * per_token, useful_budget(device, limit, per_token))
    batch = min(limit, max(max(lengths, default=0) * per_token, together))  # A prompt that does not fit goes in parts.
    embeddings = {module.get_input_embeddings().weight, module.get_output_embeddings().weight}
    in_blocks = module.num_parameters() - sum(weight.numel() for weight in embeddings)
    per_pass = 2 * in_blocks / _rate(device, itemsize)
    seconds = {name: passes * tokens * per_pass for name, passes in PASSES.items()}
    seconds["learned"] = LEARNED_PASSES_PER_PAIR_LENGTH * tokens / max(1, len(lengths)) * per_pass
    # One packed copy for the forward pass, and one for the backward pass.
    packed = 2 * in_blocks * itemsize if packs_weights(device, weights) else 0
    host = LIBRARY_BYTES + BYTES_PER_EDGE * len(graph) if device.type == "cpu" else 8 * len(graph)
    memory = int(weights + packed + batch + host)
    return Cost(len(graph.nodes), len(graph), tokens, weights, memory, cache, seconds, str(device))


def _rate(device: torch.device, itemsize: int) -> float:
    """Floating-point operations a second in a large product."""
    size = 1024 if device.type == "cpu" else 4096
    x = torch.ones(size, size, device=device, dtype=torch.bfloat16 if itemsize == 2 else torch.float32)
    times = []
    for _ in range(4):
        start = time.perf_counter()
        linear(x, x)[0, 0].item()
        times.append(time.perf_counter() - start)
    return 2 * size**3 / min(times)
