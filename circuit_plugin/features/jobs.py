"""Whole jobs on features, as the commands and the pipeline run them: from files, to files."""

from __future__ import annotations

import json
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..files import write_text
from .attribution import MAX_CONNECTED
from .behaviours import find_behaviours, save_behaviours
from .names import Node
from .reading import cards, load_annotations
from .texts import load_texts

if TYPE_CHECKING:
    from ..tasks.task import Task
    from .behaviours import Behaviour
    from .circuit import FeatureCircuit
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
    """A circuit with its edges and cards, and its evaluation beside that of as many neurons."""
    labels, passages = load_annotations(annotations), load_texts(train if texts is None else texts)
    ranking = features.rank(train, method, positions=positions, memory=memory)
    circuit = ranking.top(nodes) if threshold is None else ranking.above(threshold)
    strongest = features.connect(train, ranking.top(min(len(circuit), MAX_CONNECTED)), memory=memory)
    circuit = features.describe(replace(circuit, edges=strongest.edges), passages, annotations=labels)
    neurons = features.neurons()
    rivals = neurons.rank(train, method, positions=positions, memory=memory).top(len(circuit))
    return circuit, {
        **features.evaluate(test, circuit, memory=memory).to_dict(),
        "neuron_faithfulness": neurons.evaluate(test, rivals, memory=memory).faithfulness,
        "fit": {site: vars(fit) for site, fit in features.fit.items()},
    }


def save_circuit_job(circuit: FeatureCircuit, evaluation: dict[str, Any], folder: Path) -> None:
    circuit.save(folder / "circuit.json")
    write_text(folder / "evaluation.json", json.dumps(evaluation, indent=1))


def behaviours_job(features: FeatureModel, texts: Any, path: Path, **options: Any) -> list[Behaviour]:
    """The clusters, with cards for their circuits' features from the same texts."""
    found = find_behaviours(features, texts, **options)
    every = cards(features, [name for each in found for name in each.circuit.nodes], texts, passages=3)
    for index, each in enumerate(found):
        mine = {name: every[name] for node in each.circuit.nodes if (name := Node.parse(node).anywhere) in every}
        found[index] = replace(each, circuit=replace(each.circuit, cards=mine))
    save_behaviours(found, path)
    return found
