"""`check`: what to know about a model and a task before a long run."""

from __future__ import annotations

import os
from dataclasses import dataclass, replace
from html import escape
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from ..engine.batch import Batch
from ..engine.cpu import memory_available
from ..errors import InputError, choose, whole_number
from ..graph.display import SHOWN_ROWS
from ..models.families import candidates
from ..models.loading import has_weights, load_config, load_tokenizer, placement, weight_bytes, weightless
from ..plugin.loading import load
from ..runner.cost import Cost, estimate
from ..runner.experiment import Experiment, check_inputs, graph_notes
from ..tasks.encoding import encode
from ..tasks.example import Encoded, Example
from ..tasks.metrics import Metric, find_metric, mistakes, top_token_mistakes
from ..tasks.task import WAYS_TO_SPLIT, Task
from ..tasks.tokens import joined, show
from .check_text import check_facts, sample_facts
from .result import has_behaviour, mean_interval

if TYPE_CHECKING:
    from collections.abc import Iterator

    from ..runner.worker import State, Worker
    from ..tasks.metrics import MetricFunction

SHOWN_PAIRS = 3
SCORED_PAIRS = 512
CHARACTERS_PER_TOKEN = 4


@dataclass(frozen=True)
class Behaviour:
    metric_name: str
    pairs: int
    clean: float
    ablated: float
    gap_interval: tuple[float, float] | None
    """The 95% interval of clean less ablated. None where the pairs do not vary, as with only one."""
    clean_accuracy: float | None
    """The share of pairs whose best answer beats every wrong answer or, with none, is the top token."""
    ablated_accuracy: float | None
    has_wrong_answers: bool
    clean_top_token_accuracy: float | None
    """The share of pairs on which the model's likeliest token is an answer, at every answer position."""
    ablated_top_token_accuracy: float | None
    present: bool | None
    """None where there are too few different pairs to tell."""


@dataclass(frozen=True)
class Check:
    model: str
    task: str
    ablation: str
    usable: int
    unusable: list[tuple[int, str]]
    notes: list[str]
    samples: list[dict[str, Any]]
    """The first pairs, token by token."""
    behaviour: Behaviour | None
    """None where the weights were not loaded."""
    cost: Cost
    split_problem: str | None
    """Why the task cannot be split into training and test pairs, if it cannot."""

    def _repr_html_(self) -> str:
        unusable = {f"Row {row}": f"is unusable: {reason}" for row, reason in self.unusable[:SHOWN_ROWS]}
        parts = [check_facts(self), unusable, *map(sample_facts, self.samples)]
        cell = 'style="text-align:left;white-space:pre-wrap"'
        rows = [
            f"<tr><th {cell}>{escape(name)}</th><td {cell}>{escape(text)}</td></tr>"
            for part in parts
            for name, text in part.items()
        ]
        return f"<table>{''.join(rows)}</table>"


def check(
    model: Any,
    task: Task,
    *,
    weights: bool = True,
    metric: str | MetricFunction | None = None,
    ablation: str | None = None,
    granularity: str = "qkv",
    positions: str | None = None,
    split_by: str | None = None,
    seed: int = 0,
    **load_options: Any,
) -> Check:
    """Show how the task is tokenised, which rows are unusable, whether the behaviour is there, and the cost.

    `model` is a loaded model, or a name to load with `load_options`. A model that has no weights or is too
    large for this machine, or any with `weights=False`, is judged from its config and tokenizer.
    `split_by` and `seed` are those of the split that will follow.
    """
    by_name = isinstance(model, str | os.PathLike)
    check_inputs(None if by_name else model, task)
    loading = list(load.__kwdefaults__ or ()) if by_name else []
    for option in load_options:
        choose("option", option, [*(check.__kwdefaults__ or ()), *loading])
    task = replace(task, metric=metric or task.metric, ablation=ablation or task.ablation)
    if split_by is not None:
        choose("way to split", split_by, WAYS_TO_SPLIT)
    whole_number("seed", seed, least=0)
    notes = ["these figures are of all pairs; a run keeps only those that the model gets right"] * task.only_correct
    if by_name:
        name, revision = os.fspath(model), load_options.get("revision")
        module = weightless(load_config(name, revision))
        device, dtype = placement(load_options.get("device"), load_options.get("dtype"))
        where = torch.accelerator.current_accelerator(True) or "cpu" if device == "auto" else device
        device = torch.device(where)
        itemsize = weight_bytes(module.config, dtype)
        devices = torch.accelerator.device_count() if device.type != "cpu" and device.index is None else 1
        fits = has_weights(name) and module.num_parameters() * itemsize <= devices * memory_available(device)
        if not (fits or load_options.get("remote")):
            weights = False
            notes.append("the weights are missing or too large to load here, so the behaviour was not measured")
        model = load(name, **load_options) if weights else None
    if model is None:
        layouts = [load_options["architecture"]] if load_options.get("architecture") else candidates(module)
        if not layouts:
            raise InputError(f"No known layout fits {name} ({type(module).__name__}). Describe it to `load`.")
        graph, tokenizer = layouts[0].graph(module.config), _tokenizer(name, revision, load_options, notes)
    else:
        name, module, graph, tokenizer = model.name, model.module, model.graph, model.tokenizer
        device, itemsize = module.device, model.itemsize

    ablation, encoded = task.default_ablation, Encoded()
    lengths = [1 + len(str(pair.clean)) // CHARACTERS_PER_TOKEN for pair in task]
    if tokenizer is not None:
        task = task.fit(tokenizer)
        encoded = encode(task, tokenizer, module.config, find_metric(task.metric), ablation, positions)
        lengths = [len(example["clean"]) for example in encoded.examples]
    graph = replace(graph, granularity=granularity, positions=positions, spans=encoded.spans)
    measured = model is not None and weights and bool(encoded.examples)
    return Check(
        name,
        task.name,
        ablation,
        len(lengths),
        encoded.unusable,
        encoded.notes + notes + graph_notes(graph),
        [_sample(example, tokenizer, encoded.spans) for example in _shown(encoded.examples)],
        _behaviour(Experiment(model, replace(task, skip_unusable=True, only_correct=False))) if measured else None,
        estimate(module, graph, lengths, ablation == "corrupted", device, itemsize),
        _split_problem(task, encoded, split_by, seed),
    )


def _split_problem(task: Task, encoded: Encoded, by: str | None, seed: int) -> str | None:
    try:
        parts = task.split(seed=seed, by=by)
    except InputError as error:
        return str(error)
    usable = set(encoded.pairs)
    if usable and any(usable.isdisjoint(part) for part in parts):
        return f"One half of {task.name} has no usable pair. Correct the unusable rows, or add pairs."
    return None


def _tokenizer(name: str, revision: str | None, options: dict[str, Any], notes: list[str]) -> Any:
    given = options.get("tokenizer")
    if given is not None:
        return load_tokenizer(os.fspath(given)) if isinstance(given, str | os.PathLike) else given
    try:
        return load_tokenizer(name, revision)
    except InputError:
        notes.append(
            f"there is no tokenizer, so rows were not checked and {CHARACTERS_PER_TOKEN} characters count as a token"
        )
        return None


def _shown(examples: list[Example]) -> list[Example]:
    """The first pairs, and one of unequal length if those are not."""
    first, unequal = examples[:SHOWN_PAIRS], [example for example in examples if "aligned" in example][:1]
    return first + [example for example in unequal if example not in first]


def _sample(example: Example, tokenizer: Any, spans: tuple[str, ...]) -> dict[str, Any]:
    return {
        "row": example["row"],
        "clean": show(tokenizer, example["clean"]),
        "corrupted": example["corrupted"] and show(tokenizer, example["corrupted"]),
        "characters": {
            "clean": joined(tokenizer, example["clean"]),
            "corrupted": joined(tokenizer, example["corrupted"] or []),
        },
        "aligned": example.get("aligned"),
        "answer_text": "".join(text for text, _, _ in joined(tokenizer, [x[0] for x in example["answers"] if x])),
        "answers": [show(tokenizer, tokens) for tokens in example["answers"]],
        "wrong_answers": [show(tokenizer, tokens) for tokens in example["wrong_answers"]],
        "spans": [spans[span] for span in example["spans"]] if spans else None,
    }


def _score(worker: Worker, state: State) -> Iterator[None]:
    """Work that fills a table of each pair's metric, clean and ablated, and then of both kinds of mistake."""
    net = worker.net
    state.setdefault("table", np.zeros((6, len(worker.examples))))

    def work(batch: Batch) -> Tensor:
        ablated = worker.ablated(batch)
        runs = [net.logits(x) for x in (worker.clean_residual(batch, ablated), ablated.inputs[-1])]
        metrics = worker.metric, Metric(mistakes), Metric(top_token_mistakes)
        values = torch.stack([batch.score(metric, logits, runs[0]) for metric in metrics for logits in runs])
        worker.refuse_non_finite(batch, values.isfinite().all(0))
        return values

    for indices, values in worker.batches(state, work):
        state["table"][:, indices] = values.cpu().numpy()
        yield None


def _behaviour(whole: Experiment) -> Behaviour:
    with whole:
        experiment = whole.sample(SCORED_PAIRS, seed=0)
        clean, ablated, *wrong = experiment.run("Checking", _score, {}, gradients=False)["table"]
    answered = all(example["answers"][0] for example in experiment.examples)
    accuracy = [float(np.mean(count == 0)) if answered else None for count in wrong]
    # A repeated row is no new evidence.
    distinct = list({repr({**each, "row": 0}): index for index, each in enumerate(experiment.examples)}.values())
    name, gaps, interval = experiment.metric.name, clean - ablated, None
    if np.ptp(gaps[distinct]) > 0:
        low, high = mean_interval(gaps[distinct] - gaps[distinct].mean() + gaps.mean())
        interval = (low, high)
    return Behaviour(
        metric_name=name,
        pairs=len(clean),
        clean=float(clean.mean()),
        ablated=float(ablated.mean()),
        gap_interval=interval,
        clean_accuracy=accuracy[0],
        ablated_accuracy=accuracy[1],
        has_wrong_answers=any(example["wrong_answers"][0] for example in experiment.examples),
        clean_top_token_accuracy=accuracy[2],
        ablated_top_token_accuracy=accuracy[3],
        present=has_behaviour(name, clean[distinct], ablated[distinct]) if len(distinct) > 1 else None,
    )
