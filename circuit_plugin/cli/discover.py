"""`circuits discover`."""

import json
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from ..errors import InputError, choose, share
from ..files import make_folder, write_text
from ..methods.catalogue import DEFAULT_METHOD, METHODS, aimed_at, method_options
from . import options as o
from .summary import out as terminal
from .summary import print_json, print_result


def _method(*names: str, help: str) -> Any:
    return Option(*names, help=help, rich_help_panel="Method")


def discover(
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
    seed: o.Seed = 0,
    as_json: o.Json = False,
    metric: o.Metric = None,
    ablation: o.Ablation = None,
    column: o.Column = None,
    size: o.Size = None,
    corruption: o.Corruption = None,
    bos: o.Bos = True,
    chat: o.Chat = False,
    exact_answers: o.ExactAnswers = False,
    skip_unusable: o.SkipUnusable = False,
    unrelated: o.Unrelated = None,
    revision: o.Revision = None,
    tokenizer: o.Tokenizer = None,
    device: o.Device = None,
    dtype: o.Dtype = None,
    remote: o.Remote = False,
    memory: o.Memory = None,
) -> None:
    """Split a task, find its circuit on one half and evaluate it on the other. Run it again to resume."""
    given = dict(locals())
    choose("method", method, METHODS)
    for name in extras or ():
        choose("extra", name, ("minimality", "stability", "exact", "mib"))
    if faithfulness is not None:
        share("faithfulness", faithfulness)
    whole, others = o.task_of(given), [each.split(seed=seed) for each in o.unrelated_of(given)]
    options = _method_options(given) | aimed_at(method, edges)
    if others and "unrelated" in method_options(method):
        options["unrelated"] = [train for train, _ in others]
    method_options(method, options)
    make_folder(out)

    import circuit_plugin as cp

    from ..tasks.encoding import usable_task

    loaded = cp.load(model, **o.model_options(given))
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


def _method_options(given: dict[str, Any]) -> dict[str, Any]:
    from ..graph.loading import load_edges

    options = {name: given[name] for name in ("effort", "steps", "tau", "order") if given[name] is not None}
    for name in ("candidates", "start"):
        if path := given[name]:
            options[name] = load_edges(path)
    for name, text in o.assignments("--set", given["other"]).items():
        if name in ("resume", "activations"):
            raise InputError(f"{name} cannot be set here: a run resumes from --out, and only audits cache activations.")
        if name in given:
            raise InputError(f"{name} has an option of its own. Use --{name.replace('_', '-')}.")
        try:
            options[name] = json.loads(text)
        except ValueError:
            options[name] = text
    return options
