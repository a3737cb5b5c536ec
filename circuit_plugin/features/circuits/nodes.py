"""Between nodes' names and the engine's numbers, and the means that ablated nodes take."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from ...engine.ablation import MEANS
from ...errors import InputError, choose, listing
from ...runner.means import refuse_own_values
from ...tasks.task import ABLATIONS
from ..bases.names import Node
from ..bases.worker import FeatureWorker
from .circuit import FeatureCircuit

if TYPE_CHECKING:
    from ...runner.experiment import Experiment
    from ...runner.worker import State, Worker
    from ..bases.attached import Attached
    from ..bases.worker import FeatureSetup


def numbered(features: Attached, names: Iterable[str], spans: tuple[str, ...] = ()) -> dict[str, np.ndarray]:
    """For each site that has any of these nodes, in the model's order: a row of (group, feature) for each."""
    rows: dict[str, list[tuple[int, int]]] = {site: [] for site in features.saes}
    for name in names:
        node = Node.parse(name)
        sae = features.saes[choose("site", node.site, features.saes)]
        if (node.index or 0) >= sae.size or node.neuron == bool(sae.tensors):
            kind = "features" if sae.tensors else "neurons" if sae.settings.get("neurons") else "dimensions"
            raise InputError(f"There is no {name}: {node.site} has {sae.size:,} {kind}, counted from 0.")
        if (node.position is None) == bool(spans) or (spans and node.position not in spans):
            raise InputError(f"{name} does not match these prompts' positions ({listing(spans, 30) or 'none'}).")
        rows[node.site].append(
            (spans.index(node.position) if node.position else 0, sae.size if node.index is None else node.index)
        )
    return {site: np.array(each) for site, each in rows.items() if each}


def removable(features: Attached, names: Iterable[str]) -> dict[str, np.ndarray]:
    """As `numbered`, for features that are to be zeroed at every position."""
    nodes = [Node.parse(name) for name in names]
    if errors := [node for node in nodes if node.index is None]:
        raise InputError(f"{errors[0]} is an error term, and those are kept. Leave it out.")
    return numbered(features, dict.fromkeys(node.anywhere for node in nodes))


def named(features: Attached, site: str, rows: Iterable[Any], spans: tuple[str, ...] = ()) -> list[str]:
    sae = features.saes[site]
    return [
        str(Node(site, None if feature == sae.size else int(feature), spans[group] if spans else None, not sae.tensors))
        for group, feature in rows
    ]


def check_circuit(features: Attached, circuit: FeatureCircuit) -> None:
    if not isinstance(circuit, FeatureCircuit):
        raise InputError(
            f"Cannot use a {type(circuit).__name__}. Give a circuit of features, such as ranking.top(200)."
        )
    if circuit.provenance.get("saes", features.digest) != features.digest:
        raise InputError("The circuit was found with other SAEs, whose features have other numbers. Attach those.")


def check_positions(circuit: FeatureCircuit, experiment: Experiment) -> None:
    spans = experiment.graph.spans
    if (theirs := tuple(circuit.provenance.get("spans", spans))) != spans:
        raise InputError(
            f"The circuit has the positions {listing(theirs, 30) or 'none'}, and {experiment.task.name} has "
            f"{listing(spans, 30) or 'none'}. Use prompts of the same shape."
        )


def ablation_setup(features: Attached, experiment: Experiment, ablation: str) -> FeatureSetup:
    """As in the paper, means are over the corrupted prompts where those are in use. "mean" keeps spans apart."""
    setup: FeatureSetup = {"ablation": ablation}
    if ablation in MEANS:
        if experiment.ablation != "corrupted":
            by_position = ablation == "position-mean" or experiment.graph.positions == "token"
            refuse_own_values([example["clean"] for example in experiment.examples], by_position, ablation)
        state = features.run(experiment, "Averaging features", _add_up, setup)
        counts = state["counts"][:, None].clip(1)
        setup["means"] = {site: (state[f"{site} x"] / counts, state[f"{site} c"] / counts) for site in features.saes}
    return setup


def open_experiment(features: Attached, task: Any, ablation: str, **settings: Any) -> Experiment:
    """Means are taken over the corrupted prompts, if the task itself uses those."""
    choose("ablation", ablation, ABLATIONS)
    for name in settings:
        choose("option", name, ("metric", "positions", "batch_size", "memory"))
    paired = ablation == "corrupted" or (ablation != "zero" and task.default_ablation == "corrupted")
    return features.experiment(task, ablation="corrupted" if paired else "zero", **settings)


def _add_up(worker: Worker, state: State, setup: FeatureSetup) -> Iterator[None]:
    features = FeatureWorker(worker, setup)
    by_position = setup["ablation"] == "position-mean"
    count = max(len(example["clean"]) for example in worker.examples) if by_position else features.n_groups

    def work(examples: list[Any]) -> dict[str, torch.Tensor]:
        batch = features.batch(examples)
        rows = torch.nn.functional.one_hot(features.mean_rows(batch), count).T * features.ordinary(batch)
        sums = {"counts": rows.sum(1).to(worker.net.dtype)}
        for site, x in features.read(batch, corrupted=worker.real).items():
            sums |= {f"{site} x": rows.to(x) @ x, f"{site} c": rows.to(x) @ features.bases[site].strengths(x)}
        return sums

    for indices, sums in worker.map(state, work):
        state.update({name: state.get(name, 0) + value.cpu().numpy() for name, value in sums.items()})
        worker.advance(len(indices))
        yield None
