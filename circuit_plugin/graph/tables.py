"""Edges as numbers, and values for them as one vector.

Edges are numbered by span, then receiver, then sender. A receiver reads all the senders that come before it, so an
edge's number is worked out, and nothing as large as the graph is stored. This is the part of a graph that travels to
servers, so it keeps to the engine's rules.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from .liveness import leading, only, reached

if TYPE_CHECKING:
    from jaxtyping import Bool, Int, Shaped

    from .liveness import Edges

EDGES_AT_ONCE = 2**20


class EdgeTables:
    """`Graph` is one, and says what the attributes are. `Graph.portable` gives one that is nothing else."""

    shape: Any
    n_read: Any
    first_edges: Any
    sender_of: Any
    receiver_of: Any
    feeding: Any
    crosses: Any
    granularity: str
    positions: str | None
    n_layers: int

    def __len__(self) -> int:
        return self.shape[0] * int(self.first_edges[-1])

    def numbers(self, spans: Any, senders: Any, receivers: Any) -> Int[np.ndarray, "n"]:
        return spans * self.first_edges[-1] + self.first_edges[receivers] + senders

    def ends(self, edges: Int[np.ndarray, "n"]) -> Edges:
        """The span, sender and receiver of each edge."""
        ends = np.empty((3, len(edges)), dtype=np.int32)
        for start in range(0, len(edges), EDGES_AT_ONCE):
            part = slice(start, start + EDGES_AT_ONCE)
            spans, within = np.divmod(edges[part], self.first_edges[-1])
            receivers = np.searchsorted(self.first_edges, within, side="right") - 1
            ends[:, part] = spans, within - self.first_edges[receivers], receivers
        return ends[0], ends[1], ends[2]

    def into(self, receiver: int) -> Int[np.ndarray, "n"]:
        """The edges into a receiver, in every span."""
        return self.numbers(np.arange(self.shape[0])[:, None], np.arange(self.n_read[receiver]), receiver).reshape(-1)

    def by_receiver(self, values: Shaped[np.ndarray, "*any edge"]) -> list[Shaped[np.ndarray, "*any span sender"]]:
        """For each receiver, a view of the values of its edges."""
        return np.split(values.reshape(*values.shape[:-1], self.shape[0], -1), self.first_edges[1:-1], axis=-1)

    def sent(self, values: Shaped[np.ndarray, "*any edge"]) -> Shaped[np.ndarray, "*any sender"]:
        """For each sender, the sum over the edges that leave it."""
        sums = np.zeros((*values.shape[:-1], self.shape[1]))
        for own in self.by_receiver(values):
            sums[..., : own.shape[-1]] += own.sum(-2)
        return sums

    def expand(self, edges: Int[np.ndarray, "n"]) -> tuple[Edges, Int[np.ndarray, "finest"]]:
        """The edges of the finest graph that these are made of and, for each, the place of the one it belongs to."""
        ends, owners = list(self.ends(edges)), np.arange(len(edges), dtype=np.int32)
        for side, group_of in [(1, self.sender_of), (2, self.receiver_of)] * (self.granularity != "qkv"):
            sizes, members = np.bincount(group_of), np.argsort(group_of, kind="stable")
            counts = sizes[ends[side]]
            within = np.arange(counts.sum()) - np.repeat(counts.cumsum() - counts, counts)
            *ends, owners = (np.repeat(each, counts) for each in (*ends, owners))
            ends[side] = members[(sizes.cumsum() - sizes)[ends[side]] + within]
        return (ends[0], ends[1], ends[2]), owners

    def collect(self, finest: Shaped[np.ndarray, "*any span finest_edge"]) -> Shaped[np.ndarray, "*any edge"]:
        """Add up values on the finest graph into one for each edge."""
        if self.granularity == "qkv":
            return finest.reshape(*finest.shape[:-2], -1)
        values = np.zeros((*finest.shape[:-2], len(self)), dtype=finest.dtype)
        totals, start = self.by_receiver(values), 0
        firsts = np.searchsorted(self.sender_of, np.arange(self.shape[1] + 1))
        for receiver in self.receiver_of:
            count = self.n_read[receiver]
            totals[receiver] += np.add.reduceat(finest[..., start : start + firsts[count]], firsts[:count], axis=-1)
            start += firsts[count]
        return values

    def live(self, edges: Int[np.ndarray, "n"], from_input: bool) -> Bool[np.ndarray, "n"]:
        """Which of these edges lead to the logits and, if `from_input`, are reached from the input."""
        ends, ordered = self.ends(edges), self.positions == "token"
        live = self.reached(edges)[ends[0], ends[1]] if from_input else np.ones(len(edges), dtype=bool)
        logits = np.zeros((self.shape[0], self.shape[2]), dtype=bool)
        logits[0 if self.positions == "token" else -1 :, -1] = True  # Only the last span's logits are scored.
        return live & leading(self, only(ends, live), logits, ordered)[1][ends[0], ends[2]]

    def prune(self, kept: Bool[np.ndarray, "edge"], from_input: bool) -> Bool[np.ndarray, "edge"]:
        """Drop the edges that cannot affect the logits."""
        live = kept.copy()
        live[kept] = self.live(np.flatnonzero(kept), from_input)
        return live

    def reached(self, edges: Int[np.ndarray, "n"]) -> Bool[np.ndarray, "span sender"]:
        """The senders that the input reaches along these edges."""
        return reached(self, self.ends(edges), self.shape[0], self.positions == "token")
