"""The `circuits` command: circuit_plugin's own, with those for audits added."""

import atexit
import logging
import os
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.filesize import decimal

import circuit_plugin as cp
from circuit_plugin.cli import app, run
from circuit_plugin.cli.findings import print_audit, print_checkpoints
from circuit_plugin.cli.options import Json
from circuit_plugin.cli.summary import out, print_json
from circuit_plugin.errors import counted
from circuit_plugin.progress import console
from circuit_plugin.runner.heap import claim_process

if TYPE_CHECKING:
    from circuit_plugin.audit.audit import Partition

File = Annotated[Path, typer.Argument(help="An audit file, in TOML.")]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Say what would be done, and stop.")]


@app.command()
def audit(file: File, dry_run: DryRun = False, as_json: Json = False) -> None:
    """Audit every checkpoint that is new or has changed, through Dagster and without a server.

    Exits with 1 if a check fails, and with 2 if a checkpoint could not be audited.
    """
    _need_dagster("audit")
    settings = cp.Audit.read(file)
    from circuit_plugin.audit.failures import not_audited
    from circuit_plugin.audit.findings.history import refresh_table
    from circuit_plugin.audit.findings.webhook import alert_failed_checks
    from circuit_plugin.audit.reports import write_overview

    from .instance import correct_own_instance
    from .run import bytes_to_record, outstanding, run_audit

    partitions = outstanding(settings)
    size = bytes_to_record(partitions)
    _say(f"{len(partitions):,} of {len(settings.partitions()):,} partitions to audit.")
    if size:
        _say(f"Their activations will take {decimal(size)}, until `circuits prune` deletes them.")
    if dry_run:
        listed = [_names(partition) for partition in partitions]
        if as_json:
            print_json({"partitions": listed, "cache_bytes": size})
        for names in () if as_json else listed:
            out.print("{checkpoint}, {task}".format(**names))
        return

    reasons = {}
    for partition, reason in run_audit(settings, partitions):
        where = "{checkpoint}, {task}".format(**_names(partition))
        _say(f"Audited {where}" if reason is None else f"Error in {where}: {reason}")
        if reason is not None:
            reasons[partition.checkpoint.name, partition.task] = reason
    history = refresh_table(settings)
    alert_failed_checks(history)
    # A checkpoint that was written during this audit is the next one's. Any other without a verdict is a failure.
    arrived = history.audit.checkpoints.keys() - settings.checkpoints.keys()
    unjudged = {(x["checkpoint"], x["task"]): x["reason"] for x in not_audited(history)}
    listed = [{"checkpoint": name, "task": task, "reason": why} for (name, task), why in (unjudged | reasons).items()]
    failures = [failure for failure in listed if failure["checkpoint"] not in arrived]
    if settings.settings.reports:
        write_overview(settings, listed)
    correct_own_instance(history)
    findings = [finding for finding in history.findings if finding.state == "current"]
    print_audit(settings, findings, failures, as_json)
    raise typer.Exit(2 if failures else 1 if any(finding.failed for finding in findings) else 0)


@app.command()
def ui(file: File, port: Annotated[int, typer.Option(min=1, max=65535, help="On 127.0.0.1.")] = 3000) -> None:
    """Start the Dagster UI and its daemon, with the audit's sensor and schedule running."""
    _need_dagster("ui")
    settings = cp.Audit.read(file)
    settings.check()
    from .serve import serve_ui

    serve_ui(settings, port)


@app.command()
def worker(file: File, name: Annotated[str | None, typer.Option(help="Shown in each step's log.")] = None) -> None:
    """Start a Celery worker that takes one step of this audit at a time."""
    _need_dagster("worker")
    settings = cp.Audit.read(file)
    from .serve import serve_worker

    serve_worker(settings, name)


@app.command()
def prune(
    file: File,
    keep: Annotated[int, typer.Option(min=0, help="Keep the caches of this many of the last checkpoints.")] = 0,
    dry_run: DryRun = False,
) -> None:
    """Delete an audit's cached activations. Results are never touched."""
    settings = cp.Audit.read(file)
    from circuit_plugin.audit.steps.caches import prune

    out.print(f"{'Would free' if dry_run else 'Freed'} {decimal(prune(settings, keep, dry_run))}.")


@app.command()
def forget(
    file: File,
    dry_run: DryRun = False,
    unknown: Annotated[bool, typer.Option("--unknown", help="Also those that may exist but cannot be found.")] = False,
    undo: Annotated[bool, typer.Option("--undo", help="Bring back what was forgotten last.")] = False,
    yes: Annotated[bool, typer.Option("--yes", help="Do not ask first, even in a terminal.")] = False,
) -> None:
    """Drop the findings on checkpoints that were deleted or overwritten, so that none of them is a baseline."""
    settings = cp.Audit.read(file)
    from circuit_plugin.audit.findings import forgetting

    history = settings.history()
    if undo:
        _, findings = forgetting.last_forgotten(history)
        print_checkpoints("To bring back:", findings)
        if not dry_run:
            forgetting.undo(history)
            _refresh(settings)
        out.print(f"{'Would bring' if dry_run else 'Brought'} back {counted(len(findings), 'finding')}.")
        return

    absent, damaged = forgetting.absent_findings(history), forgetting.damaged_files(history)
    findings = [finding for finding in absent if unknown or finding.state == "gone"]
    spared = [finding for finding in absent if not unknown and finding.state == "unknown"]
    print_checkpoints("Kept, since they may still exist (--unknown forgets them too):", spared)
    print_checkpoints("To forget:", findings)
    for path in damaged:
        out.print(f"To set aside, as it is damaged: {path}", soft_wrap=True)
    if (findings or damaged) and not dry_run:
        if sys.stdin.isatty() and not yes and not typer.confirm("Go on?"):
            return
        forgetting.forget(history, findings, damaged)
        _refresh(settings)
    way_back = " `circuits forget --undo` brings them back." * bool(findings and not dry_run)
    out.print(f"{'Would forget' if dry_run else 'Forgot'} {counted(len(findings), 'finding')}.{way_back}")


def _refresh(settings: cp.Audit) -> None:
    """Bring all that shows the history up to date."""
    from circuit_plugin.audit.findings.history import refresh_table
    from circuit_plugin.audit.reports import write_overview

    history = refresh_table(settings)
    if settings.settings.reports:
        write_overview(settings)
    if find_spec("dagster") is not None:
        from .instance import correct_own_instance

        correct_own_instance(history)


def _need_dagster(command: str) -> None:
    if find_spec("dagster") is None:
        raise cp.InputError(
            f"`circuits {command}` needs Dagster, which has no release for Python 3.15. "
            "Install circuit-plugin on Python 3.14, or use cp.Audit from a script."
        )


def _names(partition: Partition) -> dict[str, str]:
    return {"checkpoint": partition.checkpoint.name, "task": partition.task}


def _say(text: str) -> None:
    console.print(text, markup=False, emoji=False, soft_wrap=True)


def main() -> None:
    run()


def script() -> None:
    """`main`, as a process of its own. Freeing torch's and transformers' objects would delay its exit by seconds."""
    claim_process()
    codes: list[int] = []
    atexit.register(_exit_at_once, codes)  # Before any library registers its own, so that it runs after theirs.
    try:
        main()
    except SystemExit as ended:
        codes += [ended.code] if isinstance(ended.code, int) else []
        raise


def _exit_at_once(codes: list[int]) -> None:
    for code in codes:
        logging.shutdown()
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(code)
