"""What all work on features starts from: the SAEs on the model's device, the goal, and the ablated values."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from .ablation import MEANS
from .coder import Coder
from .places import place_of
from .sites import ordinary_rows, read_sites, run_sites, whole_batch

if TYPE_CHECKING:
    from jaxtyping import Float

    from .batch import Batch
    from .bench import Bench


class FeatureBench:
    """`plan` comes from `FeatureModel.plan`.

    The goal is the task's metric or, given a `probe`, the log-odds that it gives to each text's own label.
    """

    def __init__(self, bench: Bench, plan: dict[str, Any]) -> None:
        self.bench, self.net, self.plan, self.probe = bench, bench.net, plan, plan.get("probe")
        self.coders = {site: Coder(bench.net, site, *each) for site, each in plan["saes"].items()}
        self.layers = 1 + place_of(self.probe["site"])[0] if self.probe else len(self.net.layers)
        self.n_groups = bench.graph.shape[0]

    def batch(self, examples: list[Any]) -> Batch:
        return whole_batch(self.net, examples)

    def ordinary(self, batch: Batch) -> Tensor:
        """The rows that have nodes. A mean leaves every first token alone, BOS or not."""
        return batch.position > 0 if self.plan["ablation"] in MEANS else ordinary_rows(batch, self.plan["bos"])

    def groups(self, batch: Batch) -> Tensor:
        """For each row, the position or span that its nodes belong to."""
        return torch.tensor(batch.spans, device=self.net.device)

    def run(self, batch: Batch, visit: Any, start: tuple[int, Tensor] | None = None) -> Float[Tensor, "row d_model"]:
        return run_sites(self.net, batch, visit, start, self.layers)

    def run_without(self, batch: Batch, nodes: dict[str, Any]) -> Float[Tensor, "row d_model"]:
        """With these features at zero at every position. Error terms stay."""
        ordinary = self.ordinary(batch)[:, None]

        def remove(site: str, x: Tensor) -> Tensor:
            if site not in self.coders:
                return x
            coder = self.coders[site]
            strengths = coder.strengths(x)
            error = x - coder.write(strengths)
            if site in nodes:
                chosen = torch.as_tensor(nodes[site][:, 1], device=x.device)
                strengths = strengths.index_copy(1, chosen, strengths[:, chosen] * ~ordinary)
            return coder.write(strengths) + error

        return self.run(batch, remove)

    def goal(self, batch: Batch, residual: Tensor) -> Float[Tensor, "pair"]:
        if self.probe:
            weight, bias = (torch.as_tensor(self.probe[name]).to(residual) for name in ("weight", "bias"))
            logits = self.pooled(batch, residual) @ weight.T + bias
            own = torch.tensor([[self.plan["labels"][each["row"]]] for each in batch.examples], device=logits.device)
            return logits.gather(1, own)[:, 0] - logits.scatter(1, own, -torch.inf).logsumexp(1)
        metric = self.bench.metric
        vocabulary = batch.vocabulary([metric])
        logits = self.net.logits(residual[: batch.n_answers], vocabulary)
        return batch.score(metric, logits, logits.detach(), vocabulary)

    def pooled(self, batch: Batch, values: Tensor) -> Float[Tensor, "pair width"]:
        """A text's last token, or the mean of its tokens. Neither padding nor a BOS counts."""
        if self.probe and self.probe["pooling"] == "last":
            return batch.by_pair(values[: batch.n_answers])
        counted = self.ordinary(batch)[:, None].to(values)
        return batch.by_pair(values * counted) / batch.by_pair(counted).clamp(min=1)

    def references(self, examples: list[Any]) -> dict[str, Tensor]:
        """The sites' values on the corrupted prompts, if the ablation needs them."""
        if self.plan["ablation"] != "corrupted":
            return {}
        return read_sites(self.net, whole_batch(self.net, examples, "corrupted"), list(self.coders))

    def ablated(
        self, site: str, batch: Batch, x: Tensor, references: dict[str, Tensor]
    ) -> tuple[Tensor, Tensor | float]:
        """A site's vector and strengths with all its nodes ablated, where its own value is `x`."""
        coder, ablation = self.coders[site], self.plan["ablation"]
        if ablation == "corrupted":
            return references[site], coder.strengths(references[site])
        if ablation == "zero":
            return coder.offset(x), 0.0
        vectors, strengths = (torch.as_tensor(mean, device=x.device) for mean in self.plan["means"][site])
        rows = self.mean_rows(batch)
        return vectors[rows], strengths[rows]

    def mean_rows(self, batch: Batch) -> Tensor:
        return batch.position if self.plan["ablation"] == "position-mean" else self.groups(batch)
