"""Carry work to a server in requests of bounded time and memory. All progress stays on the client."""

from __future__ import annotations

import logging
import sys
import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import nnsight

from ...errors import InputError, NotFiniteError
from .backend import Backend, RequestError
from .on_server import continue_work
from .server import Server

if TYPE_CHECKING:
    from ...models.architecture import Layout
    from ..worker import Setup, State, Work
    from .on_server import Reply, Served

FIRST_PAUSE, LONGEST_PAUSE = 1.0, 60.0
MOST_HALVINGS = 8
STRETCH = {True: 64, False: 16}
"""The edges that a search tests between chances to stop, with gradients and in the far slower sandbox."""
ON_SERVERS = {"torch", "numpy", "transformers", "nnsight", *sys.stdlib_module_names}

log = logging.getLogger(__name__)


class Client:
    """A model on a server, as a host for experiments. `facts` are what its self-check there gave."""

    def __init__(self, model: Any, server: Server, layout: Layout) -> None:
        self.model, self.server, self.layout = model, server, layout
        self.facts: Served = {}
        self.requests = self.bytes_received = 0
        self._share, self._time_share, self._upload_seconds = 1.0, 1.0, 0.0
        nnsight.register("circuit_plugin")

    def __enter__(self) -> Client:
        return self

    def __exit__(self, *error: object) -> None:
        self._share = self._time_share = 1.0

    @property
    def _seconds(self) -> float:
        """Requests are longer where their state is slow to send, so that most of the time goes on work."""
        slow = self._upload_seconds if self._upload_seconds > 1 else 0
        return max(self.server.seconds, 4 * slow) * self._time_share

    def run(
        self, setup: Setup, call: tuple[Work, State], state: State, advance: Callable[[int], None]
    ) -> Iterator[list[Any]]:
        """As `LocalHost.run`, yielding after each request."""
        for each in (setup, *setup["others"]):
            package = str(getattr(each["metric"].function, "__module__", "")).partition(".")[0]
            if package and package not in ON_SERVERS:
                nnsight.register(package)

        def arguments() -> tuple[Any, ...]:
            limits = {"share": self._share, "stretch": max(1, int(STRETCH[self.facts["gradients"]] * self._time_share))}
            limited = {**setup, **limits, "others": [{**other, **limits} for other in setup["others"]]}
            return self.layout, self.facts["weights"], limited, call, state, self._seconds

        while True:
            reply: Reply = self.ask(continue_work, arguments)
            if "refusal" in reply:
                raise (NotFiniteError if reply["not_finite"] else InputError)(*reply["refusal"])
            state.clear()
            state.update(reply["state"])
            advance(reply["advance"])
            yield reply["pieces"]
            if reply["finished"]:
                return

    def ask(self, function: Callable[..., Any], arguments: Callable[[], tuple[Any, ...]]) -> Any:
        """Call `function(model, *arguments())` on the server. A request changes nothing, so it can be repeated."""
        losses = 0
        while True:
            try:
                return self._request(function, arguments(), self._seconds + self.server.silence * 2**losses)
            except RequestError as error:
                kind, text = error.kind, str(error)
            if kind == "refused":
                raise InputError(text)
            if kind == "lost":
                if losses == self.server.retries:
                    raise InputError(f"{text}, and {losses} more tries failed. Check NDIF_HOST, or try again later.")
                pause, losses = min(LONGEST_PAUSE, FIRST_PAUSE * 2**losses), losses + 1
                log.warning("%s. Trying again in %g s.", text, pause)
                time.sleep(pause)
            elif function is not continue_work:
                raise InputError(f"{text} in the model's self-check, on ten tokens. Tell its operator.")
            elif self._share <= 2**-MOST_HALVINGS:
                raise InputError(f"{text}, even with the smallest batches. Use shorter prompts, or fewer pairs.")
            else:
                self._share /= 2
                self._time_share /= 2 if kind == "time" else 1

    def backend(self, patience: float | None = None) -> Backend:
        return Backend(self.model, self.server, patience or self.server.queue)

    def _request(self, function: Callable[..., Any], arguments: tuple[Any, ...], patience: float) -> Any:
        backend = self.backend(patience)
        self.requests += 1
        reply = _on_server(self.model, backend, function, arguments)
        self.bytes_received, self._upload_seconds = self.bytes_received + backend.received, backend.upload_seconds
        return reply


def _on_server(model: Any, backend: Backend, function: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    with model.session(backend=backend):
        reply = nnsight.save(function(model, *arguments))
    return reply
