"""A batch of pairs, laid out so that no token is computed twice or for nothing.

The engine works on *rows*, one for each token that it computes, in this order:

    answer rows | other live rows | prefix rows

Prefix rows come before a pair's first differing token. They are the same in every run, so only the
ablated run computes them, and once for all the pairs that share them. Padding has no row. Whatever
only feeds the logits is computed on the answer rows alone.

Rows are those of the clean prompts. Corrupted prompts of other lengths run in a batch of their own, the `counterpart`.
"""

from __future__ import annotations

from itertools import chain, groupby
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from ..tasks.metrics import Target

if TYPE_CHECKING:
    from collections.abc import Sequence

    from jaxtyping import Bool, Float, Int, Shaped

    from ..tasks.example import Example
    from ..tasks.metrics import Metric


def first_live(example: Example, spared: int) -> int:
    """The first position at which a patched run can differ from the ablated one, or is scored.

    `spared` is how many tokens at the start an ablation without a corrupted prompt leaves alone.
    """
    if example["corrupted"] is None:
        return min(spared, example["positions"][0])
    aligned, scored = aligned_positions(example), example["positions"][0]
    for index in range(last := min(scored, aligned[scored])):
        if aligned[index] != index or example["clean"][index] != example["corrupted"][index]:
            return index
    return last


def aligned_positions(example: Example) -> Sequence[int]:
    """For each clean position, the corrupted one that it takes its ablated values from."""
    return example.get("aligned") or range(len(example["clean"]))


def unscored(clean: list[int], corrupted: list[int], positions: list[int]) -> Example:
    """A pair with no answers and no spans."""
    none: list[list[int]] = [[] for _ in positions]
    return {
        "row": 0,
        "clean": clean,
        "corrupted": corrupted,
        "positions": positions,
        "answers": none,
        "wrong_answers": none,
        "spans": [0] * len(clean),
    }


class Batch:
    def __init__(
        self,
        examples: list[Example],
        device: torch.device,
        spared: int = 0,
        starts: list[int] | None = None,
        ordered: bool = False,
    ) -> None:
        """`starts` overrides each pair's first live position. `ordered` is whether spans are token positions."""
        self.examples, self.ordered = examples, ordered
        self.is_ragged = any("aligned" in example for example in examples)
        self.size, self.width = len(examples), max(len(example["clean"]) for example in examples)
        # Padding goes on the right, where causal attention never looks, so no mask is needed.
        clean = self._padded([example["clean"] for example in examples])
        corrupted = [] if self.is_ragged else self._padded([x["corrupted"] or x["clean"] for x in examples])

        self.starts = starts = starts or [first_live(example, spared) for example in examples]
        live = sorted(
            (position not in example["positions"], example["spans"][position], pair, position)
            for pair, example in enumerate(examples)
            for position in range(starts[pair], len(example["clean"]))
        )
        self.n_live = len(live)
        self.n_answers = sum(len(example["positions"]) for example in examples)
        self.spans = [span for _, span, _, _ in live]
        cells = [(pair, position) for _, _, pair, position in live]
        row_at = {cell: row for row, cell in enumerate(cells)}
        prefixes: dict[tuple[int, int], int] = {}
        for pair, example in enumerate(examples):
            row = -1
            for position in range(starts[pair]):
                row = prefixes.setdefault((row, example["clean"][position]), len(cells))
                if row == len(cells):
                    cells.append((pair, position))
                row_at[pair, position] = row
        self.n_rows = len(cells)
        self.places = cells
        """Each row's pair and position, which `pair` and `position` have on the device."""
        # Padding repeats its own pair's last row, so that one pair's overflow cannot reach another.
        spread = [
            row_at[pair, min(position, len(example["clean"]) - 1)]
            for pair, example in enumerate(examples)
            for position in range(self.width)
        ]

        scored = [(examples[pair], examples[pair]["positions"].index(at)) for pair, at in cells[: self.n_answers]]
        marks = [
            [(row, token) for row, (example, at) in enumerate(scored) for token in example[kind][at]]  # type: ignore[literal-required]
            for kind in ("answers", "wrong_answers")
        ]
        tokens = sorted({token for cells in marks for _, token in cells})
        columns = [[cell[side] for cell in each] for each in (cells, *marks) for side in (0, 1)]
        parts = [clean, corrupted, spread, self.spans, tokens, *columns]
        # One transfer for all.
        found = torch.tensor(list(chain.from_iterable(parts)), device=device).split(list(map(len, parts)))
        self.clean, self.corrupted = (ids.view(-1, self.width) for ids in found[:2])
        self._spread, self.span_numbers, self.answer_tokens, self.pair, self.position = found[2:7]
        self._marks, self.cells = [found[7:9], found[9:]], self.pair * self.width + self.position

    def aligned(self) -> Int[Tensor, "row"]:
        """For each row, its position in the corrupted prompt."""
        maps = [aligned_positions(example) for example in self.examples]
        return torch.tensor([maps[pair][position] for pair, position in self.places], device=self.pair.device)

    def counterpart(self) -> tuple[Batch, Int[Tensor, "row"]]:
        """A batch of the corrupted prompts alone, and for each row of this one, the row of it that is aligned."""
        alone = []
        for example in self.examples:
            ids, aligned = example["corrupted"] or example["clean"], aligned_positions(example)
            alone.append(unscored(ids, ids, sorted({aligned[position] for position in example["positions"]})))
        other = Batch(alone, self.pair.device, starts=self.starts)
        return other, other._spread[self.pair * other.width + self.aligned()]

    def _padded(self, prompts: list[list[int]]) -> list[int]:
        return [token for ids in prompts for token in ids + ids[-1:] * (self.width - len(ids))]

    def real_tokens(self) -> Bool[Tensor, "pair pos"]:
        """False where there is padding."""
        lengths = torch.tensor([len(example["clean"]) for example in self.examples])
        return (torch.arange(self.width) < lengths[:, None]).to(self.pair.device)

    def spread(self, rows: Shaped[Tensor, "row ..."]) -> Shaped[Tensor, "pair pos ..."]:
        """Lay rows out as the model expects its tokens."""
        return rows.index_select(0, self._spread.to(rows.device)).unflatten(0, (self.size, self.width))

    def gather(self, tokens: Shaped[Tensor, "pair_pos ..."], count: int) -> Shaped[Tensor, "row ..."]:
        """The first `count` rows, from values for every cell of the batch."""
        return tokens.index_select(0, self.cells[:count].to(tokens.device))

    def by_span(self, values: Shaped[Tensor, "#span ..."]) -> Shaped[Tensor, "live ..."]:
        """For each live row, its span's value, or the only one."""
        if len(values) == 1:
            return values.expand(self.n_live, *values.shape[1:])
        return values.index_select(0, self.span_numbers.to(values.device))

    def segments(self, count: int) -> list[tuple[int, int, int]]:
        """The first `count` rows as runs of one span: (span, start, stop)."""
        runs, start = [], 0
        for span, rows in groupby(self.spans[:count]):
            runs.append((span, start, start := start + len(list(rows))))
        return runs

    def by_pair(self, values: Float[Tensor, "row ..."]) -> Float[Tensor, "pair ..."]:
        """Add up values for the first rows into one for each pair."""
        return values.new_zeros(self.size, *values.shape[1:]).index_add(
            0, self.pair[: len(values)].to(values.device), values
        )

    def vocabulary(self, metrics: list[Metric]) -> Int[Tensor, "vocab"] | None:
        """The only tokens whose logits these metrics read, or None if they need all."""
        return self.answer_tokens if all(metric.narrow for metric in metrics) else None

    def score(
        self,
        metric: Metric,
        logits: Float[Tensor, "answer vocab"],
        model_logits: Float[Tensor, "answer vocab"],
        vocabulary: Int[Tensor, "vocab"] | None = None,
    ) -> Float[Tensor, "pair"]:
        """The metric of each pair, summed over its answer positions."""
        if vocabulary is None and metric.narrow:
            vocabulary = self.answer_tokens
            logits, model_logits = logits[:, vocabulary], model_logits[:, vocabulary]
        masks = []
        for rows, tokens in self._marks:
            mask = torch.zeros_like(logits, dtype=torch.bool)
            mask[rows, tokens if vocabulary is None else torch.searchsorted(vocabulary, tokens.contiguous())] = True
            masks.append(mask)
        return self.by_pair(metric(logits, Target(masks[0], masks[1], model_logits)))
