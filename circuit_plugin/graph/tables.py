"""Values for edges as one vector, and as a table by span, sender and receiver.

Vectors have one fixed order: by span, then receiver, then sender. This is the part of a graph that travels to
servers, so it keeps to the engine's rules.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from .liveness import live_edges, reached

if TYPE_CHECKING:
    from jaxtyping import Bool, Int, Shaped


class EdgeTables:
    """`Graph` is one, and says what the attributes are. `Graph.portable` gives one that is nothing else."""

    shape: Any
    valid: Any
    sender_of: Any
    receiver_of: Any
    feeds: Any
    crosses: Any
    granularity: str
    positions: str | None
    n_layers: int

    def __len__(self) -> int:
        return self.shape[0] * len(self._ends()[0])

    def table(self, values: Shaped[np.ndarray, "edge"]) -> Shaped[np.ndarray, "span sender receiver"]:
        table = np.zeros(self.shape, dtype=values.dtype)
        table[:, *self._ends()] = values.reshape(self.shape[0], -1)
        return table

    def vector(self, table: Shaped[np.ndarray, "span sender receiver"]) -> Shaped[np.ndarray, "edge"]:
        return table[:, *self._ends()].reshape(-1)

    def ends(self, edges: Int[np.ndarray, "n"]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The span, sender and receiver of each edge."""
        senders, receivers = self._ends()
        span, within = np.divmod(edges, len(senders))
        return span, senders[within], receivers[within]

    def expand(self, values: Shaped[np.ndarray, "edge"]) -> Shaped[np.ndarray, "span sender receiver"]:
        """Give each edge of the finest graph the value of the edge that it is part of."""
        return self.table(values)[:, self.sender_of][:, :, self.receiver_of]

    def collect(self, finest: Shaped[np.ndarray, "span sender receiver"]) -> Shaped[np.ndarray, "edge"]:
        """Add up values on the finest graph into one for each edge."""
        return self.vector(finest if self.granularity == "qkv" else np.stack([*map(self._merge, finest)]))

    def prune(self, kept: Bool[np.ndarray, "edge"], from_input: bool) -> Bool[np.ndarray, "edge"]:
        """Drop the edges that cannot affect the logits."""
        table = self.table(kept)
        if self.positions == "span":
            table[:-1, :, -1] = False  # Only the last span's logits are scored.
        return self.vector(live_edges(table, self.feeds, self.crosses, self.positions == "token", from_input))

    def reached(self, kept: Bool[np.ndarray, "edge"]) -> Bool[np.ndarray, "span sender"]:
        """The senders that the input reaches along kept edges."""
        return reached(self.table(kept), self.feeds, self.crosses, self.positions == "token")

    def _ends(self) -> tuple[np.ndarray, np.ndarray]:
        if "_found_ends" not in vars(self):
            vars(self)["_found_ends"] = np.nonzero(self.valid.T)[::-1]
        return vars(self)["_found_ends"]

    def _merge(self, finest: np.ndarray) -> np.ndarray:
        """Add up the cells of a [sender, receiver] table that this granularity ties together."""
        if self.granularity == "qkv":
            return finest
        merged = np.zeros(self.shape[1:], dtype=finest.dtype)
        np.add.at(merged, (self.sender_of[:, None], self.receiver_of), finest)
        return merged
