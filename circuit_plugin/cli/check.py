"""`circuits check`."""

from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated, Any

from typer import Exit, Option

import circuit_plugin as cp

from ..evaluation.check_text import check_facts, sample_facts
from . import options as o
from .summary import out, print_facts, print_json

if TYPE_CHECKING:
    from ..evaluation.check import Check


@o.grouped
def check(
    *,
    model: o.ModelName,
    task: o.TaskName,
    weights: Annotated[bool, Option(help="Load the weights, to measure the behaviour.")] = True,
    granularity: o.Granularity = "qkv",
    positions: o.Positions = None,
    split_by: o.SplitBy = None,
    as_json: o.Json = False,
    reading: o.TaskOptions,
    loading: o.ModelOptions,
) -> None:
    """Before a long run: see the tokens, the unusable rows, the behaviour and the cost.

    Exits with 2 if a run would stop at unusable rows, or at the split.
    """
    pairs = reading.load(task)
    graph: dict[str, Any] = {"granularity": granularity, "positions": positions}
    report = cp.check(
        model, pairs, weights=weights, split_by=split_by, seed=reading.seed or 0, **graph, **vars(loading)
    )
    if as_json:
        print_json(asdict(report))
    else:
        _print_report(report)
    if not report.usable or report.split_problem or (report.unusable and not reading.skip_unusable):
        raise Exit(2)


def _print_report(report: Check) -> None:
    for sample in report.samples:
        print_facts(sample_facts(sample))
        out.print()
    for row, reason in report.unusable:
        out.print(f"Row {row} is unusable: {reason}", soft_wrap=True)
    if report.unusable:
        out.print("Correct these rows, or leave them out with --skip-unusable.\n")
    print_facts(check_facts(report))
