"""The `circuits` command. Commands import the library when they run, so that `--help` is quick."""

import typer

from ..errors import InputError
from ..progress import console
from . import features
from .check import check
from .discover import discover
from .evaluate import evaluate
from .exchange import compare, export, report

app = typer.Typer(
    help="Find, evaluate and audit the circuits behind a language model's behaviour.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for command in (check, discover, evaluate, compare, report, export):
    app.command()(command)
app.add_typer(features.app, name="features")


def run() -> None:
    """Bad input ends with its message and the exit code 2."""
    try:
        app()
    except InputError as error:
        console.print(f"Error: {error}", markup=False, emoji=False, soft_wrap=True)
        raise SystemExit(2) from None
