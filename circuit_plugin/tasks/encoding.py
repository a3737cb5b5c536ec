"""Tokenise a task for one model, and find the rows that cannot be used."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any, NamedTuple, NotRequired, TypedDict

from ..errors import InputError, choose, listing
from .alignment import Stretches, align, shared_start
from .answers import deciding_tokens
from .chat import DATE, ChatTemplate, ChatTemplateError
from .loading import is_built_in
from .metrics import KL, METRICS, Metric, find_metric
from .spacing import Ending, is_settled, needs_space
from .spans import as_rendered, counterparts, in_order
from .task import Messages, Pair, Span, Task
from .tokens import continuation, encode_text, show

MAX_PROMPT_TOKENS = 4096
DOUBTED_ROWS, DOUBTED_CHARACTERS = 8, 24
"""How many rows of each kind are put to the model, and how much of an answer."""
LEAST_DOUBTED_SHARE = 0.1
_INVISIBLE = re.compile("[\x00-\x08\x0e-\x1f\xa0\u200b\ufeff]")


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


class _UnusableError(Exception):
    pass


def encode(task: Task, tokenizer: Any, config: Any, metric: Metric, ablation: str, positions: str | None) -> Encoded:
    """`task` must already be fitted to the tokenizer."""
    for role in metric.needs:
        if task.pairs and not any(getattr(pair, role) or pair.problem for pair in task):
            raise InputError(f"{metric.name} needs `{role}`, which {task.name} lacks. Add it, or change metric.")
    if ablation == "corrupted" and task.pairs and not any(pair.corrupted for pair in task):
        raise InputError(f"{task.name} has no corrupted prompts. Add them, or choose the ablation 'mean'.")
    if positions is not None:
        choose("kind of positions", positions, ("token", "span"))

    encoder = _Encoder(task, tokenizer, config.get_text_config(), metric, ablation == "corrupted")
    encoder.check_ids()
    if task.chat_options and not task.chat and all(isinstance(pair.clean, str) for pair in task):
        raise InputError(f"chat_options has no effect on the plain prompts of {task.name}. Add chat=True (--chat).")
    result = Encoded(spans=_span_names(task) if positions == "span" else (), notes=list(task.notes))
    for pair in task:
        try:
            result.examples.append(encoder.example(pair, result.spans))
            result.pairs.append(pair)
        except (_UnusableError, ChatTemplateError) as error:
            result.unusable.append((pair.row, str(error)))
    result.doubts = encoder.doubts(len(result.examples))
    if encoder.template.asked_for_date:
        result.chat_date = f"{DATE:%Y-%m-%d}"
        result.notes.append(f"the chat template asks for today's date, and is always given {result.chat_date}")
    if positions == "token":
        _number_positions(result, task)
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


def count_unequal(examples: list[Example]) -> int:
    return sum("aligned" in example for example in examples)


def distinct_prompts(examples: list[Example]) -> list[tuple[int, ...]]:
    """The token ids of every clean and corrupted prompt, once each."""
    return list(dict.fromkeys(tuple(ids) for each in examples for ids in (each["clean"], each["corrupted"]) if ids))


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


def _spelt(answer: str, ending: Ending) -> str:
    answer = answer.rstrip(" ") or answer
    return " " + answer if needs_space(ending, answer) else answer


class _Encoder:
    def __init__(self, task: Task, tokenizer: Any, config: Any, metric: Metric, paired: bool) -> None:
        self.task, self.tokenizer, self.metric, self.paired = task, tokenizer, metric, paired
        self.vocab_size = config.vocab_size
        self.limit = min(MAX_PROMPT_TOKENS, getattr(config, "max_position_embeddings", None) or MAX_PROMPT_TOKENS)
        self.bos = tokenizer.bos_token_id if task.bos else None
        self.template = ChatTemplate(tokenizer, task.chat_options)
        self.special = set(tokenizer.added_tokens_decoder)
        self.built_in = is_built_in(task)
        self.shortened: set[int] = set()
        self.undecided: set[int] = set()
        self.unsettled: dict[tuple[str, bool], list[tuple[int, list[int], Ending, str]]] = defaultdict(list)
        self.continuation = cache(lambda ending, answer: continuation(tokenizer, ending, answer))
        self.text_of = cache(lambda token: show(tokenizer, [token])[0])
        self.answer_tokens = cache(self._answer_tokens)
        self.compared = cache(self._compared)

    def check_ids(self) -> None:
        """Ids from another tokenizer are wrong in every row, so such a file is refused whole."""
        ids = [(pair, a) for pair in self.task for a in (*pair.answer, *pair.wrong_answer) if isinstance(a, int)]
        remedy = "The file's ids seem to be another tokenizer's. Give the answers as text, or use that model."
        size = min(self.vocab_size, len(self.tokenizer))
        for pair, token in ids:
            if not 0 <= token < size:
                raise InputError(f"Row {pair.row} has token id {token}; this tokenizer has {size:,}. {remedy}")
        # The right ids are all new words or all word endings; those of another tokenizer are a mixture.
        after_word = [(pair, self.text_of(token)) for pair, token in ids if str(pair.clean)[-1:].isalpha()]
        glued = [(pair, text) for pair, text in after_word if text[:1].isalnum()]
        if 0.1 * len(after_word) < len(glued) < 0.9 * len(after_word):
            samples = listing((f"row {pair.row}: {str(pair.clean)[-20:] + text!r}" for pair, text in glued), 3)
            raise InputError(f"Some answer ids decode to pieces of words ({samples}). {remedy}")

    def example(self, pair: Pair, span_names: tuple[str, ...]) -> Example:
        if pair.problem:
            raise _UnusableError(pair.problem)
        for role in self.metric.needs:
            if not getattr(pair, role):
                raise _UnusableError(f"it has no `{role}`")
        text = self._render(pair.clean)
        ending = Ending.of(text)
        exact = self.task.exact_answers or pair.continuation is not None
        respelt = self._opening_a_turn(pair, text) if self._opens_turn(pair.clean) and not exact else pair
        if respelt is not pair:
            ending = ending._replace(spaced=self.template.reply_is_spaced(text))
        # A space that ends the prompt belongs to the answer's first token.
        trim = text.endswith(" ") and any(isinstance(a, str) or self.text_of(a)[:1] == " " for a in pair.answer)
        lead, answers, wrong = self._answers(respelt, ending, trim, exact)
        prompt = self._tokens(text[:-1] if trim else text, pair.clean)
        forced = lead + [tokens[0] for tokens in answers[:-1]]
        clean = prompt + forced
        self._check_length(clean)
        corrupted, aligned = self._corrupted(pair, text, prompt, forced, trim) if self.paired else (None, None)
        if (largest := max(clean + (corrupted or []))) >= self.vocab_size:
            raise _UnusableError(f"the model has no embedding for its token {self.text_of(largest)!r}")
        spans = [0] * len(clean)
        if span_names:
            spans = self._spans(pair, text[:-1] if trim else text, len(prompt), span_names)
            spans = spans[: len(clean) - len(answers)] + [len(span_names) - 1] * len(clean)
        if not (exact or self.built_in or self.metric is KL):
            self._note_if_unsettled(pair, respelt, prompt, ending)
        example: Example = {
            "row": pair.row,
            "clean": clean,
            "corrupted": corrupted,
            "positions": list(range(len(clean) - len(answers), len(clean))),
            "answers": answers,
            "wrong_answers": wrong,
            "spans": spans[: len(clean)],
        }
        return example if aligned is None else example | {"aligned": aligned}

    def _check_length(self, ids: list[int]) -> None:
        if not 0 < len(ids) <= self.limit:
            raise _UnusableError(f"it has {len(ids):,} tokens, and the limit is {self.limit:,}")

    def doubts(self, rows: int) -> list[list[Doubt]]:
        """For each kind of ending that a fair share of the `rows` have, a sample from all over the task."""
        kinds = [each for each in self.unsettled.values() if len(each) >= LEAST_DOUBTED_SHARE * rows]
        samples = [each[:: -(-len(each) // DOUBTED_ROWS)] for each in kinds]
        found = [[doubt for case in sample if (doubt := self._doubt(*case))] for sample in samples]
        return [doubts for doubts in found if doubts]

    def _note_if_unsettled(self, typed: Pair, respelt: Pair, prompt: list[int], ending: Ending) -> None:
        if not typed.answer:
            return
        member = typed.row % len(typed.answer)  # Of a set, one answer for each row.
        answer = typed.answer[member]
        if isinstance(answer, str) and not is_settled(ending, answer):
            scored = _spelt(str(respelt.answer[member]), ending)
            last = ending.text[-1]
            kind = "letter" if last.isalpha() else "digit" if last.isdigit() else last
            self.unsettled[kind, scored.startswith(" ")].append((typed.row, prompt, ending, scored))

    def _doubt(self, row: int, prompt: list[int], ending: Ending, answer: str) -> Doubt | None:
        scored = answer[:DOUBTED_CHARACTERS].rstrip(" ")
        other = scored.lstrip(" ") if scored.startswith(" ") else " " + scored
        scored_ids, other_ids = (self.continuation(ending.text, text) for text in (scored, other))
        if scored_ids == other_ids or not other_ids or max(scored_ids + other_ids) >= self.vocab_size:
            return None
        if len(prompt) + max(len(scored_ids), len(other_ids)) - 1 > self.limit:
            return None
        return Doubt(row, ending.text, scored, other, prompt, scored_ids, other_ids)

    def _is_chat(self, prompt: str | Messages) -> bool:
        return self.task.chat or not isinstance(prompt, str)

    def _opens_turn(self, prompt: str | Messages) -> bool:
        return self.task.chat if isinstance(prompt, str) else prompt[-1][0] != "assistant"

    def _opening_a_turn(self, pair: Pair, text: str) -> Pair:
        """Without the leading spaces of a file made for base models: here the template decides."""
        ids = [answer for answer in (*pair.answer, *pair.wrong_answer) if isinstance(answer, int)]
        spaced = next((self.text_of(token) for token in ids if re.match(r" \S", self.text_of(token))), None)
        if spaced and not (text.endswith(" ") or self.template.reply_is_spaced(text)):
            raise _UnusableError(
                f"an answer's id is that of {spaced!r}, but the assistant's turn starts without a space; "
                "give the answers as text, or insist with exact_answers=True (--exact-answers)"
            )

        def bare(answers: tuple[str | int, ...]) -> tuple[str | int, ...]:
            return tuple(a.lstrip(" ") or a if isinstance(a, str) else a for a in answers)

        return replace(pair, answer=bare(pair.answer), wrong_answer=bare(pair.wrong_answer))

    def _render(self, prompt: str | Messages) -> str:
        if not isinstance(prompt, str):
            return self.template.render(prompt)
        return self.template.render((("user", prompt),)) if self.task.chat else prompt

    def _tokens(self, text: str, prompt: str | Messages) -> list[int]:
        """`text` is that of `prompt`. A conversation has a BOS only if its template writes one."""
        if len(text) > 100 * self.limit:
            raise _UnusableError(f"it has {len(text):,} characters, and the limit is {self.limit:,} tokens")
        ids = encode_text(self.tokenizer, text)
        if self.bos is None or ids[:1] == [self.bos] or self._is_chat(prompt):
            return ids
        already_templated = ids and ids[0] in self.special and ids[0] == self.template.first_token
        return ids if already_templated else [self.bos, *ids]

    def _corrupted(
        self, pair: Pair, text: str, prompt: list[int], forced: list[int], trim: bool
    ) -> tuple[list[int], list[int] | None]:
        """Its tokens and, if the prompts differ in length, the corrupted position of each clean one."""
        if not pair.corrupted:
            raise _UnusableError("it has no corrupted prompt")
        other = self._render(pair.corrupted)
        if pair.continuation is not None:
            text += pair.continuation
        elif trim:
            text, other = text[:-1], other.removesuffix(" ")
        clean = prompt if pair.continuation is None else self._tokens(text, pair.clean)
        corrupted, aligned, length = self._tokens(other, pair.corrupted), None, len(prompt) + len(forced)
        if len(clean) == len(corrupted):
            corrupted = (corrupted + forced)[:length]
        else:
            if pair.continuation is None:
                self._check_length(corrupted)
            aligned = align(clean, corrupted, self._spans_on_both(pair, (text, other), (len(clean), len(corrupted))))
            aligned = [*aligned, *range(len(corrupted), len(corrupted) + len(forced))][:length]
            corrupted = (corrupted + forced)[: max(aligned) + 1]
        self._check_length(corrupted)
        if corrupted == prompt + forced:
            raise _UnusableError("the clean and corrupted prompts are the same")
        return corrupted, None if aligned == list(range(len(corrupted))) else aligned

    def _spans_on_both(self, pair: Pair, texts: tuple[str, str], lengths: tuple[int, int]) -> list[Stretches]:
        """Each named span's positions in the clean and in the corrupted prompt, where both can be told."""
        if not (pair.spans and pair.corrupted):
            return []
        own = in_order(pair.spans)
        other = pair.corrupted_spans or counterparts(pair.clean, own, pair.corrupted)
        clean = self._span_positions(pair.clean, own, texts[0], lengths[0])
        corrupted = self._span_positions(pair.corrupted, other, texts[1], lengths[1])
        return list(zip(clean, corrupted, strict=True)) if clean and corrupted else []

    def _span_positions(
        self, prompt: str | Messages, spans: Sequence[Span], text: str, length: int
    ) -> list[range] | None:
        """`text` is the rendered prompt, and `length` its number of tokens with any BOS."""
        rendered = as_rendered(prompt, spans, self._render)
        if rendered is None:
            return None
        offsets = self.tokenizer(text, add_special_tokens=False, return_offsets_mapping=True)["offset_mapping"]
        numbered, found = list(enumerate(offsets, length - len(offsets))), []
        for _, first, last in rendered:
            inside = [position for position, (start, end) in numbered if start < last and end > first]
            found.append(range(inside[0], inside[-1] + 1) if inside else range(0))
        return found

    def _answers(
        self, pair: Pair, ending: Ending, trim: bool, exact: bool
    ) -> tuple[list[int], list[list[int]], list[list[int]]]:
        """Tokens that join the prompt, then the right and the wrong tokens at each answer position."""
        if not pair.answer:
            return [], [[]], [[]]
        if len(pair.answer) == 1 and (not pair.wrong_answer or self.metric is METRICS["log_prob"]):
            lead, ids = self._split_lead(self.answer_tokens(pair.answer[0], ending, trim, exact))
            return lead, [[token] for token in ids], [[] for _ in ids]
        spaced = all(isinstance(a, int) or a.startswith(" ") for a in (pair.answer[0], pair.answer[-1]))
        if spaced and self.task.single_token_sets:
            ending = Ending(" a")  # One tokenisation then serves every row of a long list.
        lead, right, wrong, shortened, undecided = self.compared(pair.answer, pair.wrong_answer, ending, trim, exact)
        if shortened:
            self.shortened.add(pair.row)
        if undecided:
            self.undecided.add(pair.row)
        return lead, [right], [wrong]

    def _compared(
        self, answer: tuple[str | int, ...], wrong_answer: tuple[str | int, ...], *context: Any
    ) -> tuple[list[int], list[int], list[int], bool, bool]:
        """As `deciding_tokens`; then whether an answer goes on after the scored token, and whether one is left out."""
        sets = [[self.answer_tokens(a, *context) for a in each] for each in (answer, wrong_answer)]
        if self.task.single_token_sets:
            sets = [[ids for ids in each if len(ids) == 1] for each in sets]
        members = sets[0] + sets[1]
        if not sets[0] or (wrong_answer and not sets[1]):
            raise _UnusableError("none of its answers is a single token")
        if wrong_answer and self.metric not in (KL, METRICS["log_prob"]):
            if (found := deciding_tokens(*sets)) is None:
                raise _UnusableError(
                    f"one of the answer {answer[0]!r} and the wrong answer {wrong_answer[0]!r} is the start of the "
                    "other, so no token decides between them; end the shorter with what follows it, such as a full stop"
                )
            lead, right, wrong = found
        else:
            lead = members[0][: shared_start(*(self._split_lead(ids)[0] for ids in members))]
            right, wrong = (list(dict.fromkeys(ids[len(lead)] for ids in each)) for each in sets)
        scored = {(*lead, token) for token in (*right, *wrong)}
        undecided = any(tuple(ids[: len(lead) + 1]) not in scored for ids in members)
        return lead, right, wrong, any(len(ids) > len(lead) + 1 for ids in members), undecided

    def _answer_tokens(self, answer: str | int, ending: Ending, trim: bool, exact: bool) -> list[int]:
        if isinstance(answer, int):
            return [answer]
        answer = answer if exact else _spelt(answer, ending)
        if trim:
            answer = " " + answer.removeprefix(" ")
        ids = self.continuation(ending.text[:-1] if trim else ending.text, answer)
        unknown = self.tokenizer.unk_token_id in ids and self.tokenizer.unk_token not in answer
        if not ids or unknown or max(ids) >= self.vocab_size:
            raise _UnusableError(f"the model has no token for the answer {answer!r}")
        return ids

    def _split_lead(self, ids: list[int]) -> tuple[list[int], list[int]]:
        count = next((index for index, token in enumerate(ids) if self.text_of(token).strip(" ")), 0)
        return ids[:count], ids[count:]

    def _spans(self, pair: Pair, text: str, length: int, names: tuple[str, ...]) -> list[int]:
        """The span of each prompt token: a named one, or the stretch that follows one."""
        found = self._span_positions(pair.clean, pair.spans, text, length)
        if found is None:
            raise _UnusableError("the chat template drops or repeats the text of a span")
        labels, gap = [], "start"
        for position in range(length):
            inside = [span[0] for span, positions in zip(pair.spans, found, strict=True) if position in positions]
            if len(set(inside)) > 1:
                raise _UnusableError(f"the spans {listing(inside)} share a token; a token can be in only one")
            labels.append(inside[0] if inside else gap)
            gap = f"after {inside[0]}" if inside else gap
        return [names.index(label) for label in labels] + [names.index(gap)] * self.limit
