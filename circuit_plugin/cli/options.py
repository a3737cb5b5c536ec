"""The options that several commands share. Those that go together are dataclasses, which load what they describe."""

import json
from collections.abc import Callable
from dataclasses import dataclass, fields, is_dataclass, replace
from functools import wraps
from inspect import Signature, signature
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

import circuit_plugin as cp

from ..errors import InputError, choose
from ..report import EXTRAS

if TYPE_CHECKING:
    from ..plugin.model import Model
    from ..tasks.task import Task


def _model(*names: str, help: str) -> Any:
    return Option(*names, help=help, rich_help_panel="Model")


def _task(*names: str, help: str) -> Any:
    return Option(*names, help=help, rich_help_panel="Task")


def _known_extras(names: list[str] | None) -> list[str]:
    return [choose("extra", name, EXTRAS) for name in names or ()]


ModelName = Annotated[str, _model(help="A hub id, or a folder with a model or a PEFT adapter.")]
Memory = Annotated[float | None, _model(help="A batch's working memory, in gigabytes.")]
TaskName = Annotated[str, _task(help="A built-in task such as ioi, a template file or a task file.")]
Unrelated = Annotated[list[str] | None, _task(help="A task that the circuit should not do. May be repeated.")]

Granularity = Annotated[str, Option(help="qkv (heads with separate inputs), head or layer.")]
Positions = Annotated[str | None, Option(help="token, span or span[-1]: tell the positions of an edge apart.")]
SplitBy = Annotated[str | None, Option(help="What the splits may not share: prompt, clean or template.")]
Edges = Annotated[
    int | None, Option(min=1, help="The circuit's size. Default: the file's or the method's own, or 300.")
]
Extras = Annotated[
    list[str] | None, Option("--with", callback=_known_extras, help=f"Add to the report: {', '.join(EXTRAS)}.")
]
Seed = Annotated[int, Option(min=0, help="Fixes generated pairs, splits and masks.")]
Force = Annotated[bool, Option("--force", help="Replace the results of a different run in --out.")]
AllPairs = Annotated[bool, Option("--all-pairs", help="Count in the pairs that found the circuit.")]
Json = Annotated[bool, Option("--json", help="Print one JSON object instead of the summary.")]


@dataclass(frozen=True)
class ModelOptions:
    revision: Annotated[str | None, _model(help="A branch, tag or commit on the hub.")] = None
    tokenizer: Annotated[str | None, _model(help="A hub id or folder, if not the model's own.")] = None
    device: Annotated[str | None, _model(help="A torch device, or auto. Default: any accelerator, else the CPU.")] = (
        None
    )
    dtype: Annotated[str | None, _model(help="Default: float32 on a CPU, else as stored.")] = None
    remote: Annotated[bool, _model("--remote", help="Run on the NDIF server at NDIF_HOST, with NDIF_API_KEY.")] = False

    def load(self, name: str) -> Model:
        return cp.load(name, **vars(self))


@dataclass(frozen=True)
class TaskOptions:
    """None stands for an option that was not given."""

    seed: Annotated[int | None, Option(min=0, help="Fixes generated pairs, splits and masks. Default: 0.")] = None
    metric: Annotated[str | None, _task(help="logit_diff, prob_diff, log_prob or kl.")] = None
    ablation: Annotated[str | None, _task(help="corrupted, mean, position-mean or zero.")] = None
    column: Annotated[list[str] | None, _task(help="ROLE=NAME, such as clean=sentence. May be repeated.")] = None
    template: Annotated[str | None, _task(help='A prompt for each row of a table: "The capital of {country} is".')] = (
        None
    )
    answer: Annotated[str | None, _task(help='With --template, the answer: "{capital}".')] = None
    swap: Annotated[str | None, _task(help="Make corrupted prompts by swapping in another row's span.")] = None
    size: Annotated[int | None, _task(help="How many pairs templates generate. Default: 512.")] = None
    corruption: Annotated[str | None, _task(help="Which of a template file's corruptions to use.")] = None
    bos: Annotated[bool | None, _task(help="Put one BOS token before plain prompts. Default: yes.")] = None
    chat: Annotated[bool | None, _task(help="Put prompts in the tokenizer's chat template.")] = None
    chat_option: Annotated[list[str] | None, _task(help="NAME=VALUE for it, such as enable_thinking=false.")] = None
    only_correct: Annotated[bool | None, _task(help="Leave out, and count, pairs that the model gets wrong.")] = None
    exact_answers: Annotated[bool | None, _task(help="Score answers as written: add or drop no space.")] = None
    skip_unusable: Annotated[bool | None, _task(help="Leave out, and count, unusable rows.")] = None

    def load(self, name: str) -> Task:
        options = self._given()
        columns = assignments("--column", options.pop("column", None))
        variables = assignments("--chat-option", options.pop("chat_option", None))
        chat_options = {key: json_or_text(text) for key, text in variables.items()}
        return cp.load_task(name, columns=columns, chat_options=chat_options, **options)

    def load_unrelated(self, names: list[str] | None) -> list["Task"]:
        return [self.for_other_tasks().load(name) for name in names or ()]

    def for_other_tasks(self) -> TaskOptions:
        """Other tasks keep their own metric, ablation and columns."""
        return TaskOptions(
            seed=self.seed,
            bos=self.bos,
            chat=self.chat,
            chat_option=self.chat_option if self.chat else None,
            skip_unusable=self.skip_unusable,
        )

    def over(self, saved: TaskOptions) -> TaskOptions:
        """These options and, for any that was not given, the saved one."""
        return replace(replace(saved, **self._given()), column=[*(saved.column or ()), *(self.column or ())])

    def _given(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if value is not None}


def grouped(command: Callable[..., None]) -> Callable[..., None]:
    """Typer has no groups of options, so it is shown the fields of each parameter that is a dataclass."""
    groups: dict[str, Any] = {}
    flat = []
    for name, parameter in signature(command).parameters.items():
        if is_dataclass(parameter.annotation):
            groups[name] = parameter.annotation
        members = signature(groups[name]).parameters.values() if name in groups else [parameter]
        flat += [member.replace(kind=member.KEYWORD_ONLY) for member in members]

    @wraps(command)
    def run(**given: Any) -> None:
        for name, group in groups.items():
            given[name] = group(**{field.name: given.pop(field.name) for field in fields(group)})
        command(**given)

    run.__signature__ = Signature(flat)  # type: ignore[attr-defined]
    run.__annotations__ = {member.name: member.annotation for member in flat}
    return run


def assignments(option: str, texts: list[str] | None) -> dict[str, str]:
    for text in texts or ():
        if "=" not in text:
            raise InputError(f"{option} is {text!r}. Write NAME=VALUE.")
    return dict(text.split("=", 1) for text in texts or ())


def json_or_text(text: str) -> Any:
    """A typed value. "False" as text would count as true."""
    try:
        return json.loads(text.lower() if text in ("True", "False") else text)
    except ValueError:
        return text
