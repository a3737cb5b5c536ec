"""The nodes and edges of a transformer.

Senders write to the residual stream: `input`, heads (`a9.h9`) and MLPs (`m3`). Receivers read it: each
head's q, k and v inputs (`a8.h6<v>`), the MLPs and `logits`. An edge joins a sender to any later
receiver. Under grouped-query attention, k and v belong to the key-value head (`a8.kv2<v>`).

Where attention's inputs cannot be split by head, a layer has one for each projection (`a3<q>`), or a single one (`a3`).

A coarser granularity ties the edges of that finest graph together. With positions, every edge exists
once for each span, and its name ends in `@span`.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from itertools import count
from typing import TYPE_CHECKING, Any

import numpy as np

from ..errors import InputError, choose, listing
from .tables import EdgeTables

if TYPE_CHECKING:
    import pyarrow as pa
    from jaxtyping import Bool, Int

GRANULARITIES = ("qkv", "head", "layer")
ATTENTION_INPUTS = ("head", "projection", "layer")


@dataclass(frozen=True)
class Graph(EdgeTables):
    n_layers: int
    n_heads: int
    n_kv_heads: int
    parallel: bool = False
    """The MLP reads the block's input, so no head feeds its own layer's MLP."""
    coupled: bool = False
    """A norm follows attention, so every head's input affects the output of the layer's other heads."""
    granularity: str = "qkv"
    positions: str | None = None
    """None, "token", "span", or "span[-1]", in which each named span's last token is a span of its own."""
    spans: tuple[str, ...] = ()
    attention_inputs: str = "head"
    """How finely the model lets them be split: by "head", by "projection", or not within a "layer"."""
    key_layers: tuple[int, ...] = ()
    """Where layers share keys and values: for each layer, the one whose input they are computed from."""

    def __post_init__(self) -> None:
        for name in ("spans", "key_layers"):
            object.__setattr__(self, name, tuple(getattr(self, name)))
        choose("attention_inputs", self.attention_inputs, ATTENTION_INPUTS)
        choose("granularity", self.granularity, GRANULARITIES)

    def __str__(self) -> str:
        heads = f"{self.n_heads} heads" + (f" ({self.n_kv_heads} key-value)" if self._grouped else "")
        blocks = "parallel" if self.parallel else "sequential"
        shared = {"head": "", "projection": ", which share q, k and v inputs", "layer": ", which share one input"}
        normed = ", normed after attention" * self.coupled + ", with keys from earlier layers" * bool(self.key_layers)
        return f"{self.n_layers} {blocks} layers of {heads}{shared[self.attention_inputs]}{normed}"

    def to_dict(self) -> dict[str, Any]:
        """As it is stored. Audits compare digests of this, so the usual values of newer fields must stay out of it."""
        usual = [("attention_inputs", "head"), ("key_layers", ())]
        return {name: value for name, value in asdict(self).items() if (name, value) not in usual}

    @cached_property
    def finest(self) -> Graph:
        """The graph that the engine computes on: separate q, k and v inputs, and no positions."""
        return replace(self, granularity="qkv", positions=None, spans=())

    @cached_property
    def senders(self) -> list[str]:
        return list(dict.fromkeys(self._sender_names))

    @cached_property
    def receivers(self) -> list[str]:
        return list(dict.fromkeys(self._receiver_names))

    @property
    def nodes(self) -> list[str]:
        """Every sender, and the logits."""
        return [*self.senders, "logits"]

    @property
    def shape(self) -> tuple[int, int, int]:
        """How many spans, senders and receivers it has."""
        return max(1, len(self.spans)), len(self.senders), len(self.receivers)

    @cached_property
    def sender_of(self) -> Int[np.ndarray, "finest_sender"]:
        return np.array([self._sender_index[name] for name in self._sender_names])

    @cached_property
    def receiver_of(self) -> Int[np.ndarray, "finest_receiver"]:
        return np.array([self._receiver_index[name] for name in self._receiver_names])

    @cached_property
    def n_read(self) -> Int[np.ndarray, "receiver"]:
        """How many senders write before the receiver reads."""
        counts = []
        for layer in range(self.n_layers):
            before = 1 + layer * (self.n_heads + 1)
            counts += [before] * self.n_qkv + [before + (0 if self.parallel else self.n_heads)]
        n_read = np.zeros(len(self.receivers), dtype=np.int64)
        n_read[self.receiver_of] = self.sender_of[np.array([*counts, len(self.sender_of)]) - 1] + 1
        return n_read

    @cached_property
    def first_edges(self) -> Int[np.ndarray, "receiver+1"]:
        """The number of each receiver's first edge, and then how many edges a span has."""
        return np.append(0, self.n_read.cumsum())

    @cached_property
    def computing(self) -> Int[np.ndarray, "2 wire"]:
        """Each receiver, over each sender whose input it is."""
        return self._wires(coupled=False, key_layers=())

    @cached_property
    def feeding(self) -> Int[np.ndarray, "2 wire"]:
        """Each receiver, over each sender whose output it can change."""
        return self._wires(self.coupled, self.key_layers)

    def nodes_behind(self, receiver: int) -> list[str]:
        """The nodes whose input a receiver is."""
        receivers, senders = self.computing
        return [self.senders[sender] for sender in senders[receivers == receiver]] or ["logits"]

    def inputs_of(self, sender: int) -> list[int]:
        receivers, senders = self.computing
        return receivers[senders == sender].tolist()

    def best_behind(self, at_senders: np.ndarray, at_logits: float) -> np.ndarray:
        """For each receiver, the highest value of a node whose input it is."""
        best = np.full(len(self.receivers), -np.inf)
        np.maximum.at(best, self.computing[0], at_senders[self.computing[1]])
        best[-1] = at_logits
        return best

    def best_before(self, at_receivers: np.ndarray, at_input: float) -> np.ndarray:
        """For each sender, the highest value of one of its inputs."""
        best = np.full(len(self.senders), -np.inf)
        np.maximum.at(best, self.computing[1], at_receivers[self.computing[0]])
        best[0] = at_input
        return best

    @cached_property
    def crosses(self) -> Bool[np.ndarray, "receiver"]:
        """Whether the receiver holds a key or value, and so affects other positions."""
        queries = self.n_heads * (self.attention_inputs == "head")
        layer = [False] * queries + [True] * (self.n_qkv - queries) + [False]
        return np.bincount(self.receiver_of, weights=[*layer * self.n_layers, False]) > 0

    @property
    def n_qkv(self) -> int:
        """The q, k and v inputs of one layer."""
        return {"head": self.n_heads + 2 * self.n_kv_heads, "projection": 3, "layer": 1}[self.attention_inputs]

    def portable(self) -> EdgeTables:
        """The tables alone, without names, for a server."""
        tables = EdgeTables()
        vars(tables).update({name: getattr(self, name) for name in EdgeTables.__annotations__})
        return tables

    def names(self, edges: Int[np.ndarray, "n"]) -> list[str]:
        suffixes = [f"@{span}" for span in self.spans] or [""]
        return [
            f"{self.senders[sender]}->{self.receivers[receiver]}{suffixes[span]}"
            for span, sender, receiver in zip(*(end.tolist() for end in self.ends(edges)), strict=True)
        ]

    def name_column(self, edges: Int[np.ndarray, "n"]) -> pa.Array:
        """As `names`, for millions."""
        import pyarrow as pa
        import pyarrow.compute as pc

        spans, senders, receivers = self.ends(edges)
        endings = [f"->{name}{'@' * bool(span)}{span}" for span in self.spans or [""] for name in self.receivers]
        ending = pa.array(endings).take(spans * len(self.receivers) + receivers)
        return pc.binary_join_element_wise(pa.array(self.senders).take(senders), ending, "")

    def indices(self, names: Iterable[str]) -> Int[np.ndarray, "n"]:
        """Look edges up by name."""
        return np.array([self._index(name) for name in names], dtype=np.int64)

    def column_indices(self, names: pa.Array) -> Int[np.ndarray, "n"]:
        """As `indices`, for millions."""
        import pyarrow as pa
        import pyarrow.compute as pc

        def places(texts: pa.Array, known: list[str]) -> np.ndarray:
            return pc.index_in(texts, pa.array(known)).fill_null(-1).to_numpy()

        parts = pc.split_pattern(names, "->", max_splits=1).flatten()
        if len(parts) == 2 * len(names):
            endings = [f"{name}{'@' * bool(span)}{span}" for span in self.spans or [""] for name in self.receivers]
            texts = parts.dictionary_encode()
            first, second = texts.indices.to_numpy().reshape(-1, 2).T
            senders, ends = places(texts.dictionary, self.senders)[first], places(texts.dictionary, endings)[second]
            spans, receivers = np.divmod(ends, len(self.receivers))
            if ((senders >= 0) & (ends >= 0) & (senders < self.n_read[receivers])).all():
                return self.numbers(spans, senders, receivers)
        return self.indices(names.to_pylist())  # It names the first that is wrong.

    def _index(self, name: str) -> int:
        edge, at, span = str(name).partition("@")
        sender, arrow, receiver = edge.partition("->")
        if not arrow:
            raise InputError(f"{name!r} is not an edge name. Write sender->receiver, as in 'm0->logits'.")
        if bool(at) != bool(self.spans):
            remedy = f"End it with @ and one of: {listing(self.spans)}." if self.spans else "Leave out the @."
            raise InputError(f"Edge {name!r} does not match the graph's positions. {remedy}")
        try:
            u = self._sender_index[choose("sender", sender, self._sender_index)]
            v = self._receiver_index[choose("receiver", receiver, self._receiver_index)]
            place = self.spans.index(choose("span", span, self.spans)) if at else 0
        except InputError as error:
            raise InputError(f"There is no edge {name!r}. {error}") from None
        if u >= self.n_read[v]:
            raise InputError(f"There is no edge {name!r}: {receiver} is read before {sender} is written.")
        return int(self.numbers(place, u, v))

    @property
    def _grouped(self) -> bool:
        return self.n_kv_heads != self.n_heads

    @cached_property
    def _sender_names(self) -> list[str]:
        """For each sender of the finest graph, its name at this granularity."""
        names = ["input"]
        for layer in range(self.n_layers):
            whole = self.granularity == "layer"
            names += [f"a{layer}" if whole else f"a{layer}.h{head}" for head in range(self.n_heads)]
            names.append(f"m{layer}")
        return names

    @cached_property
    def _receiver_names(self) -> list[str]:
        """For each receiver of the finest graph, its name at this granularity."""
        owner = "kv" if self._grouped else "h"
        inputs = [(f"h{head}", "q") for head in range(self.n_heads)]
        inputs += [(f"{owner}{head}", kind) for kind in "kv" for head in range(self.n_kv_heads)]
        pattern = {"qkv": "a{0}.{1}<{2}>", "head": "a{0}.{1}", "layer": "a{0}"}[self.granularity]
        if self.attention_inputs != "head":
            inputs = [("", kind) for kind in "qkv"[: self.n_qkv]]
            pattern = "a{0}<{2}>" if (self.attention_inputs, self.granularity) == ("projection", "qkv") else "a{0}"
        names = []
        for layer in range(self.n_layers):
            names += [*(pattern.format(layer, *each) for each in inputs), f"m{layer}"]
        return [*names, "logits"]

    @cached_property
    def _sender_index(self) -> dict[str, int]:
        return {name: index for index, name in enumerate(self.senders)}

    @cached_property
    def _receiver_index(self) -> dict[str, int]:
        return {name: index for index, name in enumerate(self.receivers)}

    def _wires(self, coupled: bool, key_layers: tuple[int, ...]) -> Int[np.ndarray, "2 wire"]:
        shared = np.eye(self.n_kv_heads, dtype=bool).repeat(self.n_heads // self.n_kv_heads, axis=1)
        block = np.zeros((self.n_qkv + 1, self.n_heads + 1), dtype=bool)
        by_head = np.concatenate([np.eye(self.n_heads, dtype=bool), shared, shared])
        block[:-1, :-1] = by_head | coupled if self.attention_inputs == "head" else True
        block[-1, -1] = True
        inside = np.argwhere(block)
        parts = [inside + np.multiply(layer, block.shape) for layer in range(self.n_layers)]
        parts += [inside[:-1] + np.multiply(layers, block.shape) for layers in zip(key_layers, count())]
        receivers, senders = np.concatenate(parts).T
        wires = np.unique(self.receiver_of[receivers] * len(self.senders) + self.sender_of[1 + senders])
        return np.stack(np.divmod(wires, len(self.senders)))
