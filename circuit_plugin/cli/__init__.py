"""The `circuits` command. Commands import the library when they run, so that `--help` is quick."""

import logging
import os
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from io import TextIOWrapper
from typing import Any

import typer
from typer.core import TyperGroup

from ..errors import InputError
from ..files import STORAGE_REMEDY, storage_fault
from ..progress import console, printable
from . import features
from .check import check
from .discover import discover
from .evaluate import evaluate
from .exchange import compare, export, report
from .explain import explain
from .graph import graph


@contextmanager
def _printable_usage_errors() -> Iterator[None]:
    """Typer prints these itself, and they repeat what the user typed."""
    try:
        yield
    except Exception as error:
        if hasattr(error, "format_message"):
            message = printable(error.format_message())
            error.format_message = lambda: message
        raise


class _Commands(TyperGroup):
    parse_args = _printable_usage_errors()(TyperGroup.parse_args)
    invoke = _printable_usage_errors()(TyperGroup.invoke)


app = typer.Typer(
    cls=_Commands,
    help="Find, evaluate and audit the circuits behind a language model's behaviour.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for command in (check, discover, evaluate, explain, graph, compare, report, export):
    app.command()(command)
app.add_typer(features.app, name="features")


def run() -> None:
    """Whatever stops a command ends with a message and the exit code 2, since 1 means that a check failed."""
    if isinstance(sys.stdout, TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A terminal's encoding may lack a prompt's characters.
    make_record = logging.getLogRecordFactory()

    def printable_record(*arguments: Any, **options: Any) -> logging.LogRecord:
        record = make_record(*arguments, **options)
        if isinstance(record.msg, str):  # Libraries name the user's folders in their warnings.
            record.getMessage = lambda: printable(logging.LogRecord.getMessage(record))  # type: ignore[method-assign]
        return record

    logging.setLogRecordFactory(printable_record)
    try:
        try:
            app()
        finally:
            sys.stdout.flush()
    except Exception as error:
        with suppress(OSError):
            console.print(_message(error), soft_wrap=True)
        _drop_unwritten_output()
        raise SystemExit(2) from None
    finally:
        logging.setLogRecordFactory(make_record)


def _message(error: Exception) -> str:
    if isinstance(error, InputError):
        return f"Error: {error}"
    if cause := storage_fault(error):
        where = f" ({name})" if (name := getattr(error, "filename", None)) else ""
        return f"Error: Cannot read or write{where}: {cause}. {STORAGE_REMEDY}"
    return "".join(traceback.format_exception(error)).rstrip()


def _drop_unwritten_output() -> None:
    """Python would try to write it again as it exits, and then give an exit code of its own."""
    for stream in (sys.stdout, sys.stderr):
        try:
            stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
