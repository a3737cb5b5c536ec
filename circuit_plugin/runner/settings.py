"""The settings that every call on a model and a task takes. Commands check them early, so this imports no torch."""

from __future__ import annotations

from typing import TYPE_CHECKING, TypedDict

from ..errors import choose

if TYPE_CHECKING:
    from ..files import PathLike
    from ..tasks.metrics import MetricFunction
    from .cache import Activations


class RunSettings(TypedDict, total=False):
    metric: str | MetricFunction | None
    """Overrides the task's."""
    ablation: str | None
    """Overrides the task's."""
    batch_size: int | None
    """At most this many pairs at once."""
    memory: float | None
    """A batch's working memory, in gigabytes."""
    activations: Activations | None
    """A cache to read the ablated and clean runs from."""
    resume: PathLike | None
    """A folder for the progress of a long run. The same call then goes on where it was killed."""


class Settings(RunSettings, total=False):
    granularity: str
    """One of qkv (heads with separate inputs), head or layer."""
    positions: str | None
    """With token, span or span[-1], an edge has a score for each position or named span."""


def check_settings(settings: RunSettings) -> RunSettings:
    for name in settings:
        choose("option", name, RunSettings.__annotations__)
    return settings
