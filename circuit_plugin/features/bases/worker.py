"""What all work on features starts from: the SAEs on the model's device, the goal, and the ablated values."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, TypedDict

import torch
from torch import Tensor

from ...engine.ablation import MEANS
from ...engine.basis import Basis
from ...engine.rules import PLAIN, Rules
from ...engine.site_names import layer_and_kind
from ...engine.sites import ordinary_rows, read_corrupted_sites, read_sites, run_sites, whole_batch

if TYPE_CHECKING:
    from collections.abc import Iterable

    import numpy as np
    from jaxtyping import Float

    from ...engine.basis import BasisSettings
    from ...engine.batch import Batch
    from ...runner.worker import Worker


class ProbeSetup(TypedDict, total=False):
    site: str
    pooling: str
    weight: np.ndarray
    bias: np.ndarray


class FeatureSetup(TypedDict, total=False):
    """What work on features needs beside its experiment's setup. `Attached.run` fills in the first three."""

    saes: dict[str, tuple[dict[str, Tensor], BasisSettings]]
    bos: int | None
    ablation: str
    means: dict[str, tuple[np.ndarray, np.ndarray]]
    """For each site, its mean vectors and mean strengths."""
    rules: Rules
    probe: ProbeSetup
    labels: list[int]
    """The number of each text's own label."""


class FeatureWorker:
    """The goal is the task's metric or, given a `probe`, the log-odds that it gives to each text's own label."""

    def __init__(self, worker: Worker, setup: FeatureSetup) -> None:
        self.worker, self.net, self.setup, self.probe = worker, worker.net, setup, setup.get("probe")
        self.bases = {site: Basis(worker.net, site, *each) for site, each in setup["saes"].items()}
        self.layers = 1 + layer_and_kind(self.probe["site"])[0] if self.probe else len(self.net.layers)
        self.neurons = any(settings.get("neurons") for _, settings in setup["saes"].values())
        self.rules = setup.get("rules", PLAIN)
        self.n_groups = worker.graph.shape[0]

    def batch(self, examples: list[Any]) -> Batch:
        return whole_batch(self.net, examples)

    def ordinary(self, batch: Batch) -> Tensor:
        """The rows that have nodes. A mean leaves every first token alone, BOS or not."""
        return batch.position > 0 if self.setup["ablation"] in MEANS else ordinary_rows(batch, self.setup["bos"])

    def groups(self, batch: Batch) -> Tensor:
        """For each row, the position or span that its nodes belong to."""
        return torch.tensor(batch.spans, device=self.net.device)

    def run(self, batch: Batch, visit: Any, start: tuple[int, Tensor] | None = None) -> Float[Tensor, "row d_model"]:
        return run_sites(self.net, batch, visit, start, self.layers, self.neurons, self.rules)

    def read(self, batch: Batch, sites: Iterable[str] | None = None, corrupted: bool = False) -> dict[str, Tensor]:
        """The untouched model's values at these sites, or at all that have a basis."""
        read = read_corrupted_sites if corrupted else read_sites
        return read(self.net, batch, list(self.bases if sites is None else sites), self.neurons)

    def run_without(self, batch: Batch, nodes: dict[str, Any]) -> Float[Tensor, "row d_model"]:
        """With these features at zero at every position. Error terms stay."""
        ordinary = self.ordinary(batch)[:, None]

        def remove(site: str, x: Tensor) -> Tensor:
            if site not in self.bases:
                return x
            basis = self.bases[site]
            strengths = basis.strengths(x)
            error = x - basis.write(strengths)
            if site in nodes:
                chosen = torch.as_tensor(nodes[site][:, 1], device=x.device)
                strengths = strengths.index_copy(1, chosen, strengths[:, chosen] * ~ordinary)
            return basis.write(strengths) + error

        return self.run(batch, remove)

    def goal(self, batch: Batch, residual: Tensor) -> Float[Tensor, "pair"]:
        if self.probe:
            weight, bias = (torch.as_tensor(x).to(residual) for x in (self.probe["weight"], self.probe["bias"]))
            logits = self.pooled(batch, residual) @ weight.T + bias
            own = torch.tensor([[self.setup["labels"][each["row"]]] for each in batch.examples], device=logits.device)
            return logits.gather(1, own)[:, 0] - logits.scatter(1, own, -torch.inf).logsumexp(1)
        metric = self.worker.metric
        vocabulary = batch.vocabulary([metric])
        logits = self.net.logits(residual[: batch.n_answers], vocabulary, self.rules)
        return batch.score(metric, logits, logits.detach(), vocabulary)

    def pooled(self, batch: Batch, values: Tensor) -> Float[Tensor, "pair width"]:
        """A text's last token, or the mean of its tokens. Neither padding nor a BOS counts."""
        if self.probe and self.probe["pooling"] == "last":
            return batch.by_pair(values[: batch.n_answers])
        counted = self.ordinary(batch)[:, None].to(values)
        return batch.by_pair(values * counted) / batch.by_pair(counted).clamp(min=1)

    def references(self, examples: list[Any]) -> dict[str, Tensor]:
        """The sites' values on the corrupted prompts, if the ablation needs them."""
        if self.setup["ablation"] != "corrupted":
            return {}
        return self.read(self.batch(examples), corrupted=True)

    def ablated(
        self, site: str, batch: Batch, x: Tensor, references: dict[str, Tensor]
    ) -> tuple[Tensor, Tensor | float]:
        """A site's vector and strengths with all its nodes ablated, where its own value is `x`."""
        basis, ablation = self.bases[site], self.setup["ablation"]
        if ablation == "corrupted":
            return references[site], basis.strengths(references[site])
        if ablation == "zero":
            return basis.offset(x), 0.0
        vectors, strengths = (torch.as_tensor(mean, device=x.device) for mean in self.setup["means"][site])
        rows = self.mean_rows(batch)
        return vectors[rows], strengths[rows]

    def mean_rows(self, batch: Batch) -> Tensor:
        return batch.position if self.setup["ablation"] == "position-mean" else self.groups(batch)
