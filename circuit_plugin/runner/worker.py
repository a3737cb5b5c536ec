"""Where work on a task's pairs is done, in this process or on a server.

A piece of *work* is a generator function, `work(worker, state, **arguments)`. It keeps its progress and its result in
`state`, a dictionary of arrays, tensors and numbers, and yields whenever that is whole. So it can be stopped at any
yield and called again with the same state: after a kill, or in the next request to a server. Tensors then come back as
numpy arrays. What it yields, unless None, is handed to its caller at once, for results too large to keep.
Work that keeps no progress must not yield at all, or a server would start it again for ever.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ..engine.ablation import MEANS, by_rows, record_first_tokens, zeros
from ..engine.batch import Batch
from ..engine.cpu import memory_available, useful_budget
from ..engine.record import rebuild, record
from ..errors import InputError, NotFiniteError
from .batching import Batcher, Sizes

if TYPE_CHECKING:
    from collections.abc import Callable, Iterator, Sequence
    from typing import TypeVar

    from ..engine.network import Network
    from ..engine.record import Run
    from ..graph.tables import EdgeTables
    from ..tasks.example import Example
    from ..tasks.metrics import Metric
    from .cache import Activations
    from .team import Team

    T = TypeVar("T")
    type State = dict[str, Any]
    type Work = Callable[..., Iterator[Any]]

NO_GRADIENTS = (
    "This server runs requests in its sandbox, which has no gradients. acdc, exact and evaluation work there, as they "
    "need only forward passes. Other methods need a key that the server trusts, or a local model."
)


class Setup(Sizes):
    """All that a worker knows of an experiment. It travels to servers."""

    name: str
    examples: list[Example]
    metric: Metric
    graph: EdgeTables
    ablation: str
    means: list[Any] | None
    others: list[Setup]
    """Further tasks, for work that runs several."""
    cache: Activations | None
    memory: float | None
    share: float
    """Of the memory budget. It is halved when a server runs out."""
    stretch: int | None
    """At most how many edges a search may test between yields. None where it need not stop."""
    team: Team | None
    """The processes that share out the pairs."""


class Worker:
    """Gives a piece of work its network, its batches and their ablated runs. `advance` is told of progress."""

    def __init__(self, net: Network, setup: Setup, advance: Callable[[int], None]) -> None:
        self.net, self.advance, self.setup = net, advance, setup
        self.examples, self.metric, self.graph = setup["examples"], setup["metric"], setup["graph"]
        self.stretch, self.cache, self.team = setup["stretch"], setup["cache"], setup["team"]
        self.real = setup["ablation"] == "corrupted"
        """Whether the ablated run is a run of the model."""
        self.means = zeros(net, 1) if setup["ablation"] == "zero" else setup["means"] or []
        self.spared = int(setup["ablation"] in MEANS)
        """How many tokens at the start of a prompt are never ablated."""
        self._first_tokens: dict[int, list[Tensor]] = {}
        self.others = [Worker(net, other, advance) for other in setup["others"]]

    def need_gradients(self) -> None:
        if not self.net.gradients:
            raise InputError(NO_GRADIENTS)

    def batch(self, examples: list[Example]) -> Batch:
        return Batch(examples, self.net.device, self.spared, ordered=self.graph.positions == "token")

    def memory_limit(self) -> float:
        """The bytes that the work may take on a device, beside the weights."""
        memory = self.setup["memory"]
        limit = min(map(memory_available, self.net.devices)) / 2 if memory is None else memory * 1e9
        return limit * self.setup["share"]

    def batcher(self) -> Batcher:
        budget = limit = self.memory_limit()
        if self.setup["memory"] is None:
            share = self.setup["share"]
            budget = useful_budget(self.net.device, limit / share, self.setup["per_token"]) * share
        return Batcher(self.net, self.setup, budget, limit)

    def own(self, items: Sequence[T]) -> Sequence[T]:
        """This process's share."""
        return items if self.team is None else items[self.team.rank :: self.team.size]

    def map(self, state: State, work: Callable[[list[Example]], T]) -> Iterator[tuple[list[int], T]]:
        """Do `work` on its own pairs that `state` has not counted yet. Yields each batch's indices and result."""
        done, numbers = int(state.get("pairs", 0)), self.own(range(len(self.examples)))
        for places, result in self.batcher().map([self.examples[number] for number in numbers], work, done):
            state["pairs"] = done = done + len(places)
            yield [numbers[place] for place in places], result

    def batches(self, state: State, work: Callable[[Batch], T]) -> Iterator[tuple[list[int], T]]:
        """As `map`, for work on a `Batch` whose progress is counted in pairs."""
        for indices, result in self.map(state, lambda examples: work(self.batch(examples))):
            self.advance(len(indices) * (self.team.size if self.team else 1))
            yield indices, result

    def stretches(
        self, state: State, count: int, at_once: int, work_for: Callable[[slice], Callable[[list[Example]], T]]
    ) -> Iterator[tuple[slice, T]]:
        """As `map`, for `count` tests that each need every pair. It goes over the pairs for a few tests at a time."""
        while (first := int(state.get("tests", 0))) < count:
            # A run that is resumed on another host finishes the stretch that it was in.
            part = slice(first, int(state.setdefault("until", min(count, first + at_once))))
            for _, result in self.map(state, work_for(part)):
                yield part, result
            state.update(tests=state.pop("until"), pairs=0)

    def stored(self, batch: Batch) -> list[Tensor] | None:
        """The senders' ablated outputs, unless they take a run of the model."""
        if not self.real:
            tokens = {example["clean"][0] for example in batch.examples if self.spared}
            if not tokens <= self._first_tokens.keys():
                self._first_tokens = record_first_tokens(self.net, sorted(tokens))
            return by_rows(self.means, batch, self._first_tokens)
        return None if self.cache is None else self.cache.corrupted_outputs(batch)

    def ablated(self, batch: Batch) -> Run:
        with torch.no_grad():
            if (outputs := self.stored(batch)) is None:
                return record(self.net, batch)
            return self.net.in_trace(lambda: rebuild(self.net, batch, outputs, self.real))

    def clean_residual(self, batch: Batch, ablated: Run) -> Tensor:
        """The untouched model's final residual at the answer rows."""
        with torch.no_grad():
            if self.cache is not None:
                return self.cache.clean_residual(self.net, batch)
            return record(self.net, batch, ablated.prefixes(batch)).inputs[-1]

    def refuse_non_finite(self, batch: Batch, finite: Tensor) -> None:
        """`finite` has a flag for each pair of the batch. The experiment puts the error into words."""
        if not finite.all():
            rows = [example["row"] for example, ok in zip(batch.examples, finite.tolist(), strict=True) if not ok]
            raise NotFiniteError(self.setup["name"], rows)


def as_arrays(state: State) -> State:
    """The state as it is stored or sent."""
    return {name: x.detach().cpu().numpy() if isinstance(x, Tensor) else x for name, x in state.items()}
