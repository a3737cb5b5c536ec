"""Circuits of SAE features on Pythia-70m: how small they are, how quickly they are found, and clusters in raw text."""

import random
from functools import partial
from statistics import mean
from tempfile import TemporaryDirectory
from typing import Any

import torch
from sklearn.metrics import adjusted_rand_score

import circuit_plugin as cp
from circuit_plugin.features.bases.names import hook_of_site
from circuit_plugin.features.bases.training import default_sites, sample_prompts

from .measure import DATA, PYTHIA, Figures, plain_pass, ratio, timed

SIZES = (25, 50, 75, 100, 125, 150, 175, 200, 300, 500, 1000, 1500, 2000, 3000, 4000, 5000, 6000, 8000, 12_000)
PREPOSITIONS = ("near", "behind", "beside", "by", "with", "of", "from", "under")
VERBS = (("is", "are"), ("was", "were"), ("has", "have"), ("does", "do"))


def agreement_pairs(model: cp.Model, seed: int) -> tuple[cp.Task, cp.Task]:
    """200 pairs with one token for each word, so that their positions correspond."""
    pairs = cp.load_task(DATA / "across-a-preposition.toml", size=600, seed=seed).fit(model.tokenizer)
    even = [x for x in pairs if len(model.tokenizer.tokenize(x.clean)) == len(str(x.clean).split())]
    rows = [{key: getattr(x, key) for key in ("clean", "corrupted", "answer", "wrong_answer")} for x in even[:200]]
    return cp.load_task(rows).split(seed=seed)


def _sentences(model: cp.Model, held_out: set[str], seed: int) -> list[str]:
    """Sentences like the task's, over the 600 words that the model most expects as a noun in both numbers."""
    tokenizer, rng = model.tokenizer, random.Random(seed)
    with torch.no_grad():
        one, many = (
            model.module(**tokenizer(x, return_tensors="pt")).logits[0, -1].log_softmax(-1)
            for x in ("It was a", "Many of the")
        )
    words = {word: token for word, token in tokenizer.get_vocab().items() if word[1:].isalpha() and word[1:].islower()}
    fits = {
        x[1:]: float(one[token] + many[words[f"{x}s"]])
        for x, token in words.items()
        if x[0] == "Ġ" and f"{x}s" in words
    }
    nouns, sentences = sorted(fits, key=lambda noun: (-fits[noun], noun))[:600], list[str]()
    while len(sentences) < 6000:
        plural = rng.randrange(2)
        start = f"The {rng.choice(nouns)}{'s' * plural} {rng.choice(PREPOSITIONS)} "
        start += f"the {rng.choice(nouns)}{rng.choice(['', 's'])}"
        if start not in held_out:
            sentences.append(f"{start} {rng.choice(VERBS)[plural]}")
    return sentences


def _untrained(sites: list[str], size: int) -> list[Any]:
    from sae_lens import TopKSAE, TopKSAEConfig
    from sae_lens.saes.sae import SAEMetadata

    return [TopKSAE(TopKSAEConfig(512, size, k=16, metadata=SAEMetadata(hook_name=hook_of_site(x)))) for x in sites]


def _curve(features: cp.FeatureModel, train: cp.Task, test: cp.Task, sizes: tuple[int, ...]) -> dict[int, Any]:
    ranking = features.rank(train, positions="token")
    return dict(
        zip(sizes, features.evaluate(test, [ranking.top(size) for size in sizes], ablation="mean"), strict=True)
    )


def feature_circuits(*seeds: str) -> Figures:
    """Agreement, with layers 0 and 1 intact. Each seed has its own prompts, sampled text and SAEs."""
    model, runs = cp.load(PYTHIA), []
    for seed in map(int, seeds or "012"):
        train, test = agreement_pairs(model, seed)
        held_out = {str(text) for pair in test.fit(model.tokenizer) for text in (pair.clean, pair.corrupted)}
        with TemporaryDirectory() as folder:
            texts = _sentences(model, held_out, seed)
            seconds, _ = timed(
                partial(cp.train_saes, model, folder, texts, layers=range(2, 6), sampled_tokens=40_000, seed=seed)
            )
            features = cp.attach_saes(model, folder, train)
        curves = _curve(features, train, test, SIZES[:11]), _curve(features.neurons(), train, test, SIZES[9:])
        needed = [
            next((size for size, x in curve.items() if x.faithfulness >= 0.8), 2 * max(curve)) for curve in curves
        ]
        runs.append(
            {
                "feature_nodes": needed[0],
                "dimension_nodes": needed[1],
                "faithfulness": curves[0][200].faithfulness,
                "faithfulness_without_errors": curves[0][200].faithfulness_without_errors,
                "completeness": curves[0][200].completeness,
                "error_nodes": curves[0][200].error_nodes,
                "explained_variance": mean(fit.explained_variance for fit in features.fit.values()),
                "training_seconds": seconds,
            }
        )
        print(seed, runs[-1], flush=True)
    torch.manual_seed(0)
    untrained = _curve(
        cp.attach_saes(model, _untrained(list(features.saes), 1024), train, check=False), train, test, (200,)
    )[200]
    return {key: mean(run[key] for run in runs) for key in runs[0]} | {
        "untrained": [untrained.faithfulness, untrained.faithfulness_without_errors],
        "seeds": runs,
    }


def feature_speed(size: str = "4096") -> Figures:
    """SAEs of `size` features, with random weights, at the input and at each layer's three sites. 100 pairs."""
    model = cp.load(PYTHIA)
    train, _ = agreement_pairs(model, 0)
    sites = default_sites(model, kinds=("input", "a", "m", "r"))
    features = cp.attach_saes(model, _untrained(sites, int(size)), train, check=False)
    attribution = ratio(partial(features.rank, train, "attribution", positions="token"), plain_pass(model, train), 3)
    nodes, ranking = timed(partial(features.rank, train, positions="token"))
    edges, _ = timed(partial(features.connect, train, ranking.top(200)))
    return {"attribution_F": attribution, "nodes_seconds": nodes, "edges_seconds": edges}


def _planted(model: cp.Model, rng: random.Random) -> tuple[str, str, str]:
    """A behaviour's name, a passage that leads up to it, and the token that it predicts."""
    kind, start = rng.choice(["counting", "copying", "bracket"]), rng.randrange(1, 80)
    names = rng.sample(["Holt", "Vance", "Marsh", "Lane", "Cole", "Reed", "Ford", "Nash", "Wolf", "Stone", "Shaw"], 2)
    first = rng.choice(["Mary", "John", "Anna", "Paul", "Kate", "Mark", "Lucy", "Sam", "Jane", "Tom"])
    if kind == "counting":
        return kind, f" {start} {start + 1} {start + 2} {start + 3}", f" {start + 4}"
    if kind == "copying":
        return kind, f" {first} {names[0]} said so. Later, {first}", f" {names[0]}"
    return kind, f" This was shown before ({names[0]} and {names[1]}, {1920 + start}", ")."


def behaviours(*seeds: str) -> Figures:
    """Three behaviours, each put after a stretch of the model's own text. The index is over the planted predictions."""
    model, figures = cp.load(PYTHIA), Figures()
    for seed in map(int, seeds or "0"):
        rng, texts, truth = random.Random(seed), [], {}
        for ids in sample_prompts(model, 450 * 32, seed):
            kind, lead, answer = _planted(model, rng)
            texts.append(model.tokenizer.decode(ids[1:9], skip_special_tokens=True) + "." + lead + answer)
            truth[len(texts) - 1, texts[-1].removesuffix(answer)] = kind
        with TemporaryDirectory() as folder:
            cp.train_saes(model, folder, texts, kinds="r", steps=400, sampled_tokens=10_000, seed=seed)
            features = cp.attach_saes(model, folder, texts)
        for by in ("attributions", "activations"):
            found = cp.find_behaviours(features, texts, by=by, nodes=10, seed=seed)
            keys = [(number, (x["text"], x["context"])) for number, each in enumerate(found) for x in each.examples]
            clusters, kinds = zip(*((number, truth[key]) for number, key in keys if key in truth), strict=True)
            counts = {kind: kinds.count(kind) for kind in sorted(set(kinds))}
            figures[f"{by}_{seed}"] = {
                "adjusted_rand_index": adjusted_rand_score(kinds, clusters),
                "predictions": len(keys),
                "planted": counts,
            }
    return figures
