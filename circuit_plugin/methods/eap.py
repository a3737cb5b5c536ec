"""Edge attribution patching (Syed et al., arXiv 2310.10348).

An edge's score is (clean - ablated output of its sender) · (the metric's gradient at its receiver, on the
clean run). Positive means that the edge helps the metric. Where the model saturates, edges can hide.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from .attribution import attribution, methods_for_kl, refuse_kl
from .within import attribution_within

if TYPE_CHECKING:
    from ..graph import Ranking
    from .job import Job
    from .options import EapOptions


def eap(job: Job, options: EapOptions) -> Ranking:
    if options["within"] is not None:
        return attribution_within(job, options["within"], [1.0], options["per_pair"])
    refuse_kl("eap", job.experiment.metric, methods_for_kl(job.experiment))
    return attribution(job.experiment, job.experiment.metric, [1.0], options["per_pair"])
