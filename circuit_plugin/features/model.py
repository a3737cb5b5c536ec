"""A model with SAEs attached: the object through which all work on features is done."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import xxhash

from ..plugin.budget import token_bytes
from ..plugin.experiment import Experiment, check_model
from .attribution import connect, rank
from .evaluation import evaluate
from .fit import Fit, check_sites, measure_fit, refuse_misfits, rescales
from .reading import activations, describe, logits
from .saes import Sae, load_saes
from .texts import start_token

if TYPE_CHECKING:
    from ..engine.bench import State, Work
    from ..plugin.model import Model
    from ..tasks.task import Task


@dataclass(frozen=True, eq=False, repr=False)
class FeatureModel:
    """Made by `attach_saes`. Its methods are the functions of the same names in this package."""

    model: Model
    saes: dict[str, Sae]
    """By site, in the model's order."""
    fit: dict[str, Fit] = field(default_factory=dict)

    rank, connect, evaluate = rank, connect, evaluate
    describe, activations, logits = describe, activations, logits

    def __repr__(self) -> str:
        lines = [f"  {site:<6} {self.saes[site].size:>7,} features, {fit}" for site, fit in self.fit.items()]
        return "\n".join([f"FeatureModel({self.model.name!r}, {len(self.saes)} sites)", *lines])

    @property
    def digest(self) -> str:
        """Feature numbers mean something only under the SAEs that have this digest."""
        return xxhash.xxh3_64_hexdigest(repr([(site, sae.digest) for site, sae in self.saes.items()]).encode())

    def neurons(self) -> FeatureModel:
        """The same sites with each dimension as a node. Those are the residual stream's, and not an MLP's neurons."""
        return FeatureModel(self.model, {site: Sae({}, {"size": sae.width}) for site, sae in self.saes.items()})

    def only(self, sites: Iterable[str]) -> FeatureModel:
        kept = set(sites)
        return FeatureModel(self.model, {site: sae for site, sae in self.saes.items() if site in kept}, self.fit)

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
        plan: dict[str, Any] | None = None,
        *,
        receive: Callable[[Any], None] | None = None,
        holds_all: bool = False,
        **arguments: Any,
    ) -> State:
        """Run work on features. Its `plan`, for a `FeatureBench`, has the SAEs added.

        Features are dense for one site at a time, unless the work `holds_all` sites' strengths at once.
        """
        saes = {site: (sae.tensors, sae.settings) for site, sae in self.saes.items()}
        whole = {"saes": saes, "bos": start_token(self.model), "ablation": "zero", **(plan or {})}
        sizes = [sae.size for sae in self.saes.values()] or [0]
        dense = 8 * max(sizes) + sum(sizes) * holds_all
        per_token = token_bytes(self.model.graph, experiment.config) + 4 * dense
        return experiment.run(
            label, work, {"plan": whole, **arguments}, receive=receive, per_token=per_token, ablates=False
        )


def attach_saes(
    model: Model,
    source: Any,
    prompts: Any,
    *,
    layers: Iterable[int] | None = None,
    ids: Iterable[str] | None = None,
    check: bool = True,
) -> FeatureModel:
    """Split the model's activations into features and an error term, which leaves its output as it is.

    Args:
        source: A release of sae-lens, a folder of its SAEs, SAE objects, or a list of these. A mapping from sites or
            hook names to any of them says where each goes.
        prompts: A task, or texts, on which to measure how well each SAE fits.
        layers: Take only the SAEs of these layers. Other layers stay intact.
        ids: Take only these SAEs of a release.
        check: Refuse an SAE that plainly belongs to another site or model.
    """
    check_model(model)
    features = FeatureModel(model, load_saes(source, layers, ids, rescales(model)))
    check_sites(features)
    features.fit.update(measure_fit(features, prompts))
    if check:
        refuse_misfits(features.fit)
    return features
