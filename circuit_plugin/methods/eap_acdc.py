"""ACDC on the best edges by attribution (after Syed et al., arXiv 2310.10348). All others start ablated."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from ..errors import whole_number
from .acdc import acdc, searches
from .prior import prior

if TYPE_CHECKING:
    from ..graph import Ranking
    from .job import Job


def eap_acdc(
    job: Job,
    *,
    tau: float | Sequence[float] = 0.01,
    objective: str = "kl",
    order: str | Sequence[str] = "paper",
    keep: int = 3000,
) -> Ranking:
    searches(tau, objective, order)
    whole_number("keep", keep)
    return acdc(job, tau=tau, objective=objective, order=order, candidates=prior(job, pairs=32), keep=keep)
