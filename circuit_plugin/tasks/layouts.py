"""Turn records into pairs: in this project's own columns, in the user's, or as other tools lay them out."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from ..errors import InputError, choose, listing
from .cells import as_answers, as_literal, as_number, as_prompt, as_span, column_key, flatten
from .fact_tables import PROBLEM
from .readers import Records, read_file
from .task import Pair, Task
from .tokens import continuation

# For each role, the columns that fill it, in order of preference. Those in `_idx` or `_id` hold token ids.
COLUMNS = {
    "clean": ["clean", "clean_prompt", "clean_prefix", "prompt", "context", "messages"],
    "corrupted": [
        *["corrupted", "corrupt", "corrupted_prompt", "patch_prefix"],
        *["s2_io_flip_counterfactual.prompt", "symbol_counterfactual.prompt", "random_counterfactual.prompt"],
    ],
    "answer": [
        *["answer_id", "correct_idx", "clean_answer_idx", "country_idx", "answers_idx"],
        *["answer", "answers", "clean_answer", "metadata.indirect_object"],
    ],
    "wrong_answer": [
        *["wrong_answer_id", "incorrect_idx", "corrupted_answer_idx", "corrupted_country_idx"],
        *["corrupted_answers_idx", "wrong_answer", "wrong_answers", "patch_answer", "metadata.subject"],
    ],
    "split": ["split"],
    "template": ["template"],
    "spans": ["spans"],
}
MAPPABLE = [*COLUMNS, "answer_id", "wrong_answer_id"]
_IDS = ("_idx", "_id", "_ids")
_PREDICT = re.compile(r"(.*?)<predict>(.+?)</predict>(.*)", re.DOTALL)
_YEARS = re.compile(r"(?<!\d)\d\d(\d\d)\D+\d\d$")
_TWO_DIGITS = tuple(f"{year:02}" for year in range(100))


def to_task(
    name: str, records: Records, columns: Mapping[str, str], folder: Path | None, chosen: set[str], typed: bool
) -> Task:
    """`chosen` has "metric" and "ablation" if the user set them, and "wrong_answer" if swaps will give those.
    A role may then be left unfilled.

    `typed` says that the source can hold lists, so that none has to be written as text.
    """
    rows = [(number, flatten(record)) for number, record in records]
    rows = [(number, cells) for number, cells in rows if any(value is not None for value in cells.values())]
    if not rows:
        raise InputError(f"{name} has no rows. Give it one for each pair of prompts.")
    present = list(dict.fromkeys(key for _, cells in rows for key in cells))
    roles = {role: next((key for key in keys if key in present), None) for role, keys in COLUMNS.items()}
    ids = {role for role, key in roles.items() if key and key.endswith(_IDS)}
    for given, column in columns.items():
        role, key = choose("column role", given, MAPPABLE).removesuffix("_id"), column_key(column)
        roles[role] = choose("column", f"{key}.prompt" if f"{key}.prompt" in present else key, present)
        ids = ids | {role} if given.endswith("_id") or key.endswith(_IDS) else ids - {role}
    if roles["clean"] is None:
        raise InputError(_missing("clean", name, present, ""))

    task = Task(name, tuple(_pair(number, cells, roles, ids, typed) for number, cells in rows), "kl")
    if not any(role.startswith("answer") for role in columns):
        task = _special_layout(task, [cells for _, cells in rows], roles, folder)
    has_answers, has_wrong = (any(getattr(pair, role) for pair in task) for role in ("answer", "wrong_answer"))
    if task.metric == "kl" and has_answers and not any(pair.continuation for pair in task):
        task = replace(task, metric="logit_diff" if has_wrong else "log_prob")

    # A misnamed column must not silently change the metric or the ablation.
    used = {*roles.values(), "id", "index", "operator", PROBLEM, "label" if has_answers else ""}
    spare = [key for key in present if key not in used and not key.startswith(("span:", "unnamed:"))]
    if spare and roles["corrupted"] is None and "ablation" not in chosen:
        raise InputError(_missing("corrupted", name, spare, " To do without, choose the ablation 'mean'."))
    if (spare or has_wrong) and not has_answers and "metric" not in chosen:
        raise InputError(_missing("answer", name, spare or present, " To do without, choose the metric 'kl'."))
    if spare and task.metric == "log_prob" and not chosen & {"metric", "wrong_answer"}:
        raise InputError(_missing("wrong_answer", name, spare, " To do without, choose the metric 'log_prob'."))
    return task


def _missing(role: str, name: str, others: list[str], otherwise: str) -> str:
    return (
        f"{name} has no `{role}` column, but has: {listing(others)}. Rename one, or map it with "
        f"columns={{'{role}': NAME}} (--column {role}=NAME).{otherwise}"
    )


def _pair(row: int, cells: dict[str, Any], roles: Mapping[str, str | None], ids: set[str], typed: bool) -> Pair:
    value = {role: cells.get(key) if key else None for role, key in roles.items()}
    labels = {role: None if value[role] is None else str(value[role]).strip() for role in ("split", "template")}
    split = labels["split"] and ("train" if labels["split"].lower().startswith("train") else labels["split"])
    pair = Pair("", row=row, split=split, template=labels["template"])
    if cells.get(PROBLEM):
        return replace(pair, problem=cells[PROBLEM])
    try:
        if roles["clean"] == "context" and isinstance(value["clean"], list):  # feature-circuits lists its tokens
            value["clean"] = "".join(value["clean"])
        pair = replace(pair, clean=as_prompt(value["clean"]) or "", corrupted=as_prompt(value["corrupted"]))
        if not pair.clean:
            raise ValueError("the clean prompt is empty")
        answer, wrong = (
            as_answers(value[role], role in ids, str(roles[role]).endswith("answers"), typed)
            for role in ("answer", "wrong_answer")
        )
        pair = replace(pair, answer=answer, wrong_answer=wrong)
        if isinstance(pair.clean, str) and "<predict>" in pair.clean:
            pair = _untag(pair)
        spans = {key[5:]: text for key, text in cells.items() if key.startswith("span:")}
        if isinstance(value["spans"], tuple):  # A template's, which may name one twice.
            return replace(pair, spans=value["spans"])
        spans.update(as_literal(value["spans"] or {}))
        return replace(pair, spans=tuple(as_span(pair.clean, *span) for span in spans.items() if span[1]))
    except (ValueError, TypeError) as error:
        return replace(pair, problem=str(error))


def _untag(pair: Pair) -> Pair:
    """Edge-Pruning marks the text to predict inside the prompt."""
    match = _PREDICT.fullmatch(str(pair.clean))
    if match is None or "<predict>" in match[3]:
        raise ValueError("the prompt needs exactly one <predict>…</predict> with text inside")
    corrupted = pair.corrupted and re.sub("</?predict>", "", str(pair.corrupted))
    return replace(pair, clean=match[1], corrupted=corrupted, answer=(match[2],), continuation=match[2] + match[3])


def _special_layout(
    task: Task, rows: list[dict[str, Any]], roles: Mapping[str, str | None], folder: Path | None
) -> Task:
    """Layouts whose answers have to be worked out from other columns."""
    present = {key for cells in rows for key in cells}
    other = str(roles["corrupted"]).removesuffix("prompt")
    year_column = next((key for key in ("correct_idx", "label") if key in present), None)
    dated = sum(bool(_YEARS.search(str(pair.clean))) for pair in task) > len(task) / 2

    def years(pair: Pair, cells: dict[str, Any], /) -> tuple[Any, Any]:
        year, written = as_number(cells.get(str(year_column)), "two-digit year"), _YEARS.search(str(pair.clean))
        if written is None or int(written[1]) != year:
            raise ValueError(f"the prompt's starting year does not end in {year:02}")
        return _TWO_DIGITS[year + 1 :], _TWO_DIGITS[: year + 1]

    def choices(_: Pair, cells: dict[str, Any]) -> tuple[Any, Any]:
        def chosen(prefix: str) -> tuple[str, ...]:
            labels, key = cells.get(f"{prefix}choices.label"), cells.get(f"{prefix}answerkey")
            return () if labels is None else (str(labels[as_number(key, "number of a choice")]),)

        return chosen(""), chosen(other)

    def labels(_: Pair, cells: dict[str, Any]) -> tuple[Any, Any]:
        return as_answers(cells.get("label")), as_answers(cells.get(f"{other}label"))

    def verbs(_: Pair, cells: dict[str, Any]) -> tuple[Any, Any]:
        return (plural, singular) if as_number(cells.get("plural"), "0 or 1") else (singular, plural)

    if year_column and dated and roles["answer"] in (None, "correct_idx") and roles["wrong_answer"] is None:
        task, answers = replace(task, metric="prob_diff"), years
    elif roles["answer"] == "answers_idx" and roles["wrong_answer"] == "corrupted_answers_idx":
        return replace(task, metric="prob_diff")  # EAP-IG's hypernyms: sets of different sizes.
    elif roles["answer"] is not None:
        # In feature-circuits' clusters the answer is the next token, which may be the end of a word.
        return replace(task, exact_answers=roles["clean"] == "context" and _lists_tokens(rows))
    elif {"answerkey", "choices.label"} <= present:
        task, answers = replace(task, exact_answers=True), choices
    elif "label" in present and other.endswith("counterfactual."):
        task, answers = replace(task, exact_answers=True), labels
    elif {"plural", "group"} <= present:
        singular, plural = _verb_list(folder)
        task, answers = replace(task, metric="prob_diff", single_token_sets=True), verbs
    else:
        return task

    def answered(pair: Pair, cells: dict[str, Any]) -> Pair:
        try:
            answer, wrong = answers(pair, cells)
        except (ValueError, IndexError) as error:
            return replace(pair, problem=pair.problem or str(error))
        return replace(pair, answer=answer, wrong_answer=wrong)

    task = replace(task, pairs=tuple(map(answered, task.pairs, rows)))
    return _fitted_to_verbs(task, singular, plural) if answers is verbs else task


def _lists_tokens(rows: list[dict[str, Any]]) -> bool:
    return all(isinstance(cells.get("context"), list | None) for cells in rows)


def _fitted_to_verbs(task: Task, singular: tuple[str, ...], plural: tuple[str, ...]) -> Task:
    """As in EAP-IG, a plural counts only if its singular is one token too. Many more plurals are, being shorter."""

    @cache
    def refit(tokenizer: Any) -> Task:
        whole = {verb for verb in (*singular, *plural) if len(continuation(tokenizer, " a", verb)) == 1}
        singulars = tuple(verb for verb in singular if verb in whole)
        plurals = tuple(verb for verb, other in zip(plural, singular, strict=True) if {verb, other} <= whole)
        pairs = []
        for pair in task:
            answer, wrong = (plurals, singulars) if pair.answer is plural else (singulars, plurals)
            pairs.append(replace(pair, answer=answer, wrong_answer=wrong) if pair.answer else pair)
        note = f"{len(singulars):,} singular and {len(plurals):,} plural verbs suit the tokenizer"
        return replace(task, pairs=tuple(pairs), notes=(note,))

    return replace(task, refit=refit)


def _verb_list(folder: Path | None) -> tuple[tuple[str, ...], ...]:
    path = (folder or Path()) / "combined_verb_list.csv"
    if not path.is_file():
        raise InputError(f"This agreement layout keeps its verbs in {path.name}. Put that file beside it.")
    rows = [flatten(record) for _, record in read_file(path, lambda name: column_key(name) == "sing")]
    if not (verbs := [cells for cells in rows if cells.get("sing") and cells.get("plur")]):
        raise InputError(f"{path} has no verbs. Give it the columns `sing` and `plur`.")
    return tuple(tuple(f" {cells[form].strip()}" for cells in verbs) for form in ("sing", "plur"))
