"""Work in this process. `ndif.client.Client` has the same methods, for a server."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack
from typing import TYPE_CHECKING, Any

from .heap import keeping_freed_memory
from .worker import Worker

if TYPE_CHECKING:
    from ..engine.network import Network
    from .worker import Setup, State, Work


class LocalHost:
    def __init__(self, engine: AbstractContextManager[Network]) -> None:
        self.engine = engine

    def __enter__(self) -> LocalHost:
        with ExitStack() as undo:
            undo.enter_context(keeping_freed_memory())
            self.net = undo.enter_context(self.engine)
            self.undo = undo.pop_all()
        return self

    def __exit__(self, *error: object) -> None:
        self.undo.close()

    def run(
        self, setup: Setup, call: tuple[Work, State], state: State, advance: Callable[[int], None]
    ) -> Iterator[list[Any]]:
        """Carry `state` to the work's end. Whenever it is whole, yield the pieces that came since the last time."""
        work, arguments = call
        for piece in work(Worker(self.net, setup, advance), state, **arguments):
            yield [] if piece is None else [piece]
