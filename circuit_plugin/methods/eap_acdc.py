"""ACDC on the best edges by attribution (after Syed et al., arXiv 2310.10348). All others start ablated."""

from __future__ import annotations

from typing import TYPE_CHECKING

from .acdc import acdc
from .prior import prior

if TYPE_CHECKING:
    from ..graph import Ranking
    from .job import Job
    from .options import EapAcdcOptions


PRIOR_PAIRS = 32


def eap_acdc(job: Job, options: EapAcdcOptions) -> Ranking:
    return acdc(job, {**options, "candidates": prior(job, PRIOR_PAIRS)})
