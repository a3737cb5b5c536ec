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

    from ..engine.patch import Change
    from ..runner.worker import Worker


def downstream(worker: Worker, kept: Bool[np.ndarray, "edge"], receiver: int) -> Downstream:
    graph = worker.graph
    return Downstream(worker.net, graph.expand(kept), np.flatnonzero(graph.receiver_of == receiver).tolist())


class Removal:
    """One batch under a circuit. The loss is the metric's total over its pairs, signed so that lower is better."""

    def __init__(self, worker: Worker, batch: Batch) -> None:
        self.worker, self.batch, self.metric = worker, batch, worker.metric
        self.vocabulary = batch.vocabulary([worker.metric])
        self.ablated = worker.ablated(batch)
        self.model_logits = worker.net.logits(worker.clean_residual(batch, self.ablated), self.vocabulary)
        self._loss(self.ablated.inputs[-1])  # Refuses a pair that overflows, before any search.

    def start(self, kept: Bool[np.ndarray, "edge"]) -> float:
        """Run the circuit afresh, and give its loss."""
        self.run = Incremental(self.worker.net, self.batch, self.ablated, self.worker.graph.expand(kept))
        return self._loss(self.run.residual)

    def without(self, edge: int, after: Downstream) -> tuple[float, list[Change]]:
        """The loss without this edge, and the changes that `run.accept` takes to leave it out for good."""
        graph = self.worker.graph
        span, sender, _ = graph.ends(np.array(edge))
        senders = np.flatnonzero(graph.sender_of == sender).tolist()
        residual, changes = self.run.without(senders, int(span) if graph.positions else None, after)
        return self._loss(residual), changes

    def _loss(self, residual: Tensor) -> float:
        logits = self.worker.net.logits(residual, self.vocabulary)
        values = self.batch.score(self.metric, logits, self.model_logits, self.vocabulary)
        self.worker.refuse_non_finite(self.batch, torch.isfinite(values))
        return -self.metric.sign * float(values.sum())
