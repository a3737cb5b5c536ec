"""`discover`: every method behind one call."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from ..errors import choose, whole_number
from ..plugin.experiment import SETTINGS, Experiment
from .eap import eap
from .eap_ig import eap_ig

if TYPE_CHECKING:
    from ..graph import Ranking
    from ..plugin.model import Model
    from ..tasks.task import Task

METHODS: dict[str, Callable[..., Ranking]] = {"eap": eap, "eap-ig": eap_ig}


def discover(model: Model, task: Task, method: str = "eap-ig", *, seed: int = 0, **options: Any) -> Ranking:
    """Score every edge of the model's graph on exactly the pairs of `task`."""
    run = METHODS[choose("method", method, METHODS)]
    own = dict(run.__kwdefaults__ or {})
    for name in options:
        choose(f"option of {method}", name, [*own, *SETTINGS, "seed"])
    own.update({name: value for name, value in options.items() if name in own})
    settings = {name: value for name, value in options.items() if name not in own}
    with Experiment(model, task, **settings) as experiment:
        ranking = run(experiment, **own)
    return ranking.with_provenance({"method": method, "options": own, "seed": seed, **experiment.provenance()})
