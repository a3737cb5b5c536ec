"""A model bound to a task: the tokenised pairs, the graph, the ablation, and a place to run work."""

from __future__ import annotations

import copy
import json
import random
from collections.abc import Callable, Sequence
from dataclasses import replace
from importlib.metadata import version
from itertools import compress
from typing import TYPE_CHECKING, Any

import numpy as np
import xxhash

from .. import __version__
from ..engine.ablation import MEANS
from ..engine.batch import unscored
from ..errors import InputError, NotFiniteError, listing, whole_number
from ..tasks.encoding import encode_usable
from ..tasks.example import Encoded, Example, count_unequal
from ..tasks.held_out import prompt_marks
from ..tasks.metrics import METRICS, Metric, find_metric, mistakes
from ..tasks.task import Pair, Task
from .call import Call
from .means import add_up, averaged, refuse_own_values
from .memory import chunk_bytes, pattern_bytes, token_bytes
from .resume import SavedStates
from .spelling import plain_scores, refuse_unlikely_spelling

if TYPE_CHECKING:
    from ..files import PathLike
    from ..graph import Graph
    from ..graph.provenance import Provenance
    from ..tasks.metrics import MetricFunction
    from .cache import Activations
    from .model import RunnableModel
    from .worker import Setup, State, Work

TASK_OPTIONS = ("bos", "exact_answers", "skip_unusable", "only_correct", "chat_options")
LIBRARIES = ("nnsight", "transformers", "torch")
_PLAIN_SCORES: dict[str, np.ndarray] = {}
"""What models have answered, by a digest of their weights and the question."""


def check_model(model: RunnableModel) -> None:
    if not hasattr(type(model), "engine"):
        raise InputError(f"The model is a {type(model).__name__}. Pass it to `load` first.")


def check_inputs(model: RunnableModel | None, task: Task) -> None:
    if model is not None:
        check_model(model)
    if not isinstance(task, Task):
        raise InputError(f"The task is a {type(task).__name__}. Pass it to `load_task` first.")


def check_graph(model: RunnableModel, graph: Graph) -> None:
    if graph.finest != model.graph:
        raise InputError(f"These edges are for {graph}, but {model.name} has {model.graph}. Use their model.")


def graph_notes(graph: Graph) -> list[str]:
    """What every summary says of a graph that is coarser than usual."""
    name = {"projection": "q, k and v input, as in a3<q>", "layer": "attention input, as in a3"}.get(
        graph.attention_inputs
    )
    return [f"this model's attention cannot be split by head, so each layer has one {name}"] if name else []


def task_list(tasks: Task | Sequence[Task] | None) -> list[Task]:
    return [tasks] if isinstance(tasks, Task | str) else list(tasks or ())


class Experiment:
    """Checks every input when it is made. Work is run inside `with experiment:`."""

    def __init__(
        self,
        model: RunnableModel,
        task: Task,
        metric: str | MetricFunction | None = None,
        ablation: str | None = None,
        granularity: str = "qkv",
        positions: str | None = None,
        batch_size: int | None = None,
        memory: float | None = None,
        activations: Activations | None = None,
        resume: PathLike | None = None,
        encoded: Encoded | None = None,
    ) -> None:
        check_inputs(model, task)
        if memory is not None and not (isinstance(memory, int | float) and memory > 0):
            raise InputError(f"memory is {memory!r}. Give a batch's working memory in gigabytes.")
        self.model, self.config, self.memory, self.activations = model, model.module.config, memory, activations
        self.batch_size = None if batch_size is None else whole_number("batch_size", batch_size)
        self.task = replace(task.fit(model.tokenizer), metric=metric or task.metric, ablation=ablation or task.ablation)
        self.metric, self.ablation = find_metric(self.task.metric), self.task.default_ablation
        self.encoded = encoded or encode_usable(self.task, model.tokenizer, self.config, positions)
        self.examples = self.encoded.examples
        self.graph = replace(model.graph, granularity=granularity, positions=positions, spans=self.encoded.spans)
        self.identity = model.identity()
        if activations is not None:
            if not hasattr(activations, "corrupted_outputs"):
                raise InputError(f"activations is {activations!r}. Give Activations(folder).")
            if model.remote:
                raise InputError("A server runs prompts faster than their activations could be sent. Leave them out.")
            activations.check(self.identity["weights"], self.examples)
        self._means: list[np.ndarray] | None = None
        self.saved: SavedStates | None = None
        if task.only_correct:
            self._keep_correct()
        self.saved = None if resume is None else SavedStates(resume)

    @classmethod
    def of_prompts(cls, model: RunnableModel, prompts: list[list[int]], **settings: Any) -> Experiment:
        """On prompts that are already tokens, with no answers. Each one's row is its index."""
        examples = [unscored(ids, ids, [len(ids) - 1]) | {"row": row} for row, ids in enumerate(prompts)]
        pairs = tuple(Pair(model.tokenizer.decode(ids[:20]), row=row) for row, ids in enumerate(prompts))
        return cls(model, Task("the texts", pairs, "kl", "zero"), encoded=Encoded(examples), **settings)  # type: ignore[arg-type]

    def sibling(self, task: Task) -> Experiment:
        """Another task on the same model, graph and host and, unless it names or needs another, ablation."""
        if self.graph.positions:
            raise InputError("Positions do not carry over to other tasks. Leave out positions or unrelated.")
        # With None, the task itself chooses: corrupted if it has such prompts, and otherwise mean.
        ablation = getattr(task, "ablation", None) or (None if self.ablation == "corrupted" else self.ablation)
        other = Experiment(self.model, task, None, ablation, self.graph.granularity, None, self.batch_size, self.memory)
        other.host, other.saved = self.host, self.saved
        return other

    def sample(self, count: int, seed: int) -> Experiment:
        """The same experiment on at most `count` of the pairs."""
        return self.subset(random.Random(seed).sample(range(len(self.examples)), min(count, len(self.examples))))

    def subset(self, indices: list[int]) -> Experiment:
        """The same experiment on these pairs. Means are still those of all."""
        self.means()
        smaller = copy.copy(self)
        smaller.examples = [self.examples[index] for index in indices]
        return smaller

    def finest(self) -> Experiment:
        """The same experiment on the finest graph, without positions."""
        other = self.subset([])
        other.graph = self.graph.finest
        other.examples = [example | {"spans": [0] * len(example["spans"])} for example in self.examples]
        return other

    def __enter__(self) -> Experiment:
        self.host = self.model.host(self.identity["weights"]).__enter__()
        return self

    def __exit__(self, kind: object, *error: object) -> None:
        self.host.__exit__()
        del self.host
        if kind is None and self.saved is not None:
            self.saved.clear()

    def setup(
        self, metric: Metric | None = None, gradients: bool = True, per_token: int | None = None, ablates: bool = True
    ) -> Setup:
        """All that a `Worker` needs. `per_token` is the work's memory for each token, if that is unusual."""
        return {
            "name": self.task.name,
            "examples": self.examples,
            "metric": metric or self.metric,
            "graph": self.graph.portable(),
            "ablation": self.ablation,
            "means": self.means() if ablates else None,
            "others": [],
            "cache": self.activations,
            "per_token": per_token or token_bytes(self.graph, self.config, gradients),
            "per_pattern_cell": pattern_bytes(self.graph, gradients),
            "per_chunk": chunk_bytes(self.graph, self.config, gradients),
            "per_answer": 24 * self.config.get_text_config().vocab_size,
            "memory": self.memory,
            "batch_size": self.batch_size,
            "share": 1.0,
            "stretch": None,
            "team": None,
        }

    def run(
        self,
        label: str,
        work: Work,
        arguments: dict[str, Any],
        *,
        total: int | None = None,
        others: Sequence[Experiment] = (),
        receive: Callable[[Any], None] | None = None,
        sums: Sequence[str] = (),
        in_step: bool = False,
        **settings: Any,
    ) -> State:
        """Run work to its end, here or on the model's server, with a progress bar. Gives its final state.

        `total` is the progress that it will report, by default one for each pair. `receive` is given what it yields;
        such work cannot be resumed from disk. `settings` are for `setup`.

        Several processes share out the pairs if the work's results are `sums` over pairs, or if it goes `in_step`,
        adding up with the others as it goes.
        """
        for each in (self, *others):
            each._check_spelling()
        setup = self.setup(**settings)
        setup["others"] = [other.setup() for other in others]
        call = Call(label, setup, work, arguments, self.identity["weights"], self.model.remote)
        try:
            total = len(self.examples) if total is None else total
            return call.carry_out(self.host, total, None if receive else self.saved, receive, sums, in_step)
        except NotFiniteError as error:
            raise _in_words(error, [self, *others]) from None

    def _check_spelling(self) -> None:
        refuse_unlikely_spelling(self.task.name, self.encoded.doubts, self.model.tokenizer, self._plain_scores)

    def _keep_correct(self) -> None:
        encoded, task = self.encoded, self.task
        if not all(example["answers"][0] for example in self.examples):
            raise InputError(f"only_correct needs answers, which {task.name} lacks. Add them, or leave it out.")
        with self:
            self._check_spelling()
            alone = [unscored(x["clean"], x["clean"], x["positions"]) for x in self.examples]
            for own, example in zip(alone, self.examples, strict=True):
                own["row"], own["answers"] = example["row"], example["answers"]
                own["wrong_answers"] = example["wrong_answers"]
            right = self._plain_scores(alone, Metric(mistakes)) == 0
        if not right.any():
            raise InputError(f"{self.model.name} gets no pair of {task.name} right. Look at `circuits check`.")
        wrong, self.examples = int((~right).sum()), list(compress(self.examples, right))
        notes = [*encoded.notes, f"left out {wrong:,} of {len(right):,} pairs, which the model gets wrong"]
        self.encoded = replace(encoded, examples=self.examples, pairs=list(compress(encoded.pairs, right)), notes=notes)
        self.task = replace(task, origin=task.origin | {"filtered_out": task.origin.get("filtered_out", 0) + wrong})

    def _plain_scores(self, examples: list[Example], metric: Metric = METRICS["log_prob"]) -> np.ndarray:
        """The untouched model's, on some other examples, each of which has its clean prompt as its corrupted one."""
        key = xxhash.xxh3_128_hexdigest(repr((self.identity["weights"], metric.name, examples)).encode())
        if key not in _PLAIN_SCORES:
            asking = copy.copy(self)
            asking.encoded, asking.examples = Encoded(examples), examples
            asking.ablation, asking.activations, asking.saved = "corrupted", None, None
            state = asking.run("Checking the answers", plain_scores, {}, metric=metric, gradients=False)
            _PLAIN_SCORES[key] = state["scores"]
        return _PLAIN_SCORES[key]

    def means(self) -> list[np.ndarray] | None:
        """What every sender outputs under a mean ablation."""
        if self.ablation in MEANS and self._means is None:
            prompts, by_position = [example["clean"] for example in self.examples], self.ablation == "position-mean"
            refuse_own_values(prompts, by_position, self.ablation)
            names = [str(index) for index in range(1 + 2 * self.graph.n_layers)]
            state = self.run("Averaging activations", add_up, {}, sums=names, ablates=False)
            self._means = averaged([state[name] for name in names], list(map(len, prompts)), by_position)
        return self._means

    def check_edges(self, graph: Graph) -> None:
        """Refuse a circuit or ranking that is for another model, or for other positions."""
        check_graph(self.model, graph)
        if graph.spans and graph.spans != self.graph.spans:
            raise InputError(
                f"These edges have the positions {listing(graph.spans, 30)}, and {self.task.name} has "
                f"{listing(self.graph.spans, 30) or 'none'}. Use prompts of the same shape."
            )

    def provenance(self) -> Provenance:
        """What a result records about the model, the data and the settings."""
        task, bos = self.task, self.model.tokenizer.bos_token_id
        has_bos = task.bos and all(example["clean"][0] == bos for example in self.encoded.examples)
        return {
            "model": self.identity,
            "task": {
                "name": task.name,
                "pairs": len(self.examples),
                "data": self.data_digest(),
                "notes": [*self.encoded.notes, *graph_notes(self.graph)],
                **task.origin,
                "skipped_rows": self.encoded.skipped_rows(task),
                "options": {name: getattr(task, name) for name in TASK_OPTIONS},
                "unequal_pairs": count_unequal(self.examples),
                "prompts": prompt_marks(self.encoded.pairs),
            },
            "metric": self.metric.name,
            "sign": "a positive attribution " + ("raises" if self.metric.sign > 0 else "lowers") + " the metric",
            "ablation": self.ablation,
            "bos": "one BOS first" if has_bos else "none added",
            "chat": task.chat,
            **({"chat_date": self.encoded.chat_date} if self.encoded.chat_date else {}),
            "key_value_inputs": "one for each " + self.graph.attention_inputs.replace("head", "key-value head"),
            "versions": {"circuit-plugin": __version__} | {name: version(name) for name in LIBRARIES},
        }

    def data_digest(self) -> str:
        digest = xxhash.xxh3_128()
        for example in self.examples:
            digest.update(json.dumps([value for key, value in example.items() if key != "row"]).encode())
        return digest.hexdigest()


def _in_words(error: NotFiniteError, experiments: list[Experiment]) -> NotFiniteError:
    name, rows = error.args
    first = next(pair for each in experiments if each.task.name == name for pair in each.task if pair.row == rows[0])
    return NotFiniteError(
        f"Row {listing(rows)} of {name} gave a value that is not finite ({str(first.clean)[:80]!r}). "
        "Load the model in float32 or bfloat16, and check its weights and the metric."
    )
