"""A check in words, for a terminal and for a notebook."""

from __future__ import annotations

from datetime import timedelta
from itertools import groupby
from typing import Any

from rich.filesize import decimal

from ..errors import counted, listing


def check_facts(report: Any) -> dict[str, str]:
    """Of a `Check`."""
    cost = report.cost
    times = [f"{name} {timedelta(seconds=max(1, round(seconds)))}" for name, seconds in cost.seconds.items()]
    facts = {
        "Model": report.model,
        "Task": f"{report.task}: {report.usable:,} usable pairs, {len(report.unusable):,} unusable",
        "Split": report.split_problem and f"IMPOSSIBLE. {report.split_problem}",
        "Notes": "\n".join(report.notes),
        **({} if report.behaviour is None else _behaviour_facts(report.behaviour, report.ablation)),
        "Graph": f"{cost.nodes:,} nodes, {cost.edges:,} edges",
        "Memory": f"about {decimal(cost.memory_bytes)}, of which the weights are {decimal(cost.weight_bytes)}",
        "Cache": f"{decimal(cost.cache_bytes)}, if activations are stored",
        "Time": f"roughly, on {cost.device}: {', '.join(times)}" if times else "",
    }
    return {name: text for name, text in facts.items() if text}


def sample_facts(sample: dict[str, Any]) -> dict[str, str]:
    def tokens(side: str) -> str:
        """A character of several tokens is followed by their number."""
        return "|".join(
            _escaped(text) + f"({end - first})" * (end - first > 1) for text, first, end in sample["characters"][side]
        )

    facts = {f"Row {sample['row']}": tokens("clean")}
    if sample["corrupted"]:
        facts["  corrupted"] = tokens("corrupted")
    if sample["aligned"]:
        together = zip(sample["clean"], (sample["corrupted"][at] for at in sample["aligned"]), strict=True)
        facts["  aligned"] = "|".join(
            _escaped(own if own == other else f"{own}←{other.lstrip()}") for own, other in together
        )
    for name, key in [("  answer", "answers"), ("  wrong", "wrong_answers")]:
        if any(sample[key]):
            facts[name] = " then ".join(listing((f"'{_escaped(x)}'" for x in texts), 6) for texts in sample[key])
    if len(sample["answers"]) > 1:
        facts["  answer"] += f", which is '{_escaped(sample['answer_text'])}'"
    if sample["spans"]:
        runs = groupby(sample["characters"]["clean"], key=lambda group: sample["spans"][group[1]])
        facts["  spans"] = "  ".join(f"{name}: '{_escaped(''.join(text for text, *_ in run))}'" for name, run in runs)
    return facts


def _escaped(text: str) -> str:
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def _behaviour_facts(found: Any, ablation: str) -> dict[str, str]:
    other = "corrupted" if ablation == "corrupted" else f"all {ablation}-ablated"
    means = f"clean {found.clean:.3f}   {other} {found.ablated:.3f}"
    interval = "95% interval {:.3f} to {:.3f}".format(*found.gap_interval) if found.gap_interval else "no interval"
    facts = {found.metric_name: f"{means}   on {counted(found.pairs, 'pair')}"}
    facts["Gap"] = f"{found.clean - found.ablated:.3f} ({interval})"
    if found.clean_accuracy is not None:
        if found.has_wrong_answers:
            facts["Answer beats wrong answer"] = (
                f"clean {found.clean_accuracy:.1%}   {other} {found.ablated_accuracy:.1%}"
            )
        facts["Answer is top token"] = (
            f"clean {found.clean_top_token_accuracy:.1%}   {other} {found.ablated_top_token_accuracy:.1%}"
        )
    facts["Behaviour"] = {
        True: "present",
        False: "ABSENT: clean is not clearly better, so there is no circuit to find",
        None: "UNKNOWN: one pair cannot show it. Add different ones",
    }[found.present]
    return facts
