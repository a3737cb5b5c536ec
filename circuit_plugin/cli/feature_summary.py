"""Results on features as people read them in a terminal."""

from typing import TYPE_CHECKING, Any

from rich.table import Table

from ..errors import counted, listing
from .summary import TOP_EDGES, out, print_facts

if TYPE_CHECKING:
    from ..features.bases.fit import Fit
    from ..features.behaviours import Behaviour
    from ..features.circuits.circuit import FeatureCircuit


def _share(value: float | None, pattern: str = ".3f") -> str:
    return "none" if value is None else format(value, pattern)


def print_fit(fits: dict[str, Fit]) -> None:
    print_facts({f"SAE at {site}": str(fit) for site, fit in fits.items()})
    out.print()


def print_feature_circuit(circuit: FeatureCircuit, result: dict[str, Any]) -> None:
    def both(name: str, second: str) -> str:
        ends = result["intervals"][name]
        spread = " (95% interval {:.3f} to {:.3f})".format(*ends) if ends else ""
        return f"{_share(result[name])}{spread}, and {_share(result[f'{name}_without_errors'])} {second}"

    print_facts(
        {
            "Circuit": f"{result['nodes']:,} nodes, {result['error_nodes']:,} of them errors, "
            f"{len(circuit.edges):,} edges",
            "Tested": f"its nodes and not its edges, on {result['pairs']:,} held-out pairs, "
            f"{result['provenance']['ablation']} ablation",
            result["metric_name"]: "circuit {metric:.3f}   model {model_metric:.3f}   empty {empty_metric:.3f}".format(
                **result
            ),
            "Faithfulness": both("faithfulness", "without its error nodes"),
            "  as many MLP neurons": _share(result["neuron_faithfulness"]),
            "Likeliest token": f"the model's own on {result['agreement']:.0%} of pairs",
            "Left without it": both("completeness", "if its error nodes stay"),
        }
    )
    out.print("\nTop nodes, by absolute effect", style="bold")
    for name in circuit.nodes[:TOP_EDGES]:
        card = circuit.cards.get(name.partition("@")[0])
        about = "" if card is None else card.label or "promotes " + " ".join(map(repr, card.promotes[:4]))
        out.print(f"  {circuit.effects[name]:+9.4f}  {name}  {about}", soft_wrap=True)


def print_shift(report: dict[str, Any]) -> None:
    facts = {"Removed": f"{len(report['removed']):,} features, chosen {report['chosen']}"}
    for name, groups in report["groups"].items():
        facts[f"{name.capitalize()} texts"] = ", ".join(
            f"{' and '.join(group[:-1])}: {group[-1]:,}" for group in groups
        )
    if unseen := report["strongest_without_decision"]:
        facts["No decision"] = f"on {len(unseen)} of the probe's strongest features: {listing(unseen, 6)}"
    facts["Error terms"] = f"hold {report['error_share']:.0%} of the effect on the probe, which SHIFT cannot reach"
    if report["spurious_still_readable"] is not None:
        facts["Still readable"] = f"a new probe for the spurious label gets {report['spurious_still_readable']:.1%}"
    print_facts(facts)
    table = Table("Probe", "Intended", "Spurious", "Worst group", "95% interval", box=None, pad_edge=False)
    for name, row in report["accuracy"].items():
        figures = [_share(row[key], ".1%") for key in ("intended", "spurious", "worst_group")]
        table.add_row(name, *figures, "{:.1%} to {:.1%}".format(*row["worst_group_interval"]))
    out.print()
    out.print(table)


def one_line(outcome: dict[str, Any]) -> str:
    """What an audit's step on features found."""
    if outcome["step"] == "feature_circuit":
        shares = _share(outcome["faithfulness"], ".2f"), _share(outcome["faithfulness_without_errors"], ".2f")
        circuit = f"A circuit of {counted(outcome['nodes'], 'node')} for {outcome['task']}"
        return f"{circuit} has faithfulness {shares[0]} ({shares[1]} without error nodes)."
    if outcome["step"] == "behaviours":
        return f"{len(outcome['clusters']):,} behaviours were found."
    if "waiting" in outcome:
        return f"SHIFT waits for decisions in {outcome['waiting']}"
    worst = ", ".join(f"{row['worst_group']:.0%} {name}" for name, row in outcome["accuracy"].items())
    return f"SHIFT removed {len(outcome['removed']):,} features, chosen {outcome['chosen']}. Worst group: {worst}."


def print_behaviours(behaviours: list[Behaviour]) -> None:
    for number, behaviour in enumerate(behaviours):
        out.print(f"{number}: {behaviour!r}", style="bold", soft_wrap=True)
        for example in behaviour.examples[:3]:
            out.print(f"  {example['context'][-70:]!r} → {example['answer']!r}", soft_wrap=True)
        out.print(f"  top nodes: {', '.join(behaviour.circuit.nodes[:5])}\n", soft_wrap=True)
