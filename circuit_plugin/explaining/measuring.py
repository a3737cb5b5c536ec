"""All that is measured of each node, as the plain data that an `Explanation` holds."""

from __future__ import annotations

import random
from collections import Counter
from typing import TYPE_CHECKING, Any

import numpy as np

from ..evaluation.result import has_behaviour
from ..graph.storage import header
from ..runner.experiment import Experiment
from ..tasks.metrics import KL
from ..tasks.tokens import show
from .effects import edge_flows, effects_and_sizes, patched_effects, path_effects
from .groups import grouped
from .looks import HABITS, read_attention
from .maps import edges_between
from .places import LAST, with_places
from .readout import direct_effects, written_tokens
from .roles import RULES, played_here, roles_of
from .sentences import sentences

if TYPE_CHECKING:
    from ..graph import Circuit

    type Nodes = list[dict[str, Any]]
    """One for each sender. docs/formats.md lists the keys."""

SEQUENCES, REPEATED_TOKENS = 8, 24
MOST_READ, MOST_STEERERS, MOST_BACKUPS = 96, 12, 8
"""The nodes whose tokens are read, the heads whose steering is patched, and the backups that are named."""
NOTABLE = 0.02
"""Of the gap. A node outside the circuit is looked at closely from this effect on, and a backup is named."""
SMALLEST_SHARE = 0.05
"""Of a node's attention or effect, for a place to be listed."""
MOST_SAMPLE_TOKENS = 8192


def measure_nodes(
    whole: Experiment, circuit: Circuit, pairs: int, most_patched: int, present: bool | None = None
) -> dict[str, Any]:
    """Direct effects are of all the experiment's pairs, and the rest of a sample. It must have the finest graph.

    `present` is whether the model has the behaviour, if more pairs than these have shown that.
    """
    graph, (ends, _) = whole.graph, circuit.graph.expand(circuit.indices)
    longest = max(len(example["clean"]) for example in whole.examples)
    sample = whole.sample(min(pairs, max(2, MOST_SAMPLE_TOKENS // longest)), 0)
    placed, places = with_places(sample)
    state = whole.run("Reading direct effects", direct_effects, {}, sums=["totals", "ends"], gradients=False)
    gap = whole.metric.sign * float(np.subtract(*state["ends"]).mean())
    present = has_behaviour(whole.metric.name, *state["ends"]) if present is None else present and gap > 0
    edges = np.unique(graph.numbers(0, ends[1], ends[2]))
    members = {*ends[1].tolist(), *graph.computing[1][np.isin(graph.computing[0], ends[2])].tolist()}

    flows, by_place = edge_flows(placed, len(places))
    # KL has no gradient on the clean run, so only the path from the ablated one estimates anything.
    estimates, sizes = (by_place.sum(1), None) if sample.metric is KL else effects_and_sizes(sample, [])
    nodes: Nodes = [
        {
            "in_circuit": number in members,
            "direct_effect": float(direct) / len(whole.examples),
            "total_effect": float(estimates[number]),
            "is_patched": False,
            "scores": {},
        }
        for number, direct in enumerate(state["totals"])
    ]
    strongest = sorted(range(len(nodes)), key=lambda x: -max(abs(nodes[x][f"{y}_effect"]) for y in ("direct", "total")))
    notable = [x for x in strongest if x in members or (present and abs(nodes[x]["direct_effect"]) >= NOTABLE * gap)]
    if patched := [x for x in notable if x in members][:most_patched]:
        for number, effect in zip(patched, patched_effects(sample, patched)[:, 0].tolist(), strict=True):
            nodes[number] |= {"total_effect": effect, "is_patched": True}
    looked_at = _add_attention(nodes, placed, places, by_place)
    if notable:
        _add_tokens(nodes, sample, notable[:MOST_READ], looked_at)
    if present:
        for node in nodes:
            node["scores"]["direct share"] = node["direct_effect"] / gap
        _add_steering(nodes, sample, flows, gap, MOST_STEERERS if most_patched else 0)
    for node in nodes:
        node["roles"] = roles_of(node["scores"])

    named = dict(zip(graph.senders, nodes, strict=True))
    groups, links = grouped(graph, named, edges, flows[edges], gap) if present else ([], [])
    data = {
        **header("explanation", graph, whole.provenance()),
        "gap": gap,
        "has_behaviour": present,
        "sample_pairs": len(sample.examples),
        "nodes": named,
        "groups": groups,
        "links": links,
        "backups": None if sizes is None else _backups(sample, groups, sizes, gap),
    }
    return data | {"sentences": sentences(data)}


def _add_attention(nodes: Nodes, placed: Experiment, places: tuple[str, ...], by_place: np.ndarray) -> np.ndarray:
    """Add where each node matters and where each head looks. Gives the tokens that each sender looks at most."""
    options: dict[str, Any] = {"gradients": False, "ablates": False}
    here = placed.run("Reading attention", read_attention, {"n_places": len(places)}, **options)
    made_up = _repeated_sequences(placed).run("Testing heads", read_attention, {"n_places": 1}, **options)
    shares, n_heads = here["shares"] / np.maximum(here["present"], 1)[:, None], placed.graph.n_heads
    looked_at = np.full((len(nodes), len(placed.examples)), -1)
    for number, node in enumerate(nodes):
        effects = by_place[number]
        node["where"] = _main(places, effects, SMALLEST_SHARE * np.abs(effects).sum())
        at = divmod(number - 1, n_heads + 1)
        if number == 0 or at[1] == n_heads or here["looked_at"][at][0] < 0:
            continue
        looked_at[number] = here["looked_at"][at]
        for index, habit in enumerate(HABITS):
            node["scores"][habit] = float(made_up["mean"][at][index] / made_up["allowed"][index])
            # Every token has one before it, so a head's best token says little about that habit.
            if (allowed := here["allowed"][index]) >= len(placed.examples) / 2:
                node["scores"][f"{habit} here"] = float(here["most" if index else "mean"][at][index] / allowed)
        # A head with a habit is described where it follows that, as it may also pass on the token that it is at.
        role = played_here(roles_of(node["scores"]))
        sizes = np.abs(effects) * (
            here["habits"][at][HABITS.index(role)] / np.maximum(here["present"], 1) if role in HABITS else 1
        )
        query = int(sizes.argmax()) if sizes.any() else places.index(LAST)
        node["attends_from"], node["attends_to"] = places[query], _main(places, shares[at][query], SMALLEST_SHARE)
    return looked_at


def _main(places: tuple[str, ...], values: np.ndarray, least: float) -> dict[str, float]:
    order = np.argsort(-np.abs(values), kind="stable")
    return {places[place]: float(values[place]) for place in order if values[place] and abs(values[place]) >= least}


def _repeated_sequences(experiment: Experiment) -> Experiment:
    """Random tokens, each sequence twice over. They are from the commoner part of a vocabulary that is so ordered."""
    model, text, rng = experiment.model, experiment.config.get_text_config(), random.Random(0)
    size, special = min(len(model.tokenizer), text.vocab_size), set(model.tokenizer.all_special_ids)
    pool = [token for token in (range(size // 100, size // 3) if size > 2000 else range(size)) if token not in special]
    count = min(REPEATED_TOKENS, len(pool), ((getattr(text, "max_position_embeddings", None) or 1000) - 1) // 2)
    start = experiment.examples[0]["clean"][:1]
    made_up = Experiment.of_prompts(
        model, [start + 2 * rng.sample(pool, count) for _ in range(SEQUENCES)], memory=experiment.memory
    )
    made_up.host = experiment.host
    return made_up


def _add_tokens(nodes: Nodes, sample: Experiment, senders: list[int], looked_at: np.ndarray) -> None:
    state = sample.run("Reading what nodes write", written_tokens, {"senders": senders}, gradients=False)
    answers = [example["answers"][0] for example in sample.examples]
    for number, raised, lowered in zip(senders, *state["tokens"], strict=True):
        node = nodes[number]
        for key, tokens in [("promotes", raised), ("suppresses", lowered)]:
            commonest = Counter(tokens.T.reshape(-1).tolist()).most_common(tokens.shape[1])
            node[key] = show(sample.model.tokenizer, [token for token, _ in commonest])
        hits = [not set(own).isdisjoint(tokens) for own, tokens in zip(answers, raised.tolist(), strict=True)]
        node["scores"]["promotes the answer"] = float(np.mean(hits))
        if "attends_from" in node:
            for score, tokens in [("copying", raised), ("copy suppression", lowered)]:
                node["scores"][score] = float((tokens == looked_at[number, :, None]).any(1).mean())


def _add_steering(nodes: Nodes, sample: Experiment, flows: np.ndarray, gap: float, most_patched: int) -> None:
    """What each head does through later heads' queries: estimated, and for the strongest then patched."""
    graph = sample.graph
    queries = [number for number, name in enumerate(graph.receivers) if name.endswith("<q>")]
    by_port = {port: np.zeros(len(nodes)) for port in ("<q>", "<k>", "<v>", "m", "logits")}
    for name, (scores,) in zip(graph.receivers, graph.by_receiver(flows), strict=True):
        by_port[next((port for port in by_port if name.endswith(port)), "m")][: len(scores)] += scores
    steering = by_port["<q>"]
    shares = steering / np.maximum(np.abs([*by_port.values()]).sum(0), 1e-30)
    heads = [x for x in np.argsort(-steering).tolist() if ".h" in graph.senders[x] and queries]
    needs = RULES["query steering"].needs
    likely = [
        x for x in heads if steering[x] >= needs["query steering"] * gap / 2 and shares[x] >= needs["share by queries"]
    ]
    if likely := likely[:most_patched]:
        steering[likely] = path_effects(sample, [edges_between(graph, [head], queries) for head in likely])
    for head in heads:
        nodes[head]["scores"] |= {
            "query steering": float(steering[head] / gap),
            "share by queries": float(shares[head]),
        }


def _backups(sample: Experiment, groups: list[dict[str, Any]], sizes: np.ndarray, gap: float) -> dict[str, Any] | None:
    """Of the group that adds most directly."""
    if not groups or (first := max(groups, key=lambda group: group["direct_effect"]))["direct_effect"] <= 0:
        return None
    senders = sample.graph.senders
    removed = [senders.index(name) for name in first["nodes"]]
    gains = effects_and_sizes(sample, removed)[1] - sizes
    gains[removed] = gains[sample.graph.best_before(sample.graph.n_read, 0) <= min(removed)] = (
        0  # Earlier nodes cannot tell.
    )
    best = [x for x in np.argsort(-gains)[:MOST_BACKUPS].tolist() if gains[x] >= NOTABLE * gap]
    (fall,) = path_effects(sample, [edges_between(sample.graph, removed, range(len(sample.graph.receivers)))])
    return {"of": first["name"], "fall": float(fall), "gains": {senders[x]: float(gains[x]) for x in best}}
