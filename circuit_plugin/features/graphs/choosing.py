"""A graph's nodes: which are active, which are kept if they are too many, and what each reads and writes."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from ...errors import InputError
from .coders import Features, Neurons, output_map
from .transcoders import INPUT_HOOKS

if TYPE_CHECKING:
    from jaxtyping import Float, Int

    from .coders import Coder
    from .frozen import Frozen, FrozenRun

WORST_ERROR, WORST_IF_MEANT = 0.9, 3.0
"""Transcoders are refused if, over the layers, their squared error is typically this many times the MLP's output's.
The second holds where their config.yaml is for this model, since untrained ones, at 1 to 2.5, serve for tests."""
MOST_ACTIVE = 0.5
RIVAL_MARGIN = 0.5
"""Or if under another hook their error is below this share of what it is under their own, and of the output."""


@dataclass(frozen=True)
class Active:
    """One layer's nodes, by position and then by number."""

    positions: Int[Tensor, "node"]
    features: Int[Tensor, "node"]
    readings: Float[Tensor, "node"]
    activations: Float[Tensor, "node"]

    def only(self, kept: Tensor) -> Active:
        return replace(self, **{name: values[kept] for name, values in vars(self).items()})


def active_nodes(coder: Coder, run: FrozenRun, blank: int) -> list[Active]:
    """Positions before `blank` have none."""
    found = []
    for frozen in run.layers:
        readings, activations = coder.encode(frozen.layer, frozen.mlp_input)
        positions, features = activations[blank:].nonzero().T
        found.append(
            Active(positions + blank, features, *(x[blank:][positions, features] for x in (readings, activations)))
        )
    return found


def errors(coder: Coder, run: FrozenRun, nodes: list[Active]) -> list[Float[Tensor, "pos d_model"]]:
    """For each layer, what its MLP gives less what the coder predicts from these nodes."""
    left = [_output(coder, frozen) - coder.prediction_offset(frozen) for frozen in run.layers]
    for index, (frozen, own) in enumerate(zip(run.layers, nodes, strict=True)):
        features, columns = own.features.unique(return_inverse=True)
        table = own.activations.new_zeros(len(run.ids), len(features)).index_put_(
            (own.positions, columns), own.activations
        )
        for later, decoders in enumerate(coder.decoders(frozen.layer, features).to(table).unbind(1), index):
            left[later] -= table @ decoders
    return left


def _output(coder: Coder, frozen: Frozen) -> Tensor:
    return frozen.own_output if coder.writes_own_output else frozen.added


def error_shares(coder: Coder, run: FrozenRun, left: list[Tensor], blank: int) -> Float[Tensor, "layer"]:
    """Each layer's squared error, over its MLP's squared output."""
    outputs = [_output(coder, frozen)[blank:].square().sum().clamp(min=1e-30) for frozen in run.layers]
    return torch.stack([x[blank:].square().sum() / size for x, size in zip(left, outputs, strict=True)]).cpu()


def refuse_misfit(coder: Features, model: str, run: FrozenRun, nodes: list[Active], shares: Tensor, blank: int) -> None:
    worst = WORST_IF_MEANT if coder.transcoders.are_meant_for(model) else WORST_ERROR
    typical, remedy = float(shares.median()), "Give the model's own transcoders, or pass check=False (--no-check)."
    cells = (len(run.ids) - blank) * sum(coder.width(frozen.layer) for frozen in run.layers)
    active = sum(len(each.features) for each in nodes) / cells
    if not typical <= worst or not 0 < active <= MOST_ACTIVE:
        raise InputError(
            f"{coder.name} does not fit this model: the error is {typical:.2g} times the MLPs' output, with "
            f"{active:.1%} of the features active. {remedy}"
        )
    for hook in [hook for hook in INPUT_HOOKS if hook != coder.transcoders.input_hook] * (typical > RIVAL_MARGIN):
        if _first_layers_error(coder, run.layers[0], blank, hook) < RIVAL_MARGIN * min(1.0, float(shares[0])):
            raise InputError(f"{coder.name} fits the hook {hook} clearly better than its own. {remedy}")


def _first_layers_error(coder: Features, frozen: Frozen, blank: int, hook: str) -> float:
    _, activations = coder.transcoders.layers[0].encode(coder.input(frozen.layer, frozen.mlp_input, hook))
    features, output = activations.any(0).nonzero()[:, 0], _output(coder, frozen)
    written = activations[:, features] @ coder.decoders(frozen.layer, features)[:, 0].to(output)
    error = output - coder.prediction_offset(frozen, hook) - written
    return float(error[blank:].square().sum() / output[blank:].square().sum())


def most_influential(
    coder: Coder, run: FrozenRun, nodes: list[Active], logits: Tensor, weights: Tensor, count: int
) -> list[Active]:
    """The `count` nodes with the largest effect on the logits along all paths, with every node taken for linear.

    `logits` are their readers, and `weights` their probabilities.
    """
    gradients = logits.new_zeros(len(logits), len(run.ids), logits.shape[1])
    gradients[:, -1] = logits
    at_outputs, sizes = list[Tensor](), list[Tensor]()
    for frozen, own in zip(reversed(run.layers), reversed(nodes), strict=True):
        norm, multiplier = output_map(coder, frozen)
        at_outputs.insert(0, (norm.pull(gradients, slice(None)) if norm else gradients) * multiplier)
        features, columns = own.features.unique(return_inverse=True)
        decoders = coder.decoders(frozen.layer, features).to(gradients).unbind(1)
        at_features = sum(
            (x @ decoder.T for x, decoder in zip(at_outputs, decoders, strict=False)), start=gradients.new_zeros(())
        )
        at_nodes = at_features[:, own.positions, columns]
        sizes.insert(0, weights @ (at_nodes * own.activations).abs())
        if isinstance(coder, Neurons):
            table = gradients.new_zeros(*gradients.shape[:2], coder.width(frozen.layer))
            table[:, own.positions, own.features] = at_nodes
            through = coder.pull(frozen, table)
        else:
            readers = coder.readers(frozen, own.positions, own.features)
            through = torch.stack(
                [torch.zeros_like(gradients[0]).index_add_(0, own.positions, x[:, None] * readers) for x in at_nodes]
            )
        # What the nodes pass on is added where the MLP reads: after attention, unless the two are side by side.
        passed = through if frozen.layer.parallel else through + frozen.pull_attention(through)
        gradients = frozen.pull(gradients, logits[:0]) + passed
    kept = torch.zeros(sum(map(len, sizes)), dtype=torch.bool, device=logits.device)
    kept[torch.cat(sizes).topk(count).indices] = True
    return [own.only(some) for own, some in zip(nodes, kept.split(list(map(len, sizes))), strict=True)]
