"""`circuits discover`."""

import json
from inspect import signature
from pathlib import Path
from typing import Annotated, Any

from typer import Option

import circuit_plugin as cp

from ..errors import InputError, choose, share
from ..files import make_folder, write_text
from ..methods.catalogue import DEFAULT_METHOD, METHODS, aimed_at, method_options
from . import options as o
from .summary import out as terminal
from .summary import print_json, print_result


def _method(*names: str, help: str) -> Any:
    return Option(*names, help=help, rich_help_panel="Method")


@o.grouped
def discover(
    *,
    model: o.ModelName,
    task: o.TaskName,
    out: Annotated[Path, Option(help="The folder for the ranking, the circuit and its evaluation.")],
    method: Annotated[str, _method(help=", ".join(METHODS))] = DEFAULT_METHOD,
    edges: o.Edges = None,
    faithfulness: Annotated[float | None, Option(help="Take the smallest circuit that reaches this.")] = None,
    effort: Annotated[float | None, _method(help="learned: a multiple of the default work.")] = None,
    steps: Annotated[int | None, _method(help="eap-ig, edge-pruning, subnetwork-probing.")] = None,
    tau: Annotated[list[float] | None, _method(help="acdc: the threshold. Repeat it for a sweep.")] = None,
    order: Annotated[list[str] | None, _method(help="acdc: paper, reversed or random. Repeat it to compare.")] = None,
    candidates: Annotated[Path | None, _method(help="acdc, exact: a ranking or circuit file.")] = None,
    start: Annotated[Path | None, _method(help="edge-pruning: a ranking file to start from.")] = None,
    other: Annotated[list[str] | None, _method("--set", help="NAME=VALUE for any other option.")] = None,
    train_pairs: Annotated[int | None, Option(min=1, help="Discover on at most this many pairs.")] = None,
    extras: o.Extras = None,
    split_by: o.SplitBy = None,
    granularity: o.Granularity = "qkv",
    positions: o.Positions = None,
    as_json: o.Json = False,
    reading: o.TaskOptions,
    unrelated: o.Unrelated = None,
    loading: o.ModelOptions,
    memory: o.Memory = None,
) -> None:
    """Split a task, find its circuit on one half and evaluate it on the other. Run it again to resume."""
    choose("method", method, METHODS)
    if faithfulness is not None:
        share("faithfulness", faithfulness)
    seed = reading.seed
    whole, others = reading.load(task), [each.split(seed=seed) for each in reading.load_unrelated(unrelated)]
    options: dict[str, Any] = {"effort": effort, "steps": steps, "tau": tau, "order": order}
    options |= {name: cp.load_edges(path) for name, path in [("candidates", candidates), ("start", start)] if path}
    options = {name: value for name, value in options.items() if value is not None}
    options |= _set_options(other) | aimed_at(method, edges)
    if others and "unrelated" in method_options(method):
        options["unrelated"] = [train for train, _ in others]
    method_options(method, options)
    make_folder(out)

    from ..tasks.encoding import usable_task

    loaded = loading.load(model)
    # Every row is checked before any work, and only usable ones are split.
    usable = usable_task(whole, loaded.tokenizer, loaded.module.config, positions)
    train, test = usable.split(seed=seed, by=split_by)
    if faithfulness is not None:
        train, validation = train.split(0.25, seed, split_by)
        if cp.evaluate(loaded, validation, cp.Circuit.empty(loaded), memory=memory).faithfulness is None:
            raise InputError(f"The model lacks the behaviour on {whole.name}. Choose a size with --edges instead.")
    options = {"granularity": granularity, "positions": positions, "memory": memory, "seed": seed, **options}
    ranking = cp.discover(loaded, train[:train_pairs], method, resume=out, **options)
    ranking.save(out / "ranking.parquet")
    if faithfulness is None:
        circuit = ranking.chosen(edges)
    else:
        circuit = cp.smallest_circuit(loaded, validation, ranking, faithfulness, memory=memory)
    circuit.save(out / "circuit.json")
    held_out = [held for _, held in others]
    found = cp.study(
        loaded,
        test,
        ranking,
        circuit=circuit,
        train=train,
        extras=extras or (),
        unrelated=held_out,
        memory=memory,
        resume=out,
    )
    result, page = found.data["result"], found.save(out)
    write_text(out / "evaluation.json", json.dumps(result, indent=1))
    if as_json:
        print_json({**result, "top_edges": circuit.edges[:10], "out": str(out)})
    else:
        print_result(result, circuit)
        terminal.print(f"\nSaved in {out}. The report is {page}", soft_wrap=True)


def _set_options(texts: list[str] | None) -> dict[str, Any]:
    options = {}
    for name, text in o.assignments("--set", texts).items():
        if name in ("resume", "activations"):
            raise InputError(f"{name} cannot be set here: a run resumes from --out, and only audits cache activations.")
        if name in signature(discover).parameters:
            raise InputError(f"{name} has an option of its own. Use --{name.replace('_', '-')}.")
        try:
            options[name] = json.loads(text)
        except ValueError:
            options[name] = text
    return options
