"""Make corrupted prompts: swap in another row's spans, and take its answer as the wrong one.

Rows are partnered two by two, so that a split can keep each couple together. A row looks first among those with the
same words around their spans. It never leaves its `split` or its `template`.
"""

from __future__ import annotations

import random
from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import replace
from itertools import islice, pairwise

from ..errors import listing
from .spans import flat_text, in_order, with_texts
from .task import Messages, Pair, Span

TRIED = 100
"""How many different answers are tried as a row's partner."""


def with_swaps(pairs: Iterable[Pair], names: Collection[str], seed: int) -> tuple[Pair, ...]:
    """`names` are the spans to swap. A row that finds no partner is unusable."""
    rows = [_Row(pair, names) for pair in pairs]
    rng, groups = random.Random(seed), defaultdict[object, list[_Row]](list)
    usable = [row for row in rows if not row.pair.problem]
    # A prompt may stand in several rows, each with one of its right answers. None of them can be its wrong one.
    right: dict[object, set[str]] = defaultdict(set)
    for row in usable:
        right[row.pair.clean].update(row.answers)
    for row in usable:
        row.answers = tuple(sorted(right[row.pair.clean]))
    for row in rng.sample(usable, len(usable)):
        groups[row.pair.split, row.pair.template].append(row)
    for group in groups.values():
        frames: dict[object, list[_Row]] = defaultdict(list)
        for row in group:
            frames[row.frame].append(row)
        for alike in frames.values():
            _partner(alike, rng)
        _partner(group, rng)
    return tuple(row.swapped() for row in rows)


class _Row:
    def __init__(self, pair: Pair, names: Collection[str]) -> None:
        self.partner: _Row | None = None
        self.spans = in_order(pair.spans)
        self.texts = {name: flat_text(pair.clean)[start:end] for name, start, end in self.spans if name in names}
        if not pair.problem and (missing := set(names) - set(self.texts)):
            pair = replace(pair, problem=f"it has no span {listing(sorted(missing))}")
        if not pair.problem and any(a[2] > b[1] for a, b in pairwise(self.spans)):
            pair = replace(pair, problem="its spans overlap")
        self.pair, self.answers = pair, tuple(str(answer).strip().casefold() for answer in pair.answer)
        self.frame = None if pair.problem else self._filled(dict.fromkeys(self.texts, ""))[0]

    def suits(self, other: _Row) -> bool:
        """No token would decide between an answer and one that merely goes on from it."""
        alike = any(a.startswith(b) or b.startswith(a) for a in self.answers for b in other.answers)
        return not alike and self.texts != other.texts

    def swapped(self) -> Pair:
        pair = self.pair
        if self.partner is None:
            lonely = "there are too few rows to swap with: it needs another with a different span and answer"
            return replace(pair, problem=pair.problem or lonely)
        corrupted, spans = self._filled(self.partner.texts)
        wrong = pair.wrong_answer or self.partner.pair.answer
        return replace(pair, corrupted=corrupted, corrupted_spans=spans, wrong_answer=wrong)

    def _filled(self, texts: dict[str, str]) -> tuple[str | Messages, tuple[Span, ...]]:
        own = flat_text(self.pair.clean)
        return with_texts(self.pair.clean, self.spans, [texts.get(name, own[a:b]) for name, a, b in self.spans])


def _partner(rows: list[_Row], rng: random.Random) -> None:
    """Couple the rows that have no partner. One that is left over borrows another couple's."""
    waiting: dict[object, list[_Row]] = {}
    everyone: dict[object, list[_Row]] = defaultdict(list)
    for row in rows:
        everyone[row.answers or row].append(row)
        if row.partner is None:
            key = next((key for key in islice(waiting, TRIED) if row.suits(waiting[key][-1])), None)
            if key is None:
                waiting.setdefault(row.answers or row, []).append(row)
                continue
            row.partner = waiting[key].pop()
            row.partner.partner = row
            if not waiting[key]:
                del waiting[key]
    kinds = list(everyone.values())
    for row in (row for left in waiting.values() for row in left):
        others = (rng.choice(kind) for kind in rng.sample(kinds, min(len(kinds), TRIED)))
        row.partner = next(filter(row.suits, others), None)
