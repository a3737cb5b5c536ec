"""What a feature means, without the network: where it fires, what it promotes, and what others have called it."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import quote

import numpy as np
import torch

from ...errors import InputError, whole_number
from ...files import PathLike
from ...tasks.cells import as_text, column_key, flatten
from ...tasks.readers import read_file
from ...tasks.tokens import joined, show
from ..bases.names import Node
from ..bases.worker import FeatureWorker
from ..texts import load_texts, sample_passages, start_token, tokenise
from .circuit import Card, FeatureCircuit
from .nodes import check_circuit, named, numbered, removable

if TYPE_CHECKING:
    from ...plugin.model import Model
    from ...runner.worker import State, Worker
    from ..bases.attached import Attached
    from ..bases.worker import FeatureSetup

PASSAGE_TOKENS, BEFORE, AFTER, PROMOTED = 128, 12, 4, 8
MOST_TOKENS = 200_000
NAME_COLUMNS = ("feature", "name", "node")
LABEL_COLUMNS = ("label", "annotation", "description", "explanation")


def describe(
    features: Attached,
    circuit: FeatureCircuit,
    texts: Any,
    *,
    passages: int = 5,
    annotations: PathLike | Mapping[str, str] | None = None,
) -> FeatureCircuit:
    """The circuit with a card for each of its features, from your own `texts` and any `annotations`."""
    check_circuit(features, circuit)
    return replace(circuit, cards=cards(features, circuit.nodes, texts, passages, annotations))


def cards(
    features: Attached, names: Iterable[str], texts: Any, passages: int = 5, annotations: Any = None
) -> dict[str, Card]:
    labels, model = load_annotations(annotations), features.model
    nodes = numbered(features, dict.fromkeys(x.anywhere for x in map(Node.parse, names) if x.index is not None))
    if not nodes:
        return {}
    distinct = dict.fromkeys(map(tuple, sample_passages(model, load_texts(texts), PASSAGE_TOKENS, MOST_TOKENS)))
    prompts, needed = [list(ids) for ids in distinct], features.only(nodes)
    with needed.experiment(prompts) as experiment:
        # Texts often repeat a sentence, so more are read than are shown.
        count = 4 * whole_number("passages", passages)
        state = needed.run(experiment, "Reading features", _read, nodes=nodes, count=count)

    found = {}
    for site, rows in nodes.items():
        source = features.saes[site].neuronpedia
        for index, name in enumerate(named(features, site, rows)):
            best = best_passages(model, prompts, state[site][:, :, index].T.tolist())
            promoted = show(model.tokenizer, state[f"{site} tokens"][index].tolist())
            link = source and f"https://www.neuronpedia.org/{quote(source)}/{rows[index, 1]}"
            found[name] = Card(labels.get(name), promoted, best[:passages], link)
    return found


def best_passages(model: Model, prompts: list[list[int]], peaks: list[list[float]]) -> list[dict[str, Any]]:
    """Each of the `peaks` is a strength, the number of a prompt, and a position. Repeats are left out."""
    best: dict[tuple[str, ...], dict[str, Any]] = {}
    for strength, prompt, position in (peak for peak in peaks if peak[0] > 0):
        ids, at = prompts[int(prompt)], int(position)
        start = max(at - BEFORE, ids[0] == start_token(model))
        # A character of several tokens is marked whole, and never cut at an end of the passage.
        groups = [group for group in joined(model.tokenizer, ids) if group[2] > start and group[1] <= at + AFTER]
        sides = [(text, (first > at) + (end > at)) for text, first, end in groups]
        parts = tuple("".join(text for text, side in sides if side == wanted) for wanted in range(3))
        best.setdefault(parts, {**dict(zip(("before", "token", "after"), parts, strict=True)), "activation": strength})
    return list(best.values())


def load_annotations(source: PathLike | Mapping[str, str] | None) -> dict[str, str]:
    """Labels by feature, from a mapping or a table such as the one that comes with Marks et al.'s code."""
    if source is None or isinstance(source, Mapping):
        return {Node.parse(name).anywhere: label for name, label in (source or {}).items()}
    advice = "Give it the columns `feature` and `label`."
    labels = {}
    for row, record in read_file(Path(source), lambda name: column_key(name) in NAME_COLUMNS, advice):
        cells = flatten(record)
        # The paper's files have both, and there `feature` is only the number.
        name, label = (
            next((cells[x] for x in each if cells.get(x) is not None), None)
            for each in (NAME_COLUMNS[::-1], LABEL_COLUMNS)
        )
        if name is None or not set(cells) & set(LABEL_COLUMNS):
            raise InputError(f"Row {row} of {source} lacks a feature or its label. {advice}")
        try:
            if label is not None:
                labels[Node.parse(name).anywhere] = as_text(label).strip()
        except InputError as error:
            raise InputError(f"Row {row} of {source}: {error}") from None
    return labels


def activations(features: Attached, text: str) -> dict[str, torch.Tensor]:
    """For each site, the features' activations on one text, as [position, feature]. Any BOS comes first."""
    with features.experiment(tokenise(features.model, [text])) as experiment:
        state = features.run(experiment, "Encoding", _encode)
    return {site: torch.from_numpy(state[site]) for site in features.saes}


def logits(features: Attached, text: str, removed: Iterable[str] = ()) -> torch.Tensor:
    """[position, token], with each site rebuilt from its features and its error, and any `removed` features at zero."""
    with features.experiment(tokenise(features.model, [text])) as experiment:
        return torch.from_numpy(features.run(experiment, "Running", _run, nodes=removable(features, removed))["logits"])


def _run(worker: Worker, state: State, setup: FeatureSetup, nodes: dict[str, Any]) -> Iterator[None]:
    features = FeatureWorker(worker, setup)
    batch = features.batch(worker.examples)
    state["logits"] = batch.spread(worker.net.logits(features.run_without(batch, nodes)))[0]
    yield from ()


def _encode(worker: Worker, state: State, setup: FeatureSetup) -> Iterator[None]:
    features = FeatureWorker(worker, setup)
    batch = features.batch(worker.examples)
    for site, x in features.read(batch).items():
        state[site] = batch.spread(features.bases[site].activations(x))[0]
    yield from ()


def _read(worker: Worker, state: State, setup: FeatureSetup, nodes: dict[str, Any], count: int) -> Iterator[None]:
    """Work that keeps, for each site, [strength, prompt and position, rank, feature] of its features' best prompts."""
    features, net = FeatureWorker(worker, setup), worker.net
    chosen = {site: torch.as_tensor(rows[:, 1], device=net.device) for site, rows in nodes.items()}

    def work(examples: list[Any]) -> dict[str, Any]:
        batch, peaks = features.batch(examples), {}
        for site, x in features.read(batch, chosen).items():
            values = features.bases[site].activations(x)[:, chosen[site]] * features.ordinary(batch)[:, None]
            peaks[site] = batch.spread(values).masked_fill(~batch.real_tokens()[..., None], 0).max(1)
        return peaks

    for indices, peaks in worker.map(state, work):
        for site, (values, positions) in peaks.items():
            new = np.stack(
                np.broadcast_arrays(values.cpu().numpy(), np.array(indices)[:, None], positions.cpu().numpy())
            )
            both = np.concatenate([state.get(site, new[:, :0]), new], 1)
            state[site] = np.take_along_axis(both, np.argsort(-both[:1], 1, kind="stable")[:, :count], 1)
        worker.advance(len(indices))
        yield None
    for site, mine in chosen.items():
        state[f"{site} tokens"] = _promoted(
            features, site, features.bases[site].directions(mine).to(net.device, net.dtype)
        )


def _promoted(features: FeatureWorker, site: str, directions: torch.Tensor) -> torch.Tensor:
    net = features.net
    if features.neurons:
        layer = net.layers[int(site[1:])]
        written = [layer.down_projection()(layer.local(x)) for x in (directions, 0 * directions[:1])]
        directions = layer.added(layer.mlp, written[0] - written[1])
    elif site.startswith("z"):
        layer, heads = net.layers[int(site[1:])], directions.unflatten(1, (net.n_heads, -1)).transpose(0, 1)
        directions = net.in_trace(lambda: layer.sent(heads, list(range(net.n_heads))).sum(0))
    elif site.startswith(("ao", "mo")):
        layer = net.layers[int(site[2:])]
        directions = net.in_trace(lambda: layer.added(layer.attention if site[0] == "a" else layer.mlp, directions))
    return promoted_tokens(net, directions)


def promoted_tokens(net: Any, directions: torch.Tensor) -> torch.Tensor:
    """The final norm ignores a direction's length, and what it and the unembedding add to every input is taken off."""
    directions, base = torch.nn.functional.normalize(directions) * net.d_model**0.5, net.logits(0 * directions[:1])
    return torch.cat([(net.logits(part) - base).topk(PROMOTED).indices for part in directions.split(256)])
