"""Relevance patching (Rezaei Jafari et al., arXiv 2508.21258).

As EAP, but the backward pass holds each norm's scale constant, takes an activation function for a constant gain, and
gives each factor of a gated product half. That is far closer to patching for MLPs, whose gradients saturate.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from ..engine.rules import RELP
from .attribution import attribution, methods_for_kl, refuse_kl

if TYPE_CHECKING:
    from ..graph import Ranking
    from .job import Job
    from .options import RuleOptions


def relp(job: Job, options: RuleOptions) -> Ranking:
    refuse_kl("relp", job.experiment.metric, methods_for_kl(job.experiment))
    return attribution(job.experiment, job.experiment.metric, [1.0], options["per_pair"], RELP)
