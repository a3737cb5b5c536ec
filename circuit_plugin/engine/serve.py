"""What a request runs on a server. Only plain data goes back."""

from __future__ import annotations

import hashlib
import time
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ..errors import InputError, NotFiniteError
from .bench import Bench, as_arrays
from .network import Network
from .selfcheck import fault_of

if TYPE_CHECKING:
    from .bench import State, Work

MAX_REPLY_BYTES = 2**26


def greet(model: Any, layout: dict[str, Any], tokens: list[int]) -> dict[str, Any]:
    """The self-check's outcome, and what the client has to know of the model that is served."""
    facts: dict[str, Any] = {}

    def note(net: Network) -> None:
        dtype = str(net.layers[0].dtype).removeprefix("torch.")
        facts.update(gradients=net.gradients, dtype=dtype, weights=fingerprint(net))

    return {"fault": fault_of(Network(model, layout), tokens, note), **facts}


def fingerprint(net: Network) -> str:
    """A digest of one column of each layer's output projection. Hashing a large model would take minutes."""

    def columns() -> list[Tensor]:
        # One product and one sum for each value, so that no kernel rounds it differently.
        unit = torch.eye(1, net.n_heads * net.layers[0].d_head)[None]
        return [layer.out(layer.local(unit)).float().cpu() for layer in net.layers]

    return hashlib.sha256(torch.cat(net.in_trace(columns)).numpy().tobytes()).hexdigest()[:32]


def serve(
    model: Any,
    layout: dict[str, Any],
    weights: str,
    setup: dict[str, Any],
    call: tuple[Work, State],
    state: State,
    seconds: float,
) -> dict[str, Any]:
    """Go on with some work until it ends, `seconds` have passed, or what it has yielded is large."""
    deadline, (work, arguments) = time.monotonic() + seconds, call
    pieces: list[Any] = []
    advances: list[int] = []
    try:
        with Network(model, layout, {}) as net:
            if fingerprint(net) != weights:
                raise InputError("The server's weights have changed since the model was loaded. Load it again.")
            finished, size = True, 0
            for piece in work(Bench(net, setup, advances.append), state, **arguments):
                if piece is not None:
                    pieces.append(piece)
                    size += _bytes(piece)
                if time.monotonic() >= deadline or size >= MAX_REPLY_BYTES:
                    finished = False
                    break
            return {"state": as_arrays(state), "pieces": pieces, "advance": sum(advances), "finished": finished}
    except InputError as error:
        return {"refusal": error.args, "not_finite": isinstance(error, NotFiniteError)}


def _bytes(piece: Any) -> int:
    return sum(map(_bytes, piece)) if isinstance(piece, list | tuple) else getattr(piece, "nbytes", 8)
