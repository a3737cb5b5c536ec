"""Pages that open offline, each one file. Jinja escapes all text, and scripts set it only as text."""

import json
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined

from ..errors import counted
from ..evaluation.verdict import figure, verdict
from ..features.bases.names import Node
from ..features.debiasing.review import passages_of, review_rows
from ..files import PathLike, as_path, write_text
from ..graph import Circuit
from ..graph.storage import read_header
from .charts import against_exact, size_curves
from .layout import faintest, lay_out_edges, lay_out_features, strengths
from .words import methods_paragraph, pairs_tested

if TYPE_CHECKING:
    from ..features.circuits.circuit import FeatureCircuit
    from .measured import Measured

EXTRA_COLUMNS = {
    "minimality": "Effect within the circuit",
    "stability": "Chosen in resamples",
    "exact": "Patched alone",
}


@cache
def _templates() -> Environment:
    templates = Environment(loader=PackageLoader(__package__), autoescape=True, undefined=StrictUndefined)
    templates.filters |= {"figure": figure, "counted": counted}
    templates.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    return templates


def render(template: str, **values: Any) -> str:
    return _templates().get_template(template).render(**values)


def circuit_page(measured: Measured) -> str:
    study, about = measured.data, measured.explanation
    result, edges, (graph, found) = study["result"], study["edges"], read_header("study", study)
    columns = {"effect": "Effect", "score": "Score"} if edges["effect"] != edges["score"] else {"score": "Score"}
    columns = {key: name for key, name in (columns | EXTRA_COLUMNS).items() if edges.get(key)}
    view = {
        **lay_out_edges(Circuit.from_edges(graph, edges["name"]), study.get("span_tokens", ())),
        "edges": {key: _short(edges[key]) for key in ("name", "sizes", "effect", *columns)},
        "strengths": strengths(edges["effect"], len(edges["name"])),
        "columns": list(columns.items()),
        "sizes": [_size_line(point, "edge") for point in study["curve"][: measured.drawn_sizes]],
        "faintest": [faintest(point["edges"]) for point in study["curve"]],
        "start": measured.leading_size,
        "attention": study["attention"],
        "cards": {},
        "about": rounded(about.data["nodes"]) if about is not None else {},
        "nodeEffects": {},
    }
    exact = None
    if "exact" in edges:
        pairs = [(x, y) for x, y in zip(edges["estimate"], edges["exact"], strict=True) if y is not None]
        estimates, patched = map(list, zip(*pairs, strict=True)) if pairs else ([], [])
        spread = len(set(estimates)) > 1 and len(set(patched)) > 1
        exact = {"chart": against_exact(estimates, patched, study["estimated_by"]), "count": len(pairs)}
        exact["correlation"] = float(np.corrcoef(estimates, patched)[0, 1]) if spread else None
    size = f"a circuit of {result['edges']:,} of {len(graph):,} edges ({result['nodes']:,} nodes"
    size += f"; granularity {graph.granularity}" + f", positions by {graph.positions}" * bool(graph.positions) + ")"
    return render(
        "circuit.html",
        study=study,
        result=result,
        view=view,
        verdict=measured.verdict,
        completeness=measured.completeness[1],
        pairs=pairs_tested(found, result["provenance"]),
        curves=size_curves(study["curve"], result, study["random"], "edges"),
        exact=exact,
        about=about,
        methods=methods_paragraph(found, result["provenance"], size, "edge"),
    )


def feature_page(circuit: FeatureCircuit, result: dict[str, Any]) -> str:
    """`result` is the evaluation of `features.jobs.circuit_job`, whose curve is of the circuit's own first nodes."""
    sizes = [point["nodes"] for point in result["curve"]]
    masks = {
        name: sum(1 << bit for bit, size in enumerate(sizes) if place < size)
        for place, name in enumerate(circuit.nodes)
    }
    names, effects = list(circuit.edges), list(circuit.edges.values())
    members = [masks[sender] & masks.get(receiver, -1) for sender, receiver in (name.split("->") for name in names)]
    cards = {name: circuit.cards.get(Node.parse(name).anywhere) for name in circuit.nodes}
    view = {
        **lay_out_features(circuit.effects, names),
        "edges": {"name": names, "sizes": members, "effect": _short(effects)},
        "strengths": strengths(effects, len(names)),
        "columns": [("effect", "Effect")],
        "sizes": [_size_line(point, "node") for point in result["curve"]],
        "faintest": [faintest(sum(mask >> bit & 1 for mask in members)) for bit in range(len(sizes))],
        "start": len(sizes) - 1,
        "attention": None,
        "about": {},
        "cards": {name: vars(card) for name, card in cards.items() if card},
        "nodeEffects": {name: [effect, masks[name]] for name, effect in circuit.effects.items()},
    }
    size = f"the {counted(result['nodes'], 'strongest node')} ({counted(result['error_nodes'], 'error term')}) "
    size += f"of the SAEs at {', '.join(result['fit'])}, and not their edges,"
    return render(
        "features.html",
        result=result,
        view=view,
        verdict=verdict(result, [], "node"),
        pairs=pairs_tested(circuit.provenance, result["provenance"]),
        curves=size_curves(result["curve"], result, [], "nodes"),
        methods=methods_paragraph(circuit.provenance, result["provenance"], size, "node"),
    )


def review_page(rows: list[dict[str, str]]) -> str:
    """`rows` are those of SHIFT's review file. The page gives that file back with the decisions in it."""
    return render("review.html", rows=rows, passages=[passages_of(row["passages"]) for row in rows])


def _size_line(point: dict[str, Any], noun: str) -> str:
    share, ends = point["faithfulness"], point.get("intervals", {}).get("faithfulness")
    text = "no behaviour" if share is None else f"faithfulness {figure(share)}"
    text += " ({} to {})".format(*map(figure, ends)) if ends else ""
    return f"{counted(point[f'{noun}s'], noun)}: {text}, KL {figure(point['kl'])}"


def _short(values: list[Any] | None) -> list[Any] | None:
    return values and [float(f"{value:.4g}") if isinstance(value, float) else value for value in values]


def rounded(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: rounded(each) for key, each in value.items()}
    return [*map(rounded, value)] if isinstance(value, list) else _short([value])[0]  # type: ignore[index]


def write_feature_report(circuit: FeatureCircuit, evaluation: dict[str, Any], folder: Path) -> None:
    circuit.save(folder / "circuit.json")
    write_text(folder / "evaluation.json", json.dumps(evaluation, indent=1))
    write_text(folder / "report.html", feature_page(circuit, evaluation))


def write_review_page(review: PathLike) -> Path:
    """Beside SHIFT's review file."""
    write_text(page := as_path(review).with_suffix(".html"), review_page(review_rows(review)))
    return page
