"""Which roles have moved between a baseline and a later checkpoint."""

from typing import Any

type Holders = dict[str, dict[str, float]]
"""For each role, the nodes that have it. A node's strength is its weakest figure, as a multiple of the threshold."""

CLEAR = 1.25
"""A weaker holder can cross its threshold by chance, so its coming or going is no news."""


def holders(explanation: dict[str, Any] | None) -> Holders | None:
    if explanation is None:
        return None
    found: Holders = {}
    for name, node in explanation["nodes"].items():
        for role, evidence in node["roles"].items():
            found.setdefault(role, {})[name] = min(x["value"] / x["threshold"] for x in evidence)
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
    return ", ".join(x for x in sorted(these, key=lambda x: -these[x]) if these[x] >= CLEAR and x not in those)
