"""The task on which a saved circuit is measured: read as it was for discovery, and without the pairs that found it."""

import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from ..errors import InputError
from .options import TaskOptions

if TYPE_CHECKING:
    from ..graph import Circuit, Ranking
    from ..graph.provenance import Provenance
    from ..plugin.model import Model
    from ..tasks.task import Task


def load_as_saved(name: str, given: TaskOptions, found: Sequence[Provenance]) -> tuple[Task, TaskOptions]:
    """The task, and the options that were used. Those that were not `given` come from what was `found` on it.

    Another task takes only what concerns the model rather than the file, and any names of columns that it has too.
    """
    from ..tasks.held_out import seen_pairs

    found = [provenance for provenance in found if "task" in provenance]
    for provenance in found:
        options = given.over(_saved_options(provenance))
        same_name = provenance["task"]["name"] in (Path(name).name, Path(name).name.removesuffix(".toml"))
        try:
            task = options.load(name)
        except InputError:
            continue
        # A renamed or extended file is known by its prompts.
        if same_name or seen_pairs(task, provenance["task"]):
            return task, options
    saved = _saved_options(found[0]) if found else TaskOptions()
    options = given.over(saved.for_other_tasks())
    try:
        return options.over(TaskOptions(column=saved.column)).load(name), options
    except InputError:
        return options.load(name), options


def pairs_to_test(
    task: Task, model: Model, saved: Sequence[Ranking | Circuit], all_pairs: bool
) -> tuple[Task | None, Task]:
    """The first circuit's training pairs, if they are known, and those to measure on."""
    from ..tasks.held_out import held_out

    if all_pairs:
        task = task.fit(model.tokenizer)
        return None, replace(task, notes=(*task.notes, "any pairs that found the circuit are counted in"))
    recorded = [each.provenance.get("task", {}) for each in saved]
    return held_out(task, recorded, model.tokenizer, model.module.config, saved[0].graph.positions)


def _saved_options(provenance: Provenance) -> TaskOptions:
    from ..tasks.metrics import METRICS

    task = provenance["task"]
    options, built = task.get("options", {}), task.get("built", {})
    template = built.get("template")
    return TaskOptions(
        seed=task.get("seed"),
        metric=provenance["metric"] if provenance["metric"] in METRICS else None,
        ablation=provenance["ablation"],
        column=[f"{role}={column}" for role, column in task.get("columns", {}).items()] or None,
        template=template if isinstance(template, str | None) else json.dumps(template),
        answer=built.get("answer"),
        swap=built.get("swap"),
        chat_option=[f"{name}={json.dumps(value)}" for name, value in options.get("chat_options", {}).items()] or None,
        only_correct=options.get("only_correct"),
        size=task.get("size"),
        corruption=task.get("corruption"),
        bos=options.get("bos", provenance["bos"] != "none added"),
        chat=provenance["chat"],
        exact_answers=options.get("exact_answers"),
        skip_unusable=options.get("skip_unusable", bool(task["skipped_rows"])),
    )
