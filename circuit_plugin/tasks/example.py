"""Pairs as tokens: plain data that the engine runs."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple, NotRequired, TypedDict

from ..errors import InputError, listing
from .task import Pair, Task


class Example(TypedDict):
    """A tokenised pair, as plain data that can travel to a server."""

    row: int
    clean: list[int]
    """The prompt, and all but the last token of an answer that has several."""
    corrupted: list[int] | None
    positions: list[int]
    """The positions whose logits are scored."""
    answers: list[list[int]]
    """For each of those positions, the right tokens."""
    wrong_answers: list[list[int]]
    spans: list[int]
    """For each token, the number of its span; 0 throughout where positions are not told apart."""
    aligned: NotRequired[list[int]]
    """For each clean position, the corrupted one that it takes ablated values from. Absent if that is the same."""


class Doubt(NamedTuple):
    """An answer as it is scored, and as it would be with its leading space added or taken away."""

    row: int
    ending: str
    scored: str
    other: str
    prompt_ids: list[int]
    scored_ids: list[int]
    other_ids: list[int]


@dataclass
class Encoded:
    examples: list[Example] = field(default_factory=list)
    pairs: list[Pair] = field(default_factory=list)
    """The pair that each example came from."""
    unusable: list[tuple[int, str]] = field(default_factory=list)
    """Rows, each with the reason."""
    spans: tuple[str, ...] = ()
    notes: list[str] = field(default_factory=list)
    doubts: list[list[Doubt]] = field(default_factory=list)
    """Where the text leaves the space before an answer open: a few rows for each way in which prompts end."""
    chat_date: str | None = None
    """The date that the chat template was given, if it asked for today's."""

    def skipped_rows(self, task: Task) -> list[int]:
        """The rows that were left out, now or when `task` was made."""
        earlier = task.origin.get("skipped_rows", [])
        known = set(earlier)
        return [*earlier, *(row for row, _ in self.unusable if row not in known)]

    def refuse_unusable(self, task: Task) -> None:
        if self.examples and (task.skip_unusable or not self.unusable):
            return
        if not self.unusable:
            raise InputError(f"{task.name} has no pairs. Give it at least one.")
        reasons = "".join(f"\n  row {row}: {reason}" for row, reason in self.unusable[:5])
        more = f"\n  also rows {listing((row for row, _ in self.unusable[5:]), 100)}" * (len(self.unusable) > 5)
        skip = ", or skip them with skip_unusable=True (--skip-unusable)" if self.examples else ""
        raise InputError(
            f"{len(self.unusable):,} of {len(task):,} rows of {task.name} cannot be used:{reasons}{more}\n"
            f"Correct them{skip}. `circuits check` gives every reason."
        )


def count_unequal(examples: list[Example]) -> int:
    return sum("aligned" in example for example in examples)


def distinct_prompts(examples: list[Example]) -> list[tuple[int, ...]]:
    """The token ids of every clean and corrupted prompt, once each."""
    return list(dict.fromkeys(tuple(ids) for each in examples for ids in (each["clean"], each["corrupted"]) if ids))
