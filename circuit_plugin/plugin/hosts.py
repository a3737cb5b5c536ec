"""Work in this process. `remote.client.Client` has the same methods, for a server."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack
from typing import TYPE_CHECKING, Any

from ..engine.bench import Bench
from .heap import keeping_freed_memory

if TYPE_CHECKING:
    from ..engine.bench import State, Work
    from ..engine.network import Network


class Here:
    def __init__(self, engine: AbstractContextManager[Network]) -> None:
        self.engine = engine

    def __enter__(self) -> Here:
        with ExitStack() as undo:
            undo.enter_context(keeping_freed_memory())
            self.net = undo.enter_context(self.engine)
            self.undo = undo.pop_all()
        return self

    def __exit__(self, *error: object) -> None:
        self.undo.close()

    def run(
        self, setup: dict[str, Any], call: tuple[Work, State], state: State, advance: Callable[[int], None]
    ) -> Iterator[list[Any]]:
        """Carry `state` to the work's end. Whenever it is whole, yield the pieces that came since the last time."""
        work, arguments = call
        for piece in work(Bench(self.net, setup, advance), state, **arguments):
            yield [] if piece is None else [piece]
