"""The first step: a task's usable pairs under one tokenizer, split into training and test pairs."""

from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from ...errors import choose
from ...tasks.storage import load_prompts, save_prompts
from ...versions import versions
from ..sources.store import Entry, Facts, digest
from ..sources.subject import Subject

if TYPE_CHECKING:
    from ...tasks.task import Task
    from ..sources.weights import Weights

PARTS = ("train", "test")


class Split:
    """Making one loads the tokenizer and the config, but no weights."""

    def __init__(self, task: Task, weights: Weights) -> None:
        from ...tasks.encoding import usable_task

        self.settings, self.tokenizer, self.config = weights.settings, weights.tokenizer(), weights.config()
        weights.checkpoint.refuse_if_changed()
        usable = usable_task(task, self.tokenizer, self.config)
        self.parts = dict(zip(PARTS, usable.split(seed=self.settings.seed, by=self.settings.split_by), strict=True))

    def write(self, part: str, path: Path) -> Facts:
        """Later steps are keyed by these facts, and so outlive a change to the task that leaves them alone."""
        from ...models.loading import placement, tokenizer_digest, weight_bytes
        from ...runner.memory import recorded_width
        from ...tasks.encoding import encode_usable
        from ...tasks.example import distinct_prompts

        task = self.parts[part]
        examples = encode_usable(task, self.tokenizer, self.config).examples
        prompts, skipped = distinct_prompts(examples), task.origin["skipped_rows"]
        itemsize = weight_bytes(self.config, placement(self.settings.device, self.settings.dtype)[1])
        settings = {name: value for name, value in asdict(task).items() if name not in ("name", "origin")}
        save_prompts(task, path)
        return {
            "pairs": len(task),
            "skipped": len(skipped),
            "cache_bytes": sum(map(len, prompts)) * recorded_width(self.config) * itemsize,
            "tokens": digest(sorted(prompts)),
            "test": digest([{**each, "row": 0} for each in examples], task.metric, task.default_ablation),
            "content": digest(examples, settings, skipped, tokenizer_digest(self.tokenizer)),
        }


@dataclass(frozen=True)
class Made:
    """A step's result."""

    entry: Entry
    facts: Facts
    reused: bool


class PromptSteps(Subject):
    @cached_property
    def _made(self) -> dict[str, Made]:
        return {}

    def prompts(self, part: str) -> Made:
        """`part` is "train" or "test"."""
        return self._make(self._prompts_entry(choose("part", part, PARTS)), lambda path: self._split.write(part, path))

    def pairs(self, part: str) -> Task:
        return load_prompts(self.prompts(part).entry.path)

    @cached_property
    def _split(self) -> Split:
        return Split(self.audit.tasks[self.task], self.weights)

    def _prompts_entry(self, part: str) -> Entry:
        key = digest(
            self.audit.task_keys[self.task],
            part,
            self.weights.reading_key,
            self.weights.placement.dtype,  # for the size of the cache
            versions("prompts"),
        )
        return self.audit.store.entry("prompts", key)

    def _make(self, entry: Entry, make: Callable[[Path], Facts]) -> Made:
        if entry.key not in self._made:
            self._made[entry.key] = Made(entry, *entry.ensure(make))
        return self._made[entry.key]
