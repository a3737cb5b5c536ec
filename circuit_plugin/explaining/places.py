"""The places of a prompt that an explanation speaks of: the task's spans or, if it has none, kinds of token."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ..engine.batch import aligned_positions
from ..tasks.encoding import encode

if TYPE_CHECKING:
    from ..runner.experiment import Experiment
    from ..tasks.example import Example

LAST = "last"
_MARKED = ("the answer", "the answer again", "the wrong answer", "the wrong answer again", "a changed token")
KINDS = (*_MARKED, *(f"after {kind}" for kind in _MARKED[::2]), "other tokens", LAST)
"""The answer and the wrong answer are their tokens within the prompt. A token is changed in the corrupted prompt."""


def with_places(experiment: Experiment) -> tuple[Experiment, tuple[str, ...]]:
    """The experiment with each token's place as its span, and the places' names."""
    placed, task = experiment.subset(list(range(len(experiment.examples)))), experiment.task
    if task.spans and not {"start", LAST} & set(task.spans):
        wanted = {example["row"] for example in experiment.examples}
        some = task.only(wanted)
        found = encode(
            some, experiment.model.tokenizer, experiment.config, experiment.metric, experiment.ablation, "span"
        )
        spans = {example["row"]: example["spans"] for example in found.examples}
        if len(spans) == len(wanted) == len(experiment.examples):
            placed.examples = [example | {"spans": spans[example["row"]]} for example in experiment.examples]
            return placed, found.spans
    placed.examples = [example | {"spans": _kinds(example)} for example in experiment.examples]
    return placed, KINDS


def _kinds(example: Example) -> list[int]:
    clean, corrupted, kinds = example["clean"], example["corrupted"], list[str]()
    answers = {"the answer": example["answers"][0], "the wrong answer": example["wrong_answers"][0]}
    for position, (token, other) in enumerate(zip(clean, aligned_positions(example), strict=True)):
        side = next((name for name, tokens in answers.items() if token in tokens), None)
        if position in example["positions"]:
            kinds.append(LAST)
        elif side:
            kinds.append(f"{side} again" if token in clean[:position] else side)
        elif corrupted and corrupted[other] != token:
            kinds.append("a changed token")
        else:
            kinds.append(f"after {kinds[-1]}" if kinds and kinds[-1] in _MARKED[::2] else "other tokens")
    return [KINDS.index(kind) for kind in kinds]
