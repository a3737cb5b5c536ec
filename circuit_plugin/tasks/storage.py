"""A task's pairs and settings as a file, so that later steps use exactly the same prompts."""

import json
from dataclasses import asdict, replace
from typing import Any

from ..files import PathLike, as_path, write_text
from ..graph.storage import check_format, reading, stamp
from .task import Pair, Task


def save_prompts(task: Task, path: PathLike) -> None:
    """`task` is fitted to its tokenizer, and has a built-in metric."""
    write_text(path, json.dumps({**stamp("prompts"), "task": asdict(replace(task, refit=None))}))


def load_prompts(path: PathLike) -> Task:
    with reading("set of prompts", path):
        stored = json.loads(as_path(path).read_bytes())
        check_format("prompts", stored)
        task = stored["task"]
        pairs = tuple(Pair(**{name: _frozen(value) for name, value in pair.items()}) for pair in task["pairs"])
        return Task(**{**{name: _frozen(value) for name, value in task.items()}, "pairs": pairs})


def _frozen(value: Any) -> Any:
    return tuple(map(_frozen, value)) if isinstance(value, list) else value
