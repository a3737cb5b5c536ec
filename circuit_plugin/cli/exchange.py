"""`circuits compare`, `report` and `export`: what is done with saved circuits."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import circuit_plugin as cp

from ..errors import InputError, listing
from . import options as o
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
        tasks = {name: reading.load(name) for name in task}
        for name, pairs in dict.fromkeys(zip((model[0], model[-1]), (task[0], task[-1]), strict=True)):
            loaded = loading.load(name)
            results = [cp.evaluate(loaded, tasks[pairs], circuit) for circuit in circuits]
            shares = [result.figures() | {"differences": result.differences} for result in results]
            found["runs"].append({"model": name, "task": pairs, "first": shares[0], "second": shares[1]})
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
        facts[f"On {run['model']}, {run['task']}"] = "faithfulness on all its pairs: " + ", ".join(sides)
    return print_facts(facts)


@o.grouped
def report(
    *,
    file: Annotated[
        Path, Argument(help="A run's folder or study.json; or, with --model and --task, any saved circuit.")
    ],
    out: Annotated[Path | None, Option(help="The folder for report.html. Default: the file's own.")] = None,
    model: Annotated[str | None, Option(help="Measure the circuit afresh on this model.")] = None,
    task: Annotated[str | None, Option(help="If the circuit came from half of it, the other half is used.")] = None,
    edges: o.Edges = None,
    extras: o.Extras = None,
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
        from ..tasks.encoding import usable_task
        from ..tasks.task import parts_as_recorded

        whole, loaded = reading.load(task), loading.load(model)
        saved = cp.load_edges(file / "ranking.parquet" if file.is_dir() else file, loaded)
        circuit = cp.Circuit.load(file / "circuit.json") if file.is_dir() and edges is None else edges
        usable = usable_task(whole, loaded.tokenizer, loaded.module.config, saved.graph.positions)
        train, test = parts_as_recorded(usable, saved.provenance.get("task", {}))
        found = cp.study(loaded, test, saved, circuit=circuit, extras=extras or (), train=train, memory=memory)
    print_result(found.data["result"], None)
    terminal.print(f"\nThe report is {found.save(folder)}", soft_wrap=True)


def export(
    file: Saved,
    out: Annotated[
        Path, Option(help="Its ending gives the format: .json or .pt (EAP-IG's), .graphml, .csv, .svg, .png or .pdf.")
    ],
    to: Annotated[
        str | None, Option(help="The format, if not the ending's. `mib` makes a submission's folder.")
    ] = None,
    edges: o.Edges = None,
    curves: Annotated[bool, Option("--curves", help="Draw a study's measurements against size instead.")] = False,
) -> None:
    """Write a circuit for another tool, or as a figure. Figures from a run's study.json show each edge's sign."""
    from ..graph.storage import stored_kind

    kind = stored_kind(file)
    load = cp.Study.load if kind == "study" else cp.FeatureCircuit.load if kind == "feature-circuit" else cp.load_edges
    terminal.print(f"Saved {cp.export(load(file), out, to=to, edges=edges, curves=curves)}", soft_wrap=True)
