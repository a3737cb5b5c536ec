"""How good the circuits are, on pairs that did not find them."""

from collections import Counter
from functools import partial
from typing import Any

import numpy as np

import circuit_plugin as cp
from circuit_plugin.runner.experiment import Experiment

from .measure import DATA, GPT2, PYTHIA, SMOLLM, Figures, forward_seconds, reference_pairs, timed

SIZES = (100, 300, 1000)
ACDC_PAIRS = 32
OPTIONS: dict[str, dict[str, Any]] = {
    "eap": {},
    "eap-ig": {},
    "hisp": {},
    "subnetwork-probing": {},
    "learned": {},
    "eap-acdc": {"tau": 0.01},
    "acdc": {"tau": 0.01},
    "edge-pruning": {"edges": 1100},
}


def _halves(name: str) -> tuple[cp.Task, cp.Task]:
    return cp.load_task(name, size=256).split()


def methods(*chosen: str) -> Figures:
    """Every method on IOI (the reference pairs) and greater-than. Names after a colon restrict it."""
    model, figures = cp.load(GPT2), {}
    tasks = {"ioi": reference_pairs(), "greater-than": _halves("greater-than")}
    print("| Task | Method | KL at 100 | 300 | 1,000 | Own edges, KL | Edge AUC | Pessimistic | Node AUC | F |")
    for name in [task for task in tasks if task in chosen] or tasks:
        (train, test), published = tasks[name], cp.published_circuit(name)
        forward = forward_seconds(model, train)
        for method in [method for method in OPTIONS if method in chosen] or OPTIONS:
            pairs = train[:ACDC_PAIRS] if "acdc" in method else train
            seconds, ranking = timed(partial(cp.discover, model, pairs, method, **OPTIONS[method]))
            own = [] if ranking.circuit is None else [ranking.circuit]
            results = cp.evaluate(model, test, [ranking.top(size) for size in SIZES] + own)
            edges, nodes = cp.roc(ranking, published), cp.roc(ranking, published, "node")
            figures[f"{name}/{method}"] = {
                "edges": [len(result.circuit) for result in results],
                **{key: [getattr(result, key) for result in results] for key in ("kl", "metric", "faithfulness")},
                "edge_auc": edges.auc,
                "F": seconds / forward,
                "seconds": seconds,
            }
            cells = [f"{result.kl:.3f}" for result in results[: len(SIZES)]]
            cells.append(f"{len(own[0]):,}, {results[-1].kl:.3f}" if own else "")
            cells += [f"{area:.3f}" for area in (edges.auc, edges.pessimistic_auc, nodes.auc)]
            print(f"| {name} | `{method}` | {' | '.join(cells)} | {seconds / forward:.1f} |", flush=True)
    return figures


def default_method(*chosen: str) -> Figures:
    """Held-out KL of `learned` and of EAP-IG, with default options, at 1% of the edges."""
    figures = {}
    for source, names in [(GPT2, ["ioi", "greater-than"]), (PYTHIA, ["agreement"])]:
        model = cp.load(source)
        for name in [name for name in names if name in chosen or not chosen]:
            train, test = _halves(name)
            circuits = [cp.discover(model, train, each).top(len(model.graph) // 100) for each in ("learned", "eap-ig")]
            learned, baseline = cp.evaluate(model, test, circuits)
            figures[name] = {"learned_kl": learned.kl, "eap_ig_kl": baseline.kl, "faithfulness": learned.faithfulness}
    return figures


def unrelated() -> Figures:
    """What `unrelated=` gains and costs: greater-than on GPT-2, against agreement and gendered pronouns."""
    model, (train, test) = cp.load(GPT2), _halves("greater-than")
    others = [_halves(name) for name in ("agreement", "gendered-pronoun")]
    figures = {}
    for name, against in [("plain", []), ("unrelated", [other for other, _ in others])]:
        circuit = cp.discover(model, train, edges=1000, unrelated=against).top(1000)
        result = cp.evaluate(model, test, circuit, unrelated=[held for _, held in others])
        elsewhere = {other.provenance["task"]["name"]: other.faithfulness for other in result.unrelated}
        figures[name] = {"kl": result.kl, "faithfulness": result.faithfulness, **elsewhere}
    return figures


def spans() -> Figures:
    """Held-out KL on IOI against (edge, position) pairs, with and without spans, by EAP-IG."""
    model, (train, test) = cp.load(GPT2), _halves("ioi")
    examples = Experiment(model, test, positions="span").examples
    tokens = Counter(span for example in examples for span in example["spans"])
    figures = {}
    for positions in (None, "span"):
        ranking = cp.discover(model, train, "eap-ig", positions=positions)
        circuits = [ranking.top(size) for size in (500, 1000, 2000, 4000)]
        rows = []
        for circuit, result in zip(circuits, cp.evaluate(model, test, circuits), strict=True):
            covered = [tokens[span] if positions else tokens.total() for span in circuit.graph.ends(circuit.indices)[0]]
            rows.append({"edges": len(circuit), "edge_positions": np.sum(covered) / len(examples), "kl": result.kl})
        figures[positions or "position-free"] = rows
    return figures


def facts() -> Figures:
    """The default method on a table of capitals, aiming at 3% of the edges that the model has without positions."""
    chat = [
        {"role": "system", "content": "Answer briefly."},
        {"role": "user", "content": "What is the capital of {country}?"},
        {"role": "assistant", "content": "The capital is"},
    ]
    figures = {}
    for source, template, positions in [(GPT2, "The capital of {country} is", None), (SMOLLM, chat, "span")]:
        model = cp.load(source)
        train, test = cp.load_task(DATA / "capitals.csv", template=template, answer="{capital}").split()
        ranking = cp.discover(model, train, edges=int(0.03 * len(model.graph)), positions=positions)
        result = cp.evaluate(model, test, ranking.chosen())
        figures[source] = {"pairs": result.pairs, "unequal_pairs": result.unequal_pairs, **result.figures()}
    return figures
