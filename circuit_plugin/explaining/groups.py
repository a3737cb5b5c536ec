"""Nodes of like role, or without a role but of like wiring, as groups with the effect that flows between them."""

from __future__ import annotations

from collections import Counter, defaultdict
from typing import TYPE_CHECKING, Any

import numpy as np

from .roles import RULES, played_here

if TYPE_CHECKING:
    from ..graph import Graph

SMALLEST_NODE, SMALLEST_GROUP, SMALLEST_LINK = 0.01, 0.08, 0.04
"""Shares of the gap: for a node to be in a group, for a group without a role to be named, and for a link."""
PORTS = {"<q>": "q", "<k>": "k", "<v>": "v"}


def grouped(
    graph: Graph, nodes: dict[str, dict[str, Any]], edges: np.ndarray, effects: np.ndarray, gap: float
) -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
    """The groups, from the logits back, and the links. `edges` are the circuit's, and `effects` their attributions."""
    flows = _flows(graph, edges, effects, gap)
    weights = Counter[str]()
    for (sender, _, _), effect in flows.items():
        weights[sender] += abs(effect)  # type: ignore[assignment]
    inner = [name for name, weight in weights.most_common() if weight >= SMALLEST_NODE * gap and name != "input"]
    roles = {name: role for name in inner if (role := played_here(nodes[name]["roles"]))}
    group_of = {"input": "input", "logits": "logits"} | {name: RULES[role].group for name, role in roles.items()}
    # In many models the first MLP is part of the embedding.
    group_of |= {"m0": "the first MLP"} if "m0" in inner and "m0" not in roles else {}

    group_of |= _by_wiring([name for name in inner if name not in group_of], group_of, flows, gap)

    members = defaultdict(list)
    for name in (name for name in inner if name in group_of):
        members[group_of[name]].append(name)
    groups = [_group(group, names, roles.get(names[0]), nodes, weights) for group, names in members.items()]
    between = Counter[tuple[str, str, str]]()
    for (sender, target, port), effect in flows.items():
        if sender in group_of and target in group_of and group_of[sender] != group_of[target]:
            between[group_of[sender], group_of[target], port] += effect  # type: ignore[assignment]
    links = [
        {"from": source, "to": target, "port": port, "effect": effect}
        for (source, target, port), effect in sorted(between.items(), key=lambda link: -abs(link[1]))
        if abs(effect) >= SMALLEST_LINK * gap
    ]
    return sorted(groups, key=lambda group: -group["depth"]), links


def _by_wiring(
    names: list[str], group_of: dict[str, str], flows: dict[tuple[str, str, str], float], gap: float
) -> dict[str, str]:
    """Group these nodes by the group that they affect most, if together they affect it enough."""
    feeding = defaultdict[str, defaultdict[str, float]](lambda: defaultdict(float))
    for (sender, target, _), effect in flows.items():
        if target in group_of:
            feeding[sender][group_of[target]] += effect
    wired = defaultdict(list)
    for name in (name for name in names if feeding[name]):
        target, effect = max(feeding[name].items(), key=lambda item: abs(item[1]))
        wired["MLPs" if name[0] == "m" else "heads", "feed" if effect > 0 else "hinder", target].append(name)
    return {
        name: f"{kind} that {verb} the {target.removeprefix('the ')}"
        for (kind, verb, target), members in wired.items()
        if abs(sum(feeding[name][target] for name in members)) >= SMALLEST_GROUP * gap
        for name in members
    }


def _flows(graph: Graph, edges: np.ndarray, effects: np.ndarray, gap: float) -> dict[tuple[str, str, str], float]:
    """By sender, node that is entered, and port. Heads that share an input share its effect."""
    flows = defaultdict[tuple[str, str, str], float](float)
    is_felt = np.abs(effects) >= 1e-4 * gap
    _, senders, receivers = graph.ends(edges[is_felt])
    behind = {receiver: graph.nodes_behind(receiver) for receiver in np.unique(receivers).tolist()}
    for sender, receiver, effect in zip(senders.tolist(), receivers.tolist(), effects[is_felt].tolist(), strict=True):
        port = PORTS.get(graph.receivers[receiver][-3:], "")
        for target in behind[receiver]:
            flows[graph.senders[sender], target, port] += effect / len(behind[receiver])
    return flows


def _group(
    name: str, members: list[str], role: str | None, nodes: dict[str, dict[str, Any]], weights: Counter[str]
) -> dict[str, Any]:
    """Where it looks is the mean of its heads that matter at its main place, weighted by their effects."""
    where, looks = Counter[str](), Counter[str]()
    for member in members:
        own = nodes[member].get("attends_from") or next(iter(nodes[member]["where"]), None)
        where.update({own: weights[member]} if own else {})
    main = where.most_common(1)[0][0] if where else None
    heads = [member for member in members if main and nodes[member].get("attends_from") == main]
    for head in heads:
        share = weights[head] / sum(weights[each] for each in heads)
        looks.update({place: share * attention for place, attention in nodes[head]["attends_to"].items()})
    layers = [int(member[1:].partition(".")[0]) + 0.5 * (member[0] == "m") for member in members]
    return {
        "name": name,
        "role": role,
        "nodes": members,
        "depth": float(np.average(layers, weights=[weights[member] for member in members])),
        "direct_effect": sum(nodes[member]["direct_effect"] for member in members),
        "at": main,
        "attends_to": {} if role == "previous token" else dict(looks.most_common(3)),
    }
