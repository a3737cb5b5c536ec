"""A model with SAEs attached: the object through which all work on features is done."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from ..engine.mlp_parts import down_projection, input_width
from ..errors import InputError, whole_number
from ..runner.experiment import check_model
from .bases.attached import Attached
from .bases.fit import Fit, check_sites, measure_fit, refuse_absent, refuse_misfits, rescales
from .bases.saes import Sae, load_saes
from .circuits.attribution import connect, rank
from .circuits.evaluation import evaluate
from .circuits.reading import activations, describe, logits

if TYPE_CHECKING:
    from ..plugin.model import Model


@dataclass(frozen=True, eq=False, repr=False)
class FeatureModel(Attached):
    """Made by `attach_saes` or `neurons`. Its methods are the functions of the same names in this package."""

    fit: dict[str, Fit] = field(default_factory=dict)

    rank, connect, evaluate = rank, connect, evaluate
    describe, activations, logits = describe, activations, logits

    def __repr__(self) -> str:
        lines = [f"  {site:<6} {self.saes[site].size:>7,} features, {fit}" for site, fit in self.fit.items()]
        return "\n".join([f"FeatureModel({self.model.name!r}, {len(self.saes)} sites)", *lines])

    def neurons(self) -> FeatureModel:
        """The same sites with each dimension as a node. Those are the residual stream's, and not an MLP's neurons."""
        return FeatureModel(
            self.model, {site: Sae({}, {"size": sae.width}) if sae.tensors else sae for site, sae in self.saes.items()}
        )


def neurons(model: Model, layers: Iterable[int] | None = None) -> FeatureModel:
    """The model with its MLPs' neurons as nodes, such as m3.n120. Other `layers`, and attention, stay intact."""
    check_model(model)
    bases, layers = {}, [layers] if isinstance(layers, int) else layers
    for layer in (
        range(model.graph.n_layers) if layers is None else sorted({whole_number("layer", x, 0) for x in layers})
    ):
        refuse_absent(model, site := f"m{layer}")
        block = model.module.get_submodule(f"{model.layout['blocks']}.{layer}")
        bases[site] = Sae({}, {"size": input_width(down_projection(block, model.architecture.mlp)), "neurons": True})
    if not bases:
        raise InputError("layers is empty. Give some, or leave it out for all.")
    return FeatureModel(model, bases)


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
