"""Which pairs of a task had no part in finding a circuit."""

from __future__ import annotations

from base64 import urlsafe_b64encode
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import xxhash

from ..errors import InputError, counted
from ..graph.provenance import TaskRecord
from .encoding import checked_task
from .task import Pair, Task, parts_as_recorded

_MARK_LENGTH = 8


def prompt_marks(pairs: Iterable[Pair]) -> str:
    """Short digests of the clean prompts, by which they are known again in a file that has since been edited."""
    return "".join(sorted({_mark(pair) for pair in pairs}))


def seen_pairs(task: Task, recorded: TaskRecord) -> set[Pair]:
    """The pairs whose clean prompt is among those of the `recorded` task."""
    marks = recorded.get("prompts", "")
    known = {marks[start : start + _MARK_LENGTH] for start in range(0, len(marks), _MARK_LENGTH)}
    return {pair for pair in task if _mark(pair) in known}


def held_out(
    task: Task, recorded: Sequence[TaskRecord], tokenizer: Any, config: Any, positions: str | None = None
) -> tuple[Task | None, Task]:
    """The training pairs of the first circuit, if they can be told, and the pairs that found none of the circuits.

    `recorded` has each circuit's provenance of its task.
    """
    whole = checked_task(task, tokenizer, config, positions)
    parts = [_parts(whole, each) for each in recorded]
    train, test = parts[0]
    unseen = set(test.pairs)
    for (known, others), each in zip(parts, recorded, strict=True):
        unseen &= set(others.pairs) if known else unseen - seen_pairs(test, each)
    pairs = tuple(pair for pair in test if pair in unseen)
    if all(pair.row in whole.origin["skipped_rows"] for pair in pairs):
        raise InputError(
            f"Every pair of {task.name} helped to find the circuit, so its figures there would flatter it. "
            "Give other pairs, or measure these anyway with --all-pairs."
        )
    if left_out := len(test) - len(pairs):
        test = replace(
            test, pairs=pairs, notes=(*test.notes, f"left out {counted(left_out, 'pair')} used in discovery")
        )
    return train, test


def _parts(task: Task, recorded: TaskRecord) -> tuple[Task | None, Task]:
    """An audit splits only the rows that it could use, so those are tried too."""
    train, test = parts_as_recorded(task, recorded)
    if train is None and (skipped := set(recorded.get("skipped_rows", ()))):
        used = replace(task, pairs=tuple(pair for pair in task if pair.row not in skipped))
        if (parts := parts_as_recorded(used, recorded))[0] is not None:
            return parts
    return train, test


def _mark(pair: Pair) -> str:
    return urlsafe_b64encode(xxhash.xxh3_64_digest(ascii(pair.clean).encode())).decode()[:_MARK_LENGTH]
