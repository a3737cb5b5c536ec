"""Turn one pair into an example: its prompts' tokens, their alignment, the scored answers and the spans."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from typing import Any

from ..errors import InputError, listing
from .alignment import Stretches, align, shared_start
from .answers import deciding_tokens
from .chat import ChatTemplate
from .example import Doubt, Example
from .loading import is_built_in
from .metrics import KL, METRICS, Metric
from .spacing import Ending, is_settled, needs_space
from .spans import as_rendered, counterparts, in_order
from .task import Messages, Pair, Span, Task
from .tokens import continuation, encode_text, show

MAX_PROMPT_TOKENS = 4096
DOUBTED_ROWS, DOUBTED_CHARACTERS = 8, 24
"""How many rows of each kind are put to the model, and how much of an answer."""
LEAST_DOUBTED_SHARE = 0.1


class UnusableError(Exception):
    """Says why a row cannot be used."""


def _spelt(answer: str, ending: Ending) -> str:
    answer = answer.rstrip(" ") or answer
    return " " + answer if needs_space(ending, answer) else answer


class Encoder:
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
        self.read_ahead: dict[str, list[int]] = {}

    def tokenise_ahead(self, pairs: Sequence[Pair]) -> None:
        """Tokenise the plain prompts of the pairs that come next. Together, that is several times as fast."""
        prompts = {prompt for pair in pairs for prompt in (pair.clean, pair.corrupted) if prompt}
        texts = [x for x in prompts if isinstance(x, str) and not self.task.chat and len(x) <= 100 * self.limit]
        self.read_ahead = dict(zip(texts, encode_text(self.tokenizer, texts), strict=True)) if texts else {}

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
            raise UnusableError(pair.problem)
        for role in self.metric.needs:
            if not getattr(pair, role):
                raise UnusableError(f"it has no `{role}`")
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
            raise UnusableError(f"the model has no embedding for its token {self.text_of(largest)!r}")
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
            raise UnusableError(f"it has {len(ids):,} tokens, and the limit is {self.limit:,}")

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
            raise UnusableError(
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
            raise UnusableError(f"it has {len(text):,} characters, and the limit is {self.limit:,} tokens")
        ids = self.read_ahead.get(text) or encode_text(self.tokenizer, text)
        if self.bos is None or ids[:1] == [self.bos] or self._is_chat(prompt):
            return ids
        already_templated = ids and ids[0] in self.special and ids[0] == self.template.first_token
        return ids if already_templated else [self.bos, *ids]

    def _corrupted(
        self, pair: Pair, text: str, prompt: list[int], forced: list[int], trim: bool
    ) -> tuple[list[int], list[int] | None]:
        """Its tokens and, if the prompts differ in length, the corrupted position of each clean one."""
        if not pair.corrupted:
            raise UnusableError("it has no corrupted prompt")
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
            raise UnusableError("the clean and corrupted prompts are the same")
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
            raise UnusableError("none of its answers is a single token")
        if wrong_answer and self.metric not in (KL, METRICS["log_prob"]):
            if (found := deciding_tokens(*sets)) is None:
                raise UnusableError(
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
            raise UnusableError(f"the model has no token for the answer {answer!r}")
        return ids

    def _split_lead(self, ids: list[int]) -> tuple[list[int], list[int]]:
        count = next((index for index, token in enumerate(ids) if self.text_of(token).strip(" ")), 0)
        return ids[:count], ids[count:]

    def _spans(self, pair: Pair, text: str, length: int, names: tuple[str, ...]) -> list[int]:
        """The span of each prompt token: a named one, or the stretch that follows one."""
        found = self._span_positions(pair.clean, pair.spans, text, length)
        if found is None:
            raise UnusableError("the chat template drops or repeats the text of a span")
        labels, gap = [], "start"
        for position in range(length):
            inside = [span[0] for span, positions in zip(pair.spans, found, strict=True) if position in positions]
            if len(set(inside)) > 1:
                raise UnusableError(f"the spans {listing(inside)} share a token; a token can be in only one")
            labels.append(inside[0] if inside else gap)
            gap = f"after {inside[0]}" if inside else gap
        return [names.index(label) for label in labels] + [names.index(gap)] * self.limit
