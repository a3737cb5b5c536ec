"""`attribution_graph`, as circuit-tracer defines it (Ameisen et al., "Circuit Tracing", 2025), or over neurons."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from ... import __version__
from ...errors import InputError, whole_number
from ...runner.experiment import check_model
from ...tasks.tokens import show
from . import influence
from .choosing import Active, active_nodes, error_shares, errors, most_influential, refuse_misfit
from .coders import Features, Neurons, output_map
from .edges import Vectors, all_edges
from .frozen import FrozenRun
from .graph import AttributionGraph
from .intervening import Change, Changing, logit_values
from .names import parse
from .prompts import blank_positions, chosen_logits, prompt_ids
from .transcoders import load_transcoders

if TYPE_CHECKING:
    from ...plugin.model import Model
    from .coders import Coder

DEFAULT_NEURONS, DEFAULT_FEATURES, MOST_NODES = 1000, 7500, 30_000
TESTED_TOKENS_AT_ONCE = 1024


def attribution_graph(
    model: Model,
    prompt: Any,
    *,
    transcoders: Any = None,
    logits: Any = None,
    against: str | int | None = None,
    max_nodes: int | None = None,
    tests: int = 10,
    check: bool = True,
) -> AttributionGraph:
    """The graph of one prompt: from its tokens, through neurons or transcoders' features, to the next token's logits.

    Args:
        prompt: Text, a list of messages, or a list of token ids.
        transcoders: A folder or hub name in circuit-tracer's format; or, of sae-lens, a release, a folder or a list.
        logits: Tokens to explain, as text or ids. The default is the likeliest, up to 95% or ten.
        against: With one such token, explain its logit less this one's.
        max_nodes: The most neurons or features. The default is 1,000 or 7,500.
        tests: How many of the top nodes to ablate in the real model, for `predicted`.
        check: Refuse transcoders that plainly belong to another model or hook.
    """
    check_model(model)
    if model.remote:
        raise InputError("A graph is computed from the weights, so it needs a local model. Load it without remote=.")
    most = (DEFAULT_NEURONS if transcoders is None else DEFAULT_FEATURES) if max_nodes is None else max_nodes
    if whole_number("max_nodes", most) > MOST_NODES:
        raise InputError(
            f"max_nodes is {most:,}, and the limit is {MOST_NODES:,}: edges would take {3 * most**2 / 1e9:,.0f} GB."
        )
    ids, identity = prompt_ids(model, prompt, most), model.identity()
    loaded = None if transcoders is None else load_transcoders(transcoders)
    coder, blank = Neurons() if loaded is None else Features(loaded), blank_positions(model, ids)
    with model.engine() as net:
        coder.attach(run := FrozenRun(net, ids))
        chosen = chosen_logits(model, ids, net.logits(run.final[-1:])[0].softmax(0), logits, against)
        weights = run.final.new_tensor([weight for _, weight in chosen.values()])
        readers, values = _logit_readers(run, list(chosen))
        every = active_nodes(coder, run, blank)
        active = sum(len(each.features) for each in every)
        left = errors(coder, run, every) if isinstance(coder, Features) else None
        if isinstance(coder, Features) and left and check:
            refuse_misfit(coder, model.name, run, every, error_shares(coder, run, left, blank), blank)
        kept = every if active <= most else most_influential(coder, run, every, readers, weights, most)
        # Neurons have no error of their own, so theirs is the neurons that were left out.
        left = left or errors(coder, run, kept)
        details = {
            "model": identity,
            "transcoders": loaded and loaded.name,
            "ids": ids,
            "tokens": show(model.tokenizer, ids),
            "blank": blank,
            "logits": {name: label for name, (label, _) in chosen.items()},
            "active": active,
            "error_shares": error_shares(coder, run, left, blank).tolist(),
            "version": __version__,
        }
        graph = _graph(coder, run, kept, left, (readers, values, weights), details)
        tested = _tests(graph, coder, run, whole_number("tests", tests, 0))
    return replace(graph, details=graph.details | {"tests": tested}, model=model, transcoders=loaded)


def _logit_readers(run: FrozenRun, names: list[str]) -> tuple[Tensor, Tensor]:
    """Each logit's gradient at the final residual, and its reading."""
    normed = run.net.last_norm(run.final[-1:].to(run.net.final_like)).to(run.final).repeat(len(names), 1)
    with torch.enable_grad():
        values = logit_values(run.net, normed.requires_grad_(), names).diagonal()
        (gradients,) = torch.autograd.grad(values.sum(), normed)
    return run.last_norm.pull(gradients, slice(-1, None)), values.detach()


def _graph(
    coder: Coder,
    run: FrozenRun,
    kept: list[Active],
    left: list[Tensor],
    logits: tuple[Tensor, ...],
    details: dict[str, Any],
) -> AttributionGraph:
    """Nodes are in the order of their writing: the inputs, each layer's features and errors, and the logits."""
    length, (readers, values, weights) = len(run.ids), logits
    names, with_errors = [f"input@{position}" for position in range(length)], torch.arange(details["blank"], length)
    writes, reads, figures = defaultdict(list), [], [run.final.new_zeros(2, length)]
    writes[0].append((torch.arange(length), torch.arange(length), run.inputs))

    def write(level: int, nodes: Tensor, positions: Tensor, vectors: Tensor) -> None:
        norm, multiplier = output_map(coder, run.layers[level - 1])
        writes[level].append(
            (nodes, positions.cpu(), (norm.push(vectors, positions) if norm else vectors) * multiplier)
        )

    for index, (frozen, own, error) in enumerate(zip(run.layers, kept, left, strict=True)):
        nodes = len(names) + torch.arange(len(own.features))
        names += [
            f"m{index}.{coder.letter}{x}@{at}"
            for x, at in zip(own.features.tolist(), own.positions.tolist(), strict=True)
        ]
        reads.append(
            Vectors(nodes.numpy(), own.positions.cpu().numpy(), coder.readers(frozen, own.positions, own.features))
        )
        for level, decoders in enumerate(coder.decoders(frozen.layer, own.features).to(error).unbind(1), index + 1):
            write(level, nodes, own.positions, decoders * own.activations[:, None])
        write(index + 1, len(names) + torch.arange(len(with_errors)), with_errors, error[with_errors])
        names += [f"m{index}.error@{position}" for position in with_errors.tolist()]
        figures += [torch.stack([own.activations, own.readings]), error.new_zeros(2, len(with_errors))]
    reads.append(Vectors(len(names) + np.arange(len(readers)), np.full(len(readers), length - 1), readers))
    names += details["logits"]
    adjacency = all_edges(run.layers, [_by_position(writes[level]) for level in sorted(writes)], reads, len(names))
    activations, readings = torch.cat([*figures, torch.stack([values, values])], 1).float().cpu().numpy()
    probabilities = np.pad(weights.float().cpu().numpy(), (len(names) - len(weights), 0))
    graph = AttributionGraph(
        names, adjacency, activations, readings, readings - adjacency.sum(axis=1), probabilities, details
    )
    details["replacement"], details["completeness"] = influence.scores(adjacency, probabilities, graph.kinds)
    return graph


def _by_position(parts: list[tuple[Tensor, Tensor, Tensor]]) -> Vectors:
    nodes, positions, vectors = (torch.cat(each) for each in zip(*parts, strict=True))
    order = positions.argsort(stable=True)
    return Vectors(nodes[order].numpy(), positions[order].numpy(), vectors[order])


def _tests(graph: AttributionGraph, coder: Coder, run: FrozenRun, count: int) -> list[dict[str, Any]]:
    """The fall in the first logit when each top feature alone is ablated: by the edges, and with nothing frozen."""
    net, logit, names, found = run.net, next(iter(graph.details["logits"])), graph.strongest(count) if count else [], []
    at_once = max(1, TESTED_TOKENS_AT_ONCE // len(run.ids))
    for start in range(0, len(names), at_once):
        nodes = [parse(name) for name in names[start : start + at_once]]
        changes = [
            Change(x.layer or 0, x.number or 0, slice(x.position, (x.position or 0) + 1), 0.0, 0.0, prompt)
            for prompt, x in enumerate(nodes)
        ]
        final = Changing(net, coder, [run.ids] * len(nodes), changes).run().unflatten(0, (len(nodes), -1))[:, -1]
        found += logit_values(net, net.last_norm(final.to(net.final_like)), [logit])[:, 0].tolist()
    own = float(graph.readings[graph.numbers[logit]])
    return [
        {"node": name, "predicted": float(graph.effects[graph.numbers[name]]), "real": own - value}
        for name, value in zip(names, found, strict=True)
    ]
