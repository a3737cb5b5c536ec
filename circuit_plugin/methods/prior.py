"""The attribution ranking that searches and mask learning start from."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from ..graph import Ranking
from ..tasks.metrics import KL
from .attribution import attribution, midpoints

if TYPE_CHECKING:
    from .job import Job


def prior(job: Job, pairs: int, steps: int = 4) -> Ranking:
    """|EAP-IG on the metric| + |EAP-IG on KL|, each scaled to sum to 1, at the midpoints of `steps` steps.

    The metric finds what moves the answer, and KL what moves the rest of the distribution. Without a
    corrupted prompt there is no path, and the prior is EAP under the task's ablation.
    """
    experiment = job.experiment.sample(pairs, job.seed)
    path, metrics = midpoints(experiment, steps), [experiment.metric, *[KL] * (experiment.ablation == "corrupted")]
    parts = [np.abs(attribution(experiment, metric, path).scores) for metric in dict.fromkeys(metrics)]
    return Ranking.by_magnitude(experiment.graph, np.mean([part / (part.sum() or 1) for part in parts], axis=0))
