"""The first step: a task's usable pairs under one tokenizer, split into training and test pairs."""

from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

from ..tasks.storage import save_prompts
from .store import Facts, digest

if TYPE_CHECKING:
    from ..tasks.task import Task
    from .weights import Weights

PARTS = ("train", "test")


class Split:
    """Making one loads the tokenizer and the config, but no weights."""

    def __init__(self, task: Task, weights: Weights) -> None:
        from ..tasks.encoding import usable_task

        self.settings, self.tokenizer, self.config = weights.settings, weights.tokenizer(), weights.config()
        weights.checkpoint.refuse_if_changed()
        usable = usable_task(task, self.tokenizer, self.config)
        self.parts = dict(zip(PARTS, usable.split(seed=self.settings.seed, by=self.settings.split_by), strict=True))

    def write(self, part: str, path: Path) -> Facts:
        """Later steps are keyed by these facts, and so outlive a change to the task that leaves them alone."""
        from ..models.loading import placement, tokenizer_digest, weight_bytes
        from ..runner.memory import recorded_width
        from ..tasks.encoding import distinct_prompts, encode_usable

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
