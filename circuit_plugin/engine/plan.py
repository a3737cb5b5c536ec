"""What a patched run has to compute, given the edges that may be on."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from ..graph.liveness import live_edges

if TYPE_CHECKING:
    from jaxtyping import Bool

    from .network import Network


class Step:
    """One layer's share of a plan. `everywhere` is false for work that only the answer rows need."""

    def __init__(self, senders: np.ndarray, receivers: np.ndarray, n_queries: int) -> None:
        # Row 0 of each table says what the other rows need, and row 1 what the answer rows need.
        self.heads: list[int] = np.flatnonzero(senders[1, :-1]).tolist()
        self.heads_everywhere = bool(senders[0, :-1].any())
        self.mlp, self.mlp_everywhere = bool(senders[1, -1]), bool(senders[0, -1])
        qkv = np.flatnonzero(receivers[1, :-1])
        only_at_answers = (qkv < n_queries) & (not self.heads_everywhere)
        groups = [(qkv[only_at_answers].tolist(), False), (qkv[~only_at_answers].tolist(), True)]
        self.qkv: list[tuple[list[int], bool]] = [group for group in groups if group[0]]


class Plan:
    """The live senders and each layer's work. With a `real` reference run, unreached nodes are left out."""

    def __init__(self, net: Network, support: Bool[np.ndarray, "*span sender receiver"], real: bool) -> None:
        anywhere = np.logical_or.reduce(support.reshape(-1, *support.shape[-2:]))
        kept = np.stack([anywhere, anywhere]) & net.layout["valid"]
        kept[0, :, -1] = False
        live = live_edges(kept, net.layout["feeds"], net.layout["crosses"], False, real)
        senders, receivers = np.logical_or.reduce(live, axis=2), np.logical_or.reduce(live, axis=1)
        senders[:, 0] = True
        self.senders: list[int] = np.flatnonzero(senders[1]).tolist()
        self.steps = [
            Step(
                senders[:, layer.first_sender :][:, : layer.n_heads + 1],
                receivers[:, layer.first_receiver :][:, : layer.n_qkv + 1],
                layer.n_queries,
            )
            for layer in net.layers
        ]
