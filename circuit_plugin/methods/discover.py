"""`discover`: every method behind one call."""

from __future__ import annotations

import json
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
import xxhash

from ..errors import choose, whole_number
from ..graph import Circuit, Ranking
from ..plugin.experiment import SETTINGS, Experiment
from ..tasks.task import Task
from .acdc import acdc, eap_acdc
from .checkpoint import Checkpoint
from .eap import eap
from .eap_ig import eap_ig
from .edge_pruning import edge_pruning
from .exact import exact
from .hisp import hisp
from .job import Job
from .learned import learned
from .subnetwork_probing import subnetwork_probing

if TYPE_CHECKING:
    from ..files import PathLike
    from ..plugin.model import Model

METHODS: dict[str, Callable[..., Ranking]] = {
    "learned": learned,
    "eap": eap,
    "eap-ig": eap_ig,
    "acdc": acdc,
    "eap-acdc": eap_acdc,
    "edge-pruning": edge_pruning,
    "hisp": hisp,
    "subnetwork-probing": subnetwork_probing,
    "exact": exact,
}


def method_options(method: str) -> dict[str, Any]:
    """A method's own options, with their defaults."""
    return dict(METHODS[choose("method", method, METHODS)].__kwdefaults__ or {})


def discover(
    model: Model,
    task: Task,
    method: str = "learned",
    *,
    seed: int = 0,
    resume: PathLike | None = None,
    **options: Any,
) -> Ranking:
    """Score every edge of the model's graph, on exactly the pairs of `task`.

    Args:
        method: One of `METHODS`. docs/methods.md lists each one's own options.
        seed: Fixes the result of the methods that draw random numbers.
        resume: A folder for the progress of a long run. The same call then goes on where it was killed.

    Options for every method:
        metric, ablation: Override the task's.
        granularity: "qkv" (heads with separate inputs), "head" or "layer".
        positions: "token" or "span", for one score for each position or named span of each edge.
        batch_size: At most this many pairs at once.
        memory: A batch's working memory, in gigabytes.
        activations: A cache to read the ablated and clean runs from.
    """
    own = method_options(method)
    for name in options:
        choose(f"option of {method}", name, [*own, *SETTINGS, "seed", "resume"])
    settings = {name: value for name, value in options.items() if name not in own}
    own.update({name: value for name, value in options.items() if name in own})
    with Experiment(model, task, **settings) as experiment:
        described = json.loads(json.dumps(own, default=_describe))
        provenance = {"method": method, "options": described, "seed": whole_number("seed", seed, 0)}
        provenance |= experiment.provenance()
        key = json.dumps([provenance, repr(experiment.graph), experiment.metric.code()])
        checkpoint = Checkpoint(resume, xxhash.xxh3_128_hexdigest(key.encode()))
        ranking = METHODS[method](Job(experiment, int(seed), checkpoint), **own)
    checkpoint.clear()
    return ranking.with_provenance(provenance)


def _describe(value: object) -> object:
    """An option that JSON cannot hold, by its content."""
    if isinstance(value, Ranking | Circuit):
        edges = value.order if isinstance(value, Ranking) else np.sort(value.indices)
        return {"method": value.provenance.get("method"), "edges": len(value), "digest": xxhash.xxh3_64_hexdigest(edges)}
    if isinstance(value, Task):
        return {"name": value.name, "pairs": len(value), "digest": xxhash.xxh3_64_hexdigest(repr(value.pairs).encode())}
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else repr(value)
