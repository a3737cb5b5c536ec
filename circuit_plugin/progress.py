"""Progress bars on standard error, drawn only on a terminal or in a notebook."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import SupportsInt

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

console = Console(stderr=True, highlight=False)


@contextmanager
def progress(label: str, total: SupportsInt, done: SupportsInt = 0) -> Iterator[Callable[[SupportsInt], None]]:
    """Show a bar with the time left, and yield the function that advances it."""
    columns = TextColumn("{task.description}"), BarColumn(), TaskProgressColumn(), TimeRemainingColumn()
    hidden = not (console.is_terminal or console.is_jupyter)
    with Progress(*columns, console=console, transient=True, disable=hidden) as bar:
        job = bar.add_task(label, total=int(total), completed=int(done))
        yield lambda amount: bar.advance(job, int(amount))
