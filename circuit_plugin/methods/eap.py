"""Edge attribution patching (Syed et al., arXiv 2310.10348).

An edge's score is (clean - ablated output of its sender) · (the metric's gradient at its receiver, on the
clean run). Positive means that the edge helps the metric. Where the model saturates, edges can hide.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from ..errors import InputError
from ..tasks.metrics import KL
from .attribution import attribution

if TYPE_CHECKING:
    from ..graph import Ranking
    from ..plugin.experiment import Experiment


def eap(experiment: Experiment, *, per_pair: bool = False) -> Ranking:
    if experiment.metric is KL:
        raise InputError(
            "eap cannot use KL, whose gradient is zero on the clean run. Use eap-ig, or give the task answers."
        )
    return attribution(experiment, experiment.metric, [1.0], per_pair)
