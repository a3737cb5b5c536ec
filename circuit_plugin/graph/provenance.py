"""What a stored result records about how it was made. docs/formats.md describes it for readers of the files.

Every key may be absent: an imported graph has few, and older files lack the newer ones.
"""

from __future__ import annotations

from typing import Any, TypedDict


class ModelIdentity(TypedDict, total=False):
    name: str
    revision: str | None
    type: str
    d_model: int
    dtype: str
    weights: str
    tokenizer: str
    """These two are digests."""
    remote: bool


class SplitStep(TypedDict, total=False):
    part: str
    test: float
    seed: int
    by: str
    of: str
    """A digest of the pairs that were divided."""


class TaskRecord(TypedDict, total=False):
    name: str
    pairs: int
    data: str
    """A digest of the tokenised pairs."""
    notes: list[str]
    skipped_rows: list[int]
    options: dict[str, Any]
    prompts: str
    """Short digests of the clean prompts, end to end."""
    columns: dict[str, str]
    built: dict[str, Any]
    """The `template`, `answer` and `swap` that made pairs of a table's rows."""
    unequal_pairs: int
    templates: str
    corruption: str | None
    seed: int
    size: int
    splits: list[SplitStep]
    filtered_out: int
    resample: int


class Search(TypedDict):
    """One of ACDC's searches."""

    tau: float
    order: str
    edges: int
    loss: float
    overlap_with_first: float


class Provenance(TypedDict, total=False):
    # The experiment
    model: ModelIdentity
    task: TaskRecord
    metric: str
    sign: str
    ablation: str
    bos: str
    chat: bool
    chat_date: str
    key_value_inputs: str
    versions: dict[str, str]

    # The method
    method: str
    options: dict[str, Any]
    seed: int
    ranked_by: str
    then_by: str
    recipe: dict[str, float]
    searches: list[Search]
    edges_learned: int
    sparsity: float

    # The circuit
    edges_asked: int
    why_empty: str
    imported: str
    scores: str
    scores_only: bool
    eap_ig_cfg: dict[str, Any]
    d_model: int
    source: str
    faithfulness_asked: float
    validation_faithfulness: float | None
    validation_pairs: int

    # Features
    saes: str
    steps: int
    positions: str | None
    spans: list[str]
