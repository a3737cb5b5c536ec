"""`circuits compare`, `report` and `export`: what is done with saved circuits."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import circuit_plugin as cp

from ..errors import InputError, counted, listing
from ..report import PICTURES
from . import options as o
from .run_folder import alone_in, experiment_settings
from .saved_task import load_as_saved, pairs_to_test
from .summary import out as terminal
from .summary import print_facts, print_json, print_result

Saved = Annotated[Path, Argument(help="A ranking.parquet, a circuit.json, or a graph of EAP-IG or MIB.")]


@o.grouped
def compare(
    *,
    first: Saved,
    second: Saved,
    edges: o.Edges = None,
    model: Annotated[list[str] | None, Option(help="Also run both circuits. Give two if their models differ.")] = None,
    task: Annotated[list[str] | None, Option(help="With --model. Give two if their tasks differ.")] = None,
    all_pairs: o.AllPairs = False,
    as_json: o.Json = False,
    reading: o.TaskOptions,
    loading: o.ModelOptions,
) -> None:
    """Say how alike two circuits are and, given models and tasks, how each does in the other's place."""
    from ..graph.loading import as_circuit

    if bool(model) != bool(task) or max(len(model or ()), len(task or ())) > 2:
        raise InputError("To run the circuits, give one or two of --model and one or two of --task.")
    saved = [cp.load_edges(path) for path in (first, second)]
    # Another tool's graph does not say whether its model has grouped queries, and one of ours does.
    if saved[0].graph != saved[1].graph and (ours := [x for x in saved if "imported" not in x.provenance]):
        saved = [cp.load_edges(path, ours[0]) for path in (first, second)]
    circuits = [as_circuit(each, edges) for each in saved]
    ranked = all(isinstance(each, cp.Ranking) for each in saved)
    compared = cp.compare(saved[0], saved[1], edges) if ranked else cp.compare(circuits[0], circuits[1])
    found: dict[str, Any] = asdict(compared)
    found |= {"edges": [len(circuit) for circuit in circuits], "runs": []}
    if model and task:
        tasks = {name: load_as_saved(name, reading, [each.provenance for each in saved])[0] for name in task}
        for name, pairs in dict.fromkeys(zip((model[0], model[-1]), (task[0], task[-1]), strict=True)):
            loaded = loading.load(name)
            _, test = pairs_to_test(tasks[pairs], loaded, circuits, all_pairs)
            results = [cp.evaluate(loaded, test, circuit) for circuit in circuits]
            shares = [result.figures() | {"differences": result.differences} for result in results]
            where = {"model": name, "task": pairs, "pairs": results[0].pairs}
            found["runs"].append({**where, "first": shares[0], "second": shares[1]})
    if as_json:
        return print_json(found)
    figures = ("overlap", "weighted_overlap", "node_overlap", "rank_correlation")
    facts = {"Edges": "{:,} and {:,}".format(*found["edges"])}
    facts |= {name.replace("_", " ").capitalize(): f"{found[name]:.3f}" for name in figures if found[name] is not None}
    facts |= {
        f"Only in the {side}": f"{len(found[key]):,}: {listing(found[key], 6)}"
        for side, key in [("first", "lost"), ("second", "gained")]
    }
    for run in found["runs"]:
        sides = [
            f"{side} {'none' if (x := run[side]['faithfulness']) is None else format(x, '.3f')}"
            + "".join(f" ({note})" for note in run[side]["differences"])
            for side in ("first", "second")
        ]
        facts[f"On {run['model']}, {run['task']}"] = f"faithfulness on {counted(run['pairs'], 'pair')}: " + ", ".join(
            sides
        )
    return print_facts(facts)


@o.grouped
def report(
    *,
    file: Annotated[
        Path, Argument(help="A run's folder or study.json; or, with --model and --task, any saved circuit.")
    ],
    out: Annotated[Path | None, Option(help="The folder for report.html. Default: the file's own.")] = None,
    model: Annotated[str | None, Option(help="Measure the circuit afresh on this model.")] = None,
    task: Annotated[str | None, Option(help="Any pairs of it that found the circuit are left out.")] = None,
    edges: o.Edges = None,
    extras: o.Extras = None,
    all_pairs: o.AllPairs = False,
    reading: o.TaskOptions,
    loading: o.ModelOptions,
    memory: o.Memory = None,
) -> None:
    """Write a report that opens offline: again from a saved study, or by measuring a circuit."""
    folder = out or (file if file.is_dir() else file.parent)
    if model is None and task is None:
        if edges or extras:
            raise InputError("--edges and --with need new measurements. Give --model and --task.")
        found = cp.Study.load(file / "study.json" if file.is_dir() else file)
    elif model is None or task is None:
        raise InputError("Give both --model and --task, or neither.")
    else:
        from ..evaluation.evaluate import experiment_for
        from ..graph.loading import as_circuit

        source = file / "ranking.parquet" if file.is_dir() else file
        whole, _ = load_as_saved(task, reading, [cp.load_edges(source).provenance])
        loaded = loading.load(model)
        saved = cp.load_edges(source, loaded)
        circuit = cp.Circuit.load(file / "circuit.json") if file.is_dir() and edges is None else edges
        chosen = circuit if isinstance(circuit, cp.Circuit) else as_circuit(saved, circuit)
        train, test = pairs_to_test(whole, loaded, [chosen], all_pairs)
        planned = experiment_for(loaded, test, [chosen], {}).provenance()
        _refuse_other_run(folder, {"provenance": planned, "edges": len(chosen), "discovery": chosen.provenance})
        found = cp.study(loaded, test, saved, circuit=chosen, extras=extras or (), train=train, memory=memory)
    with alone_in(folder):
        _refuse_other_run(folder, found.data["result"])
        page = found.save(folder)
    print_result(found.data["result"], None, found.verdict.headline)
    terminal.print(f"\nThe report is {page}", soft_wrap=True)


def _refuse_other_run(folder: Path, result: dict[str, Any]) -> None:
    """A report beside a run's evaluation has to be of that circuit, on that model and those pairs."""

    def subject(each: dict[str, Any]) -> Any:
        settings = experiment_settings(each["provenance"]) | {"version of circuit-plugin": None}
        return settings, each.get("edges"), each.get("discovery")

    if not (path := folder / "evaluation.json").exists():
        return
    from ..graph.storage import reading

    with reading("result", path):
        same = subject(json.loads(path.read_bytes())) == subject(result)
    if not same:
        raise InputError(
            f"{folder} holds a run of another circuit, model or set of pairs than this report. Give another --out."
        )


def export(
    file: Annotated[Path, Argument(help="A run's folder, or any saved ranking, circuit, study or explanation.")],
    out: Annotated[
        Path, Option(help="Its ending gives the format: .json or .pt (EAP-IG's), .graphml, .csv, .svg, .png or .pdf.")
    ],
    to: Annotated[
        str | None, Option(help="The format, if not the ending's. `mib` makes a submission's folder.")
    ] = None,
    edges: o.Edges = None,
    curves: Annotated[bool, Option("--curves", help="Draw a study's measurements against size instead.")] = False,
    summary: Annotated[
        bool, Option("--summary", help="Take a study's explanation: its diagram, or its table.")
    ] = False,
) -> None:
    """Write a circuit for another tool, or as a figure. Figures from a run's study.json show each edge's sign."""
    from ..graph.storage import stored_kind

    if file.is_dir():
        is_picture = (to or out.suffix.lower()[1:]) in PICTURES
        has_study = (file / "study.json").exists() and (summary or (is_picture and edges is None))
        has_ranking = (file / "ranking.parquet").exists() and (edges is not None or to == "mib")
        file /= "study.json" if has_study else "ranking.parquet" if has_ranking else "circuit.json"
    loaders = {"study": cp.Study.load, "feature-circuit": cp.FeatureCircuit.load, "explanation": cp.Explanation.load}
    source: Any = loaders.get(stored_kind(file) or "", cp.load_edges)(file)  # type: ignore[operator]
    if summary and not isinstance(source, cp.Explanation) and (source := getattr(source, "explanation", None)) is None:
        raise InputError(f"{file} has no explanation. Give a run's folder or study.json, measured by this release.")
    terminal.print(f"Saved {cp.export(source, out, to=to, edges=edges, curves=curves)}", soft_wrap=True)
