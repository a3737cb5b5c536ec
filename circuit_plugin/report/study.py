"""`study`: all the measurements that a report shows of one circuit."""

import json
from collections.abc import Iterable
from html import escape
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from ..errors import InputError, choose
from ..files import PathLike, as_path, write_text
from ..graph import Circuit, Ranking
from ..graph.loading import as_circuit
from ..graph.storage import check_format, has_signed_scores, header, reading
from . import EXTRAS
from .measured import Measured

if TYPE_CHECKING:
    from ..evaluation.result import Result
    from ..plugin.model import Model
    from ..runner.experiment import Experiment
    from ..tasks.task import Task

MULTIPLES = (1 / 10, 1 / 5, 1 / 3, 2 / 3, 5 / 3, 10 / 3)
"""The sizes on the curve, beside the circuit's own."""
CURVE_PAIRS, CONTROL_PAIRS, EFFECT_PAIRS, RANDOM_CIRCUITS = 128, 48, 16, 3
MOST_EDGES, MOST_HEADS, QUERIES, KEYS = 6000, 400, 20, 200
EXPLAINED_PAIRS = 24
EXACT_EDGES, RESAMPLES = 50, 10


class Study(Measured):
    def html(self) -> str:
        from .pages import circuit_page

        return circuit_page(self)

    def _repr_html_(self) -> str:
        style = "width:100%;height:900px;border:0"
        return (
            f'<iframe sandbox="allow-scripts allow-downloads" style="{style}" srcdoc="{escape(self.html())}"></iframe>'
        )

    def save(self, folder: PathLike) -> Path:
        """Write study.json and report.html, and give the latter's path."""
        write_text(as_path(folder) / "study.json", json.dumps(self.data, allow_nan=False))
        write_text(page := as_path(folder) / "report.html", self.html())
        return page

    @classmethod
    def load(cls, path: PathLike) -> Study:
        with reading("study", path):
            check_format("study", data := json.loads(as_path(path).read_bytes()))
        return cls(data)


def study(
    model: Model,
    test: Task,
    edges: Ranking | Circuit,
    *,
    circuit: Circuit | Result | int | None = None,
    extras: Iterable[str] = (),
    train: Task | None = None,
    unrelated: Any = None,
    **settings: Any,
) -> Study:
    """Evaluate a circuit with its curve over sizes, its knock-out, random circuits and its worst pairs.

    Args:
        edges: A ranking, or a circuit.
        circuit: The circuit to lead with, or its number of edges. The default is the ranking's own.
            Its result on `test`, if you have one, saves measuring it again.
        extras: The costly parts: "minimality", "stability" (which needs `train`), "exact", "mib", and
            "explain", which explains the circuit as `explain` does, and not more roughly on fewer pairs.
        settings: As for `evaluate`.
    """
    from ..evaluation.evaluate import experiment_for, measure, with_unrelated
    from ..evaluation.result import Result

    extras = [choose("extra", name, EXTRAS) for name in ([extras] if isinstance(extras, str) else extras)]
    result, circuit = (circuit, circuit.circuit) if isinstance(circuit, Result) else (None, circuit)
    chosen = circuit if isinstance(circuit, Circuit) else as_circuit(edges, circuit)
    if "stability" in extras and (train is None or "method" not in edges.provenance):
        raise InputError("stability runs the method again. Give a ranking that `discover` made, and its `train` pairs.")
    if "mib" in extras and not isinstance(edges, Ranking):
        raise InputError("mib needs a ranking of every edge. Give the ranking, with this circuit as circuit=.")
    if chosen.graph.spans and "task" not in chosen.provenance:
        placed = experiment_for(model, test, [chosen], settings).graph
        edges, chosen = edges.on(placed) if isinstance(edges, Circuit) else edges, chosen.on(placed)
    size = max(len(chosen), chosen.provenance.get("edges_asked") or 0)
    # Edges without scores stand in no order, so their first few are no circuit worth measuring.
    scored = edges.scores is not None
    asked = {min(len(edges), max(1, round(size * multiple))) for multiple in MULTIPLES if scored}
    others = {
        len(found): found for count in sorted(asked) if len(found := edges.top_or_empty(count)) not in (0, len(chosen))
    }

    with experiment_for(model, test, [chosen], settings, chosen.graph.granularity) as experiment:
        if result is not None and result.provenance != experiment.provenance():
            raise InputError("That result is of another model, other pairs or other settings. Give its circuit.")
        few = len(experiment.examples) <= CURVE_PAIRS
        sample = experiment if few else experiment.sample(CURVE_PAIRS, 0)
        rest = measure(sample, [*others.values(), *[chosen] * (few and result is None)])
        result = result or (rest.pop() if few else measure(experiment, [chosen])[0])
        result = with_unrelated(experiment, [result], unrelated)[0] if unrelated else result
        curve = sorted([*rest, result], key=lambda each: len(each.circuit))
        drawn = [each.circuit for each in curve if len(each.circuit) <= MOST_EDGES]
        listed = _listed(drawn or [chosen.top(MOST_EDGES)], edges)
        data = {
            **header("study", chosen.graph, chosen.provenance),
            "result": result.to_dict(),
            "curve": [each.figures() for each in curve],
            "span_tokens": _span_tokens(experiment),
            "curve_pairs": len(sample.examples),
            **_controls(experiment, chosen),
            "worst": _worst(experiment, result),
            "attention": _attention(experiment, listed),
            "explanation": _explanation(
                experiment, chosen, listed, result.faithfulness is not None, "explain" in extras
            ),
        }
        columns = {
            "score": _scores(edges)[listed.indices] if scored else None,
            "effect": _effects(experiment, edges, listed),
        }
    columns["sizes"] = sum(each.kept[listed.indices].astype(int) << bit for bit, each in enumerate(drawn or [listed]))
    data["edges"] = {"name": listed.edges, **{name: x if x is None else x.tolist() for name, x in columns.items()}}
    for name in extras:
        _add_extra(name, data, model, test, train, edges, chosen, listed, settings)
    return Study(data)


def _controls(experiment: Experiment, circuit: Circuit) -> dict[str, Any]:
    from ..evaluation.controls import in_trunk, knocked_out, random_circuit
    from ..evaluation.evaluate import measure

    random = [random_circuit(circuit, seed) for seed in range(RANDOM_CIRCUITS)]
    results = measure(experiment.sample(CONTROL_PAIRS, 0), [*random, *map(knocked_out, [circuit, *random])])
    figures = [each.figures() for each in results]
    return {
        "control_pairs": results[0].pairs,
        "trunk_edges": int(in_trunk(circuit).sum()),
        "random": figures[:RANDOM_CIRCUITS],
        "knocked_out": figures[RANDOM_CIRCUITS],
        "random_knocked_out": figures[RANDOM_CIRCUITS + 1 :],
    }


def _listed(circuits: list[Circuit], edges: Ranking | Circuit) -> Circuit:
    """Every edge that the page can show, best first."""
    order = edges.order if isinstance(edges, Ranking) else edges.indices
    wanted = np.any([each.kept for each in circuits], axis=0)
    first = order[wanted[order]]
    return Circuit(edges.graph, np.append(first, np.setdiff1d(np.flatnonzero(wanted), first)))


def _scores(edges: Ranking | Circuit) -> np.ndarray:
    if isinstance(edges, Ranking):
        return edges.scores
    scores = np.zeros(len(edges.graph))
    scores[edges.indices] = edges.scores
    return scores


def _effects(experiment: Experiment, edges: Ranking | Circuit, listed: Circuit) -> np.ndarray | None:
    """Signed attributions: the scores if they are such, or else new ones."""
    from ..methods.attribution import attribution, midpoints

    if has_signed_scores(edges.provenance) and edges.scores is not None:
        return _scores(edges)[listed.indices]
    if not experiment.model.gradients:
        return None
    path = midpoints(experiment)
    return attribution(experiment.sample(EFFECT_PAIRS, 0), experiment.metric, path).scores[listed.indices]


def _worst(experiment: Experiment, result: Result) -> list[dict[str, Any]]:
    from ..evaluation.evaluate import SHOWN_PAIRS, measure

    (again,) = measure(
        experiment.subset(np.argsort(-result.pair_kl, kind="stable")[:SHOWN_PAIRS].tolist()), [result.circuit]
    )
    return [tokens | row for tokens, row in zip(again.top_tokens, again.to_table().to_pylist(), strict=True)]


def _attention(experiment: Experiment, listed: Circuit) -> dict[str, Any] | None:
    """In hundredths, on the first test prompt, for the heads of the best edges."""
    from ..evaluation.attention import attention
    from ..tasks.tokens import joined

    senders = dict.fromkeys(listed.graph.senders[sender] for sender in listed.graph.ends(listed.indices)[1])
    names = [name for name in senders if ".h" in name][:MOST_HEADS]
    if not (found := names and experiment.model.gradients and attention(experiment, names, QUERIES, KEYS)):
        return None
    names, patterns = list(found), np.stack(list(found.values()))
    # Tokens that share a character are one key, with their attention added up, and one query: the last of them.
    first = experiment.examples[0]
    groups = joined(experiment.model.tokenizer, first["clean"][: first["positions"][0] + 1][-KEYS:])
    first_query = patterns.shape[-1] - patterns.shape[-2]
    queries = [end - 1 - first_query for _, _, end in groups if end > first_query]
    patterns = np.add.reduceat(patterns[:, queries], [start for _, start, _ in groups], axis=-1)
    return {
        "tokens": [text for text, _, _ in groups],
        "heads": dict(zip(names, (100 * patterns).round().astype(int).tolist(), strict=True)),
    }


def _span_tokens(experiment: Experiment) -> list[str]:
    """For each of the graph's spans, its text in the first prompt."""
    first, tokenizer = experiment.examples[0], experiment.model.tokenizer
    return [
        tokenizer.decode([token for token, own in zip(first["clean"], first["spans"], strict=True) if own == span])
        for span in range(len(experiment.graph.spans))
    ]


def _explanation(
    experiment: Experiment, chosen: Circuit, listed: Circuit, present: bool, in_full: bool
) -> dict[str, Any] | None:
    """With the nodes that the page can show, or that nearly have a role. None where there are no gradients."""
    from ..explaining.explain import MOST_PATCHED, PAIRS
    from ..explaining.measuring import measure_nodes
    from ..explaining.roles import strengths
    from ..tasks.metrics import NO_GRADIENT

    if not experiment.model.gradients:
        return None
    try:
        if in_full:
            return measure_nodes(experiment.finest(), chosen, PAIRS, MOST_PATCHED)
        few = experiment.finest().sample(EXPLAINED_PAIRS, 0)
        data = measure_nodes(few, chosen, EXPLAINED_PAIRS, 0, present)
    except InputError as error:
        if NO_GRADIENT in str(error):
            return None
        raise
    shown = set(listed.nodes)
    return data | {
        "nodes": {
            name: x for name, x in data["nodes"].items() if name in shown or x["in_circuit"] or strengths(x["scores"])
        }
    }


def _add_extra(
    name: str,
    data: dict[str, Any],
    model: Model,
    test: Task,
    train: Task | None,
    edges: Ranking | Circuit,
    chosen: Circuit,
    listed: Circuit,
    settings: dict[str, Any],
) -> None:
    from ..evaluation.mib import mib_curve
    from ..methods.discover import discover
    from ..methods.resample import repeat

    graph, used = chosen.graph, data["result"]["provenance"]
    options = {**settings, "ablation": used["ablation"], "granularity": graph.granularity, "positions": graph.positions}

    def column(values: np.ndarray, known: np.ndarray) -> list[float | None]:
        return [float(values[edge]) if known[edge] else None for edge in listed.indices]

    if name == "minimality":
        found = discover(model, test[:CURVE_PAIRS], "exact", candidates=chosen, within=chosen, **options)
        data["edges"]["minimality"] = column(found.scores, chosen.kept)
    elif name == "exact":
        # On the same pairs, so that they differ by the approximation alone.
        best, pairs = Circuit(graph, listed.indices[:EXACT_EDGES]), test[:CURVE_PAIRS]
        method = "eap-ig" if edges.provenance.get("method") == "eap-ig" else "eap"
        data["edges"]["exact"] = column(discover(model, pairs, "exact", candidates=best, **options).scores, best.kept)
        data["edges"]["estimate"], data["estimated_by"] = (
            column(discover(model, pairs, method, **options).scores, best.kept),
            method,
        )
    elif name == "stability" and train is not None:
        limits = {key: settings[key] for key in ("batch_size", "memory") if key in settings}
        rankings = repeat(model, train, edges, RESAMPLES, **limits)
        own = isinstance(edges, Ranking) and chosen == edges.circuit
        kept = [each.chosen(None if own else chosen.provenance.get("edges_asked")).kept for each in rankings]
        data["edges"]["stability"], data["resamples"] = column(np.mean(kept, axis=0), listed.kept), RESAMPLES
    elif name == "mib":
        signed, absolute = (mib_curve(model, test, edges, flag, **settings) for flag in (True, False))  # type: ignore[arg-type]
        data["mib"] = {"cpr": signed.cpr, "cmd": absolute.cmd, "signed": vars(signed), "absolute": vars(absolute)}
        data["mib"]["by_score"] = isinstance(edges, Ranking) and edges.is_ordered_by_size
