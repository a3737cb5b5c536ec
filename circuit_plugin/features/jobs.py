"""Whole jobs on features, as the commands and the pipeline run them: from files, to files."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..engine.site_names import layer_and_kind
from ..errors import InputError
from .bases.names import Node
from .behaviours import find_behaviours, save_behaviours
from .circuits.attribution import MAX_CONNECTED
from .circuits.reading import cards, load_annotations
from .model import neurons as neurons_of
from .texts import load_texts

if TYPE_CHECKING:
    from ..tasks.task import Task
    from .behaviours import Behaviour
    from .circuits.circuit import FeatureCircuit
    from .model import FeatureModel


def circuit_job(
    features: FeatureModel,
    train: Task,
    test: Task,
    *,
    nodes: int = 200,
    threshold: float | None = None,
    method: str = "ig",
    positions: str | None = None,
    texts: Any = None,
    annotations: Any = None,
    memory: float | None = None,
) -> tuple[FeatureCircuit, dict[str, Any]]:
    """A circuit with its edges and cards, and its evaluation beside that of as many MLP neurons of the same layers."""
    labels, passages = load_annotations(annotations), load_texts(train if texts is None else texts)
    ranking = features.rank(train, method, positions=positions, memory=memory)
    circuit = ranking.top(nodes) if threshold is None else ranking.above(threshold)
    strongest = features.connect(train, ranking.top(min(len(circuit), MAX_CONNECTED)), memory=memory)
    circuit = features.describe(replace(circuit, edges=strongest.edges), passages, annotations=labels)
    try:
        neurons = neurons_of(features.model, {max(0, layer_and_kind(site)[0]) for site in features.saes})
    except InputError:  # A mixture of experts has none.
        by_neurons = None
    else:
        rivals = neurons.rank(train, method, positions=positions, memory=memory).top(len(circuit))
        by_neurons = neurons.evaluate(test, rivals, memory=memory).faithfulness
    smaller = sorted({round(len(circuit) * share) for share in (0.05, 0.125, 0.25, 0.5)} - {0, len(circuit)})
    curve = [each.to_dict() for each in features.evaluate(test, [*map(ranking.top, smaller), circuit], memory=memory)]
    return circuit, {
        **curve[-1],
        "curve": [{name: value for name, value in each.items() if name != "provenance"} for each in curve],
        "neuron_faithfulness": by_neurons,
        "fit": {site: vars(fit) for site, fit in features.fit.items()},
    }


def behaviours_job(features: FeatureModel, texts: Any, path: Path, **options: Any) -> list[Behaviour]:
    """The clusters, with cards for their circuits' features from the same texts."""
    found = find_behaviours(features, texts, **options)
    every = cards(features, [name for each in found for name in each.circuit.nodes], texts, passages=3)
    for index, each in enumerate(found):
        mine = {name: every[name] for node in each.circuit.nodes if (name := Node.parse(node).anywhere) in every}
        found[index] = replace(each, circuit=replace(each.circuit, cards=mine))
    save_behaviours(found, path)
    return found
