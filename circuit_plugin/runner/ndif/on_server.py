"""What a request runs on a server. Only plain data goes back."""

from __future__ import annotations

import hashlib
import time
from typing import TYPE_CHECKING, Any, TypedDict

import torch
from torch import Tensor

from ...engine.network import Network
from ...engine.selfcheck import fault_of
from ...errors import InputError, NotFiniteError
from ..worker import Worker, as_arrays

if TYPE_CHECKING:
    from ...models.architecture import Layout
    from ..worker import Setup, State, Work

MAX_REPLY_BYTES = 2**26


class Served(TypedDict, total=False):
    """What the client has to know of the model that is served. A model with a `fault` has nothing else."""

    fault: str | None
    gradients: bool
    dtype: str
    weights: str


class Reply(TypedDict, total=False):
    state: State
    pieces: list[Any]
    advance: int
    finished: bool
    refusal: tuple[Any, ...]
    """In place of those, the arguments of an `InputError`."""
    not_finite: bool


def inspect_served(model: Any, layout: Layout, tokens: list[int]) -> Served:
    """Run the self-check."""
    served: Served = {}

    def note(net: Network) -> None:
        dtype = str(net.layers[0].dtype).removeprefix("torch.")
        served.update({"gradients": net.gradients, "dtype": dtype, "weights": fingerprint(net)})

    served["fault"] = fault_of(Network(model, layout), tokens, note)
    return served


def fingerprint(net: Network) -> str:
    """A digest of one column of each layer's output projection. Hashing a large model would take minutes."""

    def columns() -> list[Tensor]:
        # One product and one sum for each value, so that no kernel rounds it differently.
        firsts = [torch.eye(1, net.n_heads * layer.d_head)[None] for layer in net.layers]
        return [layer.out(layer.local(x)).float().cpu() for layer, x in zip(net.layers, firsts, strict=True)]

    return hashlib.sha256(torch.cat(net.in_trace(columns)).numpy().tobytes()).hexdigest()[:32]


def continue_work(
    model: Any,
    layout: Layout,
    weights: str,
    setup: Setup,
    call: tuple[Work, State],
    state: State,
    seconds: float,
) -> Reply:
    """Go on with some work until it ends, `seconds` have passed, or what it has yielded is large."""
    deadline, (work, arguments) = time.monotonic() + seconds, call
    pieces: list[Any] = []
    advances: list[int] = []
    try:
        with Network(model, layout, {}) as net:
            if fingerprint(net) != weights:
                raise InputError("The server's weights have changed since the model was loaded. Load it again.")
            finished, size = True, 0
            for piece in work(Worker(net, setup, advances.append), state, **arguments):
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
