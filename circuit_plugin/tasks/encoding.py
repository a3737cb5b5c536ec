"""Tokenise a task for one model, and find the rows that cannot be used."""

from __future__ import annotations

import re
from dataclasses import replace
from typing import Any

from ..errors import InputError, choose, listing
from ..graph.positions import KINDS, parts
from .chat import DATE, ChatTemplateError
from .encoder import Encoder, UnusableError
from .example import Encoded, count_unequal
from .metrics import Metric, find_metric
from .task import Task

PAIRS_AT_ONCE = 500
_INVISIBLE = re.compile("[\x00-\x08\x0e-\x1f\xa0\u200b\ufeff]")


def encode(task: Task, tokenizer: Any, config: Any, metric: Metric, ablation: str, positions: str | None) -> Encoded:
    """`task` must already be fitted to the tokenizer."""
    for role in metric.needs:
        if task.pairs and not any(getattr(pair, role) or pair.problem for pair in task):
            raise InputError(f"{metric.name} needs `{role}`, which {task.name} lacks. Add it, or change metric.")
    if ablation == "corrupted" and task.pairs and not any(pair.corrupted for pair in task):
        raise InputError(f"{task.name} has no corrupted prompts. Add them, or choose the ablation 'mean'.")
    if positions is not None:
        choose("kind of positions", positions, KINDS)

    encoder = Encoder(task, tokenizer, config.get_text_config(), metric, ablation == "corrupted")
    encoder.check_ids()
    if task.chat_options and not task.chat and all(isinstance(pair.clean, str) for pair in task):
        raise InputError(f"chat_options has no effect on the plain prompts of {task.name}. Add chat=True (--chat).")
    result = Encoded(spans=() if positions in (None, "token") else _span_names(task), notes=list(task.notes))
    for number, pair in enumerate(task):
        if number % PAIRS_AT_ONCE == 0:
            encoder.tokenise_ahead(task.pairs[number : number + PAIRS_AT_ONCE])
        try:
            result.examples.append(encoder.example(pair, result.spans))
            result.pairs.append(pair)
        except (UnusableError, ChatTemplateError) as error:
            result.unusable.append((pair.row, str(error)))
    result.doubts = encoder.doubts(len(result.examples))
    if encoder.template.asked_for_date:
        result.chat_date = f"{DATE:%Y-%m-%d}"
        result.notes.append(f"the chat template asks for today's date, and is always given {result.chat_date}")
    if positions == "token":
        _number_positions(result, task)
    elif positions == "span[-1]":
        _divide_spans(result, task)
    repeats = len(task) - len({(pair.clean, pair.corrupted, pair.answer, pair.wrong_answer) for pair in task})
    if repeats:
        result.notes.append(
            f"{repeats:,} rows repeat an earlier one, and count again"
            if repeats > 1
            else "a row repeats an earlier one, and counts again"
        )
    if hidden := [pair.row for pair in task if _INVISIBLE.search(f"{pair.clean} {pair.corrupted}")]:
        result.notes.append(f"no-break spaces or control characters are tokenised as typed in row {listing(hidden)}")
    if encoder.shortened:
        result.notes.append(f"{len(encoder.shortened):,} rows have answers of several tokens, scored on one")
    if encoder.undecided:
        result.notes.append(f"{len(encoder.undecided):,} rows leave out answers whose token also starts a wrong one")
    if unequal := count_unequal(result.examples):
        result.notes.append(f"{unequal:,} of {len(result.examples):,} pairs differ in length, and are aligned")
    return result


def encode_usable(task: Task, tokenizer: Any, config: Any, positions: str | None = None) -> Encoded:
    """Encode a fitted task with its own metric and ablation. Unusable rows are refused, unless it skips them."""
    encoded = encode(task, tokenizer, config, find_metric(task.metric), task.default_ablation, positions)
    encoded.refuse_unusable(task)
    return encoded


def checked_task(task: Task, tokenizer: Any, config: Any, positions: str | None = None) -> Task:
    """The fitted task, after every row has been checked. It keeps its unusable rows, and so splits as it did."""
    task = task.fit(tokenizer)
    skipped = encode_usable(task, tokenizer, config, positions).skipped_rows(task)
    return replace(task, origin={**task.origin, "skipped_rows": skipped})


def usable_task(task: Task, tokenizer: Any, config: Any, positions: str | None = None) -> Task:
    """The fitted task without its unusable rows."""
    task = task.fit(tokenizer)
    encoded = encode_usable(task, tokenizer, config, positions)
    return replace(task, pairs=tuple(encoded.pairs), origin={**task.origin, "skipped_rows": encoded.skipped_rows(task)})


def _span_names(task: Task) -> tuple[str, ...]:
    named = task.spans
    if not named:
        raise InputError(f"{task.name} names no spans. Add `span:NAME` columns, or use positions by 'token'.")
    if {"start", "last"} & set(named):
        raise InputError("The span names 'start' and 'last' are given to every task. Choose others.")
    return ("start", *(span for name in named for span in (name, f"after {name}")), "last")


def _number_positions(result: Encoded, task: Task) -> None:
    lengths = sorted({len(example["clean"]) for example in result.examples})
    if len(lengths) > 1:
        raise InputError(
            f"The prompts of {task.name} have {listing(lengths)} tokens, so their positions do not correspond. "
            "Use positions by 'span', or prompts of one length."
        )
    for example in result.examples:
        example["spans"] = list(range(lengths[0]))
    result.spans = tuple(map(str, range(lengths[0] if lengths else 0)))


def _divide_spans(result: Encoded, task: Task) -> None:
    """Make the last token of each named span a span of its own."""
    whole = result.spans
    result.spans = tuple(part for name in whole for part in (parts(name) if name in task.spans else [name]))
    for example in result.examples:
        names = [whole[span] for span in example["spans"]]
        example["spans"] = [
            result.spans.index(parts(name)[name != following] if name in task.spans else name)
            for name, following in zip(names, [*names[1:], None], strict=True)
        ]
