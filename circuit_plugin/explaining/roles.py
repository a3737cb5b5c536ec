"""A node's roles, each from a measured figure and a threshold. docs/explaining.md says what the figures are."""

from __future__ import annotations

from typing import NamedTuple, TypedDict


class Evidence(TypedDict):
    figure: str
    value: float
    threshold: float


class Rule(NamedTuple):
    group: str
    """What its nodes are called together."""
    needs: dict[str, float]
    """The least value of each figure or, for a negative one, the highest."""


RULES = {
    "mover": Rule("movers", {"copying": 0.5, "direct share": 0.03}),
    "suppressor": Rule("suppressors", {"copy suppression": 0.5, "direct share": -0.03}),
    "answer promotion": Rule("answer promoters", {"promotes the answer": 0.3, "direct share": 0.03}),
    "induction": Rule("induction heads", {"induction": 0.4, "induction here": 0.2}),
    "duplicate token": Rule("duplicate-token heads", {"duplicate token": 0.3, "duplicate token here": 0.2}),
    "previous token": Rule("previous-token heads", {"previous token": 0.4, "previous token here": 0.2}),
    "query steering": Rule("query steerers", {"query steering": 0.03, "share by queries": 0.4}),
}
"""A node with several roles is grouped by the first that it plays on the task."""
NEARLY = 0.8
"""From this strength on, a node might have the role by chance on other prompts."""


def roles_of(scores: dict[str, float]) -> dict[str, list[Evidence]]:
    return {
        role: [Evidence(figure=name, value=scores[name], threshold=x) for name, x in _needs(role, scores).items()]
        for role, strength in strengths(scores).items()
        if strength >= 1
    }


def strengths(scores: dict[str, float]) -> dict[str, float]:
    """For each role that a node has or nearly has, its weakest figure as a multiple of the threshold."""
    found = {role: min(scores.get(name, 0) / x for name, x in _needs(role, scores).items()) for role in RULES}
    if found["mover"] >= 1:  # It promotes the answer by copying it.
        found["answer promotion"] = min(found["answer promotion"], NEARLY)
    return {role: strength for role, strength in found.items() if strength >= NEARLY}


def _needs(role: str, scores: dict[str, float]) -> dict[str, float]:
    """A figure that ends in "here" is absent where the task's prompts give no occasion for it, and is then waived."""
    return {name: least for name, least in RULES[role].needs.items() if name in scores or not name.endswith(" here")}


def played_here(roles: dict[str, list[Evidence]]) -> str | None:
    """The first of these roles for which nothing was waived."""
    return next((role for role, evidence in roles.items() if len(evidence) == len(RULES[role].needs)), None)
