"""Metrics: functions of the logits at answer positions, with one value for each position.

A pair's value is the sum over its answer positions, and a task's is the mean over its pairs. Higher is
better, except for KL. Metrics travel to servers with the engine, and keep to the same rules.
"""

from __future__ import annotations

from inspect import signature
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from ..errors import InputError, choose

if TYPE_CHECKING:
    from collections.abc import Callable

    from jaxtyping import Bool, Float

    type MetricFunction = Callable[[Float[Tensor, "answer vocab"], Target], Float[Tensor, "answer"]]


NO_GRADIENT = "has no gradient. Use it to evaluate, not to discover."


class Target:
    """What logits are scored against. Each tensor has the logits' shape."""

    def __init__(
        self,
        answer: Bool[Tensor, "answer vocab"],
        wrong_answer: Bool[Tensor, "answer vocab"],
        model_logits: Float[Tensor, "answer vocab"],
    ) -> None:
        self.answer, self.wrong_answer, self.model_logits = answer, wrong_answer, model_logits


def logit_diff(logits: Float[Tensor, "answer vocab"], target: Target) -> Float[Tensor, "answer"]:
    """The mean logit of the answers less that of the wrong answers."""
    right, wrong = (logits.where(mask, 0).sum(-1) / mask.sum(-1) for mask in (target.answer, target.wrong_answer))
    return right - wrong


def prob_diff(logits: Float[Tensor, "answer vocab"], target: Target) -> Float[Tensor, "answer"]:
    """The total probability of the answers less that of the wrong answers."""
    probabilities = logits.softmax(-1)
    return (probabilities * target.answer).sum(-1) - (probabilities * target.wrong_answer).sum(-1)


def log_prob(logits: Float[Tensor, "answer vocab"], target: Target) -> Float[Tensor, "answer"]:
    """The logarithm of the answers' total probability."""
    return logits.masked_fill(~target.answer, -torch.inf).logsumexp(-1) - logits.logsumexp(-1)


def kl(logits: Float[Tensor, "answer vocab"], target: Target) -> Float[Tensor, "answer"]:
    """KL(model ‖ these logits), over the whole vocabulary."""
    model = target.model_logits.log_softmax(-1)
    return (model.exp() * (model - logits.log_softmax(-1))).sum(-1)


def mistakes(logits: Tensor, target: Target) -> Tensor:
    """1 where a wrong answer, or with none any other token, is as likely as the best answer."""
    rivals = torch.where(target.wrong_answer.any(-1, keepdim=True), target.wrong_answer, ~target.answer)
    right, rival = (logits.masked_fill(~mask, -torch.inf).amax(-1) for mask in (target.answer, rivals))
    return (right <= rival).to(logits.dtype)


def top_token_mistakes(logits: Tensor, target: Target) -> Tensor:
    right, rival = (logits.masked_fill(mask, -torch.inf).amax(-1) for mask in (~target.answer, target.answer))
    return (right <= rival).to(logits.dtype)


class Metric:
    """A metric function, and what the rest of the project has to know about it."""

    def __init__(
        self, function: MetricFunction, sign: int = 1, narrow: bool = False, needs: tuple[str, ...] = ()
    ) -> None:
        self.function, self.sign, self.narrow, self.needs = function, sign, narrow, needs
        self.name: str = getattr(function, "__name__", type(function).__name__)

    def code(self) -> str:
        """Text that changes when the function is rewritten."""
        code = getattr(self.function, "__code__", None)
        constants = [x for x in code.co_consts if not hasattr(x, "co_code")] if code else []
        return f"{code.co_code.hex()} {code.co_names} {constants}" if code else repr(self.function)

    def __call__(self, logits: Float[Tensor, "answer vocab"], target: Target) -> Float[Tensor, "answer"]:
        values = self.function(logits, target)
        if not isinstance(values, Tensor) or values.shape != logits.shape[:1]:
            found = f"shape {tuple(values.shape)}" if isinstance(values, Tensor) else type(values).__name__
            raise InputError(
                f"The metric {self.name} returned {found} for logits of shape {tuple(logits.shape)}. "
                "Return a tensor with one value for each row."
            )
        if logits.requires_grad and torch.is_grad_enabled() and not values.requires_grad:
            raise InputError(f"The metric {self.name} {NO_GRADIENT}")
        return values.to(logits.dtype)


KL = Metric(kl, sign=-1)
METRICS = {
    "logit_diff": Metric(logit_diff, narrow=True, needs=("answer", "wrong_answer")),
    "prob_diff": Metric(prob_diff, needs=("answer", "wrong_answer")),
    "log_prob": Metric(log_prob, needs=("answer",)),
    "kl": KL,
}


def find_metric(metric: str | MetricFunction) -> Metric:
    """A built-in metric by name, or the user's own function."""
    if callable(metric):
        try:
            signature(metric).bind("logits", "target")
        except (TypeError, ValueError):
            raise InputError(f"The metric {metric!r} must take two arguments: logits and target.") from None
        return next((known for known in METRICS.values() if known.function is metric), Metric(metric))
    return METRICS[choose("metric", metric, METRICS)]
