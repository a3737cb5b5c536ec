"""The options that several commands share, and what they load."""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from ..errors import InputError

if TYPE_CHECKING:
    from ..tasks.task import Task


def _model(*names: str, help: str) -> Any:
    return Option(*names, help=help, rich_help_panel="Model")


def _task(*names: str, help: str) -> Any:
    return Option(*names, help=help, rich_help_panel="Task")


ModelName = Annotated[str, _model(help="A hub id, or a folder with a model or a PEFT adapter.")]
Revision = Annotated[str | None, _model(help="A branch, tag or commit on the hub.")]
Tokenizer = Annotated[str | None, _model(help="A hub id or folder, if not the model's own.")]
Device = Annotated[str | None, _model(help="A torch device, or auto. Default: any accelerator, else the CPU.")]
Dtype = Annotated[str | None, _model(help="Default: float32 on a CPU, else as stored.")]
Remote = Annotated[bool, _model("--remote", help="Run on the NDIF server at NDIF_HOST, with NDIF_API_KEY.")]
Memory = Annotated[float | None, _model(help="A batch's working memory, in gigabytes.")]

TaskName = Annotated[str, _task(help="A built-in task such as ioi, a template file or a task file.")]
Metric = Annotated[str | None, _task(help="logit_diff, prob_diff, log_prob or kl.")]
Ablation = Annotated[str | None, _task(help="corrupted, mean, position-mean or zero.")]
Column = Annotated[list[str] | None, _task(help="ROLE=NAME, such as clean=sentence. May be repeated.")]
Size = Annotated[int | None, _task(help="How many pairs templates generate. Default: 512.")]
Corruption = Annotated[str | None, _task(help="Which of a template file's corruptions to use.")]
Bos = Annotated[bool, _task(help="Put one BOS token first.")]
Chat = Annotated[bool, _task("--chat", help="Put prompts in the tokenizer's chat template.")]
ExactAnswers = Annotated[bool, _task("--exact-answers", help="Never put a space before an answer.")]
SkipUnusable = Annotated[bool, _task("--skip-unusable", help="Leave out, and count, unusable rows.")]
Unrelated = Annotated[list[str] | None, _task(help="A task that the circuit should not do. May be repeated.")]

Granularity = Annotated[str, Option(help="qkv (heads with separate inputs), head or layer.")]
Positions = Annotated[str | None, Option(help="token or span: tell the positions of an edge apart.")]
SplitBy = Annotated[str | None, Option(help="What the splits may not share: prompt, clean or template.")]
Edges = Annotated[
    int | None, Option(min=1, help="The circuit's size. Default: the file's or the method's own, or 300.")
]
Extras = Annotated[list[str] | None, Option("--with", help="Add to the report: minimality, stability, exact or mib.")]
Seed = Annotated[int, Option(min=0, help="Fixes generated pairs, splits and masks.")]
Json = Annotated[bool, Option("--json", help="Print one JSON object instead of the summary.")]

_MODEL = ("revision", "tokenizer", "device", "dtype", "remote")
_TASK = ("metric", "ablation", "size", "corruption", "seed", "bos", "chat", "exact_answers", "skip_unusable")


def assignments(option: str, texts: list[str] | None) -> dict[str, str]:
    for text in texts or ():
        if "=" not in text:
            raise InputError(f"{option} is {text!r}. Write NAME=VALUE.")
    return dict(text.split("=", 1) for text in texts or ())


def model_options(given: dict[str, Any]) -> dict[str, Any]:
    """`given` is a command's parameters by name."""
    return {name: given[name] for name in _MODEL}


def task_of(given: dict[str, Any]) -> Task:
    from ..tasks.loading import load_task

    options = {name: given[name] for name in _TASK}
    return load_task(given["task"], columns=assignments("--column", given["column"]), **options)


def unrelated_of(given: dict[str, Any]) -> list[Task]:
    from ..tasks.loading import load_task

    options = {name: given[name] for name in ("seed", "bos", "chat", "skip_unusable")}
    return [load_task(name, **options) for name in given["unrelated"] or ()]
