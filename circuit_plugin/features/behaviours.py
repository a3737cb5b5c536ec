"""Behaviours that nobody specified: cluster a model's right predictions, and find each cluster's circuit."""

from __future__ import annotations

import json
import random
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from scipy import sparse

from ..engine.sites import ordinary_rows, run_sites, whole_batch
from ..errors import InputError, choose, share, whole_number
from ..files import PathLike, write_text
from ..graph.storage import stamp
from ..tasks.metrics import METRICS
from ..tasks.tokens import joined
from .bases.worker import FeatureWorker
from .circuits.attribution import edges_of, node_effects
from .circuits.circuit import FeatureCircuit, FeatureRanking
from .circuits.effects import Effects
from .texts import load_texts, start_token, tokenise

if TYPE_CHECKING:
    from ..runner.experiment import Experiment
    from ..runner.worker import State, Worker
    from .bases.worker import FeatureSetup
    from .model import FeatureModel

PASSAGE_TOKENS, MOST_PIECES, CIRCUIT_EXAMPLES, KEPT_FEATURES, DIMENSIONS = 64, 200, 50, 64, 50


@dataclass(frozen=True, repr=False)
class Behaviour:
    examples: list[dict[str, Any]]
    """Each prediction's `context`, its `answer`, and the number of its `text`, the most typical first."""
    circuit: FeatureCircuit
    """For the answers' log-probability, against zero, summed over positions."""

    def __repr__(self) -> str:
        answers = Counter(example["answer"] for example in self.examples).most_common(3)
        return f"Behaviour({len(self.examples):,} predictions, most often {', '.join(repr(x) for x, _ in answers)})"


def find_behaviours(
    features: FeatureModel,
    texts: Any,
    clusters: int = 10,
    *,
    by: str = "attributions",
    nodes: int = 50,
    confidence: float = 0.3,
    predictions: int = 2000,
    seed: int = 0,
) -> list[Behaviour]:
    """The clusters, largest first.

    Args:
        by: What predictions are compared on: their features' "attributions", or their "activations" at the last token.
        nodes: The size of each cluster's circuit.
        confidence: A prediction counts if the next token is the likeliest, and has at least this probability.
        predictions: At most this many are drawn from the texts.
    """
    from sklearn.cluster import KMeans

    choose("basis", by, ("attributions", "activations"))
    clusters, nodes, seed = (
        whole_number("clusters", clusters),
        whole_number("nodes", nodes),
        whole_number("seed", seed, 0),
    )
    found = _right_predictions(
        features, load_texts(texts), share("confidence", confidence), whole_number("predictions", predictions), seed
    )
    if len(found) < 2 * clusters:
        raise InputError(
            f"The model gets only {len(found):,} predictions right. Give more text, or ask for fewer clusters."
        )
    points = _points(features, [ids for _, ids in found], by, seed)
    fitted = KMeans(clusters, n_init=10, random_state=seed).fit(points)
    typical = np.argsort(fitted.transform(points).min(1), kind="stable")
    bos, behaviours = start_token(features.model), []
    for label, _ in Counter(fitted.labels_.tolist()).most_common():
        members = [found[index] for index in typical if fitted.labels_[index] == label]
        chosen = random.Random(seed).sample([ids for _, ids in members], min(len(members), CIRCUIT_EXAMPLES))
        with _experiment(features, chosen) as experiment:
            provenance = experiment.provenance() | {"method": "attribution", "steps": 1, "saes": features.digest}
            circuit = FeatureRanking(node_effects(features, experiment, {}, 1), provenance).top(nodes)
            circuit = edges_of(features, experiment, {}, circuit)
        examples = []
        for number, ids in members:
            *context, answer = (text for text, _, _ in joined(features.model.tokenizer, ids[ids[0] == bos :]))
            examples.append({"context": "".join(context), "answer": answer, "text": number})
        behaviours.append(Behaviour(examples, circuit))
    return behaviours


def save_behaviours(behaviours: list[Behaviour], path: PathLike) -> None:
    listed = [{"examples": each.examples, "circuit": each.circuit.to_dict()} for each in behaviours]
    write_text(path, json.dumps({**stamp("behaviours"), "behaviours": listed}, indent=1))


def _right_predictions(
    features: FeatureModel, texts: list[str], confidence: float, most: int, seed: int
) -> list[tuple[int, list[int]]]:
    """A text's number, and its tokens up to one that the model predicts. Texts are read in a random order."""
    found: dict[tuple[int, ...], int] = {}
    order = random.Random(seed).sample(range(len(texts)), len(texts))
    for start in range(0, len(order), most // 4 + 1):
        pieces = [
            (number, ids)
            for number in order[start : start + most // 4 + 1]
            for ids in tokenise(features.model, [texts[number]], PASSAGE_TOKENS, cut=True)[:MOST_PIECES]
            if len(ids) > 1
        ]
        pieces = random.Random(seed).sample(pieces, min(len(pieces), most // 2 + 1))
        if not pieces:
            continue
        with features.experiment([ids for _, ids in pieces]) as experiment:
            for example in experiment.examples:  # Every position is scored, which batches must allow for.
                example["positions"] = list(range(len(example["clean"])))
                example["answers"] = example["wrong_answers"] = [[] for _ in example["clean"]]
            state = features.only(()).run(experiment, "Finding predictions", _predicted, confidence=confidence)
        for piece, position in sorted(state["found"].tolist()):
            found.setdefault(tuple(pieces[piece][1][: position + 2]), pieces[piece][0])
        if len(found) >= most:
            break
    return [(found[ids], list(ids)) for ids in random.Random(seed).sample(list(found), min(most, len(found)))]


def _experiment(features: FeatureModel, predictions: list[list[int]]) -> Experiment:
    experiment = features.experiment([ids[:-1] for ids in predictions])
    experiment.metric = METRICS["log_prob"]
    for example, ids in zip(experiment.examples, predictions, strict=True):
        example["answers"] = [ids[-1:]]
    return experiment


def _points(features: FeatureModel, predictions: list[list[int]], by: str, seed: int) -> np.ndarray:
    """Unit vectors whose distances follow the angles between the predictions' sparse vectors."""
    from sklearn.decomposition import TruncatedSVD
    from sklearn.preprocessing import normalize

    pieces: list[Any] = []
    with _experiment(features, predictions) as experiment:
        features.run(experiment, "Comparing predictions", _vectors, receive=pieces.append, by=by)
    indices, columns, values = (np.concatenate(part) for part in zip(*pieces, strict=True))
    shape = len(predictions), sum(sae.size for sae in features.saes.values())
    matrix = sparse.csr_matrix((values.ravel(), (np.repeat(indices, columns.shape[1]), columns.ravel())), shape)
    reduced = TruncatedSVD(min(DIMENSIONS, min(shape) - 1), random_state=seed).fit_transform(normalize(matrix))
    return normalize(reduced)


def _predicted(worker: Worker, state: State, setup: FeatureSetup, confidence: float) -> Iterator[None]:
    def work(examples: list[Any]) -> np.ndarray:
        batch = whole_batch(worker.net, examples)
        best, tokens = worker.net.logits(run_sites(worker.net, batch, lambda _, x: x)).softmax(-1).max(-1)
        following = batch.clean.roll(-1, 1).to(tokens.device)[batch.pair, batch.position]
        more = torch.nn.functional.pad(batch.real_tokens(), (-1, 1))[batch.pair, batch.position]
        right = more & (tokens == following) & (best >= confidence) & ordinary_rows(batch, setup["bos"])
        return torch.stack([batch.pair, batch.position], 1)[right].cpu().numpy()

    for indices, found in worker.map(state, work):
        found[:, 0] = np.array(indices)[found[:, 0]]
        state["found"] = np.concatenate([state.get("found", found[:0]), found])
        worker.advance(len(indices))
        yield None


def _vectors(worker: Worker, state: State, setup: FeatureSetup, by: str) -> Iterator[Any]:
    """Work that yields a batch's indices, and the columns and values of each prediction's top features by site."""
    features = FeatureWorker(worker, setup)

    def work(examples: list[Any]) -> list[np.ndarray]:
        effects = Effects(features, examples, 1) if by == "attributions" else None
        batch = effects.batch if effects else features.batch(examples)
        at_sites = {} if effects else features.read(batch)
        columns, values, first = [], [], 0
        for site, basis in features.bases.items():
            if effects:
                table = effects.of_nodes(site, batch.pair, batch.size)[:, :-1]
            else:
                # Sites differ in scale, and should count alike.
                table = torch.nn.functional.normalize(batch.by_pair(basis.strengths(at_sites[site][: batch.n_answers])))
            found = table.abs().topk(min(KEPT_FEATURES, basis.size)).indices
            columns.append(found + first)
            values.append(table.gather(1, found))
            first += basis.size
        return [torch.cat(part, 1).cpu().numpy() for part in (columns, values)]

    for indices, found in worker.map(state, work):
        worker.advance(len(indices))
        yield np.array(indices), *found
