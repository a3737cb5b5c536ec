"""Which edges can affect the logits.

An edge matters when its receiver leads to the logits and, under an ablation that is itself a run of
the model, when its sender is reached from the input: a node that reads only ablated values writes its
ablated value. The engine plans its work with these functions, so they travel to servers.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from jaxtyping import Bool


def reached(
    kept: Bool[np.ndarray, "span sender receiver"],
    feeds: Bool[np.ndarray, "receiver sender"],
    crosses: Bool[np.ndarray, "receiver"],
    ordered: bool,
) -> Bool[np.ndarray, "span sender"]:
    """The senders that the input reaches along kept edges.

    `feeds` says which senders a receiver computes. Those that `crosses` marks (keys and values) also
    feed other spans: the later ones if the spans are `ordered`, and otherwise all.
    """
    senders = np.zeros(kept.shape[:2], dtype=bool)
    senders[:, 0] = True
    while True:
        receivers = (kept & senders[:, :, None]).any(axis=1)
        receivers |= crosses & _onwards(receivers, ordered)
        grown = senders | (receivers.astype(np.float32) @ feeds.astype(np.float32) > 0)
        if (grown == senders).all():
            return senders
        senders = grown


def leading(
    kept: Bool[np.ndarray, "span sender receiver"],
    feeds: Bool[np.ndarray, "receiver sender"],
    crosses: Bool[np.ndarray, "receiver"],
    ordered: bool,
) -> Bool[np.ndarray, "span receiver"]:
    """The receivers that lead to the logits along kept edges."""
    receivers = np.zeros((len(kept), kept.shape[2]), dtype=bool)
    receivers[:, -1] = True
    while True:
        senders = (kept & receivers[:, None, :]).any(axis=2)
        grown = receivers | (senders.astype(np.float32) @ feeds.T.astype(np.float32) > 0)
        grown |= crosses & _onwards(grown[::-1], ordered)[::-1]
        if (grown == receivers).all():
            return receivers
        receivers = grown


def live_edges(
    kept: Bool[np.ndarray, "span sender receiver"],
    feeds: Bool[np.ndarray, "receiver sender"],
    crosses: Bool[np.ndarray, "receiver"],
    ordered: bool,
    from_input: bool,
) -> Bool[np.ndarray, "span sender receiver"]:
    """The kept edges that lead to the logits and, if `from_input`, are reached from the input."""
    if from_input:
        kept = kept & reached(kept, feeds, crosses, ordered)[:, :, None]
    return kept & leading(kept, feeds, crosses, ordered)[:, None, :]


def _onwards(flags: np.ndarray, ordered: bool) -> np.ndarray:
    return np.logical_or.accumulate(flags, axis=0) if ordered else np.logical_or.reduce(flags, keepdims=True)
