"""Run a function beside the user's own trace, as one more of nnsight's workers.

This is the only use of nnsight's interleaver that its public interface does not cover. Workers that
wait at the same place are served in the order of the interleaver's list.
"""

from collections.abc import Callable
from typing import Any

from nnsight.intervention.interleaver import Mediator

from ..errors import InputError

_CALL = compile("job()", __file__, "exec")


def current_worker() -> Any:
    try:
        return Mediator.current("a node or receiver")
    except ValueError:
        raise InputError("Nodes, receivers and circuits work only inside `with model.trace(...):`.") from None


def start(job: Callable[[], None], user: Any, first: bool) -> None:
    """At any place that several workers wait for, `job` runs first or else after all that exist now."""
    worker = Mediator(_CALL, {}, {"job": job})
    worker.batch_group = user.batch_group
    workers = user.interleaver.mediators
    workers.insert(0 if first else len(workers), worker)
    worker.start(user.interleaver)
