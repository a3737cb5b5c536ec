"""Whether each SAE belongs where it is attached."""

from __future__ import annotations

import random
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from ...engine.site_names import KINDS, layer_and_kind
from ...engine.sites import read_sites
from ...errors import InputError
from ...runner.memory import heads_width
from ...tasks.example import distinct_prompts
from ...tasks.task import Task
from ..texts import load_texts, tokenise
from .worker import FeatureWorker

if TYPE_CHECKING:
    from collections.abc import Iterator

    from ...runner.worker import State, Worker
    from .attached import Attached
    from .worker import FeatureSetup

SAMPLE_TOKENS, RIVAL_TOKENS = 1024, 128
LEAST_EXPLAINED = 0.1
"""Useful SAEs can explain little of a narrow task's variance, so this is loose."""
RIVAL_MARGIN = 0.15
OUTLIER = 5
"""Some tokens, such as the first full stop, can be this many times the median in size, and swamp the variance."""


@dataclass(frozen=True)
class Fit:
    explained_variance: float
    active_features: float
    """For each token, on average."""
    better_site: str | None = None
    """A site nearby whose variance it explains clearly better."""

    def __str__(self) -> str:
        return f"explained variance {self.explained_variance:.2f}, {self.active_features:.1f} active for each token"


def site_width(model: Any, site: str) -> int:
    config = model.module.config
    return heads_width(config) if site.startswith("z") else config.get_text_config().hidden_size


def rescales(model: Any) -> bool:
    """Whether a norm or a multiplier follows attention and the MLP."""
    return any(
        part["norm_after"] or part["multiplier"] != 1 for part in (model.layout["attention"], model.layout["mlp"])
    )


def refuse_absent(model: Any, site: str) -> None:
    if model.layout["gemma4"]:
        raise InputError(f"{model.name} rescales its residual stream, so it has circuits of edges but not of features.")
    if site.startswith(("ao", "mo")) and not rescales(model):
        raise InputError(f"Nothing follows the sublayers of {model.name}, so its {site} is {site.replace('o', '')}.")
    if layer_and_kind(site)[0] >= model.graph.n_layers or (site.startswith("mid") and model.graph.parallel):
        raise InputError(f"{model.name} has no site {site}: it has {model.graph}. Choose its own sites and SAEs.")


def check_sites(features: Attached) -> None:
    model = features.model
    tables = sum(isinstance(part, torch.nn.Embedding) for part in model.module.modules())
    for site, sae in features.saes.items():
        refuse_absent(model, site)
        if sae.width != (width := site_width(model, site)):
            raise InputError(f"The SAE for {site} reads {sae.width} numbers, and {model.name} has {width} there.")
        if sae.hook == "hook_embed" and tables > 1:
            raise InputError(f"{model.name} adds positions to hook_embed. Use an SAE of blocks.0.hook_resid_pre.")


def measure_fit(features: Attached, prompts: Any) -> dict[str, Fit]:
    model = features.model
    if isinstance(prompts, Task):
        every = [list(ids) for ids in distinct_prompts(features.experiment(prompts).examples)]
    else:
        texts = load_texts(prompts)
        every = tokenise(model, random.Random(0).sample(texts, min(len(texts), SAMPLE_TOKENS)), 128)
    shuffled = random.Random(0).sample(every, len(every))
    sample = shuffled[: 1 + int(np.searchsorted(np.cumsum([len(ids) for ids in shuffled]), SAMPLE_TOKENS))]
    rivals = {site: _rivals(model, site) for site in features.saes}
    with features.experiment(sample) as experiment:
        state = features.run(experiment, "Measuring the SAEs", _measure, rivals=rivals)
    fits = {}
    for site, others in rivals.items():
        explained, active, *elsewhere = state[site].tolist()
        best = int(np.argmax(elsewhere))
        fits[site] = Fit(
            explained, active, others[best] if elsewhere[best] > max(0.5, elsewhere[0] + RIVAL_MARGIN) else None
        )
    return fits


def refuse_misfits(fits: dict[str, Fit]) -> None:
    for site, fit in fits.items():
        if fit.better_site or not fit.explained_variance >= LEAST_EXPLAINED:
            where = f"It fits {fit.better_site} clearly better" if fit.better_site else "It seems to be another model's"
            raise InputError(
                f"The SAE at {site} has {fit} on these prompts. {where}. "
                "Attach it where it was trained, or pass check=False (--no-check)."
            )


def _rivals(model: Any, site: str) -> list[str]:
    """The site itself, then those that it is most easily taken for."""
    layer, kind = layer_and_kind(site)
    nearby = [(layer + step, KINDS[kind]) for step in (-1, 1)] + [
        (max(0, layer), each) for each in ("z", "a", "m", "r", *["ao", "mo"] * rescales(model))
    ]
    names = [
        "input" if other == (-1, "r") else f"{other[1]}{other[0]}"
        for other in nearby
        if other == (-1, "r") or 0 <= other[0] < model.graph.n_layers
    ]
    return list(dict.fromkeys([site, *(name for name in names if site_width(model, name) == site_width(model, site))]))


def _measure(worker: Worker, state: State, setup: FeatureSetup, rivals: dict[str, list[str]]) -> Iterator[None]:
    features, sites = FeatureWorker(worker, setup), sorted({name for names in rivals.values() for name in names})

    def read(examples: list[Any]) -> dict[str, torch.Tensor]:
        batch = features.batch(examples)  # A first token has huge activations, BOS or not, which would swamp the rest.
        return {site: x[batch.position > 0] for site, x in read_sites(worker.net, batch, sites).items()}

    parts = [part for _, part in worker.map({}, read)]
    values = {site: _ordinary(torch.cat([part[site] for part in parts])) for site in sites}
    for site, basis in features.bases.items():
        few = slice(None, None, max(1, len(values[site]) // RIVAL_TOKENS))
        figures = []
        for x in (values[site], *(values[name][few] for name in rivals[site])):
            strengths = basis.strengths(x)
            error = x - basis.write(strengths) - basis.offset(x)
            figures.append(float(1 - error.square().sum() / (x - x.mean(0)).square().sum().clamp(min=1e-12)))
            if x is values[site]:
                figures.append(float((strengths != 0).sum() / len(x)))
        state[site] = np.array(figures)
    yield from ()  # It keeps no progress, so it must not be stopped.


def _ordinary(x: torch.Tensor) -> torch.Tensor:
    sizes = x.norm(dim=-1)
    return x[~(sizes > OUTLIER * sizes.median())]
