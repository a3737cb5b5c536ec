"""A model with a basis at some of its sites, and how work on their features is run."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Self

import xxhash

from ...runner.experiment import Experiment
from ...runner.memory import token_bytes
from ..texts import start_token

if TYPE_CHECKING:
    from ...plugin.model import Model
    from ...runner.worker import State, Work
    from ...tasks.task import Task
    from .saes import Sae
    from .worker import FeatureSetup


@dataclass(frozen=True, eq=False, repr=False)
class Attached:
    model: Model
    saes: dict[str, Sae]
    """By site, in the model's order."""

    @property
    def digest(self) -> str:
        """Feature numbers mean something only under the SAEs that have this digest."""
        return xxhash.xxh3_64_hexdigest(repr([(site, sae.digest) for site, sae in self.saes.items()]).encode())

    def only(self, sites: Iterable[str]) -> Self:
        kept = set(sites)
        return replace(self, saes={site: sae for site, sae in self.saes.items() if site in kept})

    def experiment(self, task: Task | Sequence[list[int]], **settings: Any) -> Experiment:
        """On a task, or on prompts that are already tokens."""
        if isinstance(task, list):
            return Experiment.of_prompts(self.model, task, **settings)
        return Experiment(self.model, task, **settings)  # type: ignore[arg-type]

    def run(
        self,
        experiment: Experiment,
        label: str,
        work: Work,
        setup: FeatureSetup | None = None,
        *,
        receive: Callable[[Any], None] | None = None,
        holds_all: bool = False,
        **arguments: Any,
    ) -> State:
        """Run work on features. Its `setup`, for a `FeatureWorker`, has the SAEs added.

        Features are dense for one site at a time, unless the work `holds_all` sites' strengths at once.
        """
        saes = {site: (sae.tensors, sae.settings) for site, sae in self.saes.items()}
        whole: FeatureSetup = {"saes": saes, "bos": start_token(self.model), "ablation": "zero", **(setup or {})}
        sizes = [sae.size for sae in self.saes.values()] or [0]
        dense = 8 * max(sizes) + sum(sizes) * holds_all
        per_token = token_bytes(self.model.graph, experiment.config) + 4 * dense
        return experiment.run(
            label, work, {"setup": whole, **arguments}, receive=receive, per_token=per_token, ablates=False
        )
