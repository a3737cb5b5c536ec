"""Each method's options: their names, types, defaults and checks.

`discover`, the command line and audit files all read them here, so this imports no torch.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any, TypedDict

from ..errors import InputError, choose, flag, positive, whole_number

if TYPE_CHECKING:
    from ..graph import Circuit, Ranking
    from ..tasks.task import Task

type Check = Callable[[str, Any], object]
"""Takes an option's name and its value, and raises an `InputError` if that cannot be used."""


@dataclass(frozen=True)
class Option:
    default: Any
    check: Check | None
    """None where only the method can tell, as it needs the model."""
    help: str


def as_list(value: Any) -> list[Any]:
    """An option that takes one value or several, as a list."""
    return list(value) if isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 0 else [value]


def _one_of(*choices: str) -> Check:
    return partial(choose, choices=choices)


def _one_or_more(check: Check) -> Check:
    def check_each(name: str, value: Any) -> None:
        if not as_list(value):
            raise InputError(f"{name} is an empty list. Give at least one value.")
        for each in as_list(value):
            check(name, each)

    return check_each


_EDGES = Option(None, whole_number, "The circuit's size. By default 300, or a tenth of a small graph.")
_UNRELATED = Option(None, None, "Tasks that the circuit should not do.")
_CANDIDATES = Option(None, None, "A circuit, or a ranking whose best `keep` edges are the only ones tried.")
_PAIRS_PER_STEP = Option(8, whole_number, "The pairs that each training step runs.")


class LearnedOptions(TypedDict, total=False):
    edges: Annotated[int | None, _EDGES]
    effort: Annotated[float, Option(1.0, positive, "A multiple of the default number of steps.")]
    pairs_per_step: Annotated[
        int | None, Option(None, whole_number, "The pairs that each step runs: 4, or 8 to 32 on an accelerator.")
    ]
    unrelated: Annotated["Sequence[Task] | None", _UNRELATED]


class RuleOptions(TypedDict, total=False):
    per_pair: Annotated[bool, Option(False, flag, "Also keep each pair's scores.")]


class EapOptions(RuleOptions, total=False):
    within: Annotated["Circuit | None", Option(None, None, "Score only this circuit's edges, with all others ablated.")]


class EapIgOptions(EapOptions, total=False):
    steps: Annotated[int, Option(5, whole_number, "Points on the path from the corrupted input to the clean one.")]


class EapAcdcOptions(TypedDict, total=False):
    tau: Annotated[
        float | Sequence[float],
        Option(0.01, _one_or_more(positive), "An edge goes if the loss rises by less. Several make a sweep."),
    ]
    objective: Annotated[str, Option("kl", _one_of("kl", "metric"), "The loss: kl, or the task's metric.")]
    order: Annotated[
        str | Sequence[str],
        Option(
            "paper",
            _one_or_more(_one_of("paper", "reversed", "random")),
            "The order of a receiver's senders: paper, reversed or random. Several are compared.",
        ),
    ]
    keep: Annotated[int, Option(3000, whole_number, "How many of a ranking's best edges are searched.")]


class AcdcOptions(EapAcdcOptions, total=False):
    candidates: Annotated["Ranking | Circuit | None", _CANDIDATES]


class EdgePruningOptions(TypedDict, total=False):
    edges: Annotated[int | None, _EDGES]
    steps: Annotated[int, Option(1500, whole_number, "Training steps.")]
    pairs_per_step: Annotated[int, _PAIRS_PER_STEP]
    start: Annotated["Ranking | None", Option(None, None, "A ranking, of which only the best edges are pruned.")]
    unrelated: Annotated["Sequence[Task] | None", _UNRELATED]


class HispOptions(TypedDict, total=False):
    """It has none."""


class SubnetworkProbingOptions(TypedDict, total=False):
    penalty: Annotated[float, Option(2.0, positive, "What the share of open gates costs, beside KL.")]
    steps: Annotated[int, Option(300, whole_number, "Training steps.")]
    pairs_per_step: Annotated[int, _PAIRS_PER_STEP]


class ExactOptions(TypedDict, total=False):
    candidates: Annotated["Ranking | Circuit | None", _CANDIDATES]
    keep: Annotated[int, Option(100, whole_number, "How many of a ranking's best edges are patched.")]
    within: Annotated["Circuit | None", Option(None, None, "Ablate each edge in this circuit, not in the whole model.")]


class AnyOptions(LearnedOptions, EapIgOptions, AcdcOptions, total=False):
    """The options of every method together, so that an editor can complete `discover`'s."""

    start: "Ranking | None"
    penalty: float
