"""Rows whose prompts have to be put together: a table with a template, CounterFact, and BLiMP.

Each becomes a record in this project's own columns.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from ..errors import InputError, choose
from .cells import as_prompt, as_text, column_key, flatten
from .readers import Records
from .spans import flat_text, with_texts
from .task import Span

PROBLEM = "(problem)"
"""The key under which a record says why it cannot be used."""
PROMPT_COLUMNS = ("sentence_good", "requested_rewrite")
_PLACEHOLDER = re.compile(r"\{(\w[\w .-]*)\}")
_KEPT = ("split", "template", "answer", "wrong_answer")
_COUNTERFACT = "requested_rewrite."
_BLIMP = [
    {"clean": "two_prefix_prefix_good", "corrupted": "two_prefix_prefix_bad", "answer": "two_prefix_word"},
    {"clean": "one_prefix_prefix", "answer": "one_prefix_word_good", "wrong_answer": "one_prefix_word_bad"},
]


class Template:
    """A prompt, or a conversation, with `{column}` where each row's entries go."""

    def __init__(self, template: Any, answer: str | None) -> None:
        try:
            self.prompt = as_prompt(template) or ""
        except ValueError as error:
            raise InputError(f"Cannot use the template: {error}.") from error
        self.slots: list[Span] = [(x[1], *x.span()) for x in _PLACEHOLDER.finditer(flat_text(self.prompt))]
        self.names, self.answer = list(dict.fromkeys(name for name, _, _ in self.slots)), answer
        if not self.slots:
            raise InputError(f"The template {template!r} names no column. Write one in braces, as in {{country}}.")
        if answer is not None and not (isinstance(answer, str) and _PLACEHOLDER.search(answer)):
            raise InputError(f"answer is {answer!r}, which names no column. Write one in braces, as in {{capital}}.")

    def records(self, table: Records) -> Records:
        rows = [(number, flatten(record)) for number, record in table]
        rows = [(number, cells) for number, cells in rows if any(_entry(cell) for cell in cells.values())]
        present = list(dict.fromkeys(key for _, cells in rows for key in cells))
        needed = [*self.names, *_PLACEHOLDER.findall(self.answer or "")]
        for name in needed if rows else ():
            choose("column", column_key(name), present)
        if rows and self.answer is None and "answer" not in present:
            raise InputError("The table has no `answer` column. Name the one that has them: answer='{capital}'.")
        return [(number, self._record(cells, needed)) for number, cells in rows]

    def _record(self, cells: dict[str, Any], needed: list[str]) -> dict[str, Any]:
        entries = {name: _entry(cells.get(column_key(name))) for name in needed}
        record = {key: cells[key] for key in _KEPT if key in cells}
        if blank := [name for name, entry in entries.items() if not entry]:
            return record | {"clean": None, PROBLEM: f"its `{blank[0]}` is empty"}
        whole = _PLACEHOLDER.fullmatch(self.answer or "")
        texts = self.names if whole else needed
        if lists := [name for name in texts if isinstance(cells[column_key(name)], list | tuple)]:
            return record | {"clean": None, PROBLEM: f"its `{lists[0]}` is a list, where the template needs text"}
        prompt, spans = with_texts(self.prompt, self.slots, [entries[name] for name, _, _ in self.slots])
        if whole:  # The cell is read as any answer is, and so may hold several.
            cell = cells[column_key(whole[1])]
            record["answer"] = cell if isinstance(cell, list | tuple) else entries[whole[1]]
        elif self.answer is not None:
            record["answer"] = [_PLACEHOLDER.sub(lambda found: entries[found[1]], self.answer)]
        clean = prompt if isinstance(prompt, str) else [{"role": role, "content": text} for role, text in prompt]
        return record | {"clean": clean, "spans": spans}


def _entry(cell: Any) -> str:
    return "" if cell is None else as_text(cell).replace("\0", "").strip()


def published_layout(name: str, table: Records) -> tuple[Records, str | None]:
    """The records of CounterFact or BLiMP in our columns, or else as they are; and the span to swap, if any."""
    first = flatten(table[0][1]) if table else {}
    if any(key in first for key in ("clean", "corrupted")):
        return table, None
    if f"{_COUNTERFACT}subject" in first:
        return [(number, _counterfact(flatten(record))) for number, record in table], "subject"
    if "sentence_good" not in first:
        return table, None
    rows = [(number, flatten(record)) for number, record in table]
    for columns in _BLIMP:
        if any(cells.get(columns["clean"]) for _, cells in rows):
            return [(number, _blimp(cells, columns)) for number, cells in rows], None
    raise InputError(
        f"{name} has BLiMP's whole sentences, but no prefixes, so it does not say which word to score. "
        "Use BLiMP's own file of a paradigm whose `one_prefix_method` or `two_prefix_method` is true."
    )


def _counterfact(cells: Mapping[str, Any]) -> dict[str, Any]:
    def field(name: str) -> str:
        return _entry(cells.get(_COUNTERFACT + name))

    before, slot, after = field("prompt").partition("{}")
    subject, answer = field("subject"), field("target_true.str") or field("target_true")
    if not (slot and subject and answer):
        return {"clean": None, PROBLEM: "it needs a prompt with {}, a subject and a true target"}
    spans = (("subject", len(before), len(before) + len(subject)),)
    return {"clean": before + subject + after, "answer": [answer], "spans": spans, "template": field("relation_id")}


def _blimp(cells: Mapping[str, Any], columns: dict[str, str]) -> dict[str, Any]:
    record = {role: _entry(cells.get(column)) for role, column in columns.items()}
    if blank := [columns[role] for role, entry in record.items() if not entry]:
        return record | {PROBLEM: f"it has no `{blank[0]}`"}
    return {role: [entry] if role.endswith("answer") else entry for role, entry in record.items()}
