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

import torch
from torch import Tensor

from .cpu import batched, linear, rows_at_once
from .norm import PLAIN
from .record import GivenOutputs, Recording, Run, rebuild, record

if TYPE_CHECKING:
    from jaxtyping import Bool, Float, Int

    from ..tasks.metrics import Metric
    from .batch import Batch
    from .layer import Layer
    from .network import Network
    from .norm import Rules


class Gradients:
    """The metric's gradients at every receiver, added up over the steps of a path."""

    def __init__(self, net: Network, batch: Batch, steps: int, rules: Rules) -> None:
        self.net, self.rows, self.rules, self.step = net, batch.n_live, rules, 0
        n_layers, width = len(net.layers), net.layers[0].qkv_width
        self.at_qkv = net.buffer("at qkv", n_layers, self.rows, net.n_qkv, width).zero_()
        """The formula's s g."""
        self.at_others = net.buffer("at others", n_layers + 1, self.rows, net.d_model).zero_()
        """At each MLP's input, then at that of the logits."""
        self.directions = net.buffer("directions", self.rows, n_layers, steps, net.d_model)
        self.amounts = net.buffer("amounts", self.rows, n_layers, steps, net.n_qkv)
        """The formula's second term is each of these times its layer's direction, the centred residual."""

    def add(self, run: Run, value: Tensor) -> None:
        """Add the gradients of `value`, which was computed from `run`."""
        net = self.net
        mlp_inputs = run.inputs[net.n_qkv :: net.n_qkv + 1]
        found = torch.autograd.grad(value, [*run.qkv, *mlp_inputs, run.inputs[-1]])
        with torch.no_grad():
            for total, gradient in zip(self.at_others, found[len(net.layers) :], strict=True):
                total[: len(gradient)] += gradient[: self.rows]
            for layer in net.layers:
                self._add_at_qkv(layer, run, found[layer.index])
        self.step += 1

    def _add_at_qkv(self, layer: Layer, run: Run, found: Tensor) -> None:
        norm = layer.attention.norm_before
        centred = norm.centre(run.inputs[layer.first_receiver][: self.rows])
        scale = norm.scale(centred)
        gradient = layer.summable(found[: self.rows]) * scale[..., None]
        self.at_qkv[layer.index] += gradient
        self.directions[:, layer.index, self.step] = centred
        if not norm.is_present or self.rules["hold_norm_scale"]:
            self.amounts[:, layer.index, self.step] = 0
        else:
            varying = layer.summable(run.qkv[layer.index][: self.rows]) - layer.constant_part()
            amounts = torch.linalg.vecdot(gradient, varying) * (scale / -self.net.d_model)
            self.amounts[:, layer.index, self.step] = amounts


def attribute(
    net: Network,
    batch: Batch,
    stored: list[Tensor] | None,
    metric: Metric,
    path: list[float],
    groups: Int[Tensor, "row"],
    n_groups: int,
    rules: Rules = PLAIN,
) -> tuple[Float[Tensor, "group sender receiver"], Bool[Tensor, "pair"]]:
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
                between = _leaf(start + point * changes[0])
                run_at[point] = Recording(net, batch, prefixes, rules=rules).record(lambda _, x=between: x)  # type: ignore[misc]
            logits = net.logits(run_at[point].inputs[-1], vocabulary, rules)
            values = batch.score(metric, logits, model_logits, vocabulary)
            gradients.add(run_at.pop(point), values.sum() * (metric.sign / len(path)))

    with torch.no_grad():
        scores = _contract(net, gradients, changes, groups, n_groups)
        by_row = gradients.at_qkv.sum((0, 2, 3)) + gradients.at_others.sum((0, 2)) + sum(x.sum(1) for x in changes)
        return scores, torch.isfinite(batch.by_pair(by_row) + values)


def _contract(
    net: Network, gradients: Gradients, changes: list[Tensor], groups: Tensor, n_groups: int
) -> Float[Tensor, "group sender receiver"]:
    """`changes` are the senders' differences, as `Run.outputs` lists them."""
    most = rows_at_once(net.device, gradients.rows, 4 * net.n_qkv * net.d_model)
    scores = torch.zeros(n_groups, net.n_senders, net.n_receivers, dtype=net.dtype, device=net.device)
    members = groups.argsort(stable=True).split(groups.bincount(minlength=n_groups).tolist())
    for total, group in zip(scores, members, strict=True):
        if len(group):
            # Chunks of about equal size, and an odd one, which `batched` is fastest on.
            size = math.ceil(len(group) / math.ceil(len(group) / most)) | 1
            for rows in group.split(size):
                _Contraction(net, gradients, changes, rows, total).run()
    return scores * torch.as_tensor(net.layout["valid"], device=net.device)


class _Contraction(GivenOutputs):
    """Adds some rows' Δ · gradient to a table of scores. Its stream is the number of senders so far."""

    def __init__(self, net: Network, gradients: Gradients, changes: list[Tensor], rows: Tensor, scores: Tensor) -> None:
        self.net, self.gradients, self.outputs, self.chosen = net, gradients, changes, rows
        self.to_logits = scores[:, -1]
        by_layer = scores[:, :-1].unflatten(1, (len(net.layers), net.n_qkv + 1))
        self.to_qkv, self.to_mlps = by_layer[:, :, :-1], by_layer[:, :, -1]
        # Only factors and each chunk's product are rounded to this type. The sums inside and over products are wide.
        self.dtype = torch.bfloat16 if net.cpu_bfloat16 else net.dtype
        self.deltas = net.buffer("deltas", net.n_senders, len(rows), net.d_model, dtype=self.dtype)

    def run(self) -> None:
        net, gradients, rows, deltas = self.net, self.gradients, self.chosen, self.deltas
        deltas[0] = self.outputs[0][rows]
        self.through(net.layers, 1)

        # The other receivers are few, so all senders meet them in one product. Cells that are no edge are masked later.
        at_others = linear(deltas.flatten(1), gradients.at_others[:, rows].flatten(1).to(self.dtype))
        self.to_mlps += at_others[:, :-1]
        self.to_logits += at_others[:, -1]

        # In bfloat16 the product would make this copy itself, ten times more slowly.
        by_row = deltas.transpose(0, 1).contiguous() if net.cpu_bfloat16 else deltas.transpose(0, 1)
        along = by_row @ gradients.directions[rows].flatten(1, 2).to(self.dtype).mT
        along = along.to(net.dtype).unflatten(-1, (len(net.layers), -1))
        self.to_qkv += torch.einsum("tslk,tlku->slu", along, gradients.amounts[rows])

    @override
    def qkv(self, layer: Layer, stream: Any) -> None:
        at_vectors = self.gradients.at_qkv[layer.index, self.chosen].to(self.dtype).transpose(0, 1)
        at_inputs = layer.at_inputs(at_vectors)
        self.to_qkv[:stream, layer.index] += linear(self.deltas[:stream].flatten(1), at_inputs.flatten(1))

    @override
    def add_heads(self, layer: Layer, stream: int, heads: Tensor) -> int:
        changes = heads[self.chosen].to(self.dtype).transpose(0, 1)
        batched(changes, layer.writing(dtype=self.dtype), self.deltas[stream : stream + layer.n_heads])
        return stream + layer.n_heads

    @override
    def add_mlp(self, layer: Layer, stream: int, mlp: Tensor) -> int:
        self.deltas[stream] = mlp[self.chosen]
        return stream + 1


def _leaf(x: Tensor) -> Tensor:
    return x.detach().requires_grad_(torch.is_grad_enabled())


def _difference(net: Network, new: Tensor, old: Tensor, rows: int) -> Tensor:
    """`new - old` on the first `rows` rows, with zeros for those that were not computed."""
    difference = new.to(net.device, net.dtype) - old[: len(new)].to(net.device, net.dtype)
    return difference if len(new) == rows else torch.nn.functional.pad(difference, (0, 0, 0, rows - len(new)))
