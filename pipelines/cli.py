"""The `circuits` command: circuit_plugin's own, with `audit` added."""

import json
from pathlib import Path
from typing import Annotated

import typer

from circuit_plugin.cli import app, run
from circuit_plugin.cli.options import Json
from circuit_plugin.cli.summary import out, print_json, print_result
from circuit_plugin.progress import console


@app.command()
def audit(file: Annotated[Path, typer.Argument(help="An audit file, in TOML.")], as_json: Json = False) -> None:
    """Run the Dagster pipeline for every checkpoint and task of an audit file, without a server."""
    from circuit_plugin.graph import Circuit

    from .config import Audit

    settings = Audit.read(file)
    from .run import run_audit

    results, failures = [], []
    for partition, reason in run_audit(settings):
        names = {"checkpoint": partition.checkpoint, "task": partition.task}
        if reason is not None:
            failures.append({**names, "reason": reason.removeprefix("circuit_plugin.errors.InputError: ")})
            console.print(
                "Error in {checkpoint}, {task}: {reason}".format(**failures[-1]), markup=False, soft_wrap=True
            )
            continue
        for method in settings.methods:
            folder = partition.folder / method
            results.append({**names, "method": method, **json.loads((folder / "evaluation.json").read_bytes())})
            if not as_json:
                print_result(results[-1], Circuit.load(folder / "circuit.json"), "held-out pairs")
                out.print(f"\nSaved in {folder}\n", soft_wrap=True)
    if as_json:
        print_json({"results": results, "failures": failures})
    if failures:
        raise typer.Exit(2)


def main() -> None:
    run()
