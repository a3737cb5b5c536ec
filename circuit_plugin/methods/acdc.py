"""Automatic circuit discovery (Conmy et al., arXiv 2304.14997): a greedy search from the logits to the input.

Each edge into a receiver that still leads to the logits is ablated in turn, and stays ablated if the loss
rises by less than `tau`. The test is signed, so any removal that helps is accepted. Only the graph's own
edges are tested, without the reference code's extra edges inside heads.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from typing import TYPE_CHECKING

import numpy as np

from ..graph import Ranking
from ..runner.memory import search_bytes
from ..tasks.metrics import KL
from .job import Job
from .options import as_list
from .removal import Removal, after_receiver

if TYPE_CHECKING:
    from jaxtyping import Bool

    from ..engine.plan import Mask
    from ..graph.provenance import Search
    from ..runner.worker import State, Worker
    from ..tasks.example import Example
    from .options import AcdcOptions

CPU_HELD_BYTES = 2.5e9
"""Unless `memory` says otherwise, a search on a CPU keeps its runs between tests if they fit in this."""


def acdc(job: Job, options: AcdcOptions) -> Ranking:
    """With several thresholds or orders, an edge's score is the share of the searches that keep it."""
    experiment, candidates = job.experiment, options["candidates"]
    settings = list(product(map(float, as_list(options["tau"])), map(str, as_list(options["order"]))))
    allowed = job.candidates(candidates, options["keep"])
    found = [
        experiment.run(
            f"Searching at tau {threshold:g}",
            _search,
            {"allowed": allowed, "tau": threshold, "order": name, "seed": job.seed},
            total=int(allowed.sum()),
            metric=KL if options["objective"] == "kl" else experiment.metric,
            gradients=False,
            per_token=search_bytes(experiment.graph, experiment.config),
        )
        for threshold, name in settings
    ]
    kept = [experiment.graph.prune(state["kept"], experiment.ablation == "corrupted") for state in found]
    share, effects = np.mean(kept, axis=0), np.mean([state["effects"] for state in found], axis=0)
    tested = np.any([state["tested"] for state in found], axis=0)
    rule = "rise in loss when tested, kept edges first" if len(found) == 1 else "share of searches that keep it"
    ranking = job.ranking(effects if len(found) == 1 else share, [share, tested, np.abs(effects)], rule, candidates)
    summaries: list[Search] = [
        {
            "tau": threshold,
            "order": name,
            "edges": int(edges.sum()),
            "loss": float(state["loss"]),
            "overlap_with_first": float((edges & kept[0]).sum() / max(1, (edges | kept[0]).sum())),
        }
        for (threshold, name), edges, state in zip(settings, kept, found, strict=True)
    ]
    circuit = ranking.top_or_empty(int(kept[0].sum())) if len(found) == 1 else None
    return replace(ranking, circuit=circuit).with_provenance({"searches": summaries})


def _search(
    worker: Worker, state: State, allowed: Bool[np.ndarray, "edge"], tau: float, order: str, seed: int
) -> Iterator[None]:
    graph, pairs = worker.graph, _pairs(worker)
    if not state:
        state.update(kept=graph.prune(allowed, worker.real), receiver=graph.shape[2] - 1)
        state.update(tested=np.zeros(len(graph), dtype=bool), effects=np.zeros(len(graph)))
    kept, tested, per_layer = state["kept"], state["tested"], (graph.shape[2] - 1) // graph.n_layers

    # The run starts afresh wherever the work may stop. That keeps rounding from building up, and makes resuming exact.
    tests, most = 0, worker.stretch or len(graph)
    while (receiver := int(state["receiver"])) >= 0:
        incoming = graph.into(receiver)
        if not tested[incoming].any():
            if kept[incoming].any():
                kept[incoming], tests = graph.prune(kept, from_input=False)[incoming], tests + 1
            worker.advance(int((allowed[incoming] & ~kept[incoming]).sum()))
        senders = graph.ends(incoming)[1]
        edges = incoming[np.argsort(senders if order == "reversed" else -senders, kind="stable")]
        if order == "random":
            edges = np.random.default_rng([seed, receiver]).permutation(edges)
        left = edges[kept[edges] & ~tested[edges]].tolist()
        after = after_receiver(worker, kept, receiver) if left else None
        while left and after:
            for rise in pairs.rises(kept, left[: max(1, most - tests)], after, tau):
                edge, tests = left.pop(0), tests + 1
                state["effects"][edge], tested[edge], kept[edge] = rise, True, rise >= tau
                worker.advance(1)
            if worker.stretch and tests >= most:
                pairs.loss, tests = None, 0
                yield None
        state["receiver"] = receiver - 1
        if receiver % per_layer == 0 if worker.stretch is None else tests >= most:
            pairs.loss, tests = None, 0
            yield None
    state["loss"] = pairs.fresh_loss(kept)


def _pairs(worker: Worker) -> _Held | _Streamed:
    batcher = worker.batcher()
    is_default = worker.setup["memory"] is None and worker.net.device.type == "cpu"
    room = min(batcher.limit, CPU_HELD_BYTES) if is_default else batcher.limit
    return _Held(worker) if sum(map(batcher.cost, worker.examples)) <= room else _Streamed(worker)


class _Held:
    """Every pair's run is kept from test to test."""

    loss: float | None = None
    """None makes the next test start afresh."""

    def __init__(self, worker: Worker) -> None:
        self.count, batcher = len(worker.examples), worker.batcher()
        batcher.budget = batcher.limit
        self.batches = [held for _, held in batcher.map(worker.examples, lambda x: Removal(worker, worker.batch(x)))]

    def fresh_loss(self, kept: Bool[np.ndarray, "edge"]) -> float:
        return sum(batch.start(kept) for batch in self.batches) / self.count

    def rises(self, kept: Bool[np.ndarray, "edge"], edges: list[int], after: Mask, tau: float) -> list[float]:
        """The rise in the loss at each of the first few edges in turn, up to at most the first that stays."""
        self.loss = self.fresh_loss(kept) if self.loss is None else self.loss
        trials = [batch.without(edges[0], after) for batch in self.batches]
        if (rise := sum(total for total, _ in trials) / self.count - self.loss) < tau:
            self.loss += rise
            for batch, (_, trial) in zip(self.batches, trials, strict=True):
                batch.accept(trial)
        return [rise]


class _Streamed:
    """One batch at a time. Most edges go, so each batch removes a whole stretch of them, and what follows the first
    that turns out to stay is thrown away. The stretch ends where the first batch alone would keep one."""

    loss: float | None = None

    def __init__(self, worker: Worker) -> None:
        self.worker, self.batcher = worker, worker.batcher()

    def fresh_loss(self, kept: Bool[np.ndarray, "edge"]) -> float:
        totals = self.batcher.map(
            self.worker.examples, lambda x: Removal(self.worker, self.worker.batch(x)).start(kept)
        )
        return sum(total for _, total in totals) / len(self.worker.examples)

    def rises(self, kept: Bool[np.ndarray, "edge"], edges: list[int], after: Mask, tau: float) -> list[float]:
        found: list[np.ndarray] = []

        def work(examples: list[Example]) -> np.ndarray:
            batch = Removal(self.worker, self.worker.batch(examples))
            losses = [batch.start(kept)]
            for edge in edges[: len(found[0])] if found else edges:
                loss, trial = batch.without(edge, after)
                losses.append(loss)
                if not found and loss - losses[-2] >= tau * len(examples):
                    break
                batch.accept(trial)
            return np.diff(losses)

        for _, totals in self.batcher.map(self.worker.examples, work):
            found.append(totals)
        rises = np.sum(found, axis=0) / len(self.worker.examples)
        return rises[: 1 + np.append(rises[:-1] >= tau, True).argmax()].tolist()
