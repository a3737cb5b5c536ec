"""The sizes that mask learning measures its losses against, from a few pairs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from ..errors import InputError
from ..evaluation.evaluate import measure
from ..graph import Circuit
from ..runner.experiment import task_list

if TYPE_CHECKING:
    from ..evaluation.result import Result
    from ..runner.experiment import Experiment
    from ..tasks.task import Task
    from .job import Job

PAIRS = 32
UNRELATED_WEIGHT = 0.25
"""Recovering all of an unrelated task costs this share of the empty circuit's KL."""


def empty_circuit(experiment: Experiment, seed: int) -> Result:
    return measure(experiment.sample(PAIRS, seed), [Circuit.empty(experiment.graph)])[0]


def unrelated_tasks(job: Job, tasks: Sequence[Task] | None) -> tuple[list[Experiment], list[float]]:
    """An experiment for each task, and its penalty for `EdgeMasks`."""
    others, penalties = [job.experiment.sibling(task) for task in task_list(tasks)], []
    weight = UNRELATED_WEIGHT * empty_circuit(job.experiment, job.seed).empty_kl if others else 0.0
    for other in others:
        found = empty_circuit(other, job.seed)
        if found.faithfulness is None:
            raise InputError(f"The model lacks the behaviour of {other.task.name}. Leave that task out.")
        penalties.append(weight / (found.model_metric - found.empty_metric) ** 2)
    return others, penalties
