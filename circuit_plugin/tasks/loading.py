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
from .cells import column_key
from .layouts import COLUMNS, to_task
from .readers import MAX_PAIRS, read_file, read_table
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
    size: int | None = None,
    corruption: str | None = None,
    seed: int = 0,
    bos: bool = True,
    chat: bool = False,
    exact_answers: bool | None = None,
    skip_unusable: bool = False,
    **unknown: object,
) -> Task:
    """Load a built-in task by name, a template or task file by path, or a table of pairs.

    Args:
        metric: "logit_diff", "prob_diff", "log_prob", "kl" or a function. The default suits the columns.
        ablation: "corrupted", "mean", "position-mean" or "zero".
        columns: The file's own name for each role, as in {"clean": "sentence"}.
        size: How many pairs templates generate.
        corruption: Which of a template file's corruptions to use.
        seed: Seeds the generation of pairs.
        bos: Put one BOS token first, where the tokenizer has one and a plain prompt lacks it.
        chat: Make each prompt a user's turn in the tokenizer's chat template.
        exact_answers: Score answers as they are written, with no space added, dropped or questioned. The default is
            to do so only for the layouts of other tools that do.
        skip_unusable: Leave out, and count, the rows that would otherwise stop a run.
    """
    for name in unknown:
        choose("option", name, list(load_task.__kwdefaults__ or ()))
    if not isinstance(columns, Mapping | None):
        raise InputError(f"columns is {columns!r}. Give a mapping, such as {{'clean': 'sentence'}}.")
    path = _find(source) if isinstance(source, str | os.PathLike) else None
    if path is not None and path.suffix.lower() == ".toml":
        if columns:
            raise InputError(f"{path.stem} is generated from templates, so it has no columns. Leave them out.")
        if whole_number("size", DEFAULT_SIZE if size is None else size) > MAX_PAIRS:
            raise InputError(f"size is {size:,}, and the limit is {MAX_PAIRS:,}. Ask for fewer pairs.")
        task = load_templates(path, size or DEFAULT_SIZE, corruption, whole_number("seed", seed, least=0))
    else:
        if size is not None or corruption is not None:
            raise InputError(
                "size and corruption apply to templates. For a file, slice the task or map its `corrupted` column."
            )
        columns = columns or {}
        prompts = [column_key(columns["clean"])] if "clean" in columns else COLUMNS["clean"]
        records = read_file(path, lambda name: column_key(name) in prompts) if path else read_table(source)
        chosen = {name for name, value in [("metric", metric), ("ablation", ablation)] if value is not None}
        # A data frame may have been read from a CSV file, with its lists still written as text.
        typed = path.suffix.lower() in (".json", ".jsonl", ".parquet") if path else isinstance(source, list | tuple)
        task = to_task(path.name if path else "the table", records, columns, path and path.parent, chosen, typed)
        task = replace(task, origin={"columns": dict(columns)}) if columns else task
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
    )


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
