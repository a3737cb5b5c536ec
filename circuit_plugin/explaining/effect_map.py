"""Effects by name, as a mapping that shows itself as a table and as a heat map."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from ..errors import choose, listing
from ..graph.display import Tabular
from ..graph.provenance import Provenance

if TYPE_CHECKING:
    import pyarrow as pa
    from jaxtyping import Float

    from ..picture import Picture


@dataclass(frozen=True, eq=False, repr=False)
class EffectMap(Mapping[str, float], Tabular):
    """Maps "a9.h9", or with positions "a9.h9@last", to its effect in the metric's units. Positive helps the metric.

    It iterates from the highest effect down. Not every node of the model need be in it.
    """

    title: str
    nodes: tuple[str, ...]
    spans: tuple[str, ...]
    effects: Float[np.ndarray, "node span"]
    provenance: Provenance = field(default_factory=lambda: Provenance())
    together: float | None = None
    """From `path_patch`: the effect of all the senders at once."""
    negatives_matter: bool = True

    @cached_property
    def _cells(self) -> dict[str, float]:
        names = [f"{node}@{span}" if span else node for node in self.nodes for span in self.spans or [""]]
        values = self.effects.reshape(-1)
        return {names[cell]: float(values[cell]) for cell in np.argsort(-values, kind="stable")}

    def __getitem__(self, name: str) -> float:
        return self._cells[choose("name", name, self._cells)]

    def __contains__(self, name: object) -> bool:
        return name in self._cells

    def get(self, name: str, default: Any = None) -> Any:
        return self._cells.get(name, default)

    def __iter__(self) -> Iterator[str]:
        return iter(self._cells)

    def __len__(self) -> int:
        return len(self._cells)

    def __repr__(self) -> str:
        strongest = sorted(self._cells.items(), key=lambda cell: -abs(cell[1]) if self.negatives_matter else -cell[1])
        return f"{self.title}: {listing((f'{name} {value:+.3g}' for name, value in strongest), 8)}"

    def to_table(self) -> pa.Table:
        import pyarrow as pa

        nodes, _, spans = zip(*(name.partition("@") for name in self), strict=True)
        return pa.table({"node": nodes, **({"span": spans} if self.spans else {}), "effect": list(self.values())})

    def picture(self) -> Picture:
        from .pictures import heat_map

        return heat_map(self.title, self.nodes, self.spans, self.effects)

    def _repr_html_(self) -> str:
        return self.picture().__html__()
