"""Every use of a private part of nnsight. tests/test_internals.py names each, and shows when one has changed."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from nnsight.intervention.interleaver import Mediator
from nnsight.modeling.huggingface import _ID_CACHE

if TYPE_CHECKING:
    from collections.abc import Callable


def module_of(envoy: Any) -> Any:
    """The torch module behind an nnsight model, or behind one of its parts."""
    return envoy._module


def has_edits(model: Any) -> bool:
    return bool(model._edits)


def remote_environment(model: Any) -> dict[str, Any]:
    """What a request asks of the server's copy of the model, such as its kind of attention."""
    return model._remoteable_get_env()


def serialised_request(backend: Any, tracer: Any) -> bytes:
    return backend._serialize(tracer)


def name_without_hub(folder: str) -> None:
    """Let a folder be its own id on a server. nnsight would ask the hub for one."""
    _ID_CACHE[folder] = folder


def current_mediator() -> Any:
    """What runs the block of the trace that the caller is in, or None outside one."""
    try:
        return Mediator.current("a node or receiver")
    except ValueError:
        return None


def run_beside(user: Any, job: Callable[[], None], first: bool) -> None:
    """Run `job` in the same trace as the mediator `user`, as one more.

    Mediators that wait for the same value are served in their list's order: `job` goes first, or else last.
    """
    mediator = Mediator(compile("job()", "<circuit_plugin>", "exec"), {}, {"job": job})
    mediator.batch_group = user.batch_group
    others = user.interleaver.mediators
    others.insert(0 if first else len(others), mediator)
    mediator.start(user.interleaver)
