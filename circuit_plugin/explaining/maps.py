"""`patch_map`, `path_patch` and `backups`: which nodes matter, where, by which paths, and what would replace them."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Unpack

import numpy as np

from ..engine.batch import aligned_positions, first_live
from ..errors import InputError, choose, flag
from ..graph.names import input_numbers, node_numbers
from ..methods.attribution import refuse_kl
from ..runner.experiment import Experiment
from ..runner.settings import RunSettings, check_settings
from .effect_map import EffectMap
from .effects import effects_and_sizes, estimated_effects, patched_effects, path_effects

if TYPE_CHECKING:
    from ..graph import Graph
    from ..graph.liveness import Edges
    from ..plugin.model import Model
    from ..tasks.example import Example
    from ..tasks.task import Task

MOST_PATCHES = 20_000
"""Each is up to a forward pass over the pairs."""


def patch_map(
    model: Model,
    task: Task,
    of: str = "heads",
    *,
    positions: str | None = None,
    direction: str = "noise",
    estimate: bool = False,
    **settings: Unpack[RunSettings],
) -> EffectMap:
    """Patch each head, MLP or layer's residual stream alone, and measure the change in the metric.

    Args:
        of: "heads", "mlps" or "residual". The stream is `input` before the first layer, and `r3` after layer 3.
        positions: "token", "span" or "span[-1]", to patch each position alone. The residual stream needs one: its
            default is by span if the task has spans, and otherwise by token.
        direction: "noise" ablates it in the clean run, and gives the fall in the metric. "denoise" puts its clean
            value into the corrupted run, and gives the rise.
        estimate: Take Δ · gradient instead, which costs a few passes in all.
        settings: As for `evaluate`.
    """
    reverse = choose("direction", direction, ("noise", "denoise")) == "denoise"
    if choose("kind of node", of, ("heads", "mlps", "residual")) == "residual" and positions is None:
        positions = "span" if getattr(task, "spans", None) else "token"
    with Experiment(model, task, positions=positions, **check_settings(settings)) as experiment:
        graph, provenance, names = experiment.graph, experiment.provenance(), _targets(experiment.graph)
        wanted = {"heads": ("a",), "mlps": ("m",), "residual": ("r", "input")}[of]
        targets = [number for number, name in enumerate(names) if number and name.startswith(wanted)]
        if reverse:
            experiment = _reversed(experiment)
        if flag("estimate", estimate):
            if not reverse:
                refuse_kl("An estimate", experiment.metric, 'direction="denoise"')
            effects = estimated_effects(experiment, graph.shape[0], reverse)[targets]
        else:
            _refuse_too_many(len(targets) * graph.shape[0], "Use estimate=True, or fewer positions.")
            effects = patched_effects(experiment, targets, graph.shape[0], reverse)
    change = "Rise" if reverse == (experiment.metric.sign > 0) else "Fall"
    title = f"{change} in {provenance['metric']} when {'restored' if reverse else 'ablated'}" + ", estimated" * estimate
    return EffectMap(title, tuple(names[target] for target in targets), graph.spans, effects, provenance)


def path_patch(
    model: Model,
    task: Task,
    senders: Iterable[str] | None,
    receivers: Iterable[str],
    **settings: Unpack[RunSettings],
) -> EffectMap:
    """The fall in the metric when each sender's edges into these receivers are ablated, and `together` all of theirs.

    Args:
        senders: Nodes. None stands for every head that writes before one of the receivers.
        receivers: Such as "a9.h9<q>", "m3" or "logits". A head stands for all its inputs.
        settings: As for `evaluate`.
    """
    with Experiment(model, task, **check_settings(settings)) as experiment:
        graph = experiment.graph
        inputs = input_numbers(graph, receivers)
        before = graph.senders[: graph.n_read[inputs].max()]
        nodes = node_numbers(graph, [name for name in before if name[0] == "a"] if senders is None else senders)
        if late := [graph.senders[node] for node in nodes if node >= len(before)]:
            raise InputError(f"{late[0]} writes after all of these receivers have read. Leave it out.")
        _refuse_too_many(len(nodes), "Name fewer senders.")
        paths = [edges_between(graph, [node], inputs) for node in nodes] + [edges_between(graph, nodes, inputs)]
        *each, together = path_effects(experiment, paths)
        provenance = experiment.provenance()
    title = f"{'Fall' if experiment.metric.sign > 0 else 'Rise'} in {provenance['metric']} when the path is ablated"
    names = tuple(graph.senders[node] for node in nodes)
    return EffectMap(title, names, (), np.array(each)[:, None], provenance, float(together))


def backups(model: Model, task: Task, nodes: Iterable[str], **settings: Unpack[RunSettings]) -> EffectMap:
    """For each other head and MLP, how much larger its estimated effect on a pair is once these nodes are ablated.

    The first are those that take over. Effects count by their size, since a backup often helps on some pairs and hurts
    on others.
    """
    with Experiment(model, task, **check_settings(settings)) as experiment:
        refuse_kl("backups", experiment.metric, None)
        graph, removed = experiment.graph, node_numbers(experiment.graph, nodes)
        gains = effects_and_sizes(experiment, removed)[1] - effects_and_sizes(experiment, [])[1]
        provenance = experiment.provenance()
    others = sorted(set(range(1, len(graph.senders))) - set(removed))
    title = f"Growth of the effect on {provenance['metric']}"
    names = tuple(graph.senders[node] for node in others)
    return EffectMap(title, names, (), gains[others, None], provenance, negatives_matter=False)


def edges_between(graph: Graph, senders: Iterable[int], receivers: Iterable[int]) -> Edges:
    ends = [(0, u, v) for u in senders for v in receivers if u < graph.n_read[v]]
    spans, own, other = np.array(ends, dtype=np.int32).reshape(-1, 3).T
    return spans, own, other


def _targets(graph: Graph) -> list[str]:
    return [*graph.senders, "input", *(f"r{layer}" for layer in range(graph.n_layers))]


def _refuse_too_many(count: int, remedy: str) -> None:
    if count > MOST_PATCHES:
        raise InputError(f"That takes {count:,} patched runs, and the limit is {MOST_PATCHES:,}. {remedy}")


def _reversed(experiment: Experiment) -> Experiment:
    """The experiment in which the corrupted prompts are run, and the clean ones give the other values."""
    if experiment.ablation != "corrupted":
        raise InputError(
            f"denoise starts from the corrupted run, and there is none under {experiment.ablation} ablation."
        )
    other = experiment.subset([])
    other.examples, other.activations = [_turned(example) for example in experiment.examples], None
    return other


def _turned(example: Example) -> Example:
    clean, corrupted, aligned = example["clean"], example["corrupted"] or [], list(aligned_positions(example))
    turned: Example = {**example, "clean": corrupted, "corrupted": clean}
    if "aligned" not in example:
        return turned
    # A corrupted token goes with a clean one that was aligned with it, the same token for choice, or else the next.
    back = np.minimum(np.searchsorted(np.maximum.accumulate(aligned), range(len(corrupted))), len(clean) - 1).tolist()
    for own in sorted(
        range(len(clean)), key=lambda own: (own in example["positions"], clean[own] == corrupted[aligned[own]])
    ):
        back[aligned[own]] = own
    shared = first_live(example, 0)
    back[:shared] = range(shared)
    positions = [aligned[position] for position in example["positions"]]
    if positions != sorted(set(positions)):
        raise InputError(f"In row {example['row']}, two scored tokens are aligned with one. Use direction='noise'.")
    return {**turned, "aligned": back, "positions": positions, "spans": [example["spans"][own] for own in back]}
