"""Estimate every edge's effect as Δ · gradient, with no per-head forward pass.

Δ is the sender's clean output less its ablated one, and the gradient is the metric's at the receiver's
input, before the norm. Positive means that the edge helps the metric.

Autograd gives gradients g at the q, k and v vectors. With x̂ the normalised residual, s the norm's scale
and W one vector's weights times the norm's gain, the gradient at that vector's own input is

    centre(s g W) - s (g · W x̂) x̂ / d_model

and W x̂ is the q, k or v vector less a constant. So the steps of an integral add up in the small space
of g, and the costly products with W and Δ are taken once.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any, override

import numpy as np
import torch
from torch import Tensor

from .cpu import batched, linear, rows_at_once
from .record import GivenOutputs, Recording, Run, rebuild, record
from .rules import PLAIN

if TYPE_CHECKING:
    from jaxtyping import Bool, Float, Int

    from ..tasks.metrics import Metric
    from .batch import Batch
    from .layer import Layer
    from .network import Network
    from .rules import Rules


class Gradients:
    """The metric's gradients at every receiver, added up over the steps of a path. Each layer keeps its own."""

    def __init__(self, net: Network, batch: Batch, steps: int, rules: Rules) -> None:
        self.net, self.rows, self.rules, self.step = net, batch.n_live, rules, 0

        def by_layer(name: str, *shape: int) -> list[Tensor]:
            return [net.buffer(f"{name} {x.index}", self.rows, *shape, device=x.store) for x in net.layers]

        self.at_qkv = [x.zero_() for x in by_layer("at qkv", net.n_qkv, net.layers[0].qkv_width)]
        """The formula's s g."""
        self.at_mlps = [x.zero_() for x in by_layer("at mlp", net.d_model + net.layers[0].own_width)]
        self.at_logits = net.buffer("at logits", self.rows, net.d_model, device=net.layers[-1].store).zero_()
        self.directions, self.amounts = (
            by_layer("directions", steps, net.d_model),
            by_layer("amounts", steps, net.n_qkv),
        )
        """The formula's second term is each amount times its layer's direction, the centred residual."""

    def add(self, run: Run, value: Tensor) -> None:
        """Add the gradients of `value`, which was computed from `run`."""
        net = self.net
        mlp_inputs = run.inputs[net.n_qkv :: net.n_qkv + 1]
        found = torch.autograd.grad(value, [*run.qkv, *mlp_inputs, run.inputs[-1]])
        with torch.no_grad():
            for total, gradient in zip([*self.at_mlps, self.at_logits], found[len(net.layers) :], strict=True):
                total[: len(gradient)] += gradient[: self.rows]
            for layer in net.layers:
                self._add_at_qkv(layer, run, found[layer.index])
        self.step += 1

    def _add_at_qkv(self, layer: Layer, run: Run, found: Tensor) -> None:
        norm, index = layer.attention.norm_before, layer.index
        centred = norm.centre(layer.summable(run.inputs[layer.first_receiver][: self.rows]))
        scale = norm.scale(centred)
        gradient = layer.summable(found[: self.rows]) * scale[..., None]
        self.at_qkv[index] += gradient.to(layer.store)
        self.directions[index][:, self.step] = centred
        if not norm.is_present or self.rules["hold_norm_scale"]:
            self.amounts[index][:, self.step].zero_()
        else:
            varying = layer.summable(run.qkv[index][: self.rows]) - layer.constant_part()
            self.amounts[index][:, self.step] = torch.linalg.vecdot(gradient, varying) * (scale / -self.net.d_model)


def attribute(
    net: Network,
    batch: Batch,
    stored: list[Tensor] | None,
    metric: Metric,
    path: list[float],
    groups: Int[np.ndarray, "row"],
    n_groups: int,
    rules: Rules = PLAIN,
) -> tuple[Float[Tensor, "group edge"], Bool[Tensor, "pair"]]:
    """Scores summed over the batch for each group of live rows, and whether each pair's were finite.

    Gradients are averaged over `path`: points on the line from the ablated input (0) to the clean one (1).
    Without the senders' `stored` ablated outputs, the corrupted prompts are run here. That list is used up.
    """
    gradients = Gradients(net, batch, len(path), rules)
    vocabulary = batch.vocabulary([metric])
    run_at: dict[float, Run] = {}  # By its point on the path.
    if stored is None:
        # The corrupted run is also the path's start, unless a backward pass over its prefixes costs more.
        shared = 0 in path and batch.n_rows < 2 * batch.n_live and not batch.is_ragged
        with torch.set_grad_enabled(shared):
            run_at[0.0] = Recording(net, batch, rules=rules).record(_leaf) if shared else record(net, batch)
        prefixes, ablated = run_at[0.0].prefixes(batch), [output.detach() for output in run_at[0.0].outputs()]
        if not shared:
            del run_at[0.0]
    else:
        prefixes, ablated = rebuild(net, batch, [output[batch.n_live :] for output in stored], False).qkv, stored
    start = ablated[0][: batch.n_live].to(net.device, net.dtype)

    with torch.set_grad_enabled(1 in path):
        run_at[1.0] = Recording(net, batch, prefixes, rules=rules).record(_leaf)
    with torch.no_grad():
        model_logits = net.logits(run_at[1.0].inputs[-1], vocabulary)
        # Each ablated output is let go as soon as its difference is taken.
        changes = [_difference(net, output, ablated.pop(0), batch.n_live) for output in run_at[1.0].outputs()]
    if 1 not in path:
        del run_at[1.0]

    for point in path:
        with torch.enable_grad():
            if point not in run_at:
                between = _leaf(start + point * changes[0].to(start))
                run_at[point] = Recording(net, batch, prefixes, rules=rules).record(lambda _, x=between: x)  # type: ignore[misc]
            logits = net.logits(run_at[point].inputs[-1], vocabulary, rules)
            values = batch.score(metric, logits, model_logits, vocabulary)
            gradients.add(run_at.pop(point), values.sum() * (metric.sign / len(path)))

    with torch.no_grad():
        scores = _contract(net, gradients, changes, groups, n_groups)
        parts = [*gradients.at_qkv, *gradients.at_mlps, gradients.at_logits, *changes]
        by_row = torch.stack([x.flatten(1).sum(1).to(net.device) for x in parts]).sum(0)
        return scores, torch.isfinite(batch.by_pair(by_row) + values)


def _contract(
    net: Network, gradients: Gradients, changes: list[Tensor], groups: np.ndarray, n_groups: int
) -> Float[Tensor, "group edge"]:
    """`changes` are the senders' differences, as `Run.outputs` lists them."""
    most = net.thrift.rows or rows_at_once(net.device, 4 * net.n_qkv * net.d_model)
    scores = torch.zeros(n_groups, len(net.graph), dtype=net.dtype, device=net.device)
    for number, total in enumerate(scores):
        if len(group := np.flatnonzero(groups == number)):
            # Chunks of about equal size, and an odd one, which `batched` is fastest on.
            size = math.ceil(len(group) / math.ceil(len(group) / most)) | 1
            for rows in np.split(group, range(size, len(group), size)):
                _Contraction(net, gradients, changes, rows, total).run()
    return scores


class _Contraction(GivenOutputs):
    """Adds some rows' Δ · gradient to the edges' scores. Its stream is the number of senders so far.

    The senders' Δ move along with the walk, so that each layer's products are taken on its own device.
    """

    def __init__(
        self, net: Network, gradients: Gradients, changes: list[Tensor], rows: np.ndarray, scores: Tensor
    ) -> None:
        self.net, self.gradients, self.outputs, self.scores = net, gradients, changes, scores
        self.chosen = slice(rows[0], rows[-1] + 1) if rows[-1] - rows[0] < len(rows) else torch.from_numpy(rows)
        # Only factors and each chunk's product are rounded to this type. The sums inside and over products are wide.
        narrow = net.cpu_bfloat16 or (net.layers[0].dtype == torch.bfloat16 and net.device.type != "cpu")
        self.dtype, shape = torch.bfloat16 if narrow else net.dtype, (net.n_senders, len(rows), net.d_model)
        self.deltas = net.buffer("deltas 0", *shape, device=net.device, dtype=self.dtype)

    def run(self) -> None:
        net, gradients, rows = self.net, self.gradients, self.chosen
        self.deltas[0] = self.outputs[0][rows, : net.d_model]
        self.through(net.layers, 1)
        deltas = self.deltas

        def together(values: list[Tensor], axis: int) -> Tensor:
            return torch.stack([x[rows][..., : net.d_model].to(deltas) for x in values], axis)

        # The other receivers are few, so all senders meet them in one product. Only the cells that are edges are used.
        at_others = linear(deltas.flatten(1), together([*gradients.at_mlps, gradients.at_logits], 0).flatten(1)).T
        # In bfloat16 the product would make this copy itself, ten times more slowly.
        by_row = deltas.transpose(0, 1).contiguous() if net.cpu_bfloat16 else deltas.transpose(0, 1)
        along = (together(gradients.directions, 1).flatten(1, 2) @ by_row.mT).unflatten(1, (len(net.layers), -1))
        for layer in net.layers:
            amounts = gradients.amounts[layer.index][rows].to(along.device).flatten(0, 1)
            own = along[:, layer.index, :, : layer.first_sender].to(net.dtype).flatten(0, 1)
            self._add(layer.first_receiver, amounts.T @ own)
            self._add(layer.first_receiver + layer.n_qkv, at_others[layer.index, None])
            if layer.own_width:
                gradient = gradients.at_mlps[layer.index][rows, net.d_model :]
                effect = (gradient * layer.own_part(self.outputs[0])[rows].to(gradient)).sum()
                self.scores[net.graph.first_edges[layer.first_receiver + layer.n_qkv]] += effect.to(net.device)
        self._add(net.n_receivers - 1, at_others[-1:])

    def _add(self, first: int, table: Float[Tensor, "receiver sender"]) -> None:
        """Add to the scores of the receivers from `first` on, which all read the same senders."""
        start, count = int(self.net.graph.first_edges[first]), int(self.net.graph.n_read[first])
        self.scores[start : start + len(table) * count].view(-1, count).add_(table[:, :count].to(self.net.device))

    @override
    def qkv(self, layer: Layer, stream: Any) -> None:
        self.deltas = self.deltas.to(layer.device)
        at_vectors = self.gradients.at_qkv[layer.index][self.chosen].to(self.deltas).transpose(0, 1)
        self._add(
            layer.first_receiver, linear(self.deltas[:stream].flatten(1), layer.at_inputs(at_vectors).flatten(1)).T
        )

    @override
    def heads(self, layer: Layer, qkv: None) -> Tensor:
        return GivenOutputs.heads(self, layer, qkv)[self.chosen].to(self.deltas).transpose(0, 1)

    @override
    def add_heads(self, layer: Layer, stream: int, heads: Tensor) -> int:
        batched(heads, layer.writing(dtype=self.dtype), self.deltas[stream : stream + layer.n_heads])
        return stream + layer.n_heads

    @override
    def mlp(self, layer: Layer, stream: object) -> Tensor:
        return self.outputs[2 + 2 * layer.index][self.chosen]

    @override
    def add_mlp(self, layer: Layer, stream: int, mlp: Tensor) -> int:
        self.deltas[stream] = mlp
        return stream + 1


def _leaf(x: Tensor) -> Tensor:
    return x.detach().requires_grad_(torch.is_grad_enabled())


def _difference(net: Network, new: Tensor, old: Tensor, rows: int) -> Tensor:
    """`new - old` on the first `rows` rows, with zeros for those that were not computed."""
    difference = new.to(net.dtype) - old[: len(new)].to(new.device, net.dtype)
    return difference if len(new) == rows else torch.nn.functional.pad(difference, (0, 0, 0, rows - len(new)))
