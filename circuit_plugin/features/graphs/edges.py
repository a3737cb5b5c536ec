"""Every edge of a graph: the change in a target's reading that a source's writing causes in the frozen network.

*Level* k is the residual stream that enters layer k. Sources below a middle level are pushed up to it, targets above
it are pulled down to it, and there they meet. So each node passes half the layers that it would if all were pulled to
the input. Nodes go a position at a time, over only the positions that they can reach.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from ...engine.cpu import linear
from ...progress import progress

if TYPE_CHECKING:
    from jaxtyping import Float

    from .frozen import Frozen

MOST_PUSHED_BYTES, MOST_GROUP_BYTES = 2**29, 2**27
"""For all the sources at the middle level, and for the nodes that go together."""


@dataclass(frozen=True)
class Vectors:
    """What nodes write at one level, or read at one layer. They are in the order of their positions."""

    nodes: np.ndarray
    positions: np.ndarray
    vectors: Float[Tensor, "node d_model"]

    def at(self, position: int) -> slice:
        return slice(*np.searchsorted(self.positions, [position, position + 1]))

    def meet(self, streams: Float[Tensor, "n pos d_model"], first: int) -> tuple[np.ndarray, Tensor]:
        """Those at the positions that the streams cover, and each stream's product with each of them."""
        start, stop = np.searchsorted(self.positions, [first, first + streams.shape[1]])
        there = np.unique(self.positions[start:stop]).tolist()
        products = [streams[:, position - first] @ self.vectors[self.at(position)].T for position in there]
        return self.nodes[start:stop], torch.cat([streams[:, 0, :0], *products], 1)


def all_edges(layers: list[Frozen], writes: list[Vectors], reads: list[Vectors], n_nodes: int) -> sparse.csr_array:
    """[target, source]. `writes` are by level. `reads` are by layer, and then the logits'."""
    length, width = len(writes[0].nodes), writes[0].vectors.shape[1]
    middle, at_once = _middle(writes, reads, length, width), max(1, MOST_GROUP_BYTES // (4 * length * width))
    parts, pushed = [sparse.coo_array((n_nodes, n_nodes), dtype=np.float32)], _Pushed(length)
    with progress("Finding edges", 2 * length) as advance:
        for position in range(length):
            for sources in _groups(writes[:middle], position, at_once):
                parts.append(_push(layers[:middle], writes, reads, sources, position, pushed, n_nodes))
            advance(1)
        pushed.close()
        for position in range(length):
            for targets in _groups(reads[middle:], position, at_once):
                parts.append(_pull(layers, writes, reads, targets, position, middle, pushed, n_nodes))
            advance(1)
    rows, columns, weights = (np.concatenate([getattr(x, name) for x in parts]) for name in ("row", "col", "data"))
    del parts, pushed
    return sparse.csr_array((weights, (rows, columns)), shape=(n_nodes, n_nodes))


def _middle(writes: list[Vectors], reads: list[Vectors], length: int, width: int) -> int:
    """The level at which the fewest vectors pass through a layer, if the sources fit there."""
    above, below = [int((length - x.positions).sum()) for x in writes], [int((x.positions + 1).sum()) for x in reads]

    def cost(middle: int) -> float:
        if 4 * width * sum(above[:middle]) > MOST_PUSHED_BYTES:
            return np.inf
        pushes = sum(count * (middle - level) for level, count in enumerate(above[:middle]))
        return pushes + sum(count * (layer + 1) for layer, count in enumerate(below[middle:]))

    return min(range(len(reads)), key=cost)


def _groups(tables: list[Vectors], position: int, at_once: int) -> list[np.ndarray]:
    nodes = np.unique(np.concatenate([np.zeros(0, int), *(table.nodes[table.at(position)] for table in tables)]))
    return [nodes[start : start + at_once] for start in range(0, len(nodes), at_once)]


class _Pushed:
    """At the middle level: for each position, the change there from each source at or before it."""

    def __init__(self, length: int) -> None:
        self.nodes: list[int] = []
        self.parts: list[list[Tensor]] = [[] for _ in range(length)]
        self.changes: list[Tensor] = []

    def add(self, nodes: np.ndarray, changes: Tensor, first: int) -> None:
        self.nodes += nodes.tolist()
        for parts, change in zip(self.parts[first:], changes.unbind(1), strict=True):
            parts.append(change.clone())

    def close(self) -> None:
        while self.nodes and self.parts:
            self.changes.append(torch.cat(self.parts.pop(0)))

    def meet(self, gradients: Tensor) -> tuple[np.ndarray, Tensor]:
        changes = self.changes[: gradients.shape[1]]
        products = gradients.new_zeros(len(gradients), len(changes[-1]) if changes else 0)
        for gradient, change in zip(gradients.unbind(1), changes, strict=False):
            products[:, : len(change)] += linear(gradient.contiguous(), change)
        return np.array(self.nodes[: products.shape[1]], dtype=int), products


def _push(
    layers: list[Frozen],
    writes: list[Vectors],
    reads: list[Vectors],
    sources: np.ndarray,
    position: int,
    pushed: _Pushed,
    n_nodes: int,
) -> sparse.coo_array:
    """`sources` are in the order of their first levels, so those that have begun are always the first rows."""
    like = writes[0].vectors
    changes, table = like.new_zeros(0, len(like) - position, like.shape[1]), like.new_zeros(len(sources), n_nodes)
    for frozen, written, read in zip(layers, writes, reads, strict=False):
        mine = np.flatnonzero(np.isin(written.nodes, sources))
        rows = np.searchsorted(sources, written.nodes[mine])
        new = max(0, int(rows.max(initial=-1)) + 1 - len(changes))
        changes = torch.cat([changes, like.new_zeros(new, *changes.shape[1:])])
        changes[rows.tolist(), 0] += written.vectors[mine.tolist()]
        if len(changes):
            at_mlp, changes = frozen.push(changes, position, new)
            targets, products = read.meet(at_mlp, position)
            table[: len(changes), targets] = products
    pushed.add(sources, changes, position)
    return _part(table, sources, n_nodes).T


def _pull(
    layers: list[Frozen],
    writes: list[Vectors],
    reads: list[Vectors],
    targets: np.ndarray,
    position: int,
    middle: int,
    pushed: _Pushed,
    n_nodes: int,
) -> sparse.coo_array:
    like, joined = writes[0].vectors, list[int]()
    table = like.new_zeros(len(targets), n_nodes)

    def readers(read: Vectors) -> Tensor:
        mine = np.flatnonzero(np.isin(read.nodes, targets))
        joined.extend(read.nodes[mine])
        return read.vectors[mine.tolist()]

    logits = readers(reads[-1])
    gradients = like.new_zeros(len(logits), position + 1, like.shape[1])
    gradients[:, -1] = logits
    for level in range(len(layers), middle - 1, -1):
        if level < len(layers) and len(gradients) + len(new := readers(reads[level])):
            gradients = layers[level].pull(gradients, new)
        sources, products = writes[level].meet(gradients, 0)
        table[: len(gradients), sources] += products
    sources, products = pushed.meet(gradients)
    table[:, sources] += products
    return _part(table, np.array(joined), n_nodes)


def _part(table: Tensor, rows: np.ndarray, n_nodes: int) -> sparse.coo_array:
    own = sparse.coo_array(table.float().cpu().numpy())
    return sparse.coo_array((own.data, (rows.astype(np.int32)[own.row], own.col)), shape=(n_nodes, n_nodes))
