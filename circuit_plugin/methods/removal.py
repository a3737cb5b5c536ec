"""What ACDC and exact patching share: the loss of a circuit with one more edge removed."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from ..engine.batch import Batch
from ..engine.incremental import Incremental, downstream
from ..engine.plan import circuit_mask

if TYPE_CHECKING:
    from jaxtyping import Bool

    from ..engine.patch import Change
    from ..engine.plan import Mask
    from ..runner.worker import Worker

    type Trial = tuple[int, list[Change] | Incremental]
    """An edge, and what changes without it: some values, or the whole run."""


def after_receiver(worker: Worker, kept: Bool[np.ndarray, "edge"], receiver: int) -> Mask:
    graph, (edges, _) = worker.graph, worker.graph.expand(np.flatnonzero(kept))
    return downstream(worker.net, edges, graph.shape[0], np.flatnonzero(graph.receiver_of == receiver))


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
        self.kept, self.run = kept.copy(), self._fresh(kept)
        return self._loss(self.run.residual)

    def without(self, edge: int, after: Mask) -> tuple[float, Trial]:
        """The loss without this edge, and what `accept` takes to leave it out for good."""
        graph = self.worker.graph
        (span,), (sender,), (receiver,) = graph.ends(np.array([edge]))
        if self.batch.is_ragged:
            # A head that the input no longer reaches takes its ablated output, which recomputing it would not give.
            live, fewer = graph.prune(self.kept, from_input=True), self.kept.copy()
            fewer[edge] = False
            if not live[edge]:
                return self._loss(self.run.residual), (edge, [])
            if (graph.reached(np.flatnonzero(fewer)) != graph.reached(np.flatnonzero(self.kept))).any():
                run = self._fresh(fewer)
                return self._loss(run.residual), (edge, run)
            after = after_receiver(self.worker, live, int(receiver))
        senders = np.flatnonzero(graph.sender_of == sender).tolist()
        residual, changes = self.run.without(senders, int(span) if graph.positions else None, after)
        return self._loss(residual), (edge, changes)

    def accept(self, trial: Trial) -> None:
        edge, outcome = trial
        self.kept[edge] = False
        if isinstance(outcome, Incremental):
            self.run = outcome
        else:
            self.run.accept(outcome)

    def _fresh(self, kept: Bool[np.ndarray, "edge"]) -> Incremental:
        net, graph = self.worker.net, self.worker.graph
        mask = circuit_mask(net, graph.expand(np.flatnonzero(kept))[0], graph.shape[0], self.ablated.real)
        return Incremental(net, self.batch, self.ablated, mask)

    def _loss(self, residual: Tensor) -> float:
        logits = self.worker.net.logits(residual, self.vocabulary)
        values = self.batch.score(self.metric, logits, self.model_logits, self.vocabulary)
        self.worker.refuse_non_finite(self.batch, torch.isfinite(values))
        return -self.metric.sign * float(values.sum())
