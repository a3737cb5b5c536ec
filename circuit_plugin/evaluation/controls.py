"""Circuits to hold a found one against: random ones of its shape, and itself on another task or model.

The *trunk* is the edges into and out of the first MLP. In many models that MLP is part of the embedding: no circuit
works without its edges, and knocking them out ends any behaviour. So controls keep the trunk, and knock-outs spare it.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from ..errors import whole_number
from ..graph import Circuit, Graph
from .evaluate import evaluate

if TYPE_CHECKING:
    from jaxtyping import Bool

    from ..plugin.model import Model
    from ..tasks.task import Task
    from .result import Result

SWAPS_PER_EDGE, MOST_SWAPS = 10, 200_000


def in_trunk(circuit: Circuit) -> Bool[np.ndarray, "n"]:
    graph = circuit.graph
    _, senders, receivers = graph.ends(circuit.indices)
    return (senders == graph.senders.index("m0")) | (receivers == graph.receivers.index("m0"))


def knocked_out(circuit: Circuit) -> Circuit:
    """The model without the circuit's edges, other than those of the trunk."""
    return Circuit(circuit.graph, circuit.indices[~in_trunk(circuit)], None, circuit.provenance).complement()


def random_circuit(like: Circuit, seed: int = 0) -> Circuit:
    """A circuit with the same trunk, size, degrees and number of edges from and into each layer.

    Each head hands its other edges to another head of its layer. Where that changes nothing, as between whole
    layers, edges trade their receivers instead.
    """
    graph, rng, trunk = like.graph, np.random.default_rng(whole_number("seed", seed, 0)), in_trunk(like)
    spans, senders, receivers = graph.ends(like.indices[~trunk])
    new_sender, new_receiver = _other_heads(graph, rng)
    edges = np.sort(graph.numbers(spans, new_sender[senders], new_receiver[receivers]))
    if np.array_equal(edges, np.sort(like.indices[~trunk])):
        edges = _traded_receivers(graph, edges, rng)
    ablation = like.provenance.get("ablation")
    return Circuit(graph, np.union1d(edges, like.indices[trunk]), None, {"ablation": ablation} if ablation else {})


def _other_heads(graph: Graph, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """For each sender and each receiver, the one that takes its place. A key-value group stays together."""
    n_heads, n_groups = graph.n_heads, graph.n_kv_heads
    senders, receivers = [np.array([0])], []
    for layer in range(graph.n_layers):
        groups = _moved(n_groups, rng)
        heads = np.concatenate([group * (n_heads // n_groups) + _moved(n_heads // n_groups, rng) for group in groups])
        inputs = [*heads, *(n_heads + groups), *(n_heads + n_groups + groups), graph.n_qkv]
        inputs = inputs if graph.attention_inputs == "head" else list(range(graph.n_qkv + 1))
        senders.append(1 + layer * (n_heads + 1) + np.array([*heads, n_heads]))
        receivers.append(layer * (graph.n_qkv + 1) + np.array(inputs))
    receivers.append(np.array([len(graph.receiver_of) - 1]))
    new_sender, new_receiver = np.arange(len(graph.senders)), np.arange(len(graph.receivers))
    new_sender[graph.sender_of] = graph.sender_of[np.concatenate(senders)]
    new_receiver[graph.receiver_of] = graph.receiver_of[np.concatenate(receivers)]
    return new_sender, new_receiver


def _moved(count: int, rng: np.random.Generator) -> np.ndarray:
    """A random permutation that leaves nothing in its place, if there are at least two."""
    order = rng.permutation(count)
    return np.roll(order, 1)[np.argsort(order)]


def _traded_receivers(graph: Graph, numbers: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Turn pairs of edges u→v and x→y into u→y and x→v, where those are edges of the graph and not yet taken."""
    edges = sorted(zip(*(end.tolist() for end in graph.ends(numbers)), strict=True))
    taken = set(edges)
    for first, second in rng.integers(max(1, len(edges)), size=(min(MOST_SWAPS, SWAPS_PER_EDGE * len(edges)), 2)):
        (span, u, v), (other_span, x, y) = old = edges[first], edges[second]
        new = (span, u, y), (other_span, x, v)
        if u < graph.n_read[y] and x < graph.n_read[v] and taken.isdisjoint(new):
            taken.difference_update(old)
            taken.update(new)
            edges[first], edges[second] = new
    return graph.numbers(*np.array(edges, dtype=int).reshape(-1, 3).T)


def cross_evaluate(cases: Sequence[tuple[Model, Task, Circuit]], **settings: Any) -> list[list[Result]]:
    """Row i has every case's circuit, run on the model and the task of case i."""
    return [[evaluate(model, task, circuit, **settings) for _, _, circuit in cases] for model, task, _ in cases]
