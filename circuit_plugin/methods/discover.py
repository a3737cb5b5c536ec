"""`discover`: every method behind one call."""

from __future__ import annotations

import json
from typing import TYPE_CHECKING, Any, Unpack

import numpy as np
import xxhash

from ..errors import InputError, whole_number
from ..graph import Circuit, Ranking
from ..runner.experiment import Experiment
from ..runner.settings import Settings
from ..runner.worker import NO_GRADIENTS
from ..tasks.task import Task
from .catalogue import DEFAULT_METHOD, METHODS, find_method, method_options
from .job import Job
from .options import AnyOptions

if TYPE_CHECKING:
    from ..graph.provenance import Provenance
    from ..plugin.model import Model


class DiscoverOptions(Settings, AnyOptions):
    pass


def discover(
    model: Model,
    task: Task,
    method: str = DEFAULT_METHOD,
    *,
    seed: int = 0,
    **options: Unpack[DiscoverOptions],
) -> Ranking:
    """Score every edge of the model's graph, on exactly the pairs of `task`.

    Args:
        method: docs/methods.md lists the methods, with each one's own options.
        seed: Fixes the result of the methods that draw random numbers.

    Options for every method:
        metric, ablation: Override the task's.
        granularity: "qkv" (heads with separate inputs), "head" or "layer".
        positions: "token", "span" or "span[-1]", for one score for each position or named span of each edge.
        batch_size: At most this many pairs at once.
        memory: A batch's working memory, in gigabytes.
        activations: A cache to read the ablated and clean runs from.
        resume: A folder for the progress of a long run. The same call then goes on where it was killed.
    """
    own = method_options(method, options)
    settings: dict[str, Any] = {name: value for name, value in options.items() if name not in own}
    with Experiment(model, task, **settings) as experiment:
        described = json.loads(json.dumps(own, default=_describe))
        provenance: Provenance = {"method": method, "options": described, "seed": whole_number("seed", seed, 0)}
        provenance |= experiment.provenance()
        if not model.gradients and METHODS[method].needs_gradients:
            raise InputError(f"{method} needs gradients. {NO_GRADIENTS}")
        ranking = find_method(method)(Job(experiment, int(seed)), own)
    return ranking.with_provenance(provenance)


def _describe(value: object) -> object:
    """An option that JSON cannot hold, by its content."""
    if isinstance(value, Ranking | Circuit):
        edges = value.order if isinstance(value, Ranking) else np.sort(value.indices)
        return {
            "method": value.provenance.get("method"),
            "edges": len(value),
            "digest": xxhash.xxh3_64_hexdigest(edges.tobytes()),
        }
    if isinstance(value, Task):
        return {"name": value.name, "pairs": len(value), "digest": xxhash.xxh3_64_hexdigest(repr(value.pairs).encode())}
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else repr(value)
