"""Which roles have moved between a baseline and a later checkpoint."""

from typing import Any

from ...explaining.roles import strengths

type Holders = dict[str, dict[str, float]]
"""For each role, the strength of each node that has it or nearly does. Going from one to the other is no news."""


def holders(explanation: dict[str, Any] | None) -> Holders | None:
    if explanation is None:
        return None
    found: Holders = {}
    for name, node in explanation["nodes"].items():
        for role, strength in strengths(node["scores"]).items():
            found.setdefault(role, {})[name] = strength
    return found


def role_changes(before: Holders, after: Holders) -> list[str]:
    """A sentence for each role that has left a node or come to one."""
    sentences = []
    for role in before | after:
        old, new = before.get(role, {}), after.get(role, {})
        left, came = _only_in(old, new), _only_in(new, old)
        if left or came:
            what = f"moved from {left} to {came}" if left and came else f"left {left}" if left else f"came to {came}"
            sentences.append(f"The {role} role {what}.")
    return sentences


def _only_in(these: dict[str, float], those: dict[str, float]) -> str:
    return ", ".join(x for x in sorted(these, key=lambda x: -these[x]) if these[x] >= 1 and x not in those)
