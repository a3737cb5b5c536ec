"""Ask the model whether answers follow their prompts with a space, where the text leaves that open.

A run stops if the model finds the other spelling far likelier than the scored one, and far likelier than a guess.
The second condition is for models that know nothing: they prefer whichever spelling has fewer tokens.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import numpy as np
from torch import Tensor

from ..engine.batch import Batch, unscored
from ..errors import InputError

if TYPE_CHECKING:
    from collections.abc import Callable, Iterator

    from ..tasks.example import Doubt, Example
    from .worker import State, Worker

TIMES_SCORED, TIMES_A_GUESS = 20, 100
"""How many times as likely the other spelling has to be, on the median row of a kind, to stop a run."""


def refuse_unlikely_spelling(
    task: str, kinds: list[list[Doubt]], tokenizer: Any, ask: Callable[[list[Example]], np.ndarray]
) -> None:
    """`ask` runs the work `plain_scores` on some examples, for their log-probabilities."""
    for doubts in kinds:
        examples = [_example(doubt, ids) for doubt in doubts for ids in (doubt.scored_ids, doubt.other_ids)]
        scored, other = ask(examples).reshape(-1, 2).T
        guess = -math.log(len(tokenizer)) * np.array([len(doubt.other_ids) for doubt in doubts])
        margins = np.minimum(other - scored - math.log(TIMES_SCORED), other - guess - math.log(TIMES_A_GUESS))
        if np.median(margins) > 0:
            typical = int(np.argsort(margins)[len(margins) // 2])
            doubt, times = doubts[typical], math.exp(min(other[typical] - scored[typical], math.log(1e9)))
            raise InputError(
                f"The answers of {task} seem to be spaced wrongly. In row {doubt.row}, after "
                f"{doubt.ending!r}, {doubt.scored!r} would be scored, but the model finds {doubt.other!r} "
                f"{times:,.0f} times as likely. Write each answer exactly as it follows its prompt, with or without "
                "a leading space, and insist on that with exact_answers=True (--exact-answers)."
            )


def _example(doubt: Doubt, answer: list[int]) -> Example:
    """A pair whose corrupted prompt is its clean one, so that one run scores it."""
    ids = doubt.prompt_ids + answer[:-1]
    example = unscored(ids, ids, list(range(len(ids) - len(answer), len(ids))))
    return example | {"row": doubt.row, "answers": [[token] for token in answer]}


def plain_scores(worker: Worker, state: State) -> Iterator[None]:
    state.setdefault("scores", np.zeros(len(worker.examples)))

    def work(batch: Batch) -> Tensor:
        logits = worker.net.logits(worker.ablated(batch).inputs[-1])
        return batch.score(worker.metric, logits, logits)

    for indices, values in worker.batches(state, work):
        state["scores"][indices] = values.cpu().numpy()
        yield None
