"""An explanation's figures as a few plain sentences."""

from __future__ import annotations

from typing import Any

from ..evaluation.verdict import figure, percent
from ..graph.names import short

DEEDS = {
    "mover": "cop{y} what {they} see{s} to the logits",
    "suppressor": "lower{s} the logit of what {they} see{s}",
    "answer promotion": "raise{s} the answer's logit",
    "induction": "look{s} for what followed an earlier copy of the token",
    "duplicate token": "look{s} for an earlier copy of the token",
    "previous token": "look{s} one token back",
    "query steering": "tell{s} later heads where to look",
}
PORTS = {"q": "the queries of ", "k": "the keys of ", "v": "the values of ", "": ""}
MOST_NAMED, LEAST_ATTENTION = 6, 0.15
MOST_LOST = 0.7
"""A group has backups if ablating it costs less than this share of its direct effect."""


def sentences(data: dict[str, Any]) -> list[str]:
    metric = data["provenance"]["metric"]
    if not data["has_behaviour"]:
        return [f"The model does no better by {metric} on the clean prompts than when ablated, so there is no account."]
    if not data["groups"]:
        return ["No node of this circuit has an effect that is large enough to describe."]
    groups = sorted(data["groups"], key=lambda group: not group["role"])
    opening = f"The behaviour is a gap of {figure(data['gap'])} in {metric}. Effects are given as shares of it."
    return [opening, *(_of_group(group, data) for group in groups), *filter(None, [backup_sentence(data)])]


def backup_sentence(data: dict[str, Any]) -> str | None:
    found, gap = data["backups"], data["gap"]
    direct = next((group["direct_effect"] for group in data["groups"] if found and group["name"] == found["of"]), 0)
    if not found or not found["gains"] or found["fall"] >= MOST_LOST * direct:
        return None
    return (
        f"Backups: knocking out {_the(found['of'])} understates them. They add {percent(direct / gap)} directly, but "
        f"ablating them changes the metric by {_signed(-found['fall'] / gap)}. "
        f"The effects of {_names(list(found['gains']))} then grow."
    )


def _of_group(group: dict[str, Any], data: dict[str, Any]) -> str:
    one, gap = len(group["nodes"]) == 1, data["gap"]
    forms = {"s": "s" * one, "they": "it" if one else "they", "y": "ies" if one else "y"}
    deeds = []
    looks = {place: share for place, share in group["attends_to"].items() if share >= LEAST_ATTENTION}
    if looks:
        targets = _joined([f"{_place(place)} ({percent(share)})" for place, share in looks.items()])
        deeds.append(f"attend{forms['s']} from {_place(group['at'])} to {targets}" + " on average" * (not one))
    elif group["at"]:
        deeds.append(f"matter{forms['s']} most at {_place(group['at'])}")
    if group["role"]:
        deeds.append(DEEDS[group["role"]].format(**forms))
    links = [link for link in data["links"] if link["from"] == group["name"]][:3]
    paths = [f"{PORTS[link['port']]}{_the(link['to'])} ({_signed(link['effect'] / gap)})" for link in links]
    text = f"{group['name'][0].upper()}{group['name'][1:]}: {_names(group['nodes'])} "
    text += f"{', and '.join(deeds)}." if deeds else f"ha{'s' if one else 've'} no role that was tested for."
    return text + (f" {'Its' if one else 'Their'} effect goes to {_joined(paths)}." if paths else "")


def _place(place: str) -> str:
    return {"last": "the last token", "start": "the start"}.get(
        place, place.replace("after ", "what follows ", place.startswith("after "))
    )


def _the(group: str) -> str:
    return group if group.startswith("the ") else f"the {group}"


def _signed(share: float) -> str:
    return "+" * (share > 0) + percent(share)


def _names(nodes: list[str]) -> str:
    more = [f"{len(nodes) - MOST_NAMED} more"] if len(nodes) > MOST_NAMED + 1 else []
    return _joined([*map(short, nodes[:MOST_NAMED] if more else nodes), *more])


def _joined(words: list[str]) -> str:
    return " and ".join(filter(None, [", ".join(words[:-1]), words[-1]]))
