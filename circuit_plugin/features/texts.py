"""Plain and labelled text, from files, tables and lists, and as tokens."""

from __future__ import annotations

import os
import random
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..errors import InputError, listing
from ..tasks.cells import as_text, column_key, flatten
from ..tasks.readers import Records, read_file, read_lines, read_table
from ..tasks.task import Task

if TYPE_CHECKING:
    from ..plugin.model import Model

TEXT_COLUMNS = ("text", "hard_text", "sentence", "content", "clean", "prompt")
ROLES = {"text": TEXT_COLUMNS, "label": ("label", "class", "target"), "spurious": ("spurious", "spurious_label")}
MAX_TOKENS = 1024
NO_LABEL = ("", "n/a", "#n/a", "n.a", "na", "<na>", "nan", "null", "?", "--", "–", "—")
"""How people, spreadsheets and data frames write a missing value. "None" is too often a class."""


@dataclass(frozen=True, repr=False)
class LabelledTexts:
    texts: tuple[str, ...]
    labels: tuple[str, ...]
    spurious: tuple[str, ...] | None = None
    """The label that a probe should not rely on, where it is known."""

    def __len__(self) -> int:
        return len(self.texts)

    def __repr__(self) -> str:
        return f"LabelledTexts({self.groups})"

    @property
    def groups(self) -> dict[tuple[str, ...], int]:
        """How many texts have each label or, with spurious labels, each pair of the two."""
        return dict(sorted(Counter(self._keys).items()))

    def split(self, test: float = 0.5, seed: int = 0) -> tuple[LabelledTexts, LabelledTexts]:
        """Training and test texts. Copies of a text stay together."""
        texts = [unicodedata.normalize("NFC", text) for text in self.texts]
        distinct = sorted(set(texts))
        held = set(random.Random(seed).sample(distinct, round(test * len(distinct))))
        return tuple(self.take(i for i, x in enumerate(texts) if (x in held) == side) for side in (False, True))  # type: ignore[return-value]

    def balanced(self, seed: int = 0) -> LabelledTexts:
        """Equally many texts of every pair of a label and a spurious label."""
        return self._equal([(label, other) for label in set(self.labels) for other in set(self._spurious())], seed)

    def ambiguous(self, pairs: Mapping[Any, Any], seed: int = 0) -> LabelledTexts:
        """Equally many texts of only these pairs, such as {"nurse": "female", "professor": "male"}."""
        labels, others = ({_label_key(each): each for each in set(part)} for part in (self.labels, self._spurious()))
        named = [(as_text(label), as_text(other)) for label, other in pairs.items()]
        return self._equal([(labels.get(_label_key(a), a), others.get(_label_key(b), b)) for a, b in named], seed)

    def spelt_as(self, *others: LabelledTexts) -> LabelledTexts:
        """With each label spelt as it is in the first of `others` to use it."""

        def respelt(name: str) -> Any:
            known = {_label_key(label): label for other in reversed(others) for label in getattr(other, name) or ()}
            labels = getattr(self, name)
            if labels and known and not any(_label_key(label) in known for label in labels):
                raise InputError(
                    f"One file has the {name} {listing(set(labels))}, and another {listing(known.values())}. "
                    "Use one set."
                )
            return labels and tuple(known.get(_label_key(label), label) for label in labels)

        return LabelledTexts(self.texts, respelt("labels"), respelt("spurious"))

    def take(self, indices: Iterable[int]) -> LabelledTexts:
        chosen = list(indices)
        texts, labels = (tuple(part[i] for i in chosen) if part else () for part in (self.texts, self.labels))
        return LabelledTexts(texts, labels, self.spurious and tuple(self.spurious[i] for i in chosen))

    @property
    def _keys(self) -> list[tuple[str, ...]]:
        return list(zip(self.labels, *[self.spurious] if self.spurious else (), strict=True))

    def _spurious(self) -> tuple[str, ...]:
        if self.spurious is None:
            raise InputError("These texts have no spurious labels. Add a `spurious` column, or map one with columns=.")
        return self.spurious

    def _equal(self, groups: list[tuple[str, str]], seed: int) -> LabelledTexts:
        members = defaultdict(list)
        for index, key in enumerate(self._keys):
            members[key].append(index)
        if empty := [group for group in sorted(groups) if group not in members]:
            raise InputError(f"No text has the labels {listing(empty)}. The groups are {self.groups}.")
        rng, count = random.Random(seed), min(len(members[group]) for group in groups)
        return self.take(sorted(index for group in sorted(groups) for index in rng.sample(members[group], count)))


def load_texts(source: Any) -> list[str]:
    """Passages: a list, a task's prompts, a .txt file with one on each line, or a table with a `text` column."""
    if isinstance(source, Task):
        texts = [text for pair in source for text in (pair.clean, pair.corrupted) if isinstance(text, str)]
    elif isinstance(source, LabelledTexts):
        texts = list(source.texts)
    elif isinstance(source, list | tuple) and all(isinstance(text, str) for text in source):
        texts = list(source)
    elif isinstance(source, str | os.PathLike) and Path(source).suffix.lower() == ".txt":
        texts = read_lines(Path(source))
    else:
        texts = [text or "" for text in _column(_records(source, TEXT_COLUMNS), "text", TEXT_COLUMNS) or ()]
    if not (texts := [text for text in texts if text.strip()]):
        raise InputError("There is no text. Give passages, a .txt file, or a table with a `text` column.")
    return texts


def load_labelled(source: Any, columns: Mapping[str, str] | None = None) -> LabelledTexts:
    """A file, a data frame or a Hugging Face data set with `text`, `label` and perhaps `spurious`.

    `columns` gives the table's own name for any of those.
    """
    if isinstance(source, LabelledTexts):
        return source
    given = {role: (column_key(name),) for role, name in (columns or {}).items()}
    if unknown := set(given) - set(ROLES):
        raise InputError(f"columns names {listing(unknown)}. Its keys are text, label and spurious.")
    names = ROLES | given
    if not (records := _records(source, names["text"])):
        raise InputError("The table of labelled texts has no rows. Give it one for each text.")
    found = {role: _column(records, role, each) for role, each in names.items()}
    for role, values in found.items():
        if values is None and (role != "spurious" or role in given):
            raise InputError(f"No column is called {names[role][0]!r}. Name it with columns={{{role!r}: NAME}}.")
        if blank := [row for (row, _), value in zip(records, values or (), strict=False) if value is None]:
            raise InputError(f"Row {listing(blank)} has no {role}. Fill it in, or remove the row.")
        if values and role != "text":
            _refuse_missing(role, [row for row, _ in records], values)  # type: ignore[arg-type]
    texts, labels, spurious = (values and tuple(values) for values in found.values())
    return LabelledTexts(texts, _one_spelling(labels), spurious and _one_spelling(spurious))  # type: ignore[arg-type]


def start_token(model: Model) -> int | None:
    """The BOS or else the EOS. The first token gets huge activations, so it must not be one of the text's."""
    return model.tokenizer.eos_token_id if model.tokenizer.bos_token_id is None else model.tokenizer.bos_token_id


def tokenise(model: Model, texts: list[str], length: int = MAX_TOKENS, cut: bool = False) -> list[list[int]]:
    """Each text's first `length` tokens or, with `cut`, all its pieces of that length. Each has a start token."""
    tokenizer, config = model.tokenizer, model.module.config.get_text_config()
    bos = [] if start_token(model) is None else [start_token(model)]
    room = min(length, getattr(config, "max_position_embeddings", None) or length) - len(bos)
    prompts = []
    for text, ids in zip(texts, tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"], strict=True):
        ids = ids[1:] if ids[:1] == bos else ids
        if not (ids or cut):
            raise InputError(f"The text {text[:40]!r} has no tokens. Remove it.")
        prompts += [bos + ids[start : start + room] for start in range(0, len(ids) if cut else 1, room)]
    return prompts


def sample_passages(model: Model, texts: list[str], length: int, tokens: int, seed: int = 0) -> list[list[int]]:
    """Pieces of at most `length` tokens from texts in a random order, until they hold about this many tokens."""
    shuffled, pieces, count = random.Random(seed).sample(texts, len(texts)), [], 0
    for start in range(0, len(shuffled), 256):
        for piece in tokenise(model, shuffled[start : start + 256], length, cut=True):
            pieces.append(piece)
            if (count := count + len(piece)) >= tokens:
                return pieces
    return pieces


def _records(source: Any, text_columns: tuple[str, ...]) -> Records:
    if not isinstance(source, str | os.PathLike):
        return read_table(source)
    advice = f"Call the column of texts `{text_columns[0]}`."
    return read_file(Path(source).expanduser(), lambda name: column_key(name) in text_columns, advice)


def _column(records: Records, role: str, names: tuple[str, ...]) -> list[str | None] | None:
    rows = [flatten(record) for _, record in records]
    name = next((name for name in names if any(name in row for row in rows)), None)
    return None if name is None else [None if row.get(name) is None else as_text(row[name]) for row in rows]


def _refuse_missing(role: str, rows: list[int], labels: list[str]) -> None:
    """A word for "no value" would otherwise be a class of its own, and perhaps the worst group."""
    missing = NO_LABEL if "+" in labels else (*NO_LABEL, "-")
    if found := [(row, label) for row, label in zip(rows, labels, strict=True) if _label_key(label) in missing]:
        raise InputError(
            f"Row {listing(row for row, _ in found)} has no {role}, only {found[0][1]!r}. Fill it in, or remove "
            "the row. If that is a class, give it another name."
        )


def _label_key(label: str) -> str:
    """One class may be typed as "Nurse", "nurse " and "nurse.", as 1 and 1.0, or in any Unicode form."""
    visible = re.sub("[\xad\u200b\u200e\u200f\u2060\ufeff]", "", label)
    key = unicodedata.normalize("NFKC", unicodedata.normalize("NFKC", visible).casefold())
    return re.sub(r"^(-?\d+)\.0+$", r"\1", " ".join(key.split()).rstrip(". "))


def _one_spelling(labels: tuple[str, ...]) -> tuple[str, ...]:
    """Each label in the commonest spelling of its class."""
    spellings = {_label_key(label): label for label, _ in reversed(Counter(map(str.strip, labels)).most_common())}
    return tuple(spellings[_label_key(label)] for label in labels)
