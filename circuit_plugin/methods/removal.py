"""What ACDC and exact patching share: the loss of a circuit with one more edge removed."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from ..engine.batch import Batch
from ..engine.incremental import Downstream, Incremental

if TYPE_CHECKING:
    from jaxtyping import Bool

    from ..engine.bench import Bench
    from ..engine.patch import Change


def downstream(bench: Bench, kept: Bool[np.ndarray, "edge"], receiver: int) -> Downstream:
    graph = bench.graph
    return Downstream(bench.net, graph.expand(kept), np.flatnonzero(graph.receiver_of == receiver).tolist())


class Removal:
    """One batch under a circuit. The loss is the metric's total over its pairs, signed so that lower is better."""

    def __init__(self, bench: Bench, batch: Batch) -> None:
        self.bench, self.batch, self.metric = bench, batch, bench.metric
        self.vocabulary = batch.vocabulary([bench.metric])
        self.ablated = bench.ablated(batch)
        self.model_logits = bench.net.logits(bench.clean_residual(batch, self.ablated), self.vocabulary)
        self._loss(self.ablated.inputs[-1])  # Refuses a pair that overflows, before any search.

    def start(self, kept: Bool[np.ndarray, "edge"]) -> float:
        """Run the circuit afresh, and give its loss."""
        self.run = Incremental(self.bench.net, self.batch, self.ablated, self.bench.graph.expand(kept))
        return self._loss(self.run.residual)

    def without(self, edge: int, after: Downstream) -> tuple[float, list[Change]]:
        """The loss without this edge, and the changes that `run.accept` takes to leave it out for good."""
        graph = self.bench.graph
        span, sender, _ = graph.ends(np.array(edge))
        senders = np.flatnonzero(graph.sender_of == sender).tolist()
        residual, changes = self.run.without(senders, int(span) if graph.positions else None, after)
        return self._loss(residual), changes

    def _loss(self, residual: Tensor) -> float:
        logits = self.bench.net.logits(residual, self.vocabulary)
        values = self.batch.score(self.metric, logits, self.model_logits, self.vocabulary)
        self.bench.refuse_non_finite(self.batch, torch.isfinite(values))
        return -self.metric.sign * float(values.sum())
