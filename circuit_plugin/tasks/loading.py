"""`load_task`: one door for built-in tasks, template files, task files and tables."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..errors import InputError, choose, whole_number
from ..files import DATASETS
from ..graph.provenance import TaskRecord
from .cells import column_key
from .fact_tables import PROMPT_COLUMNS, Template, published_layout
from .layouts import COLUMNS, to_task
from .readers import MAX_PAIRS, read_file, read_table
from .swapping import with_swaps
from .task import Task
from .templates import load_templates

if TYPE_CHECKING:
    from .metrics import MetricFunction

DEFAULT_SIZE = 512


def builtin_tasks() -> dict[str, Path]:
    return {path.stem: path for path in sorted((DATASETS / "tasks").glob("*.toml"))}


def load_task(
    source: Any,
    *,
    metric: str | MetricFunction | None = None,
    ablation: str | None = None,
    columns: Mapping[str, str] | None = None,
    template: Any = None,
    answer: str | None = None,
    swap: str | None = None,
    size: int | None = None,
    corruption: str | None = None,
    seed: int = 0,
    bos: bool = True,
    chat: bool = False,
    chat_options: Mapping[str, Any] | None = None,
    exact_answers: bool | None = None,
    skip_unusable: bool = False,
    only_correct: bool = False,
    **unknown: object,
) -> Task:
    """Load a built-in task by name, a template or task file by path, or a table of pairs.

    Args:
        metric: "logit_diff", "prob_diff", "log_prob", "kl" or a function. The default suits the columns.
        ablation: "corrupted", "mean", "position-mean" or "zero".
        columns: The file's own name for each role, as in {"clean": "sentence"}.
        template: Make a prompt of each row of a table, as in "The capital of {country} is". It may be a list of
            messages. Each entry is a span, and the corrupted prompt has another row's.
        answer: With a template, the answer, as in "{capital}". The default is the `answer` column.
        swap: Make the corrupted prompts by swapping in another row's span of this name.
        size: How many pairs templates generate.
        corruption: Which of a template file's corruptions to use.
        seed: Seeds the generation of pairs, and the choice of rows to swap with.
        bos: Put one BOS token first, where the tokenizer has one and a plain prompt lacks it.
        chat: Make each prompt a user's turn in the tokenizer's chat template.
        chat_options: Variables for that template, as in {"enable_thinking": False}.
        exact_answers: Score answers as they are written, with no space added, dropped or questioned. The default is
            to do so only for the layouts of other tools that do.
        skip_unusable: Leave out, and count, the rows that would otherwise stop a run.
        only_correct: Leave out, and count, the pairs that the model gets wrong.
    """
    for name in unknown:
        choose("option", name, list(load_task.__kwdefaults__ or ()))
    if not isinstance(columns, Mapping | None):
        raise InputError(f"columns is {columns!r}. Give a mapping, such as {{'clean': 'sentence'}}.")
    if not isinstance(chat_options, Mapping | None):
        raise InputError(f"chat_options is {chat_options!r}. Give a mapping, such as {{'enable_thinking': False}}.")
    if template is None and answer is not None:
        raise InputError("answer= goes with template=. To name a file's column, use columns={'answer': NAME}.")
    whole_number("seed", seed, least=0)
    path = _find(source) if isinstance(source, str | os.PathLike) else None
    if path is not None and path.suffix.lower() == ".toml":
        if columns or template or swap:
            raise InputError(f"{path.stem} is generated from templates, so it has no columns. Give a table instead.")
        if whole_number("size", DEFAULT_SIZE if size is None else size) > MAX_PAIRS:
            raise InputError(f"size is {size:,}, and the limit is {MAX_PAIRS:,}. Ask for fewer pairs.")
        task = load_templates(path, size or DEFAULT_SIZE, corruption, seed)
    else:
        if size is not None or corruption is not None:
            raise InputError(
                "size and corruption apply to templates. For a file, slice the task or map its `corrupted` column."
            )
        chosen = {name for name, value in [("metric", metric), ("ablation", ablation)] if value is not None}
        task = _from_rows(source, path, columns or {}, chosen, template, answer, swap, seed)
    if isinstance(metric, str):
        choose("metric", metric, ("logit_diff", "prob_diff", "log_prob", "kl"))
    return replace(
        task,
        metric=metric or task.metric,
        ablation=ablation,
        bos=bos,
        chat=chat,
        exact_answers=task.exact_answers if exact_answers is None else exact_answers,
        skip_unusable=skip_unusable,
        only_correct=only_correct,
        chat_options=dict(chat_options or {}),
    )


def _from_rows(
    source: Any,
    path: Path | None,
    columns: Mapping[str, str],
    chosen: set[str],
    template: Any,
    answer: str | None,
    swap: str | None,
    seed: int,
) -> Task:
    name, origin = path.name if path else "the table", TaskRecord(columns=dict(columns)) if columns else TaskRecord()
    if template is not None:
        if columns:
            raise InputError("A template names its own columns. Leave out columns=.")
        filled = Template(template, answer)
        keys, advice = [*map(column_key, filled.names)], f"The template needs the column {filled.names[0]!r}."
        table = read_file(path, lambda key: column_key(key) in keys, advice) if path else read_table(source)
        records = filled.records(table)
        swapped = filled.names if swap is None else [choose("span to swap", swap, filled.names)]
    else:
        keys = [column_key(columns["clean"])] if "clean" in columns else [*COLUMNS["clean"], *PROMPT_COLUMNS]
        table = read_file(path, lambda key: column_key(key) in keys) if path else read_table(source)
        records, own_span = (table, None) if columns else published_layout(name, table)
        swapped = [span for span in [own_span if swap is None else swap] if span is not None]

    # A data frame may have been read from a CSV file, with its lists still written as text.
    typed = path.suffix.lower() in (".json", ".jsonl", ".parquet") if path else isinstance(source, list | tuple)
    chosen = chosen | {"ablation", "wrong_answer"} if swapped else chosen
    task = to_task(name, records, columns, path and path.parent, chosen, typed)
    if swapped:
        if any(pair.corrupted for pair in task):
            raise InputError(f"{name} has corrupted prompts of its own. Leave out swap=, or remove that column.")
        if not task.spans:
            faults = (f"Row {pair.row}: {pair.problem}." for pair in task if pair.problem)
            remedy = next(faults, f"Add a `span:{swapped[0]}` column.")
            raise InputError(f"{name} has no span to swap. {remedy}")
        pairs = with_swaps(task, [choose("span to swap", span, task.spans) for span in swapped], seed)
        task = replace(task, pairs=pairs, metric="logit_diff" if task.metric == "log_prob" else task.metric)
        origin |= {"seed": seed, "built": {"template": template, "answer": answer, "swap": swap}}
    return replace(task, origin=origin)


def is_built_in(task: Task) -> bool:
    return task.name in builtin_tasks() and task.origin.get("templates") == _templates_digest(task.name)


@cache
def _templates_digest(name: str) -> str:
    return load_templates(builtin_tasks()[name], 1, None, 0).origin["templates"]


def _find(source: str | os.PathLike[str]) -> Path:
    builtin, path = builtin_tasks(), Path(source).expanduser()
    if source in builtin or not (path.exists() or path.suffix):
        return builtin[choose("task", str(source), builtin)]
    if not path.is_file():
        raise InputError(f"There is no task file {path}. Give a file's path, or one of: {', '.join(builtin)}.")
    return path
