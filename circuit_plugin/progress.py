"""What is written to a terminal, and progress bars, which are drawn only there or in a notebook."""

import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from html import escape
from typing import Any, SupportsInt, override

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn
from rich.text import Text

from .errors import WriteError

SECONDS_BETWEEN_UPDATES = 0.5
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
    if console.is_jupyter:
        with _notebook_bar(label, int(total), int(done)) as advance:
            yield advance
        return
    columns = TextColumn("{task.description}", markup=False), BarColumn(), TaskProgressColumn(), TimeRemainingColumn()
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as bar:
        job = bar.add_task(printable(label), total=int(total), completed=int(done))
        yield lambda amount: bar.advance(job, int(amount))


@contextmanager
def _notebook_bar(label: str, total: int, done: int) -> Iterator[Callable[[SupportsInt], None]]:
    """Plain HTML that is replaced as it goes, since rich's own bars need ipywidgets. Quick work shows none."""
    from IPython.display import HTML, display

    start = shown_at = time.monotonic()
    first, handle = done, None

    def advance(amount: SupportsInt) -> None:
        nonlocal done, handle, shown_at
        done, now = done + int(amount), time.monotonic()
        if now - shown_at >= SECONDS_BETWEEN_UPDATES and done > first:
            left = timedelta(seconds=round((now - start) * max(0, total - done) / (done - first)))
            bar = HTML(f'{escape(label)} <progress value="{done}" max="{total}"></progress> {left} left')
            handle, shown_at = handle or display(bar, display_id=True), now
            handle.update(bar)

    try:
        yield advance
    finally:
        if handle is not None:
            handle.update(HTML(""))
