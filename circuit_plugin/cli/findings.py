"""An audit's findings as people read them in a terminal."""

import json
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..errors import counted
from .feature_summary import one_line
from .summary import out, print_json, print_result

if TYPE_CHECKING:
    from ..audit.audit import Audit
    from ..audit.findings.finding import Finding

FIGURES = {"faithfulness": "Faithfulness", "baseline_faithfulness": "Baseline's circuit", "overlap": "Overlap"}


def print_audit(audit: Audit, findings: list[Finding], failures: list[dict[str, str]], as_json: bool) -> None:
    output = audit.output
    on_features = [
        {"checkpoint": partition.checkpoint.name, "task": partition.task, "step": step, **facts}
        for partition in audit.partitions()
        for step, facts in partition.features.outcomes().items()
        if facts and (step == "feature_circuit" or partition.task == audit.task_names[0])
    ]
    folders = [output / each.checkpoint / each.task / each.method for each in findings]

    def evaluation(folder: Path) -> dict[str, Any]:
        return json.loads((folder / "evaluation.json").read_bytes())

    if as_json:
        results = [evaluation(folder) | each.summary() for folder, each in zip(folders, findings, strict=True)]
        print_json({"results": results, "failures": failures, **({"features": on_features} if on_features else {})})
        return
    if len(findings) == 1:
        from ..graph import Circuit

        print_result(evaluation(folders[0]), Circuit.load(folders[0] / "circuit.json"))
        out.print()
    for outcome in on_features:
        out.print(f"{outcome['checkpoint']}: {one_line(outcome)}", soft_wrap=True)
    _print_findings(findings, failures)
    out.print(
        f"Saved in {output}" + f". The overview is {output / 'index.html'}" * audit.settings.reports, soft_wrap=True
    )


def print_checkpoints(heading: str, findings: list[Finding]) -> None:
    """A line for each finding, under a heading. Nothing if there are none."""
    if findings:
        out.print(heading, style="bold")
    for each in findings:
        out.print(f"  {each.checkpoint}, {each.task}, {each.method}: {each.status}", soft_wrap=True)


def _print_findings(findings: list[Finding], failures: list[dict[str, str]]) -> None:
    """A table for each task and method, then every failed check, warning and partition that was not audited."""
    for (task, method), group in groupby(sorted(findings, key=_series), _series):
        out.print(f"{task}, by {method}", style="bold")
        _print_table(list(group))
        out.print()
    for finding in findings:
        where = f"{finding.checkpoint}, {finding.task}, {finding.method}"
        for word, checks in [("FAILED", finding.failed), ("Warning", finding.warned)]:
            for check in checks:
                out.print(f"{word} {where}: {finding.notes[check]}", soft_wrap=True)
        if finding.role_changes:
            out.print(f"Roles at {where}: {' '.join(finding.role_changes)}", soft_wrap=True)
    for failure in failures:
        out.print("NOT AUDITED {checkpoint}, {task}: {reason}".format(**failure), soft_wrap=True)
    count = sum(len(finding.failed) for finding in findings)
    verdicts = [f"{counted(count, 'check')} failed."] * bool(count)
    verdicts += [f"{counted(len(failures), 'partition')} could not be audited."] * bool(failures)
    out.print(" ".join(verdicts) or "No check failed.", style="bold")


def _print_table(findings: list[Finding]) -> None:
    """Names that do not fit beside the figures get lines of their own: rich would cut them in pieces."""
    rows = [["Checkpoint", "Status", findings[0].metric_name, *FIGURES.values()]]
    for each in findings:
        figures = ["" if (value := getattr(each, name)) is None else f"{value:.2f}" for name in FIGURES]
        rows.append([each.checkpoint, each.status, f"{each.model_metric:.3f}", *figures])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    fits = sum(widths) + 2 * (len(widths) - 1) <= out.width
    styles = ["bold", *("red" if each.failed else "yellow" if each.warned else None for each in findings)]
    for (name, status, *figures), style in zip(rows, styles, strict=True):
        cells = [name.ljust(widths[0]) if fits else f"{name}\n", status.ljust(widths[1])]
        out.print(
            "  ".join([*cells, *map(str.rjust, figures, widths[2:], strict=True)]).rstrip(), style=style, soft_wrap=True
        )


def _series(finding: Finding) -> tuple[str, str]:
    return finding.task, finding.method
