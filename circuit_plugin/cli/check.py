"""`circuits check`."""

from dataclasses import asdict
from datetime import timedelta
from itertools import groupby
from typing import TYPE_CHECKING, Annotated, Any

from rich.filesize import decimal
from typer import Exit, Option

import circuit_plugin as cp

from ..errors import listing
from . import options as o
from .summary import out, print_facts, print_json

if TYPE_CHECKING:
    from ..evaluation.check import Behaviour, Check


@o.grouped
def check(
    *,
    model: o.ModelName,
    task: o.TaskName,
    weights: Annotated[bool, Option(help="Load the weights, to measure the behaviour.")] = True,
    granularity: o.Granularity = "qkv",
    positions: o.Positions = None,
    as_json: o.Json = False,
    reading: o.TaskOptions,
    loading: o.ModelOptions,
) -> None:
    """Before a long run: see the tokens, the unusable rows, the behaviour and the cost.

    Exits with 2 if unusable rows would stop a run.
    """
    pairs = reading.load(task)
    report = cp.check(model, pairs, weights=weights, granularity=granularity, positions=positions, **vars(loading))
    if as_json:
        print_json(asdict(report))
    else:
        _print_report(report)
    if not report.usable or (report.unusable and not reading.skip_unusable):
        raise Exit(2)


def _print_report(report: Check) -> None:
    for sample in report.samples:
        print_facts(_sample_facts(sample))
        out.print()
    for row, reason in report.unusable:
        out.print(f"Row {row} is unusable: {reason}", soft_wrap=True)
    if report.unusable:
        out.print("Correct these rows, or leave them out with --skip-unusable.\n")
    cost = report.cost
    times = [f"{name} {timedelta(seconds=max(1, round(seconds)))}" for name, seconds in cost.seconds.items()]
    facts = {
        "Model": report.model,
        "Task": f"{report.task}: {report.usable:,} usable pairs, {len(report.unusable):,} unusable",
        "Notes": "\n".join(report.notes),
        **({} if report.behaviour is None else _behaviour_facts(report.behaviour, report.ablation)),
        "Graph": f"{cost.nodes:,} nodes, {cost.edges:,} edges",
        "Memory": f"about {decimal(cost.memory_bytes)}, of which the weights are {decimal(cost.weight_bytes)}",
        "Cache": f"{decimal(cost.cache_bytes)}, if activations are stored",
        "Time": f"roughly, on {cost.device}: {', '.join(times)}" if times else "",
    }
    print_facts({name: text for name, text in facts.items() if text})


def _sample_facts(sample: dict[str, Any]) -> dict[str, str]:
    def tokens(texts: list[str]) -> str:
        return "|".join(repr(text)[1:-1] for text in texts)

    facts = {f"Row {sample['row']}": tokens(sample["clean"])}
    if sample["corrupted"]:
        facts["  corrupted"] = tokens(sample["corrupted"])
    for name, key in [("  answer", "answers"), ("  wrong", "wrong_answers")]:
        if any(sample[key]):
            facts[name] = " then ".join(listing(map(repr, texts), 6) for texts in sample[key])
    if sample["spans"]:
        runs = groupby(zip(sample["spans"], sample["clean"], strict=True), key=lambda item: item[0])
        facts["  spans"] = "  ".join(f"{name}: {''.join(text for _, text in run)!r}" for name, run in runs)
    return facts


def _behaviour_facts(found: Behaviour, ablation: str) -> dict[str, str]:
    other = "corrupted" if ablation == "corrupted" else f"all {ablation}-ablated"
    low, high = found.gap_interval
    facts = {found.metric_name: f"clean {found.clean:.3f}   {other} {found.ablated:.3f}   on {found.pairs:,} pairs"}
    facts["Gap"] = f"{found.clean - found.ablated:.3f} (95% interval {low:.3f} to {high:.3f})"
    if found.clean_accuracy is not None:
        facts["Accuracy"] = f"clean {found.clean_accuracy:.1%}   {other} {found.ablated_accuracy:.1%}"
    facts["Behaviour"] = (
        "present" if found.present else "ABSENT: clean is not clearly better, so there is no circuit to find"
    )
    return facts
