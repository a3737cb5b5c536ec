"""A task: prompt pairs, with the choices that say how they are tokenised and scored."""

from __future__ import annotations

import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import numpy as np
import xxhash

from ..errors import InputError, choose, flag, listing, whole_number
from ..graph.display import SHOWN_ROWS, html_table
from ..graph.provenance import SplitStep, TaskRecord

if TYPE_CHECKING:
    from .metrics import MetricFunction

WAYS_TO_SPLIT = ("prompt", "clean", "template")
ABLATIONS = ("corrupted", "mean", "position-mean", "zero")

type Messages = tuple[tuple[str, str], ...]
"""A conversation, as (role, content)."""
type Span = tuple[str, int, int]
"""A named stretch of a prompt: (name, first character, end)."""


@dataclass(frozen=True)
class Pair:
    clean: str | Messages
    corrupted: str | Messages | None = None
    answer: tuple[str | int, ...] = ()
    """The right answers, as text or as token ids."""
    wrong_answer: tuple[str | int, ...] = ()
    spans: tuple[Span, ...] = ()
    """Those of the clean prompt."""
    row: int = 0
    """Where the pair stands in its source: a line of a text file, or else a record, counted from 1."""
    split: str | None = None
    template: str | None = None
    continuation: str | None = None
    """The clean text from the answer on. Where it is given, `corrupted` includes its own."""
    problem: str | None = None
    """Why the row cannot be used, whatever the model."""
    corrupted_spans: tuple[Span, ...] = field(default=(), repr=False)
    """Where the spans are in the corrupted prompt, if it was made by swapping them."""


@dataclass(frozen=True, repr=False)
class Task:
    """Make one with `load_task`. Slices and splits keep its settings."""

    name: str
    pairs: tuple[Pair, ...]
    metric: str | MetricFunction
    ablation: str | None = None
    """None leaves the choice open: corrupted where there are corrupted prompts, and otherwise mean."""
    bos: bool = True
    chat: bool = False
    skip_unusable: bool = False
    exact_answers: bool = False
    """Score answers as they are written, with no space added, dropped or questioned."""
    single_token_sets: bool = False
    """Leave answers of several tokens out of their sets."""
    spans: tuple[str, ...] = ()
    """The span names of the whole task, which its parts keep so that their graphs agree."""
    notes: tuple[str, ...] = ()
    origin: TaskRecord = field(default_factory=lambda: TaskRecord(), compare=False)
    """How the pairs were generated and split, for provenance."""
    refit: Callable[[Any], Task] | None = field(default=None, compare=False)
    """For generated pairs and lists of verbs: makes them again, from the words that suit a tokenizer."""
    only_correct: bool = False
    """Leave out, and count, the pairs that the model gets wrong."""
    chat_options: dict[str, Any] = field(default_factory=dict, hash=False)
    """Variables for the chat template."""

    def __post_init__(self) -> None:
        if self.ablation is not None:
            choose("ablation", self.ablation, ABLATIONS)
        for name in ("bos", "chat", "skip_unusable", "exact_answers", "only_correct"):
            flag(name, getattr(self, name))
        if not self.spans:
            object.__setattr__(self, "spans", tuple(sorted({span[0] for pair in self.pairs for span in pair.spans})))

    def __len__(self) -> int:
        return len(self.pairs)

    def __iter__(self) -> Iterator[Pair]:
        return iter(self.pairs)

    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            refit = self.refit and (lambda tokenizer: self.fit(tokenizer)[index])
            return replace(self, pairs=self.pairs[index], refit=refit)
        return self.pairs[index]

    def __repr__(self) -> str:
        return f"Task({self.name!r}, {len(self):,} pairs)"

    def _repr_html_(self) -> str:
        import pyarrow as pa

        def text(prompt: str | Messages | None) -> str | None:
            return prompt if isinstance(prompt, str | None) else " ".join(f"[{role}] {said}" for role, said in prompt)

        rows = [
            {"row": x.row, "clean": text(x.clean), "corrupted": text(x.corrupted)}
            | {name: listing(map(repr, getattr(x, name)), 4) for name in ("answer", "wrong_answer")}
            for x in self.pairs[:SHOWN_ROWS]
        ]
        return html_table(repr(self), pa.Table.from_pylist(rows), min(len(self), SHOWN_ROWS))

    @property
    def default_ablation(self) -> str:
        return self.ablation or ("corrupted" if any(pair.corrupted for pair in self.pairs) else "mean")

    def fit(self, tokenizer: Any) -> Task:
        """The pairs that a model with this tokenizer is given. Only generated pairs and verb lists depend on it."""
        if self.refit is None:
            return self
        fitted = self.refit(tokenizer)
        return replace(self, pairs=fitted.pairs, notes=fitted.notes, origin=self.origin | fitted.origin, refit=None)

    def only(self, rows: Iterable[int]) -> Task:
        """The pairs of these rows, as a result's `rows` numbers them. Results record that the task was filtered."""
        wanted = set(rows)
        if not wanted or (unknown := wanted - {pair.row for pair in self.pairs}):
            fault = f"{self.name} has no row {listing(sorted(unknown))}" if wanted else "No row was given"
            raise InputError(f"{fault}. Give some of a result's `rows`.")
        pairs = tuple(pair for pair in self.pairs if pair.row in wanted)
        origin: TaskRecord = {
            **self.origin,
            "filtered_out": self.origin.get("filtered_out", 0) + len(self) - len(pairs),
        }
        refit = self.refit and (lambda tokenizer: self.fit(tokenizer).only(wanted))
        return replace(self, pairs=pairs, origin=origin, refit=refit)

    def split(self, test: float = 0.5, seed: int = 0, by: str | None = None) -> tuple[Task, Task]:
        """Training and test pairs, with about the share `test` in the second.

        `by` says what the two may not share: any "prompt", clean or corrupted; a "clean" prompt; or a
        "template". The default follows the file's `split` column if it has one, and is otherwise "prompt".
        """
        if not 0 < test < 1:
            raise InputError(f"test is {test!r}. Give the share of pairs to hold out, between 0 and 1.")
        whole_number("seed", seed, least=0)
        if by is None and len({pair.split == "train" for pair in self.pairs if pair.split}) == 2:
            by = "column"
        else:
            by = choose("way to split", by or "prompt", WAYS_TO_SPLIT)

        step: SplitStep = {"test": test, "seed": seed, "by": by}
        return self._part({"part": "train", **step}), self._part({"part": "test", **step})

    def _part(self, step: SplitStep) -> Task:
        """The step records what was divided: with one seed, the halves of two different sets of pairs can overlap."""
        flags = _held_out(self.pairs, step["test"], step["seed"], step["by"])
        pairs = tuple(pair for pair, held in zip(self.pairs, flags, strict=True) if held == (step["part"] == "test"))
        origin: TaskRecord = {
            **self.origin,
            "splits": [*self.origin.get("splits", []), {**step, "of": _digest(self.pairs)}],
        }
        refit = self.refit and (lambda tokenizer: self.fit(tokenizer)._part(step))
        return replace(self, pairs=pairs, origin=origin, refit=refit)


def parts_as_recorded(task: Task, recorded: TaskRecord) -> tuple[Task | None, Task]:
    """The training and test pairs, if `recorded` is the provenance of this task's training part. Else None, and all."""
    train, test = task, None
    for step in recorded.get("splits", ()):
        if step["part"] != "train" or step.get("of") != _digest(train.pairs):
            return None, task if test is None else test
        train, rest = train.split(step["test"], step["seed"], None if step["by"] == "column" else step["by"])
        test = rest if test is None else test
    return (None, task) if test is None else (train, test)


def _digest(pairs: Sequence[Pair]) -> str:
    """Of all that decides how pairs are split."""
    return xxhash.xxh3_64_hexdigest(repr([(x.clean, x.corrupted, x.split, x.template) for x in pairs]).encode())


def _held_out(pairs: Sequence[Pair], share: float, seed: int, by: str) -> list[bool]:
    if by == "column":
        return _follow_column(pairs)
    if by == "template" and not all(pair.template for pair in pairs):
        raise InputError("Some pairs name no template. Add a `template` column, or split by 'prompt'.")
    groups = _groups(pairs, by)
    sizes = np.bincount(groups)
    order = list(range(len(sizes)))
    random.Random(seed).shuffle(order)
    wanted, count = min(max(1, round(share * len(pairs))), len(pairs) - 1), 0
    chosen = np.zeros(len(sizes), dtype=bool)
    for group in order:
        if abs(count + sizes[group] - wanted) < abs(count - wanted):
            chosen[group], count = True, count + int(sizes[group])
    if len(sizes) < 2 or not 0 < count < len(pairs) or abs(count - wanted) > 0.25 * len(pairs) + 1:
        raise InputError(
            f"Cannot hold out {share:.0%} of {len(pairs):,} pairs by {by}: {sizes.max():,} of them are tied "
            "together by what they share. Add pairs or, if they share corrupted prompts, split by 'clean' "
            "(--split-by clean)."
        )
    return chosen[groups].tolist()


def _groups(pairs: Sequence[Pair], by: str) -> np.ndarray:
    """A number for each pair, equal for pairs that must stay together."""
    from scipy.cluster.hierarchy import DisjointSet

    tied = DisjointSet()
    for pair in pairs:
        others = [pair.corrupted] if by != "clean" and pair.corrupted else []
        others += [(pair.template,)] if by == "template" else []  # type: ignore[list-item]
        tied.add(pair.clean)
        for other in others:
            tied.add(other)
            tied.merge(pair.clean, other)
    numbers: dict[object, int] = {}
    return np.array([numbers.setdefault(tied[pair.clean], len(numbers)) for pair in pairs])


def _follow_column(pairs: Sequence[Pair]) -> list[bool]:
    flags = [pair.split not in ("train", None) for pair in pairs]
    trained = {
        text for pair, held in zip(pairs, flags, strict=True) if not held for text in (pair.clean, pair.corrupted)
    }
    for pair, held in zip(pairs, flags, strict=True):
        if held and trained & {pair.clean, pair.corrupted} - {None}:
            raise InputError(
                f"Row {pair.row} is marked {pair.split!r}, but shares a prompt with a training row. "
                "Remove one of them, or split by 'prompt' or 'clean'."
            )
    return flags
