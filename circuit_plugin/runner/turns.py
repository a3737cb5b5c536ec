"""Threads take turns at a model: nnsight runs one trace at a time, and the engine changes what it holds."""

from __future__ import annotations

from threading import RLock
from typing import Any, override
from weakref import WeakKeyDictionary

from nnsight.intervention.tracer import InterleavingTracer

from ..engine.nnsight_internals import module_of

_locks: WeakKeyDictionary[Any, RLock] = WeakKeyDictionary()
_guard = RLock()


def turn(module: Any) -> RLock:
    """The lock of a Hugging Face model, however many times it was passed to `load`."""
    with _guard:
        return _locks.setdefault(module, RLock())


class TurnTakingTracer(InterleavingTracer):
    @override
    def execute(self, *arguments: Any, **options: Any) -> Any:
        with turn(module_of(self.envoy)):
            return super().execute(*arguments, **options)
