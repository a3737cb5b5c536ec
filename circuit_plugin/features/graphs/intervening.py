"""The real model, with some of a graph's features changed.

A change adds (new − present activation) · decoder to the MLP outputs that the feature writes, and the rest follows.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from numbers import Real
from typing import TYPE_CHECKING, Any, NamedTuple, override

import torch
from torch import Tensor

from ...engine.walk import Walk
from ...errors import InputError, whole_number
from ...tasks.tokens import show
from .coders import Features, Neurons, output_map
from .frozen import FrozenRun, in_order
from .names import parse
from .transcoders import load_transcoders

if TYPE_CHECKING:
    from ...engine.layer import Layer
    from ...engine.network import Network
    from .coders import Coder

MOST_GENERATED, TOP_TOKENS = 200, 5


class Change(NamedTuple):
    """The feature becomes `factor` times what it would be, plus `value`."""

    layer: int
    feature: int
    positions: slice
    factor: float
    value: float
    prompt: int = 0


@dataclass(frozen=True, repr=False)
class Outcome:
    before: dict[str, float]
    after: dict[str, float]
    """The probabilities of the likeliest next tokens in either run."""
    readings: dict[str, float]
    """Of each feature and logit of the graph, in the changed run."""
    moved: dict[str, float]
    """How far each has moved, the furthest first."""
    logits: Tensor
    """For the token after the prompt."""
    text: str
    """What was generated."""

    def __repr__(self) -> str:
        tokens = ", ".join(f"{x!r} {self.before[x]:.1%} → {self.after[x]:.1%}" for x in self.before)
        return f"Outcome({tokens}" + f"; then {self.text!r}" * bool(self.text) + ")"


@contextmanager
def engine_for(graph: Any) -> Iterator[tuple[Network, Coder]]:
    if graph.model is None:
        raise InputError("That needs the model. Give it to AttributionGraph.load as model=.")
    if graph.model.identity()["weights"] != graph.details["model"]["weights"]:
        raise InputError(f"The weights of {graph.model.name} have changed since the graph was made. Make it again.")
    with graph.model.engine() as net:
        yield net, Neurons() if graph.transcoders is None else Features(load_transcoders(graph.transcoders))


def intervene(graph: Any, asked: list[tuple[str, float, float]], freeze: str | None, generate: int) -> Outcome:
    """`asked` has a name, a factor and a value for each change."""
    if freeze not in ("attention", "all", None):
        raise InputError(f"freeze is {freeze!r}. Give 'attention', 'all' or None.")
    if whole_number("generate", generate, 0) > MOST_GENERATED or (generate and freeze == "all"):
        raise InputError(f"Generate at most {MOST_GENERATED} tokens, and with freeze='attention' or None.")
    ids, tokenizer = graph.details["ids"], graph.model and graph.model.tokenizer
    with engine_for(graph) as (net, coder):
        changes, run = _changes(graph, net, coder, asked), FrozenRun(net, ids)
        coder.attach(run)
        if freeze == "all":
            streams, final = _frozen_streams(run, coder, changes)
            normed = net.last_norm(run.final.to(net.final_like)).to(final) + run.last_norm.push(
                final - run.final, slice(None)
            )
            readings = _linear_readings(graph, run, coder, streams)
        else:
            walk = Changing(net, coder, [ids], changes, run if freeze else None)
            normed = net.last_norm(walk.run().to(net.final_like))
            readings = _readings(graph, coder, net, walk.mlp_inputs)
        before, after = net.logits(run.final[-1:])[0], net.unembed(normed[-1:])[0]
        logits = list(graph.details["logits"])
        readings |= zip(logits, logit_values(net, normed[-1:], logits)[0].tolist(), strict=True)
        generated = [int(after.argmax())] * bool(generate)
        while len(generated) < generate and generated[-1] != tokenizer.eos_token_id:
            final = Changing(net, coder, [ids + generated], changes, run if freeze else None).run()
            generated.append(int(net.logits(final[-1:]).argmax()))
    tokens = list(dict.fromkeys(torch.cat([x.topk(TOP_TOKENS).indices for x in (before, after)]).tolist()))
    chances = [dict(zip(show(tokenizer, tokens), x.softmax(0)[tokens].tolist(), strict=True)) for x in (before, after)]
    moved = {name: value - float(graph.readings[graph.numbers[name]]) for name, value in readings.items()}
    moved = dict(sorted(moved.items(), key=lambda item: -abs(item[1])))
    return Outcome(chances[0], chances[1], readings, moved, after.cpu(), tokenizer.decode(generated))


def _changes(graph: Any, net: Network, coder: Coder, asked: list[tuple[str, float, float]]) -> list[Change]:
    changes: dict[tuple[int, int], dict[int | None, tuple[float, float]]] = {}
    blank, length = graph.details["blank"], len(graph.tokens)
    for given, factor, value in asked:
        if not all(isinstance(x, Real) and math.isfinite(x) for x in (factor, value)):
            raise InputError(f"The change to {given} is not a number. Give one.")
        for name in [given] if given in graph.numbers else graph.groups.get(given, [given]):
            kind, layer, feature, at = parse(name)
            if kind != "feature" or layer is None or feature is None or f".{coder.letter}" not in name:
                raise InputError(
                    f"{name} cannot be changed. Name one of the {coder.name}, such as {graph.strongest(1)}."
                )
            if layer >= len(net.layers) or feature >= coder.width(net.layers[layer]):
                sizes = f"{len(net.layers)} layers of {coder.width(net.layers[0]):,}"
                raise InputError(f"There is no {name}. There are {sizes}, numbered from 0.")
            if not blank <= (blank if at is None else at) < length:
                raise InputError(f"There is no {name}. Features are at the positions {blank} to {length - 1}.")
            own = changes.setdefault((layer, feature), {})
            if any(how != (factor, value) and (at == x or None in (at, x)) for x, how in own.items()):
                raise InputError(f"{name} is to be changed in two ways. Name it once, also through groups.")
            own[at] = factor, value
    return [
        Change(*where, slice(blank, None) if at is None else slice(at, at + 1), *how)
        for where, own in changes.items()
        for at, how in own.items()
    ]


class Changing(Walk):
    """A run of prompts of one length. With `frozen`, its own prompt's tokens attend as they did there."""

    def __init__(
        self,
        net: Network,
        coder: Coder,
        prompts: list[list[int]],
        changes: list[Change],
        frozen: FrozenRun | None = None,
    ) -> None:
        self.net, self.coder, self.batch, self.changes, self.frozen = (
            net,
            coder,
            in_order(net, prompts),
            changes,
            frozen,
        )
        self.mlp_inputs: list[Tensor] = []
        self.owed: dict[int, Any] = defaultdict(int)
        """What changes add to each layer's MLP."""

    def run(self) -> Tensor:
        """The final residual."""
        net, batch = self.net, self.batch
        return net.trace(batch.clean, lambda: self.through(net.layers, batch.gather(net.take_input(), batch.n_rows)))

    @override
    def qkv(self, layer: Layer, stream: Tensor) -> Tensor:
        self.stream = stream
        return Walk.qkv(self, layer, stream)

    @override
    def attend(self, layer: Layer, qkv: Tensor) -> Tensor:
        heads = Walk.attend(self, layer, qkv)
        if self.frozen is not None:
            own = self.stream[None, : len(self.frozen.ids)].to(self.frozen.final)
            heads[: own.shape[1]] = (
                self.frozen.layers[layer.index].heads(own)[0].unflatten(1, (layer.n_heads, -1)).to(heads)
            )
        return heads

    @override
    def mlp(self, layer: Layer, stream: Tensor) -> Tensor:
        self.mlp_inputs.append(stream)
        for later, change in enumerate(written(self.coder, layer, stream, self.changes, self.batch.size), layer.index):
            self.owed[later] += change.to(self.net.device)
        own, owed = layer.summable(layer.mlp_output(stream)), self.owed[layer.index]
        owed = layer.summable(owed) if torch.is_tensor(owed) else 0
        return (
            layer.added(layer.mlp, own + owed) if self.coder.writes_own_output else layer.added(layer.mlp, own) + owed
        )


def written(coder: Coder, layer: Layer, stream: Tensor, changes: list[Change], prompts: int) -> tuple[Tensor, ...]:
    """What this layer's changes add to its own MLP's output and to later ones, by row."""
    if not (mine := [change for change in changes if change.layer == layer.index]):
        return ()
    features = sorted({change.feature for change in mine})
    present = coder.encode(layer, stream)[1][:, features].unflatten(0, (prompts, -1))
    wanted = present.clone()
    for change in mine:
        cells = change.prompt, change.positions, features.index(change.feature)
        wanted[cells] = change.factor * present[cells] + change.value
    decoders = coder.decoders(layer, torch.tensor(features)).to(stream)
    return torch.einsum("rf,fld->lrd", (wanted - present).flatten(0, 1), decoders).unbind()


def _frozen_streams(run: FrozenRun, coder: Coder, changes: list[Change]) -> tuple[list[Tensor], Tensor]:
    """The change in what each MLP reads, and the final residual."""
    moved, read, owed = (
        torch.zeros_like(run.final)[None],
        [],
        defaultdict[int, Any](lambda: torch.zeros_like(run.final)),
    )
    for index, frozen in enumerate(run.layers):
        for later, change in enumerate(written(coder, frozen.layer, frozen.mlp_input, changes, 1), index):
            owed[later] += change
        (at_mlp, moved), (norm, multiplier) = frozen.push(moved, 0), output_map(coder, frozen)
        moved = moved + (norm.push(owed[index], slice(None)) if norm else owed[index]) * multiplier
        read.append(at_mlp[0])
    return read, run.final + moved[0]


def _by_layer(graph: Any) -> dict[int, tuple[list[str], Tensor, Tensor]]:
    """Each layer's features: their names, positions and numbers."""
    found = defaultdict(list)
    for name in graph.nodes:
        if (node := parse(name)).kind == "feature":
            found[node.layer or 0].append((name, node.position, node.number))
    return {
        layer: ([name for name, *_ in rows], *torch.tensor([rest for _, *rest in rows]).T)  # type: ignore[misc]
        for layer, rows in found.items()
    }


def _readings(graph: Any, coder: Coder, net: Network, streams: list[Tensor]) -> dict[str, float]:
    found: dict[str, float] = {}
    for layer, (names, positions, features) in _by_layer(graph).items():
        found |= zip(
            names, coder.encode(net.layers[layer], streams[layer])[0][positions, features].tolist(), strict=True
        )
    return found


def _linear_readings(graph: Any, run: FrozenRun, coder: Coder, moved: list[Tensor]) -> dict[str, float]:
    found: dict[str, float] = {}
    for layer, (names, positions, features) in _by_layer(graph).items():
        changes = (coder.readers(run.layers[layer], positions, features) * moved[layer][positions]).sum(1).tolist()
        found |= {name: float(graph.readings[graph.numbers[name]]) + x for name, x in zip(names, changes, strict=True)}
    return found


def logit_values(net: Network, normed: Tensor, names: list[str]) -> Tensor:
    """[row, node]: before any soft cap, each token's logit less the mean or, for a difference, less the other's."""
    logits, tokens = net.uncapped(normed, None).to(net.device, net.dtype), [name[6:].split("-") for name in names]
    return torch.stack(
        [logits[:, int(own)] - (logits[:, int(other[0])] if other else logits.mean(1)) for own, *other in tokens], 1
    )
