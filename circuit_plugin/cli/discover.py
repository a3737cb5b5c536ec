"""`circuits discover`."""

import json
from contextlib import nullcontext
from dataclasses import replace
from inspect import signature
from pathlib import Path
from typing import Annotated, Any

from typer import Option

import circuit_plugin as cp

from ..errors import InputError, choose, share
from ..files import write_text
from ..methods.catalogue import DEFAULT_METHOD, METHODS, aimed_at, method_options, option_help
from . import options as o
from .run_folder import CIRCUIT_FILES, RunFolder, alone_in, experiment_settings, file_digest, is_follower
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
    effort: Annotated[float | None, _method(help=option_help("effort"))] = None,
    steps: Annotated[int | None, _method(help=option_help("steps"))] = None,
    tau: Annotated[list[float] | None, _method(help=option_help("tau") + " May be repeated.")] = None,
    order: Annotated[list[str] | None, _method(help=option_help("order") + " May be repeated.")] = None,
    candidates: Annotated[Path | None, _method(help=option_help("candidates") + " Give its file.")] = None,
    start: Annotated[Path | None, _method(help=option_help("start") + " Give its file.")] = None,
    other: Annotated[
        list[str] | None, _method("--set", help="NAME=VALUE for any other option in docs/methods.md.")
    ] = None,
    train_pairs: Annotated[int | None, Option(min=1, help="Discover on at most this many pairs.")] = None,
    extras: o.Extras = None,
    split_by: o.SplitBy = None,
    granularity: o.Granularity = "qkv",
    positions: o.Positions = None,
    force: o.Force = False,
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
    seed = reading.seed or 0
    whole, others = reading.load(task), [each.split(seed=seed) for each in reading.load_unrelated(unrelated)]
    options: dict[str, Any] = {"effort": effort, "steps": steps, "tau": tau, "order": order}
    files = {name: path for name, path in [("candidates", candidates), ("start", start)] if path}
    options |= {name: cp.load_edges(path) for name, path in files.items()}
    options = {name: value for name, value in options.items() if value is not None}
    options |= _set_options(other) | aimed_at(method, edges)
    if others and "unrelated" in method_options(method):
        options["unrelated"] = [train for train, _ in others]
    method_options(method, options)

    with nullcontext() if is_follower() else alone_in(out):
        from ..runner.experiment import Experiment
        from ..tasks.encoding import checked_task
        from ..tasks.held_out import prompt_marks

        loaded = loading.load(model)
        # Every row is checked before any work.
        whole = checked_task(whole, loaded.tokenizer, loaded.module.config, positions)
        train, test = whole.split(seed=seed, by=split_by)
        if faithfulness is not None:
            train, validation = train.split(0.25, seed, split_by)
        options = {"granularity": granularity, "positions": positions, "seed": seed, **options}
        train, held_out = train[:train_pairs], [held for _, held in others]

        def pairs(task: cp.Task) -> str:
            return Experiment(loaded, task).data_digest()

        described: dict[str, Any] = {name: file_digest(path) for name, path in files.items()}
        described |= {"unrelated": [*map(pairs, options["unrelated"])]} if "unrelated" in options else {}
        ranked = experiment_settings(Experiment(loaded, train, positions=positions).provenance())
        ranked |= {"split": train.origin["splits"], "method": method, "options": options | described}
        rest = {"size": (edges, faithfulness), "test pairs": [*map(pairs, [test, *held_out])]}
        run = RunFolder(out, CIRCUIT_FILES, ranked | rest | {"extras": sorted(extras or ())}, force, list(ranked))

        if not run.is_finished:
            empty = cp.Circuit.empty(loaded)
            if faithfulness is not None and cp.evaluate(loaded, validation, empty, memory=memory).faithfulness is None:
                raise InputError(f"The model lacks the behaviour on {whole.name}. Choose a size with --edges instead.")
            if kept := run.kept("ranking.parquet"):
                ranking = cp.Ranking.load(kept)
            else:
                ranking = cp.discover(loaded, train, method, resume=run.work, memory=memory, **options)
            if not is_follower():
                ranking.save(run.work / "ranking.parquet")
            if faithfulness is None:
                circuit = ranking.chosen(edges)
            else:
                circuit = cp.smallest_circuit(loaded, validation, ranking, faithfulness, memory=memory)
                seen = circuit.provenance["task"] | {"prompts": prompt_marks([*train, *validation])}
                circuit = replace(circuit, provenance=circuit.provenance | {"task": seen})
            parts: dict[str, Any] = {"circuit": circuit, "train": train, "extras": extras or (), "unrelated": held_out}
            found = cp.study(loaded, test, ranking, memory=memory, resume=None if is_follower() else run.work, **parts)
            if is_follower():
                return
            circuit.save(run.work / "circuit.json")
            found.save(run.work)
            write_text(run.work / "evaluation.json", json.dumps(found.data["result"], indent=1))
            run.publish()
        if is_follower():
            return
        result, circuit = json.loads((out / "evaluation.json").read_bytes()), cp.Circuit.load(out / "circuit.json")
        verdict = cp.Study.load(out / "study.json").verdict
    if as_json:
        print_json({**result, "passed": verdict.passed, "top_edges": circuit.edges[:10], "out": str(out)})
    else:
        print_result(result, circuit, verdict.headline)
        terminal.print(f"\nSaved in {out}. The report is {out / 'report.html'}", soft_wrap=True)


def _set_options(texts: list[str] | None) -> dict[str, Any]:
    options = {}
    for name, text in o.assignments("--set", texts).items():
        if name in ("resume", "activations"):
            raise InputError(f"{name} cannot be set here: a run resumes from --out, and only audits cache activations.")
        if name in signature(discover).parameters:
            raise InputError(f"{name} has an option of its own. Use --{name.replace('_', '-')}.")
        options[name] = o.json_or_text(text)
    return options
