"""The effects of features and error nodes on a goal, and of the edges between them (Marks et al., arXiv 2403.19647).

A node's effect is (its clean value - its ablated value) · the goal's gradient there. Positive helps the goal. With
several steps the gradient is averaged over the line from the site's clean value to its ablated one, a site at a time.

An edge's effect is the part of that which reaches a later node through no other site. Every site is cut from the graph
of the run, so autograd follows just those paths, and none is counted twice.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ...engine.site_names import KINDS, layer_and_kind, residual_after

if TYPE_CHECKING:
    from jaxtyping import Float

    from ..bases.worker import FeatureWorker

    type Nodes = dict[str, Any]
    """For each site, a row of (group, feature) for each of its nodes. The error is the feature after the last."""


class Effects:
    """One batch's clean run, with the goal's gradient at each site."""

    def __init__(self, features: FeatureWorker, examples: list[Any], steps: int) -> None:
        features.worker.need_gradients()
        self.features, self.batch = features, features.batch(examples)
        self.references, self.ordinary = features.references(examples), features.ordinary(self.batch)[:, None]
        values: dict[str, Tensor] = {}

        def keep(site: str, x: Tensor) -> Tensor:
            # A view is a tensor of its own, so its gradient is that of all that follows the site and of nothing else.
            values[site] = (
                x.view_as(x) if x.requires_grad or site not in features.bases else x.detach().requires_grad_()
            )
            return values[site]

        with torch.set_grad_enabled(steps == 1):
            goal = features.goal(self.batch, features.run(self.batch, keep))
            total = goal.sum()
        features.worker.refuse_non_finite(self.batch, goal.isfinite())
        self.values = {site: x.detach() for site, x in values.items()}
        if steps == 1:
            found = torch.autograd.grad(total, [values[site] for site in features.bases])
        else:
            found = tuple(self._integrated(site, steps) for site in features.bases)
        self.gradients = {site: x * self.ordinary for site, x in zip(features.bases, found, strict=True)}

    def changes(self, site: str) -> tuple[Float[Tensor, "row width"], Float[Tensor, "row feature"]]:
        """The site's vector, and its features' strengths, less their ablated values."""
        x = self.values[site]
        vector, strengths = self.features.ablated(site, self.batch, x, self.references)
        return (x - vector) * self.ordinary, (self.features.bases[site].strengths(x) - strengths) * self.ordinary

    def of_nodes(self, site: str, groups: Tensor, count: int) -> Float[Tensor, "group node"]:
        """Each feature's effect and then the error's, added up over the rows of each group."""
        vector, strengths = self.changes(site)
        each = strengths.mul_(self.features.bases[site].read(self.gradients[site]))
        error = (vector * self.gradients[site]).sum(1) - each.sum(1)
        sums = [x.new_zeros(count, x.shape[1]).index_add_(0, groups, x) for x in (each, error[:, None])]
        return torch.cat(sums, 1)

    def of_edges(self, nodes: Nodes) -> Float[Tensor, "node node_or_goal"]:
        """Among these nodes only, in their order, summed over the batch."""
        features, groups = self.features, self.features.groups(self.batch)
        arriving: dict[str, Tensor] = {}
        leaving: dict[str, Tensor] = {}

        def cut(site: str, x: Tensor) -> Tensor:
            if site in features.bases:
                arriving[site], leaving[site] = x, x.detach().requires_grad_()
            return leaving.get(site, x)

        with torch.enable_grad():
            goal = features.goal(self.batch, features.run(self.batch, cut)).sum()
        senders = {site: self._sender(site, torch.as_tensor(rows).to(groups), groups) for site, rows in nodes.items()}

        def column(output: Tensor, cotangent: Tensor) -> Tensor:
            found: Any = [None] * len(senders)
            if output.requires_grad:
                inputs = [leaving[site] for site in senders]
                found = torch.autograd.grad(output, inputs, cotangent, retain_graph=True, allow_unused=True)
            return torch.cat([send(gradient) for send, gradient in zip(senders.values(), found, strict=True)])

        columns = []
        for site, rows in nodes.items():
            basis, x = features.bases[site], self.values[site].clone().requires_grad_()
            with torch.enable_grad():
                strengths = basis.strengths(x)
            at_features = basis.read(self.gradients[site])
            for group, feature in rows.tolist():
                mine = (groups == group)[:, None]
                weights = at_features * mine
                if feature < basis.size:
                    weights = weights * (torch.arange(basis.size, device=mine.device) == feature)
                (pulled,) = torch.autograd.grad(strengths, x, weights, retain_graph=True)
                cotangent = pulled if feature < basis.size else self.gradients[site] * mine - pulled
                columns.append(column(arriving[site], cotangent))
        return torch.stack([*columns, column(goal, torch.ones_like(goal))], 1)

    def _sender(self, site: str, nodes: Tensor, groups: Tensor) -> Any:
        """A function from a gradient at this site to its product with each of these nodes' changes."""
        basis, (vector, strengths) = self.features.bases[site], self.changes(site)
        is_error, features = nodes[:, 1] == basis.size, nodes[:, 1].clamp(max=basis.size - 1)
        error, mine = vector - basis.write(strengths), groups[:, None] == nodes[:, 0]
        strengths, directions = strengths[:, features], basis.directions(features).to(vector)

        def send(gradient: Tensor | None) -> Tensor:
            if gradient is None:
                return vector.new_zeros(len(nodes))
            of_error = (gradient * error).sum(1, keepdim=True)
            return (torch.where(is_error, of_error, gradient @ directions.T * strengths) * mine).sum(0)

        return send

    def _integrated(self, site: str, steps: int) -> Tensor:
        (layer, kind), clean = layer_and_kind(site), self.values[site]
        change = (clean - self.features.ablated(site, self.batch, clean, self.references)[0]) * self.ordinary
        total = torch.zeros_like(clean)
        for step in range(steps):
            point = (clean - step / steps * change).requires_grad_()
            # Only what follows the site is run.
            start = (layer + 1, point) if KINDS[kind] == "r" else (layer, self.values[residual_after(layer - 1)])
            with torch.enable_grad():
                residual = self.features.run(self.batch, lambda name, x, new=point: new if name == site else x, start)
                total += torch.autograd.grad(self.features.goal(self.batch, residual).sum(), point)[0]
        return total / steps
