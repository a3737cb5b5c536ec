"""What is written to a terminal, and progress bars, which are drawn only there or in a notebook."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, SupportsInt, override

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn
from rich.text import Text

from .errors import WriteError

# Control characters other than a line break, those that reorder text, and bytes of a file's name that are not UTF-8.
_UNPRINTABLE = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    r"""With escapes such as \x1b for the characters that a terminal would obey."""
    return _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], text)


class Terminal(Console):
    """Every string that is printed, alone or in a table, is made `printable` and is never read as markup."""

    def __init__(self, stderr: bool = False) -> None:
        super().__init__(stderr=stderr, markup=False, emoji=False, highlight=False)

    @override
    def render_str(self, text: str, **options: Any) -> Text:
        return super().render_str(printable(text), **options)

    @override
    def on_broken_pipe(self) -> None:
        raise WriteError("The output was closed before all of it was written.")


console = Terminal(stderr=True)


@contextmanager
def progress(label: str, total: SupportsInt, done: SupportsInt = 0) -> Iterator[Callable[[SupportsInt], None]]:
    """Show a bar with the time left, and yield the function that advances it."""
    columns = TextColumn("{task.description}", markup=False), BarColumn(), TaskProgressColumn(), TimeRemainingColumn()
    hidden = not (console.is_terminal or console.is_jupyter)
    with Progress(*columns, console=console, transient=True, disable=hidden) as bar:
        job = bar.add_task(printable(label), total=int(total), completed=int(done))
        yield lambda amount: bar.advance(job, int(amount))
