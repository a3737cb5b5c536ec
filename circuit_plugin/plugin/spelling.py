"""Ask the model whether answers follow their prompts with a space, where the text leaves that open.

A run stops if the model finds the other spelling far likelier than the scored one, and far likelier than a guess.
The second condition is for models that know nothing: they prefer whichever spelling has fewer tokens.
"""

from __future__ import annotations

import copy
import math
from typing import TYPE_CHECKING

import numpy as np
import xxhash
from torch import Tensor

from ..engine.batch import Batch, unscored
from ..errors import InputError
from ..tasks.encoding import Encoded
from ..tasks.metrics import METRICS
from .budget import token_bytes

if TYPE_CHECKING:
    from collections.abc import Iterator

    from ..engine.bench import Bench, State
    from ..tasks.encoding import Doubt, Example
    from .experiment import Experiment

TIMES_SCORED, TIMES_A_GUESS = 20, 100
"""How many times as likely the other spelling has to be, on the median row of a kind, to stop a run."""

_LOG_PROBS: dict[str, np.ndarray] = {}
"""What models have answered, by a digest of their weights and the question."""


def refuse_unlikely_spelling(experiment: Experiment) -> None:
    """`experiment` is open."""
    for doubts in experiment.encoded.doubts:
        scored, other = _log_probs(experiment, doubts).reshape(-1, 2).T
        guess = -math.log(len(experiment.model.tokenizer)) * np.array([len(doubt.other_ids) for doubt in doubts])
        margins = np.minimum(other - scored - math.log(TIMES_SCORED), other - guess - math.log(TIMES_A_GUESS))
        if np.median(margins) > 0:
            typical = int(np.argsort(margins)[len(margins) // 2])
            doubt, times = doubts[typical], math.exp(min(other[typical] - scored[typical], math.log(1e9)))
            raise InputError(
                f"The answers of {experiment.task.name} seem to be spaced wrongly. In row {doubt.row}, after "
                f"{doubt.ending!r}, {doubt.scored!r} would be scored, but the model finds {doubt.other!r} "
                f"{times:,.0f} times as likely. Write each answer exactly as it follows its prompt, with or without "
                "a leading space, and insist on that with exact_answers=True (--exact-answers)."
            )


def _log_probs(experiment: Experiment, doubts: list[Doubt]) -> np.ndarray:
    """Of the scored spelling and then the other one, for each doubt."""
    examples = [_example(doubt, ids) for doubt in doubts for ids in (doubt.scored_ids, doubt.other_ids)]
    key = xxhash.xxh3_128_hexdigest(repr((experiment.identity["weights"], examples)).encode())
    if key not in _LOG_PROBS:
        asking = copy.copy(experiment)
        asking.encoded, asking.examples = Encoded(examples), examples
        asking.ablation, asking.activations, asking.saved = "corrupted", None, None
        per_token = token_bytes(asking.graph, asking.config, gradients=False)
        state = asking.run("Checking the answers", _score, {}, metric=METRICS["log_prob"], per_token=per_token)
        _LOG_PROBS[key] = state["log_probs"]
    return _LOG_PROBS[key]


def _example(doubt: Doubt, answer: list[int]) -> Example:
    """A pair whose corrupted prompt is its clean one, so that one run scores it."""
    ids = doubt.prompt_ids + answer[:-1]
    example = unscored(ids, ids, list(range(len(ids) - len(answer), len(ids))))
    return example | {"row": doubt.row, "answers": [[token] for token in answer]}


def _score(bench: Bench, state: State) -> Iterator[None]:
    state.setdefault("log_probs", np.zeros(len(bench.examples)))

    def work(batch: Batch) -> Tensor:
        logits = bench.net.logits(bench.ablated(batch).inputs[-1])
        return batch.score(bench.metric, logits, logits)

    for indices, values in bench.batches(state, work):
        state["log_probs"][indices] = values.cpu().numpy()
        yield None
