"""A result in plain sentences: which pairs it was tested on, and a paragraph of methods for a paper."""

from typing import TYPE_CHECKING

from ..errors import counted

if TYPE_CHECKING:
    from ..graph.provenance import Provenance

METHODS = {
    "learned": "a budgeted edge mask learned from an EAP-IG prior",
    "eap": "edge attribution patching (Syed et al., 2023)",
    "eap-ig": "edge attribution with integrated gradients (Hanna et al., 2024)",
    "relp": "relevance patching (Rezaei Jafari et al., 2025)",
    "gim": "gradient interaction modifications (Edin et al., 2025)",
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


def _is_held_out(found: Provenance, used: Provenance) -> bool:
    """Whether the pairs that found a circuit and those that tested it are two parts of one recorded split."""
    for one, other in zip(found.get("task", {}).get("splits", ()), used["task"].get("splits", ()), strict=False):
        if one != other:
            return {**one, "part": None} == {**other, "part": None}
    return False


def pairs_tested(found: Provenance, used: Provenance) -> str:
    count = used["task"]["pairs"]
    if _is_held_out(found, used):
        return counted(count, "held-out pair")
    return f"{counted(count, 'pair')} (not known to be held out)"


def methods_paragraph(found: Provenance, used: Provenance, size: str, noun: str) -> str:
    """`found` and `used` are the provenance of the circuit and of its evaluation."""
    text = f"We studied {_model(used)} on {_task(used)}. "
    if "method" in found:
        given = found.get("options", {}) | {name: found.get(name) for name in ("steps", "seed") if name in found}
        given |= {"metric": found["metric"], "ablation": found["ablation"]}
        options = [f"{name} {x}" for name, x in given.items() if isinstance(x, int | float | str) and x is not False]
        text += f"We ranked {noun}s by {found['ranked_by']}, with {METHODS.get(found['method'], found['method'])}, "
        text += f"on {counted(found['task']['pairs'], 'pair')}"
        text += f" of {_task(found)}" * (_task(found) != _task(used))
        text += f", in {_model(found)}" * (found["model"]["weights"] != used["model"]["weights"])
        text += f" ({', '.join(options)}). {found['sign'].capitalize()}. "
    elif "imported" in found:
        text += f"The {noun}s' scores came from an {found['imported']}, whose sign convention is {found['sign']}. "
    if "faithfulness_asked" in found:
        text += f"We took the smallest size that reached a faithfulness of {found['faithfulness_asked']} "
        text += f"on {counted(found['validation_pairs'], 'validation pair')}. "
    metrics = f"{used['metric']} and " * (used["metric"] != "kl")
    text += f"We evaluated {size} on {pairs_tested(found, used)} by {metrics}KL(model ‖ circuit), "
    text += f"with every other {noun} set to {ABLATIONS[used['ablation']]}. "
    text += "Faithfulness is (circuit − empty) / (model − empty), on means. "
    text += "Intervals are 95% bootstrap intervals over pairs. "
    if noun == "edge":
        text += f"Key and value inputs: {used['key_value_inputs']}. "
    else:
        text += "Sites without an SAE stayed intact, in the empty circuit too. "
    if skipped := used["task"]["skipped_rows"]:
        text += f"We left out {counted(len(skipped), 'unusable row')}. "
    if filtered := used["task"].get("filtered_out"):
        text += f"We filtered out {counted(filtered, 'pair')} beforehand. "
    if unequal := used["task"].get("unequal_pairs"):
        text += f"In {counted(unequal, 'pair')} of unequal length, ablated values came from aligned positions. "
    text += "Prompts were put in the chat template. " * used["chat"]
    versions = ", ".join(f"{name} {number}" for name, number in used["versions"].items())
    return f"{text}BOS: {used['bos']}. Software: {versions}."


def _model(provenance: Provenance) -> str:
    model = provenance["model"]
    revision = f" at revision {model['revision']}" if model["revision"] else ""
    return f"{model['name']}{revision} ({model['dtype']}, weights {model['weights'][:12]})"


def _task(provenance: Provenance) -> str:
    task = provenance["task"]
    return f"the task {task['name']}" + (f" with the corruption {task['corruption']}" if task.get("corruption") else "")
