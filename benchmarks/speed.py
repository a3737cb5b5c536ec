"""How long the engine takes, and how its time and memory grow."""

import csv
import gzip
import json
import random
from collections.abc import Callable
from functools import partial

import circuit_plugin as cp

from .measure import (
    DATA,
    GPT2,
    SMOLLM,
    Figures,
    forward_seconds,
    peak_gigabytes,
    plain_pass,
    ratio,
    reference_pairs,
    timed,
)


def speed() -> Figures:
    """GPT-2 on the reference pairs: agreement with independent tools, and time."""
    model, (train, test) = cp.load(GPT2), reference_pairs()
    figures: Figures = {"F_seconds": forward_seconds(model, train)}
    forward = plain_pass(model, train)
    with gzip.open(DATA / "gpt2_ioi_scores.csv.gz", "rt") as file:
        scores = list(csv.DictReader(file))
    for method, repeats in [("eap", 7), ("eap-ig", 3)]:
        key, work = method.replace("-", "_"), partial(cp.discover, model, train, method)
        seconds, ranking = timed(work)
        figures[f"{key}_first_call_F"] = seconds / figures["F_seconds"]
        figures[f"{key}_F"] = ratio(work, forward, repeats)
        figures[f"{key}_largest_error"] = max(abs(ranking[row["edge"]] - float(row[key])) for row in scores)
    for known in json.loads((DATA / "gpt2_ioi_circuits.json").read_bytes())["circuits"]:
        circuit = cp.Circuit.from_edges(model, known["edges"])
        result, key = cp.evaluate(model, test, circuit), f"evaluate_{len(circuit)}"
        figures[f"{key}_F"] = ratio(partial(cp.evaluate, model, test, circuit), forward, 3)
        figures[f"{key}_largest_error"] = max(abs(result.metric - known["logit_diff"]), abs(result.kl - known["kl"]))
    return figures | {"further_circuit_F": _further_circuit(model, test, ranking, forward)}


def _further_circuit(model: cp.Model, test: cp.Task, ranking: cp.Ranking, forward: Callable[[], None]) -> float:
    """What each circuit after the first adds to a call. All have about 300 edges, and no two are the same."""
    circuits = [ranking.fill(size) for size in range(296, 305)]
    one, nine = (ratio(partial(cp.evaluate, model, test, some), forward, 3) for some in (circuits[:1], circuits))
    return (nine - one) / 8


def bfloat16() -> Figures:
    """GPT-2 on the reference pairs in bfloat16, against float32. F stays a pass in float32."""
    (train, test), figures = reference_pairs(), Figures()
    exact, quick = cp.load(GPT2, dtype="float32"), cp.load(GPT2, dtype="bfloat16")
    for method in ("eap", "eap-ig"):
        wide, narrow = (cp.discover(model, train, method) for model in (exact, quick))
        figures[method] = {
            "F": ratio(partial(cp.discover, quick, train, method), plain_pass(exact, train)),
            **{f"share_of_top_{n}": len({*wide.order[:n]} & {*narrow.order[:n]}) / n for n in (100, 300, 1000)},
            "largest_error": float(abs(wide.scores - narrow.scores).max()),
            "largest_score": float(abs(wide.scores).max()),
        }
    results = [cp.evaluate(model, test, wide.top(1000)) for model in (exact, quick)]
    return figures | {"metric_and_kl": [[result.metric, result.kl] for result in results]}


def mask_step() -> Figures:
    """One step of Edge Pruning over all edges with 8 new pairs, their clean and corrupted runs included."""
    model, (train, _) = cp.load(GPT2), reference_pairs()
    many = cp.load_task([{"clean": p.clean, "corrupted": p.corrupted} for p in train.pairs * 4])

    def seconds(task: cp.Task, steps: int) -> float:
        return timed(lambda: cp.discover(model, task, "edge-pruning", edges=len(model.graph), steps=steps))[0]

    seconds(train[:8], 2)
    each = {
        "new": (seconds(many, 36) - seconds(many, 12)) / 24,
        "kept": (seconds(train[:8], 28) - seconds(train[:8], 4)) / 24,
    }
    forward = forward_seconds(model, train)
    return {f"step_on_{name}_pairs_F": value / forward for name, value in each.items()}


def streaming() -> Figures:
    """Peak memory after 60 steps of Edge Pruning on 1,000 pairs, then on 100,000."""
    model, figures = cp.load(GPT2), Figures()
    for size in (1000, 100_000):
        task = cp.load_task("ioi", size=size)
        work = partial(cp.discover, model, task, "edge-pruning", edges=len(model.graph), steps=60)
        figures |= {f"seconds_{size}": timed(work)[0], f"peak_GB_{size}": peak_gigabytes()}
    return figures


def growth() -> Figures:
    """Peak memory after EAP and evaluation on 128 pairs, then on ten times as many."""
    model, (train, _) = cp.load(GPT2), reference_pairs()
    figures: Figures = {}
    rows = [
        {"clean": p.clean, "corrupted": p.corrupted, "answer": p.answer, "wrong_answer": p.wrong_answer} for p in train
    ]
    for task in (cp.load_task(rows), cp.load_task(rows * 10)):
        figures[f"eap_seconds_{len(task)}"], ranking = timed(partial(cp.discover, model, task, "eap"))
        cp.evaluate(model, task, ranking.top(300))
        figures[f"peak_GB_{len(task)}"] = peak_gigabytes()
    return figures | {"memory_growth": figures["peak_GB_1280"] / figures["peak_GB_128"]}


def _filled(lengths: list[int]) -> cp.Task:
    """IOI pairs of about these many tokens. They differ from the second token on, so none can be skipped."""
    rng, words = random.Random(0), ["the", "old", "road", "went", "down", "by", "a", "small", "town", "and", "river"]
    rows = []
    for length in lengths:
        a, b, c, d = rng.sample(["Mary", "John", "Tom", "Anna", "Paul", "Mark", "Sam", "Jane"], 4)
        shape = f"When {{}} and {{}} {' '.join(rng.choices(words, k=length - 11))}, {{}} gave it back to".format
        rows.append({"clean": shape(a, b, b), "corrupted": shape(c, d, d), "answer": a, "wrong_answer": b})
    return cp.load_task(rows)


def lengths() -> Figures:
    """EAP on SmolLM2-135M with short, long and very mixed prompts."""
    model, figures = cp.load(SMOLLM), {}
    for length, pairs in [(15, 64), (200, 8)]:
        task = _filled([length] * pairs)
        figures[f"eap_{length}_tokens_F"] = ratio(partial(cp.discover, model, task, "eap"), plain_pass(model, task), 3)
    mixed = [12, 14, 17, 20, 25, 30, 40, 52, 70, 100, 140, 200] * 2
    works = [
        partial(cp.discover, model, _filled(each), "eap") for each in (mixed, [sum(mixed) // len(mixed)] * len(mixed))
    ]
    return figures | {"mixed_over_equal_lengths": ratio(works[0], works[1], 3)}


def unequal() -> Figures:
    """GPT-2 on pairs whose corrupted prompt is two tokens longer or shorter, against equal ones of as many tokens."""
    model, tasks = cp.load(GPT2), []
    for shift in (2, 0):
        rows = []
        for number, pair in enumerate(_filled([18] * 32)):
            added = " very" * (2 + shift * (-1) ** number)
            clean, corrupted = (
                str(x).replace(",", f"{y},") for x, y in [(pair.clean, " very" * 2), (pair.corrupted, added)]
            )
            rows.append(
                {"clean": clean, "corrupted": corrupted, "answer": pair.answer, "wrong_answer": pair.wrong_answer}
            )
        tasks.append(cp.load_task(rows))
    circuit = cp.discover(model, tasks[0], "eap").fill(300)
    works: dict[str, Callable[[cp.Task], object]] = {
        "eap": partial(cp.discover, model, method="eap"),
        "eap_ig": partial(cp.discover, model, method="eap-ig"),
        "evaluate": lambda task: cp.evaluate(model, task, circuit),
        "learned": lambda task: cp.discover(model, task[:8], effort=0.05),
    }
    return {name: ratio(partial(work, tasks[0]), partial(work, tasks[1]), 3) for name, work in works.items()}
