"""How much a method's result owes to the pairs that it happened to be given."""

from __future__ import annotations

import random
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from ..errors import InputError, whole_number
from ..runner.experiment import check_inputs
from ..tasks.metrics import METRICS, find_metric
from .catalogue import DEFAULT_METHOD
from .discover import discover

if TYPE_CHECKING:
    from ..graph import Circuit, Ranking
    from ..plugin.model import Model
    from ..tasks.task import Task


def resample(
    model: Model, task: Task, method: str = DEFAULT_METHOD, *, repeats: int = 5, seed: int = 0, **options: Any
) -> list[Ranking]:
    """Run `discover` on `repeats` bootstrap samples of the pairs, each with a seed of its own."""
    check_inputs(model, task)
    task, rankings = task.fit(model.tokenizer), []
    for number in range(1, whole_number("repeats", repeats) + 1):
        pairs = random.Random(f"{whole_number('seed', seed, 0)} {number}").choices(task.pairs, k=len(task))
        sample = replace(task, pairs=tuple(pairs), origin={**task.origin, "resample": number})
        rankings.append(discover(model, sample, method, seed=seed + number, **options))
    return rankings


def repeat(model: Model, task: Task, found: Ranking | Circuit, repeats: int, **settings: Any) -> list[Ranking]:
    """`resample`, with the method and the options that made a ranking or a circuit."""
    made, graph = found.provenance, found.graph
    if opaque := [name for name, value in made["options"].items() if "digest" in str(value)]:
        raise InputError(f"The method was given {opaque[0]}=, which is not recorded whole. Call `resample` yourself.")
    if made["metric"] in METRICS:
        settings["metric"] = made["metric"]
    elif made["metric"] != find_metric(task.metric).name:
        raise InputError(f"The method was given the metric {made['metric']}. Make that the training task's metric.")
    settings |= {"ablation": made["ablation"], "granularity": graph.granularity, "positions": graph.positions}
    return resample(
        model,
        task[: made["task"]["pairs"]],
        made["method"],
        repeats=repeats,
        seed=made["seed"],
        **made["options"],
        **settings,
    )
