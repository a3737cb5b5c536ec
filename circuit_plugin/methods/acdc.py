"""Automatic circuit discovery (Conmy et al., arXiv 2304.14997): a greedy search from the logits to the input.

Each edge into a receiver that still leads to the logits is ablated in turn, and stays ablated if the loss
rises by less than `tau`. The test is signed, so any removal that helps is accepted. Only the graph's own
edges are tested, without the reference code's extra edges inside heads.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from itertools import product
from typing import TYPE_CHECKING

import numpy as np
import torch

from ..errors import InputError, choose
from ..graph import Circuit, Ranking
from ..plugin.budget import memory_available, search_bytes
from ..progress import progress
from ..tasks.metrics import KL
from .job import Job, positive
from .removal import Removal, downstream

if TYPE_CHECKING:
    from jaxtyping import Bool

    from .checkpoint import State

ORDERS = ("paper", "reversed", "random")


def acdc(
    job: Job,
    *,
    tau: float | Sequence[float] = 0.01,
    objective: str = "kl",
    order: str | Sequence[str] = "paper",
    candidates: Ranking | Circuit | None = None,
    keep: int = 3000,
) -> Ranking:
    """With several thresholds or orders, an edge's score is the share of the searches that keep it."""
    experiment = job.experiment
    settings = searches(tau, objective, order)
    allowed = job.candidates(candidates, keep)
    tokens = sum(len(example["clean"]) for example in experiment.examples)
    each, room = search_bytes(experiment.graph, experiment.config), memory_available(experiment.net.device)
    if tokens * each > room:
        raise InputError(
            f"acdc holds every pair's activations, here up to {tokens * each / 1e9:.0f} GB. "
            f"Give it at most {int(len(experiment.examples) * room / (tokens * each)):,} pairs, as in task[:32]."
        )
    metric = KL if objective == "kl" else experiment.metric
    with torch.no_grad():
        batches = [
            batch for _, batch in experiment.batches("Recording", lambda b: Removal(experiment, b, metric), each // 4)
        ]
        found = [_search(job, batches, allowed, *setting, number) for number, setting in enumerate(settings)]

    kept = [experiment.graph.prune(state["kept"], experiment.ablation == "corrupted") for state in found]
    share, effects = np.mean(kept, axis=0), np.mean([state["effects"] for state in found], axis=0)
    tested = np.any([state["tested"] for state in found], axis=0)
    rule = "rise in loss when tested, kept edges first" if len(found) == 1 else "share of searches that keep it"
    ranking = job.ranking(effects if len(found) == 1 else share, [share, tested, np.abs(effects)], rule, candidates)
    summaries = [
        {
            "tau": threshold,
            "order": name,
            "edges": int(edges.sum()),
            "loss": float(state["loss"]),
            "overlap_with_first": float((edges & kept[0]).sum() / max(1, (edges | kept[0]).sum())),
        }
        for (threshold, name), edges, state in zip(settings, kept, found, strict=True)
    ]
    circuit = ranking.top(int(kept[0].sum())) if len(found) == 1 else None
    return replace(ranking, circuit=circuit).with_provenance({"searches": summaries})


def searches(tau: float | Sequence[float], objective: str, order: str | Sequence[str]) -> list[tuple[float, str]]:
    """The threshold and the order of each search that these options ask for."""
    choose("objective", objective, ("kl", "metric"))
    taus, orders = (list(x) if isinstance(x, list | tuple | np.ndarray) else [x] for x in (tau, order))
    if not taus or not orders:
        raise InputError("tau or order is an empty list. Give at least one value.")
    return list(product([positive("tau", x) for x in taus], [choose("order", x, ORDERS) for x in orders]))


def _search(
    job: Job, batches: list[Removal], allowed: Bool[np.ndarray, "edge"], tau: float, order: str, number: int
) -> State:
    experiment, graph = job.experiment, job.experiment.graph
    count, n_receivers = len(experiment.examples), len(graph.receivers)
    state = job.checkpoint.load(f"search{number}") or {
        "kept": graph.prune(allowed, experiment.ablation == "corrupted"),
        "tested": np.zeros(len(graph), dtype=bool),
        "effects": np.zeros(len(graph)),
        "layer": np.array(graph.n_layers),
    }
    kept = state["kept"]
    _, senders, receivers = graph.ends(np.arange(len(graph)))
    per_layer = (n_receivers - 1) // graph.n_layers
    done = np.count_nonzero(allowed & (receivers // per_layer > state["layer"]))
    with progress(f"Searching at tau {tau:g}", np.count_nonzero(allowed), done) as advance:
        for layer in range(int(state["layer"]), -1, -1):
            # Starting each layer afresh keeps rounding from building up, and lets a run resume exactly.
            loss = sum(batch.start(kept) for batch in batches) / count
            for receiver in reversed(range(layer * per_layer, min((layer + 1) * per_layer, n_receivers))):
                incoming = receivers == receiver
                kept[incoming] = graph.prune(kept, from_input=False)[incoming]
                edges = np.flatnonzero(incoming & kept)
                edges = edges[np.argsort(senders[edges] if order == "reversed" else -senders[edges], kind="stable")]
                if order == "random":
                    edges = np.random.default_rng([job.seed, receiver]).permutation(edges)
                advance(np.count_nonzero(incoming & allowed) - len(edges))
                after = downstream(experiment, kept, receiver)
                for edge in edges.tolist():
                    trials = [batch.without(edge, after) for batch in batches]
                    rise = sum(total for total, _ in trials) / count - loss
                    state["effects"][edge], state["tested"][edge] = rise, True
                    if rise < tau:
                        kept[edge], loss = False, loss + rise
                        for batch, (_, changes) in zip(batches, trials, strict=True):
                            batch.run.accept(changes)
                    advance(1)
            state.update(layer=np.array(layer - 1), loss=np.array(loss))
            job.checkpoint.save(f"search{number}", lambda: state, now=True)
    return state
