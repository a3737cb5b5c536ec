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
from circuit_plugin.cli.findings import print_audit
from circuit_plugin.cli.options import Json
from circuit_plugin.cli.summary import out, print_json
from circuit_plugin.progress import console

if TYPE_CHECKING:
    from circuit_plugin.audit.partition import Partition

File = Annotated[Path, typer.Argument(help="An audit file, in TOML.")]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Say what would be done, and stop.")]


@app.command()
def audit(file: File, dry_run: DryRun = False, as_json: Json = False) -> None:
    """Audit every checkpoint that is new or has changed, through Dagster and without a server.

    Exits with 1 if a check fails, and with 2 if a checkpoint could not be audited.
    """
    _need_dagster("audit")
    settings = cp.Audit.read(file)
    from circuit_plugin.audit.history import refresh_table
    from circuit_plugin.audit.reports import write_overview
    from circuit_plugin.audit.webhook import alert_failed_checks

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

    failures = []
    for partition, reason in run_audit(settings, partitions):
        where = "{checkpoint}, {task}".format(**_names(partition))
        _say(f"Audited {where}" if reason is None else f"Error in {where}: {reason}")
        if reason is not None:
            failures.append({**_names(partition), "reason": reason})
    history = refresh_table(settings)
    alert_failed_checks(history)
    if settings.settings.reports:
        write_overview(settings, failures)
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
    from circuit_plugin.audit.caches import prune

    out.print(f"{'Would free' if dry_run else 'Freed'} {decimal(prune(settings, keep, dry_run))}.")


@app.command()
def forget(file: File) -> None:
    """Drop the findings on checkpoints that were deleted or overwritten, so that none of them is a baseline."""
    settings = cp.Audit.read(file)
    from circuit_plugin.audit.history import refresh_table

    forgotten = settings.history().forget()
    if forgotten:
        refresh_table(settings)
    out.print(f"Forgot {len(forgotten):,} findings.")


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
