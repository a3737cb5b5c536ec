"""Rank features by their effect on a task, and find the edges among the chosen ones."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from ...engine.rules import NAMED_RULES, PLAIN
from ...errors import InputError, choose, whole_number
from ...methods.attribution import refuse_kl
from ...runner.experiment import check_inputs
from ...tasks.metrics import METRICS
from ..bases.worker import FeatureWorker
from .circuit import FeatureCircuit, FeatureRanking
from .effects import Effects
from .nodes import ablation_setup, check_circuit, check_positions, named, numbered, open_experiment

if TYPE_CHECKING:
    from ...graph.provenance import Provenance
    from ...runner.experiment import Experiment
    from ...runner.worker import State, Worker
    from ...tasks.task import Task
    from ..bases.attached import Attached
    from ..bases.worker import FeatureSetup

METHODS = ("ig", "attribution", *NAMED_RULES)
MOST_NODES = 500_000
"""A ranking lists at most this many."""
MAX_CONNECTED = 2000
EDGES_PER_NODE = 5


def steps_of(method: str, steps: int) -> int:
    return whole_number("steps", steps) if choose("method", method, METHODS) == "ig" else 1


def rank(
    features: Attached,
    task: Task,
    method: str = "ig",
    *,
    steps: int = 10,
    ablation: str | None = None,
    **settings: Any,
) -> FeatureRanking:
    """Estimate each node's effect: how far the metric falls if that node alone is ablated.

    Args:
        method: "ig" (integrated gradients, in `steps` steps at each site) or one backward pass: "attribution", or
            under the rules of "relp" or "gim".
        ablation: The default is the task's, or else the corrupted prompts, or else zero.
        settings: `positions`, `metric`, `batch_size` and `memory`, as for `discover`.
    """
    check_inputs(features.model, task)
    steps = steps_of(method, steps)
    ablation = ablation or task.ablation or ("corrupted" if task.default_ablation == "corrupted" else "zero")
    with open_experiment(features, task, ablation, **settings) as experiment:
        refuse_kl(method, experiment.metric, None)
        effects = node_effects(features, experiment, _setup(features, experiment, ablation, method), steps)
    graph = experiment.graph
    details: Provenance = {
        "ablation": ablation,
        "positions": graph.positions,
        "saes": features.digest,
        "spans": list(graph.spans),
    }
    provenance: Provenance = {
        **experiment.provenance(),
        "method": method,
        "steps": steps,
        "ranked_by": "absolute effect",
        **details,
    }
    return FeatureRanking(effects, provenance)


def _setup(features: Attached, experiment: Experiment, ablation: str, method: str | None) -> FeatureSetup:
    return ablation_setup(features, experiment, ablation) | {"rules": NAMED_RULES.get(method or "", PLAIN)}


def node_effects(features: Attached, experiment: Experiment, setup: FeatureSetup, steps: int) -> dict[str, float]:
    """The mean effect of each node that has any, largest in size first."""
    state = features.run(experiment, "Attributing", _of_nodes, setup, steps=steps)
    tables = {site: state[site][:, : sae.size + bool(sae.tensors)] for site, sae in features.saes.items()}
    sizes, effects = np.concatenate([np.abs(table[table != 0]) for table in tables.values()]), dict[str, float]()
    least = np.partition(sizes, -MOST_NODES)[-MOST_NODES] if len(sizes) > MOST_NODES else 0
    for site, table in tables.items():
        kept = (table != 0) & (np.abs(table) >= least)
        names = named(features, site, np.argwhere(kept).tolist(), experiment.graph.spans)
        effects.update(zip(names, (table[kept] / len(experiment.examples)).tolist(), strict=True))
    return dict(sorted(effects.items(), key=lambda item: -abs(item[1])))


def connect(
    features: Attached,
    task: Task,
    circuit: FeatureCircuit,
    *,
    edges: int | None = None,
    threshold: float = 0.0,
    **settings: Any,
) -> FeatureCircuit:
    """The circuit with its edges, estimated as its nodes were.

    It keeps those above `threshold` in size, and at most `edges` of them: by default five for each node.
    """
    check_inputs(features.model, task)
    check_circuit(features, circuit)
    found = circuit.provenance
    ablation = found.get("ablation") or task.default_ablation
    if found.get("metric") in METRICS:
        settings.setdefault("metric", found["metric"])
    with open_experiment(features, task, ablation, **{"positions": found.get("positions"), **settings}) as experiment:
        refuse_kl("connect", experiment.metric, None)
        check_positions(circuit, experiment)
        if found.get("metric", experiment.metric.name) != experiment.metric.name:
            raise InputError(f"The nodes were ranked by the metric {found['metric']}. Give that as metric=.")
        return edges_of(
            features, experiment, _setup(features, experiment, ablation, found.get("method")), circuit, edges, threshold
        )


def edges_of(
    features: Attached,
    experiment: Experiment,
    setup: FeatureSetup,
    circuit: FeatureCircuit,
    most: int | None = None,
    threshold: float = 0.0,
) -> FeatureCircuit:
    if len(circuit) > MAX_CONNECTED:
        raise InputError(f"Edges take a backward pass for each node. Give at most {MAX_CONNECTED:,} nodes.")
    if most is not None or not threshold:
        most = EDGES_PER_NODE * len(circuit) if most is None else whole_number("edges", most, 0)
    if not (nodes := numbered(features, circuit.nodes, experiment.graph.spans)):
        return circuit
    state = features.run(
        experiment, "Connecting", _of_edges, setup, steps=circuit.provenance.get("steps", 1), nodes=nodes
    )
    names = [name for site, rows in nodes.items() for name in named(features, site, rows, experiment.graph.spans)]
    table, ends = state["table"] / len(experiment.examples), [*names, "logits"]
    cells = np.argwhere(np.abs(table) > threshold)
    cells = cells[np.argsort(-np.abs(table[*cells.T]), kind="stable")[:most]]
    return replace(circuit, edges={f"{ends[u]}->{ends[v]}": float(table[u, v]) for u, v in cells})


def _of_nodes(worker: Worker, state: State, setup: FeatureSetup, steps: int) -> Iterator[None]:
    features = FeatureWorker(worker, setup)

    def work(examples: list[Any]) -> dict[str, Any]:
        effects = Effects(features, examples, steps)
        return {
            site: effects.of_nodes(site, features.groups(effects.batch), features.n_groups) for site in features.bases
        }

    for indices, tables in worker.map(state, work):
        state.update({site: state.get(site, 0) + table.cpu().numpy() for site, table in tables.items()})
        worker.advance(len(indices))
        yield None


def _of_edges(worker: Worker, state: State, setup: FeatureSetup, steps: int, nodes: dict[str, Any]) -> Iterator[None]:
    features = FeatureWorker(worker, setup)
    for indices, table in worker.map(state, lambda examples: Effects(features, examples, steps).of_edges(nodes)):
        state["table"] = state.get("table", 0) + table.cpu().numpy()
        worker.advance(len(indices))
        yield None
