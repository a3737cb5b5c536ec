"""`logit_lens`: what the model would answer if it stopped after each layer."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Unpack

import numpy as np

from ..graph.display import Tabular, html_table
from ..runner.experiment import Experiment
from ..runner.settings import RunSettings, check_settings
from ..tasks.tokens import show
from .readout import lens

if TYPE_CHECKING:
    import pyarrow as pa

    from ..graph.provenance import Provenance
    from ..picture import Picture
    from ..plugin.model import Model
    from ..tasks.task import Task


@dataclass(frozen=True, repr=False)
class Lens(Tabular):
    """Each list has an entry for `input`, and then for the stream after each layer. The last is the model's own."""

    sites: list[str]
    metric: list[float]
    probability: list[float | None]
    """The mean, of the likeliest of a pair's answers at its first scored position. None without answers."""
    rank: list[float | None]
    """The median, of that answer among all tokens, from 1."""
    top_token: list[str]
    """The commonest of the pairs' likeliest tokens."""
    provenance: Provenance

    def __repr__(self) -> str:
        figures = ", ".join(f"{site} {value:.3g}" for site, value in zip(self.sites, self.metric, strict=True))
        return f"Lens({self.provenance['metric']}: {figures})"

    def to_table(self) -> pa.Table:
        import pyarrow as pa

        columns = {name: getattr(self, name) for name in ("metric", "probability", "rank", "top_token")}
        return pa.table({"site": self.sites, **columns})

    def picture(self) -> Picture:
        from .pictures import lens_curves

        return lens_curves(self.sites, self.provenance["metric"], self.metric, self.probability)

    def _repr_html_(self) -> str:
        count = len(self.sites)
        return self.picture().__html__() + html_table("The logit lens", self.to_table(), count, count)


def logit_lens(model: Model, task: Task, **settings: Unpack[RunSettings]) -> Lens:
    """Read the clean run's residual stream after each layer through the final norm and the unembedding."""
    with Experiment(model, task, **check_settings(settings)) as experiment:
        table, provenance = (
            experiment.run("Reading layers", lens, {}, sums=["table"], gradients=False)["table"],
            experiment.provenance(),
        )
    metric, probability, rank, top = table.swapaxes(0, 1)
    has_answers = all(example["answers"][0] for example in experiment.examples)

    def known(values: np.ndarray) -> list[Any]:
        return values.tolist() if has_answers else [None] * len(values)

    commonest = [Counter(tokens).most_common(1)[0][0] for tokens in top.astype(int).tolist()]
    sites = ["input", *(f"r{layer}" for layer in range(model.graph.n_layers))]
    figures = metric.mean(1).tolist(), known(probability.mean(1)), known(np.median(rank, 1))
    return Lens(sites, *figures, show(model.tokenizer, commonest), provenance)
