"""What evaluating a circuit gives."""

from __future__ import annotations

import json
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
from scipy.special import stdtrit

from ..files import PathLike, write_text
from ..graph.display import Tabular, html_table
from ..graph.storage import header
from .intervals import interval
from .limits import OVER_OPTIMISED

if TYPE_CHECKING:
    import pyarrow as pa
    from jaxtyping import Bool, Float

    from ..graph import Circuit
    from ..graph.provenance import Provenance

ROUNDING = 1e-6
"""A gap that is smaller than this share of the metric is rounding error."""


def mean_interval(values: Float[np.ndarray, "pair"]) -> tuple[float, float]:
    """The 95% Student interval for the mean. One value is its own interval."""
    count, mean = len(values), float(values.mean())
    half = float(stdtrit(count - 1, 0.975) * values.std(ddof=1) / count**0.5) if count > 1 else 0.0
    return mean - half, mean + half


def has_behaviour(metric_name: str, model: Float[np.ndarray, "pair"], empty: Float[np.ndarray, "pair"]) -> bool:
    """Whether the model does better on the clean prompts than when everything is ablated, beyond chance."""
    # KL cannot be negative, so chance cannot explain a gap in it.
    least = float((empty - model).mean()) if metric_name == "kl" else mean_interval(model - empty)[0]
    return least > ROUNDING * max(float(np.abs(model).mean()), metric_name == "kl")


@dataclass(frozen=True, eq=False, repr=False)
class Result(Tabular):
    """Arrays have a value for each pair, in the task's order. The properties are their means."""

    circuit: Circuit
    metric_name: str
    pair_metric: Float[np.ndarray, "pair"]
    pair_kl: Float[np.ndarray, "pair"]
    pair_model_metric: Float[np.ndarray, "pair"]
    pair_empty_metric: Float[np.ndarray, "pair"]
    pair_empty_kl: Float[np.ndarray, "pair"]
    pair_agrees: Bool[np.ndarray, "pair"]
    """Whether the circuit's likeliest token is the model's, at each of the pair's answer positions."""
    top_tokens: list[dict[str, Any]]
    """For the first pairs: the likeliest tokens of the "model", the "circuit" and the "empty" circuit."""
    provenance: Provenance
    rows: list[int]
    """Where each pair stands in its source."""
    unrelated: tuple[Result, ...] = ()
    """The same circuit on each of the unrelated tasks that were given."""

    @property
    def metric(self) -> float:
        return float(self.pair_metric.mean())

    @property
    def kl(self) -> float:
        """KL(model ‖ circuit)."""
        return float(self.pair_kl.mean())

    @property
    def agreement(self) -> float:
        """The share of pairs on which the circuit's likeliest token is the model's."""
        return float(self.pair_agrees.mean())

    @property
    def model_metric(self) -> float:
        """The whole model's metric on the clean prompts."""
        return float(self.pair_model_metric.mean())

    @property
    def empty_metric(self) -> float:
        """The metric with every edge ablated: under corrupted ablation, that of the corrupted prompts."""
        return float(self.pair_empty_metric.mean())

    @property
    def empty_kl(self) -> float:
        return float(self.pair_empty_kl.mean())

    @property
    def pair_gap(self) -> Float[np.ndarray, "pair"]:
        """How much better the model does on each pair than the empty circuit."""
        return (self.pair_model_metric - self.pair_empty_metric) * (-1 if self.metric_name == "kl" else 1)

    @property
    def faithfulness(self) -> float | None:
        """(circuit - empty) / (model - empty), or None where the model lacks the behaviour."""
        if not has_behaviour(self.metric_name, self.pair_model_metric, self.pair_empty_metric):
            return None
        return (self.metric - self.empty_metric) / (self.model_metric - self.empty_metric)

    @property
    def over_optimised(self) -> bool:
        """Whether the circuit goes well beyond the model, which makes it less like the model, not better."""
        return (self.faithfulness or 0) > OVER_OPTIMISED

    @cached_property
    def intervals(self) -> dict[str, tuple[float, float] | None]:
        """The 95% bootstrap intervals, over pairs, of "metric", "kl" and "faithfulness"."""
        gained, gap = (values - self.pair_empty_metric for values in (self.pair_metric, self.pair_model_metric))
        share = None if self.faithfulness is None else interval(gained, gap)
        return {"metric": interval(self.pair_metric), "kl": interval(self.pair_kl), "faithfulness": share}

    @property
    def pairs(self) -> int:
        return len(self.pair_metric)

    @property
    def skipped(self) -> int:
        """How many unusable rows were left out."""
        return len(self.provenance["task"]["skipped_rows"])

    @property
    def unequal_pairs(self) -> int:
        """How many pairs have prompts of different lengths."""
        return self.provenance["task"]["unequal_pairs"]

    @property
    def filtered_out(self) -> int:
        """How many pairs `only_correct` or `Task.only` left out."""
        return self.provenance["task"].get("filtered_out", 0)

    @property
    def differences(self) -> list[str]:
        """How this evaluation's set-up differs from the one that found the circuit."""
        found, now = self.circuit.provenance, self.provenance
        changed = [
            key for key in ("metric", "ablation", "bos", "chat") if key in found and found.get(key) != now.get(key)
        ]
        notes = [f"found with {key} {found.get(key)!r}, evaluated with {now.get(key)!r}" for key in changed]
        if "model" in found and found["model"]["weights"] != now["model"]["weights"]:
            notes.append(f"found on other weights, those of {found['model']['name']}")
        return notes

    def figures(self) -> dict[str, Any]:
        """The circuit's size and its means, with their intervals."""
        means = {
            name: getattr(self, name)
            for name in ("metric", "kl", "faithfulness", "agreement", "intervals", "over_optimised")
        }
        return {**means, "edges": len(self.circuit), "nodes": len(self.circuit.nodes)}

    def to_table(self) -> pa.Table:
        """A row for each pair."""
        import pyarrow as pa

        names = ("metric", "kl", "model_metric", "empty_metric", "empty_kl", "agrees")
        return pa.table({"row": self.rows, **{name: getattr(self, f"pair_{name}") for name in names}})

    def _repr_html_(self) -> str:
        return html_table(repr(self), self.to_table(), self.pairs)

    def to_dict(self) -> dict[str, Any]:
        figures = ["metric", "kl", "faithfulness", "model_metric", "empty_metric", "empty_kl", "pairs", "skipped"]
        return {
            "metric_name": self.metric_name,
            **{name: getattr(self, name) for name in figures},
            **self.figures(),
            "edges_asked": self.circuit.provenance.get("edges_asked"),
            "edges_in_graph": len(self.circuit.graph),
            "top_tokens": self.top_tokens,
            "differences": self.differences,
            "unrelated": [
                {"task": other.provenance["task"]["name"], **{name: getattr(other, name) for name in figures}}
                for other in self.unrelated
            ],
            **header("evaluation", self.circuit.graph, self.provenance),
            "discovery": self.circuit.provenance,
        }

    def save(self, path: PathLike) -> None:
        """Write `to_dict()` as JSON."""
        write_text(path, json.dumps(self.to_dict(), indent=1))

    def __repr__(self) -> str:
        faithfulness = (
            "None"
            if self.faithfulness is None
            else f"{self.faithfulness:.3f}" + " (over-optimised)" * self.over_optimised
        )
        return (
            f"Result({len(self.circuit):,} edges, {self.metric_name}={self.metric:.3f}, kl={self.kl:.3f}, "
            f"faithfulness={faithfulness}, {self.pairs:,} pairs)"
        )
