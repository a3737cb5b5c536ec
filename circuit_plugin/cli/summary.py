"""Results as people read them in a terminal. Nothing printed here is read as markup."""

import json
from typing import TYPE_CHECKING, Any

from rich.table import Table

from ..errors import counted, listing
from ..progress import Terminal
from ..report.words import pairs_tested

if TYPE_CHECKING:
    from ..explaining.explanation import Explanation
    from ..graph import Circuit

TOP_EDGES, TOP_NODES = 10, 20

out = Terminal()


def print_json(value: Any) -> None:
    try:
        print(json.dumps(value, allow_nan=False), flush=True)
    except BrokenPipeError:
        out.on_broken_pipe()


def print_facts(facts: dict[str, str]) -> None:
    table = Table.grid(padding=(0, 2))
    table.add_column(style="bold", no_wrap=True)
    table.add_column(overflow="fold")
    for row in facts.items():
        table.add_row(*row)
    out.print(table)


def _faithfulness(value: float | None) -> str:
    return "none: the model does not show this behaviour" if value is None else f"{value:.3f}"


def print_result(result: dict[str, Any], circuit: Circuit | None, verdict: str = "") -> None:
    """`result` is `Result.to_dict()`. With its circuit, the top edges are listed too. `verdict` is a study's."""
    provenance, found = result["provenance"], result["discovery"]
    task, ablation = provenance["task"], provenance["ablation"]
    empty = "corrupted" if ablation == "corrupted" else f"all {ablation}-ablated"
    asked = "" if result["edges_asked"] is None else f" ({result['edges_asked']:,} asked for)"
    facts = {
        "Verdict": verdict,
        "Model": provenance["model"]["name"],
        "Task": f"{task['name']}, {pairs_tested(found, provenance)}, {ablation} ablation",
        "Method": f"{found['method']}, on {found['task']['pairs']:,} pairs" if "method" in found else "",
        "Circuit": f"{result['edges']:,} of {result['edges_in_graph']:,} edges{asked}, {result['nodes']:,} nodes",
        result["metric_name"]: (
            f"circuit {result['metric']:.3f}   clean {result['model_metric']:.3f}   "
            f"{empty} {result['empty_metric']:.3f}"
        ),
        "KL": f"circuit {result['kl']:.3f}   {empty} {result['empty_kl']:.3f}",
        "Faithfulness": _faithfulness(result["faithfulness"]),
    }
    if "method" in found and (left_out := found["task"].get("filtered_out")):
        facts["Method"] += f", after {left_out:,} were filtered out"
    if ends := result["intervals"]["faithfulness"]:
        facts["Faithfulness"] += " (95% interval {:.3f} to {:.3f})".format(*ends)
    if result["over_optimised"]:
        facts["Faithfulness"] += ": over-optimised. Far above 1 is less like the model, not better"
    facts["Agreement"] = f"the likeliest token is the model's on {result['agreement']:.0%} of the pairs"
    for other in result["unrelated"]:
        facts[f"  on {other['task']}"] = _faithfulness(other["faithfulness"])
    if skipped := task["skipped_rows"]:
        facts["Skipped"] = f"{counted(len(skipped), 'unusable row')}: {listing(skipped, 100)}"
    facts["Notes"] = "\n".join([*task["notes"], *result["differences"]])
    if len(searches := found.get("searches", [])) > 1:
        line = "tau {tau:g}, {order} order: {edges:,} edges, loss {loss:.3f}, overlap {overlap_with_first:.2f}"
        facts["Searches"] = "\n".join(line.format(**search) for search in searches)
    print_facts({name: text for name, text in facts.items() if text})
    for sample in result["top_tokens"][:1]:
        out.print(f"\nLikeliest tokens after {sample['prompt'][-100:]!r}", style="bold")
        runs = {"model": "model", "circuit": "circuit", empty: "empty"}
        print_facts({f"  {name}": listing(map(repr, sample[key])) for name, key in runs.items()})
    if not result["edges"]:
        if not verdict:
            out.print(f"\nThe circuit is empty: {found.get('why_empty', 'it has no edges')}.")
    elif circuit is not None and circuit.scores is not None:
        out.print(f"\nTop edges, by {found.get('ranked_by', 'score')}", style="bold")
        best = circuit.graph.names(circuit.indices[:TOP_EDGES])
        for name, score in zip(best, circuit.scores, strict=False):
            out.print(f"  {score:+9.4f}  {name}")


def print_explanation(about: Explanation) -> None:
    for sentence in about.sentences:
        out.print(sentence + "\n")
    table = Table("Node", "Roles", "Direct", "Total", "At", "Attends to", box=None, pad_edge=False)
    for node in about.to_table().slice(0, TOP_NODES).to_pylist():
        effects = f"{node['direct_effect']:+.3f}", f"{node['total_effect']:+.3f}{'' if node['is_patched'] else '~'}"
        table.add_row(node["node"], node["roles"], *effects, node["at"] or "", node["attends_to"] or "")
    out.print(table)
