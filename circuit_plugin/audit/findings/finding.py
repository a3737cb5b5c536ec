"""What an audit found for one checkpoint, task and method: a row of the history."""

import json
from datetime import datetime
from typing import Any, Literal

from pydantic import BaseModel

from ...graph.storage import check_format, stamp
from ..sources.placement import Placement
from ..sources.store import digest


class Origin(BaseModel):
    """Digests that say what a finding came from, and where its results are in the store."""

    label: str
    contents: str
    shards: list[str]
    settings: str
    """Of the task and the method."""
    test: str
    """Of the held-out pairs' tokens, the metric and the ablation."""
    model: str
    """Of the model's graph."""
    graph: str
    ranking: str
    circuit: str
    caches: list[str]
    fingerprint: str
    """Of all that would call for another look, and that can be told without reading the weights."""
    signature: str
    baseline: str | None = None
    """The circuit that it was compared with."""
    ablation: str | None = None
    placement: Placement | None = None
    versions: dict[str, int] = {}
    """Of the steps that made it."""
    took_over: bool = False
    """Whether it had become the new baseline before the test changed. The baselines before it then count no more."""

    def version(self, step: str) -> int:
        return self.versions.get(step, 1)


class Finding(BaseModel):
    """docs/formats.md describes the fields."""

    checkpoint: str
    step: int | None
    task: str
    method: str
    state: Literal["current", "outdated", "unknown", "gone"] = "current"
    """Whether the finding still holds. `status` is what was found."""
    status: str = ""
    failed: list[str] = []
    warned: list[str] = []
    notes: dict[str, str] = {}
    """For each check, what it saw."""
    baseline: str | None = None
    metric_name: str
    model_metric: float
    empty_metric: float
    gap: float
    learned: bool
    metric: float
    kl: float
    faithfulness: float | None
    behaviour: float | None = None
    baseline_faithfulness: float | None = None
    overlap: float | None = None
    weighted_overlap: float | None = None
    rank_correlation: float | None = None
    resampled_overlap: float | None = None
    resampled_weighted_overlap: float | None = None
    previous_overlap: float | None = None
    roles: dict[str, dict[str, float]] | None = None
    role_changes: list[str] = []
    edges: list[str]
    scores: list[float]
    weights: str
    first_audited: datetime
    origin: Origin

    @property
    def key(self) -> str:
        return digest(self.origin.label, self.origin.contents, self.task, self.method)

    @property
    def is_absent(self) -> bool:
        """Whether the weights that it is about cannot be had now, so that only its stored results are left."""
        return self.state in ("unknown", "gone")

    def summary(self) -> dict[str, Any]:
        """Its status and figures, for JSON."""
        return self.model_dump(mode="json", exclude={"origin", "edges", "scores", "roles"})

    def to_json(self) -> bytes:
        return json.dumps({**stamp("finding"), **self.model_dump(mode="json")}, indent=1).encode()

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> Finding:
        check_format("finding", stored)
        return cls.model_validate(stored)
