"""A model bound to a task: the tokenised pairs, the graph, the ablation, and batches that fit in memory."""

from __future__ import annotations

import copy
import json
import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from importlib.metadata import version
from typing import TYPE_CHECKING, Any, TypeVar

import torch
import xxhash
from torch import Tensor

from ..engine.ablation import ablated_run, sum_by_position, zeros
from ..engine.batch import Batch
from ..engine.record import Run, record
from ..errors import InputError, NotFiniteError, listing, whole_number
from ..progress import progress
from ..tasks.encoding import Example, encode_usable
from ..tasks.metrics import find_metric
from ..tasks.task import Task
from .budget import Batcher, default_budget, pair_bytes, token_bytes

if TYPE_CHECKING:
    from ..engine.ablation import Means
    from ..graph import Graph
    from ..tasks.metrics import MetricFunction
    from .activations import Activations
    from .model import Model

T = TypeVar("T")


def check_inputs(model: Model | None, task: Task) -> None:
    if model is not None and not hasattr(type(model), "engine"):
        raise InputError(f"The model is a {type(model).__name__}. Pass it to `load` first.")
    if not isinstance(task, Task):
        raise InputError(f"The task is a {type(task).__name__}. Pass it to `load_task` first.")


def check_graph(model: Model, graph: Graph) -> None:
    if graph.finest != model.graph:
        raise InputError(f"These edges are for {graph}, but {model.name} has {model.graph}. Use their model.")


def task_list(tasks: Task | Sequence[Task] | None) -> list[Task]:
    return [tasks] if isinstance(tasks, Task | str) else list(tasks or ())


class Experiment:
    """Checks every input when it is made. Inside `with experiment:`, `net` is the engine's hold on the model."""

    def __init__(
        self,
        model: Model,
        task: Task,
        metric: str | MetricFunction | None = None,
        ablation: str | None = None,
        granularity: str = "qkv",
        positions: str | None = None,
        batch_size: int | None = None,
        memory: float | None = None,
        activations: Activations | None = None,
    ) -> None:
        check_inputs(model, task)
        if memory is not None and not (isinstance(memory, int | float) and memory > 0):
            raise InputError(f"memory is {memory!r}. Give a batch's working memory in gigabytes.")
        self.model, self.config, self.memory, self.activations = model, model.module.config, memory, activations
        self.batch_size = None if batch_size is None else whole_number("batch_size", batch_size)
        self.task = replace(task.fit(model.tokenizer), metric=metric or task.metric, ablation=ablation or task.ablation)
        self.metric, self.ablation = find_metric(self.task.metric), self.task.default_ablation
        self.encoded = encode_usable(self.task, model.tokenizer, self.config, positions)
        self.examples = self.encoded.examples
        self.graph = replace(model.graph, granularity=granularity, positions=positions, spans=self.encoded.spans)
        self.identity = model.identity()
        if activations is not None:
            if not hasattr(activations, "corrupted_run"):
                raise InputError(f"activations is {activations!r}. Give Activations(folder).")
            activations.check(self)
        self._means: Means | None = None

    def sibling(self, task: Task) -> Experiment:
        """Another task on the same model, graph and `net` and, unless it names or needs another, ablation."""
        if self.graph.positions:
            raise InputError("Positions do not carry over to other tasks. Leave out positions or unrelated.")
        # With None, the task itself chooses: corrupted if it has such prompts, and otherwise mean.
        ablation = getattr(task, "ablation", None) or (None if self.ablation == "corrupted" else self.ablation)
        other = Experiment(self.model, task, None, ablation, self.graph.granularity, None, self.batch_size, self.memory)
        other.net = self.net
        return other

    def sample(self, count: int, seed: int) -> Experiment:
        """The same experiment on at most `count` of the pairs. Means are still those of all."""
        self.means()
        smaller = copy.copy(self)
        smaller.examples = random.Random(seed).sample(self.examples, min(count, len(self.examples)))
        return smaller

    def __enter__(self) -> Experiment:
        self.net = self.model.engine(self.identity["weights"]).__enter__()
        return self

    def __exit__(self, *error: object) -> None:
        self.net.__exit__()
        del self.net

    def batcher(self, per_token: int | None = None) -> Batcher:
        """`per_token` is the work's memory for each token; the default is attribution's."""
        per_token = per_token or token_bytes(self.graph, self.config)
        budget = default_budget(self.net.device, per_token) if self.memory is None else self.memory * 1e9
        return Batcher(budget, lambda example: pair_bytes(example, per_token, self.config), self.batch_size)

    def batches(
        self, label: str, work: Callable[[Batch], T], per_token: int | None = None
    ) -> Iterator[tuple[list[int], T]]:
        """Do `work` on every pair, with a progress bar. Yields each batch's indices and result."""
        self.means()
        yield from self.map(label, lambda examples: work(Batch(examples, self.net.device)), per_token)

    def map(
        self, label: str, work: Callable[[list[Example]], T], per_token: int | None = None
    ) -> Iterator[tuple[list[int], T]]:
        with progress(label, len(self.examples)) as advance:
            for indices, result in self.batcher(per_token).map(self.examples, work, self.net.buffers.clear):
                advance(len(indices))
                yield indices, result

    def means(self) -> Means | None:
        """What every sender outputs under this ablation, unless that is the corrupted prompts' run."""
        if self.ablation == "zero":
            return zeros(self.net, 1)
        if self.ablation != "corrupted" and self._means is None:
            self._means = self._average()
        return self._means

    def _average(self) -> Means:
        lengths = torch.tensor([len(example["clean"]) for example in self.examples], device=self.net.device)
        sums = zeros(self.net, int(lengths.max()))

        def add(examples: list[Example]) -> Means:
            prompts = [example["clean"] for example in examples]
            if self.activations is not None:
                return self.activations.sum_by_position(self.net, prompts)
            return sum_by_position(self.net, prompts)

        for _, part in self.map("Averaging activations", add):
            for total, more in zip(sums, part, strict=True):
                total[: len(more)] += more
        if self.ablation == "mean":
            return [total.sum(0, keepdim=True) / lengths.sum() for total in sums]
        counts = (torch.arange(len(sums[0]), device=lengths.device)[:, None] < lengths).sum(1, keepdim=True)
        return [total / counts for total in sums]

    def check_edges(self, graph: Graph) -> None:
        """Refuse a circuit or ranking that is for another model, or for other positions."""
        check_graph(self.model, graph)
        if graph.spans and graph.spans != self.graph.spans:
            raise InputError(
                f"These edges have the positions {listing(graph.spans, 30)}, and {self.task.name} has "
                f"{listing(self.graph.spans, 30) or 'none'}. Use prompts of the same shape."
            )

    def ablated(self, batch: Batch) -> Run:
        if self.activations is not None and self.ablation == "corrupted":
            return self.activations.corrupted_run(self.net, batch)
        return ablated_run(self.net, batch, self.means())

    def clean_residual(self, batch: Batch, ablated: Run) -> Tensor:
        """The untouched model's final residual at the answer rows."""
        with torch.no_grad():
            if self.activations is not None:
                return self.activations.clean_residual(self.net, batch)
            return record(self.net, batch, ablated.prefixes(batch)).inputs[-1]

    def refuse_non_finite(self, batch: Batch, finite: Tensor) -> None:
        """`finite` has a flag for each pair of the batch."""
        if not finite.all():
            rows = [example["row"] for example, ok in zip(batch.examples, finite.tolist(), strict=True) if not ok]
            first = next(pair for pair in self.task if pair.row == rows[0])
            raise NotFiniteError(
                f"Row {listing(rows)} of {self.task.name} gave a value that is not finite ({str(first.clean)[:80]!r}). "
                "Load the model in float32 or bfloat16, and check its weights and the metric."
            )

    def provenance(self) -> dict[str, Any]:
        """What a result records about the model, the data and the settings."""
        task = self.task
        return {
            "model": self.identity,
            "task": {
                "name": task.name,
                "pairs": len(self.examples),
                "data": self.data_digest(),
                "notes": self.encoded.notes,
                **task.origin,
                "skipped_rows": self.encoded.skipped_rows(task),
            },
            "metric": self.metric.name,
            "sign": "a positive attribution " + ("raises" if self.metric.sign > 0 else "lowers") + " the metric",
            "ablation": self.ablation,
            "bos": "one BOS first" if task.bos and self.model.tokenizer.bos_token_id is not None else "none added",
            "chat": task.chat,
            "key_value_inputs": "one for each key-value head",
            "versions": {name: version(name) for name in ("circuit-plugin", "nnsight", "transformers", "torch")},
        }

    def data_digest(self) -> str:
        digest = xxhash.xxh3_128()
        for example in self.examples:
            digest.update(json.dumps([value for key, value in example.items() if key != "row"]).encode())
        return digest.hexdigest()
