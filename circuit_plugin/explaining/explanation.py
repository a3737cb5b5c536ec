"""What `explain` gives: an account of a circuit that needs no model to be read."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from html import escape
from typing import TYPE_CHECKING, Any

from ..errors import choose
from ..files import PathLike, as_path, write_text
from ..graph.display import Tabular, html_table
from ..graph.storage import check_format, reading

if TYPE_CHECKING:
    import pyarrow as pa

    from ..picture import Picture
    from .roles import Evidence


@dataclass(frozen=True)
class NodeAccount:
    """Effects are in the metric's units, and positive ones help it."""

    name: str
    in_circuit: bool
    roles: tuple[str, ...]
    direct_effect: float
    """Its output less its ablated output, as the logits read it."""
    total_effect: float
    """The fall in the metric when it alone is ablated."""
    is_patched: bool
    """Whether that was measured by patching. If not, it is an estimate."""
    where: dict[str, float]
    """The estimated effect at each place where it matters, largest first."""
    evidence: dict[str, list[Evidence]]
    """For each role, the figures behind it with their thresholds."""
    scores: dict[str, float] = field(repr=False)
    attends_from: str | None = None
    """The place where a head matters most."""
    attends_to: dict[str, float] = field(default_factory=dict)
    """From there, the share of its attention at each place."""
    promotes: list[str] = field(default_factory=list)
    suppresses: list[str] = field(default_factory=list)
    """The tokens that its output most often raises and lowers most, where the answer is scored."""


@dataclass(frozen=True, eq=False, repr=False)
class Explanation(Mapping[str, NodeAccount], Tabular):
    """Iterates over the circuit's nodes. Any other node of the model can be looked up too."""

    data: dict[str, Any]
    """docs/formats.md describes it."""

    def __getitem__(self, name: str) -> NodeAccount:
        node = self.data["nodes"][choose("node", name, self.data["nodes"])]
        return NodeAccount(**node | {"name": name, "roles": tuple(node["roles"]), "evidence": node["roles"]})

    def __contains__(self, name: object) -> bool:
        return name in self.data["nodes"] and self.data["nodes"][name]["in_circuit"]

    def __iter__(self) -> Iterator[str]:
        return (name for name, node in self.data["nodes"].items() if node["in_circuit"])

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __repr__(self) -> str:
        return "\n".join(self.sentences)

    @property
    def sentences(self) -> list[str]:
        return self.data["sentences"]

    @property
    def groups(self) -> dict[str, list[str]]:
        """The circuit's nodes by group, from the logits back, each with its strongest node first."""
        return {group["name"]: group["nodes"] for group in self.data["groups"]}

    def with_role(self, role: str) -> list[str]:
        """The model's nodes that have this role, in the circuit or not."""
        from .roles import RULES

        return [name for name, node in self.data["nodes"].items() if choose("role", role, RULES) in node["roles"]]

    def to_table(self) -> pa.Table:
        """A row for each of the circuit's nodes, the strongest first."""
        import pyarrow as pa

        group_of = {node: group for group, nodes in self.groups.items() for node in nodes}
        nodes = sorted(self.values(), key=lambda node: -abs(node.total_effect))
        columns: dict[str, list[Any]] = {
            "node": [node.name for node in nodes],
            "roles": [", ".join(node.roles) for node in nodes],
            "group": [group_of.get(node.name) for node in nodes],
            **{name: [getattr(x, name) for x in nodes] for name in ("direct_effect", "total_effect", "is_patched")},
            "at": [next(iter(node.where), None) for node in nodes],
            "attends_to": [next(iter(node.attends_to), None) for node in nodes],
        }
        return pa.table(
            columns
            | {name: [", ".join(map(repr, getattr(x, name))) for x in nodes] for name in ("promotes", "suppresses")}
        )

    def picture(self) -> Picture:
        from .pictures import summary_diagram

        return summary_diagram(self.data)

    def _repr_html_(self) -> str:
        text = "".join(f"<p>{escape(sentence)}</p>" for sentence in self.sentences)
        diagram = self.picture().__html__() if self.groups else ""
        return diagram + text + html_table("The circuit's nodes", self.to_table(), len(self))

    def save(self, path: PathLike) -> None:
        """Write it as JSON."""
        write_text(path, json.dumps(self.data, allow_nan=False))

    @classmethod
    def load(cls, path: PathLike) -> Explanation:
        with reading("explanation", path):
            check_format("explanation", data := json.loads(as_path(path).read_bytes()))
        return cls(data)
