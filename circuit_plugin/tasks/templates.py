"""Generate pairs from a template file. docs/tasks.md describes the format."""

from __future__ import annotations

import random
import re
import tomllib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Annotated, Any

import xxhash
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from ..errors import InputError, choose
from ..graph.provenance import TaskRecord
from .task import Pair, Task

PAIRS_AT_ONCE = 500
_PLACEHOLDER = re.compile(r"\{(\w+)(\.other)?\}")

type Word = tuple[str, ...]
"""A word's forms: one, or two of which each pair uses the first or the second."""


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class WordRange(_Strict):
    """A set of answers: the words of a list that come after a slot's word, or up to and including it."""

    words: str
    after: str | None = None
    up_to: str | None = None


class Numbers(_Strict):
    first: Annotated[int, Field(ge=0, le=99_999)]
    last: Annotated[int, Field(ge=0, le=99_999)]
    digits: Annotated[int, Field(ge=1, le=9)] = 1


class TemplateFile(_Strict):
    description: str = ""
    templates: Annotated[list[str], Field(min_length=1)]
    slots: dict[str, str]
    words: dict[str, list[str | tuple[str, str]] | Numbers | str]
    corruptions: dict[str, dict[str, str]] = {}
    answer: str | list[str] | WordRange = []
    wrong_answer: str | list[str] | WordRange = []
    spans: list[str] = []
    metric: str | None = None


def load_templates(path: Path, size: int, corruption: str | None, seed: int) -> Task:
    try:
        spec = TemplateFile.model_validate(tomllib.loads(path.read_text(encoding="utf-8-sig")))
        generator = _Generator(spec, path, corruption)
    except ValidationError as error:
        faults = "; ".join(f"{'.'.join(map(str, fault['loc']))}: {fault['msg']}" for fault in error.errors()[:4])
        raise InputError(f"{path} is not a template file ({faults}). Correct those keys.") from error
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot read {path}: {error}") from error
    metric = spec.metric or ("logit_diff" if spec.wrong_answer else "log_prob" if spec.answer else "kl")
    digest = xxhash.xxh3_64_hexdigest(repr((spec, generator.words)).encode())
    origin: TaskRecord = {"corruption": generator.corruption, "seed": seed, "templates": digest}
    task = Task(path.stem, generator.pairs(size, seed, generator.words, None), metric, origin=origin)

    @cache
    def refit(tokenizer: Any) -> Task:
        words, notes = generator.suitable_words(tokenizer)
        try:
            pairs = generator.pairs(size, seed, words, tokenizer)
        except InputError:
            pairs, notes = task.pairs, ("too few words are one token for this model, so all are used",)
        return replace(task, pairs=pairs, notes=notes, origin=origin | {"size": size})

    return replace(task, refit=refit)


class _Generator:
    def __init__(self, spec: TemplateFile, path: Path, corruption: str | None) -> None:
        self.spec, self.name = spec, path.stem
        self.words = {name: _word_list(words, path.parent) for name, words in spec.words.items()}
        self.corruption = next(iter(spec.corruptions), None)
        if corruption is not None:
            self.corruption = choose("corruption", corruption, spec.corruptions)
        self.changes = spec.corruptions[self.corruption] if self.corruption else {}

        answers = [spec.answer, spec.wrong_answer]
        self.ranges = [answer for answer in answers if isinstance(answer, WordRange)]
        answer_text = " ".join(str(answer) for answer in answers)
        earlier: list[str] = []
        for slot, source in [*spec.slots.items(), *self.changes.items()]:
            for used in _slots_in(source):
                choose("earlier slot", used, earlier)
            if not _slots_in(source):
                choose("word list", source, self.words)
            earlier.append(slot)
        for slot in [*_slots_in(" ".join(spec.templates) + answer_text), *self.changes, *spec.spans]:
            choose("slot", slot, spec.slots)
        for words in self.ranges:
            choose("word list", words.words, self.words)
        # With corrupted words of one token the prompts stay aligned, and such answers are scored whole.
        self.single = {*self.changes, *_slots_in(answer_text + " ".join(self.changes.values()))}
        for slot in reversed(spec.slots):
            self.single |= set(_slots_in(spec.slots[slot]) if slot in self.single else ())

    def suitable_words(self, tokenizer: Any) -> tuple[dict[str, list[Word]], tuple[str, ...]]:
        """The word lists without those words that must be one token and are not."""
        from .tokens import continuation

        glued = set(re.findall(r"(?:^|[^ ])(?=\{(\w+)[.}])", "\n".join(self.spec.templates), re.MULTILINE))
        words, notes = dict(self.words), {}
        for slot, source in [*self.spec.slots.items(), *self.changes.items()]:
            if slot in self.single and source in words:
                space = "" if slot in glued else " "
                words[source] = [
                    word
                    for word in words[source]
                    for ids in [[continuation(tokenizer, "", space + form) for form in word]]
                    if all(len(form) == 1 and form[0] != tokenizer.unk_token_id for form in ids)
                ]
                notes[source] = f"{len(words[source])} of {len(self.words[source])} {source} suit the tokenizer"
        return words, tuple(notes.values())

    def pairs(self, size: int, seed: int, words: dict[str, list[Word]], tokenizer: Any) -> tuple[Pair, ...]:
        rng, found, misses = random.Random(seed), dict[tuple[object, object], Pair](), 0
        drawn = self._drawn(rng, words, tokenizer, min(size, PAIRS_AT_ONCE))
        while len(found) < size:
            pair, suits = next(drawn)
            if suits and (pair.clean, pair.corrupted) not in found and pair.clean != pair.corrupted:
                found[pair.clean, pair.corrupted], misses = replace(pair, row=len(found) + 1), 0
            elif (misses := misses + 1) > 1000:
                raise InputError(
                    f"The templates of {self.name} give only {len(found):,} different pairs, not {size:,}. "
                    "Ask for a smaller size, or add words or templates."
                )
        return tuple(found.values())

    def _drawn(
        self, rng: random.Random, words: dict[str, list[Word]], tokenizer: Any, at_once: int
    ) -> Iterator[tuple[Pair, bool]]:
        """Pairs without end, and whether each suits the tokenizer."""
        while True:
            pairs, places = zip(*(self._draw(rng, words) for _ in range(at_once)), strict=True)
            suit = (
                [_one_token_each(tokenizer, side) for side in zip(*places, strict=True)]
                if tokenizer is not None
                else []
            )
            yield from ((pair, all(side[number] for side in suit)) for number, pair in enumerate(pairs))

    def _draw(self, rng: random.Random, words: dict[str, list[Word]]) -> tuple[Pair, list[Any]]:
        """A pair, and each prompt with the stretches of it that must be single tokens."""
        form, drawn = rng.randrange(2), dict[str, set[Word]]()

        def value(source: str, slots: dict[str, Word]) -> Word:
            """The form in use first."""
            if _slots_in(source):
                return _fill(source, slots)[0], _fill(source, {k: v[::-1] for k, v in slots.items()})[0]
            taken = drawn.setdefault(source, set())
            if len(taken) >= len(words[source]):
                raise InputError(f"{self.name} needs more than its {len(words[source])} {source}. Add words.")
            while (word := rng.choice(words[source])) in taken:
                pass
            taken.add(word)
            return word[::-1] if form else word

        clean: dict[str, Word] = {}
        for slot, source in self.spec.slots.items():
            clean[slot] = value(source, clean)
        corrupted = {**clean, **{slot: value(source, clean) for slot, source in self.changes.items()}}
        template = rng.choice(self.spec.templates)
        prompts = [_fill(template, slots) for slots in (clean, corrupted)]
        (text, spans), (other, _) = prompts
        pair = Pair(
            text,
            other if self.changes else None,
            self._answers(self.spec.answer, clean),
            self._answers(self.spec.wrong_answer, clean),
            spans=tuple(span for span in spans if span[0] in self.spec.spans),
            template=template,
        )
        return pair, [(text, [span for span in spans if span[0] in self.changes]) for text, spans in prompts]

    def _answers(self, answer: str | list[str] | WordRange, slots: dict[str, Word]) -> tuple[str, ...]:
        if not isinstance(answer, WordRange):
            return tuple(_fill(text, slots)[0] for text in ([answer] if isinstance(answer, str) else answer))
        words = [word[0] for word in self.words[answer.words]]
        start, stop = (
            bound and words.index(choose(f"word of {answer.words}", _fill(bound, slots)[0], words)) + 1
            for bound in (answer.after, answer.up_to)
        )
        return tuple(words[start or None : stop or None])


def _word_list(words: list[str | tuple[str, str]] | Numbers | str, folder: Path) -> list[Word]:
    entries: Iterator[Word]
    if isinstance(words, Numbers):
        entries = ((f"{number:0{words.digits}}",) for number in range(words.first, words.last + 1))
    elif isinstance(words, str):
        lines = (folder / words).read_text(encoding="utf-8-sig").splitlines()
        entries = (tuple(form.strip() for form in line.split("/")) for line in lines if line.strip())
    else:
        entries = ((word,) if isinstance(word, str) else word for word in words)
    return list(dict.fromkeys(entries))


def _slots_in(text: str) -> list[str]:
    return [match[1] for match in _PLACEHOLDER.finditer(text)]


def _fill(template: str, slots: dict[str, Word]) -> tuple[str, list[tuple[str, int, int]]]:
    """The text, and where each slot ended up in it."""
    text, spans, done = "", [], 0
    for match in _PLACEHOLDER.finditer(template):
        word = slots[match[1]][-1 if match[2] else 0]
        text += template[done : match.start()] + word
        spans.append((match[1], len(text) - len(word), len(text)))
        done = match.end()
    return text + template[done:], spans


def _one_token_each(tokenizer: Any, prompts: Sequence[tuple[str, list[tuple[str, int, int]]]]) -> list[bool]:
    """For each prompt, whether each stretch is one whole token where it stands: a word may merge with its neighbour."""
    found = tokenizer([text for text, _ in prompts], add_special_tokens=False, return_offsets_mapping=True)
    return [
        all(
            any(last == end and text[first:last].strip() == text[start:end].strip() for first, last in offsets)
            for _, start, end in spans
        )
        for (text, spans), offsets in zip(prompts, found["offset_mapping"], strict=True)
    ]
