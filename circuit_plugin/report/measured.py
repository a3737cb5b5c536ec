"""What a study's stored figures say, without the model and without a page."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ..evaluation.verdict import Verdict, completeness, verdict
from ..explaining.explanation import Explanation
from ..graph import Circuit
from ..graph.storage import read_header


@dataclass(frozen=True, repr=False)
class Measured:
    data: dict[str, Any]
    """docs/formats.md describes it."""

    def __repr__(self) -> str:
        return f"Study({self.verdict.headline!r})"

    @property
    def verdict(self) -> Verdict:
        return verdict(self.data["result"], self.data["random"])

    @property
    def passed(self) -> bool:
        """Whether the circuit carries the behaviour: by its interval, its controls, and the likeliest tokens."""
        return self.verdict.passed

    @property
    def completeness(self) -> tuple[bool, str]:
        """Whether the circuit is also all that carries it, and a sentence on that."""
        return completeness(self.passed, self.data["knocked_out"], self.data.get("random_knocked_out", []))

    @property
    def explanation(self) -> Explanation | None:
        """None if there were no gradients, or the study is from a release that explained nothing."""
        return Explanation(self.data["explanation"]) if self.data.get("explanation") else None

    @property
    def drawn_sizes(self) -> int:
        """How many of the curve's sizes, from the smallest, have their edges listed."""
        return max([1, *(sizes.bit_length() for sizes in self.data["edges"]["sizes"])])

    @property
    def leading_size(self) -> int:
        """The place of its own circuit among those sizes or, if it is too large, the last of them."""
        own = [each["edges"] for each in self.data["curve"]].index(self.data["result"]["edges"])
        return min(own, self.drawn_sizes - 1)

    def leading_circuit(self) -> Circuit:
        """The circuit of that size, with any effects as its scores."""
        edges, bit, graph = self.data["edges"], self.leading_size, read_header("study", self.data)[0]
        mine = np.flatnonzero([sizes >> bit & 1 for sizes in edges["sizes"]])
        effects = None if edges["effect"] is None else np.array(edges["effect"])[mine]
        return Circuit(graph, graph.indices(edges["name"])[mine], effects)
