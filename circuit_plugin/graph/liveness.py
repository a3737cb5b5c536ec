"""Which edges can affect the logits.

An edge matters when its receiver leads to the logits and, under an ablation that is itself a run of
the model, when its sender is reached from the input: a node that reads only ablated values writes its
ablated value. The work grows with the edges that are given, not with the graph.

Receivers that hold keys and values also feed other spans: the later ones if the spans are `ordered`, and otherwise
all. The engine plans its work with these functions, so they travel to servers.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

if TYPE_CHECKING:
    from jaxtyping import Bool

    type Edges = tuple[np.ndarray, np.ndarray, np.ndarray]
    """The span, the sender and the receiver of each."""

    class Wired(Protocol):
        """`Graph` says what these are."""

        shape: Any
        feeding: Any
        crosses: Any


def reached(graph: Wired, edges: Edges, n_spans: int, ordered: bool) -> Bool[np.ndarray, "span sender"]:
    """The senders that the input reaches along these edges."""
    senders, receivers = (np.zeros((n_spans, count), dtype=bool) for count in graph.shape[1:])
    senders[:, 0] = True
    while (carrying := senders[edges[0], edges[1]]).any():
        receivers[edges[0][carrying], edges[2][carrying]] = True
        receivers |= graph.crosses & _onwards(receivers, ordered)
        spans, wires = np.nonzero(receivers[:, graph.feeding[0]])
        senders[spans, graph.feeding[1][wires]] = True
        edges = only(edges, ~carrying)
    return senders


def leading(
    graph: Wired, edges: Edges, goals: Bool[np.ndarray, "span receiver"], ordered: bool
) -> tuple[Bool[np.ndarray, "span sender"], Bool[np.ndarray, "span receiver"]]:
    """The senders and the receivers that lead to the `goals` along these edges."""
    senders, receivers = np.zeros((len(goals), graph.shape[1]), dtype=bool), goals.copy()
    while (carrying := receivers[edges[0], edges[2]]).any():
        senders[edges[0][carrying], edges[1][carrying]] = True
        spans, wires = np.nonzero(senders[:, graph.feeding[1]])
        receivers[spans, graph.feeding[0][wires]] = True
        receivers |= graph.crosses & _onwards(receivers[::-1], ordered)[::-1]
        edges = only(edges, ~carrying)
    return senders, receivers


def only(edges: Edges, chosen: np.ndarray) -> Edges:
    return edges[0][chosen], edges[1][chosen], edges[2][chosen]


def _onwards(flags: np.ndarray, ordered: bool) -> np.ndarray:
    return np.logical_or.accumulate(flags, axis=0) if ordered else np.logical_or.reduce(flags, keepdims=True)
