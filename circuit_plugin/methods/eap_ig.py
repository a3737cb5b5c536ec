"""Edge attribution with integrated gradients, the inputs variant (Hanna et al., arXiv 2403.17806).

As EAP, but the gradient is averaged over runs whose input moves from the corrupted prompt's embedding
towards the clean one's: at 0, 1/steps, ..., (steps - 1)/steps. One step is the corrupted run alone.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from ..errors import InputError
from ..tasks.metrics import KL
from .attribution import attribution
from .within import attribution_within

if TYPE_CHECKING:
    from ..graph import Ranking
    from .job import Job
    from .options import EapIgOptions


def eap_ig(job: Job, options: EapIgOptions) -> Ranking:
    experiment, steps = job.experiment, options["steps"]
    if options["within"] is not None:
        middles = [(step + 0.5) / steps for step in range(steps)]
        return attribution_within(job, options["within"], middles, options["per_pair"])
    if experiment.ablation != "corrupted":
        instead = "learned" if experiment.metric is KL else "eap or learned"
        raise InputError(
            f"eap-ig follows a path from the corrupted prompt, so it has no meaning under {experiment.ablation} "
            f"ablation. Use {instead}, or ablate to corrupted prompts."
        )
    path = [step / steps for step in range(steps)]
    return attribution(experiment, experiment.metric, path, options["per_pair"])
