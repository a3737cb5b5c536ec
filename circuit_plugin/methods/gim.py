"""Gradient interaction modifications (Edin et al., arXiv 2505.17630).

As EAP, but the backward pass holds each norm's scale constant, differentiates softmax at temperature 2, and shares the
gradient of each product among its factors. So it sees parts that attention would otherwise make up for.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from ..engine.rules import GIM
from .attribution import attribution, methods_for_kl, refuse_kl

if TYPE_CHECKING:
    from ..graph import Ranking
    from .job import Job
    from .options import RuleOptions


def gim(job: Job, options: RuleOptions) -> Ranking:
    refuse_kl("gim", job.experiment.metric, methods_for_kl(job.experiment))
    return attribution(job.experiment, job.experiment.metric, [1.0], options["per_pair"], GIM)
