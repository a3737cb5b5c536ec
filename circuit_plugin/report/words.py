"""A result in plain sentences: the verdict, and a paragraph of methods for a paper."""

from __future__ import annotations

from typing import Any

from ..evaluation.limits import FAITHFUL, OVER_OPTIMISED

METHODS = {
    "learned": "a budgeted edge mask learned from an EAP-IG prior",
    "eap": "edge attribution patching (Syed et al., 2023)",
    "eap-ig": "edge attribution with integrated gradients (Hanna et al., 2024)",
    "acdc": "ACDC (Conmy et al., 2023)",
    "eap-acdc": "ACDC on the best edges by attribution (Syed et al., 2023)",
    "edge-pruning": "Edge Pruning (Bhaskar et al., 2024)",
    "hisp": "head importance scores (Michel et al., 2019)",
    "subnetwork-probing": "Subnetwork Probing (Cao et al., 2021)",
    "exact": "patching each edge alone",
    "ig": "integrated gradients on sparse features (Marks et al., 2024)",
    "attribution": "attribution patching on sparse features (Marks et al., 2024)",
}
ABLATIONS = {
    "corrupted": "its value on the corrupted prompt",
    "mean": "its mean",
    "position-mean": "its mean at that position",
    "zero": "zero",
}


def verdict(result: dict[str, Any], unit: str = "edges") -> tuple[str, str]:
    """ "good", "warn" or "bad", and a headline."""
    share, these = result["faithfulness"], f"These {result[unit]:,} {unit}"
    if share is None:
        return "bad", "The model does not show this behaviour, so there is no circuit to find"
    if not result[unit]:
        return "bad", f"The circuit is empty. Ask for more {unit}"
    if share > OVER_OPTIMISED:
        return "warn", f"{these} overshoot the model ({share:.0%} of the behaviour): the circuit is over-optimised"
    if share >= FAITHFUL:
        return "good", f"{these} carry the behaviour ({share:.0%} of it)"
    return (
        ("warn", f"{these} carry only part of the behaviour ({share:.0%})")
        if share >= 0.4
        else ("bad", f"{these} do not carry the behaviour ({share:.0%} of it)")
    )


def is_held_out(found: dict[str, Any], used: dict[str, Any]) -> bool:
    """Whether the pairs that found a circuit and those that tested it are two parts of one recorded split."""
    first, second = found.get("task", {}), used["task"]
    origin = all(first.get(key) == second.get(key) for key in ("name", "seed", "templates", "corruption"))
    for one, other in zip(first.get("splits", ()), second.get("splits", ()), strict=False):
        if one != other:
            return origin and {**one, "part": None} == {**other, "part": None}
    return False


def methods_paragraph(found: dict[str, Any], used: dict[str, Any], size: str, unit: str) -> str:
    """`found` and `used` are the provenance of the circuit and of its evaluation."""
    model, task = used["model"], used["task"]
    revision = f" at revision {model['revision']}" if model["revision"] else ""
    text = f"We studied {model['name']}{revision} ({model['dtype']}, weights {model['weights'][:12]}) "
    text += f"on the task {task['name']}. "
    if "method" in found:
        given = {**found.get("options", {}), **({"steps": found["steps"]} if "steps" in found else {})}
        options = ", ".join(
            f"{name} {value}"
            for name, value in given.items()
            if isinstance(value, int | float | str) and value is not False
        )
        text += f"We ranked {unit}s with {METHODS[found['method']]}{f', with {options},' * bool(options)}"
        text += f" on {found['task']['pairs']:,} pairs"
        text += f" (metric {found['metric']}, seed {found.get('seed', 0)}), by {found['ranked_by']}; {found['sign']}. "
    elif "imported" in found:
        text += f"The {unit}s' scores came from an {found['imported']}, whose sign convention is {found['sign']}. "
    pairs = "held-out pairs" if is_held_out(found, used) else "pairs, which are not known to be held out,"
    text += f"We evaluated {size} on {task['pairs']:,} {pairs} by {used['metric']} and KL(model ‖ circuit), "
    text += f"with every other {unit} set to {ABLATIONS[used['ablation']]}. "
    text += "Faithfulness is (circuit − empty) / (model − empty), on means. "
    text += "Intervals are 95% bootstrap intervals over pairs. " * (unit == "edge")
    text += f"{len(task['skipped_rows']):,} unusable rows were left out. " * bool(task["skipped_rows"])
    versions = ", ".join(f"{name} {number}" for name, number in used["versions"].items())
    return f"{text}BOS: {used['bos']}. Key and value inputs: {used['key_value_inputs']}. Software: {versions}."
