"""Automatic circuit discovery (Conmy et al., arXiv 2304.14997): a greedy search from the logits to the input.

Each edge into a receiver that still leads to the logits is ablated in turn, and stays ablated if the loss
rises by less than `tau`. The test is signed, so any removal that helps is accepted. Only the graph's own
edges are tested, without the reference code's extra edges inside heads.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from typing import TYPE_CHECKING

import numpy as np

from ..engine.cpu import memory_available
from ..errors import InputError
from ..graph import Ranking
from ..runner.memory import search_bytes
from ..tasks.metrics import KL
from .job import Job
from .options import as_list
from .removal import Removal, downstream

if TYPE_CHECKING:
    from jaxtyping import Bool

    from ..graph.provenance import Search
    from ..runner.worker import State, Worker
    from .options import AcdcOptions

HELD_PER_WORKING = 4
"""A search holds about this many times the memory that one test works in."""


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
            per_token=search_bytes(experiment.graph, experiment.config) // HELD_PER_WORKING,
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
    graph, count, batches = worker.graph, len(worker.examples), _hold(worker)
    _, senders, receivers = graph.ends(np.arange(len(graph)))
    if not state:
        state.update(kept=graph.prune(allowed, worker.real), receiver=graph.shape[2] - 1)
        state.update(tested=np.zeros(len(graph), dtype=bool), effects=np.zeros(len(graph)))
    kept, tested, per_layer = state["kept"], state["tested"], (graph.shape[2] - 1) // graph.n_layers

    # The run starts afresh wherever the work may stop. That keeps rounding from building up, and makes resuming exact.
    loss, tests = None, 0
    while (receiver := int(state["receiver"])) >= 0:
        incoming = np.flatnonzero(receivers == receiver)
        if not tested[incoming].any():
            if kept[incoming].any():
                kept[incoming], tests = graph.prune(kept, from_input=False)[incoming], tests + 1
            worker.advance(int((allowed[incoming] & ~kept[incoming]).sum()))
        edges = incoming[np.argsort(senders[incoming] if order == "reversed" else -senders[incoming], kind="stable")]
        if order == "random":
            edges = np.random.default_rng([seed, receiver]).permutation(edges)
        edges = edges[kept[edges] & ~tested[edges]]
        after = downstream(worker, kept, receiver) if len(edges) else None
        for edge in edges.tolist():
            assert after is not None
            if loss is None:
                loss = sum(batch.start(kept) for batch in batches) / count
            trials = [batch.without(edge, after) for batch in batches]
            rise = sum(total for total, _ in trials) / count - loss
            state["effects"][edge], tested[edge] = rise, True
            if rise < tau:
                kept[edge], loss = False, loss + rise
                for batch, (_, trial) in zip(batches, trials, strict=True):
                    batch.accept(trial)
            worker.advance(1)
            if (tests := tests + 1) >= (worker.stretch or math.inf):
                loss, tests = None, 0
                yield None
        state["receiver"] = receiver - 1
        if receiver % per_layer == 0 if worker.stretch is None else tests >= worker.stretch:
            loss, tests = None, 0
            yield None
    state["loss"] = sum(batch.start(kept) for batch in batches) / count


def _hold(worker: Worker) -> list[Removal]:
    count, room = len(worker.examples), memory_available(worker.net.device)
    needed = sum(len(example["clean"]) for example in worker.examples) * worker.setup["per_token"] * HELD_PER_WORKING
    if needed > room:
        raise InputError(
            f"acdc holds every pair's activations, here up to {needed / 1e9:.1f} GB. "
            f"Give it at most {int(count * room / needed):,} pairs, as in task[:32]."
        )
    return [held for _, held in worker.map({}, lambda examples: Removal(worker, worker.batch(examples)))]
