"""The model that users hold: an nnsight model whose nodes and receivers have names."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from ..errors import choose
from ..runner.model import RunnableModel
from .baseline import AblatedRun, record_baseline
from .handles import Node, Receiver
from .wiring import Wiring

if TYPE_CHECKING:
    from ..graph import Circuit


class Model(RunnableModel):
    """Made by `load`. Whatever is not defined here, such as `trace` and the modules, is nnsight's."""

    def node(self, name: str) -> Node:
        """A sender, such as "a9.h9", "m3" or "input". In a trace, read or set its `output`."""
        return Node(self, self.graph.senders.index(choose("node", name, self.graph.senders)))

    def receiver(self, name: str) -> Receiver:
        """A receiver, such as "a8.h6<v>", "m3" or "logits". In a trace, read or set its `input`."""
        return Receiver(self, self.graph.receivers.index(choose("receiver", name, self.graph.receivers)))

    def baseline(self, source: Any, positions: str | None = None) -> AblatedRun:
        """Record what edges outside a circuit will carry. Call it before the trace.

        `source` is corrupted prompts, in any form that `trace` takes, or a task. A task's baseline
        follows its ablation, and `baseline.clean` is then the input to trace. `positions` is that of
        the circuit's graph.
        """
        return record_baseline(self, source, positions)

    def apply_circuit(self, circuit: Circuit, baseline: AblatedRun) -> None:
        """First thing in a trace: let only the circuit's edges carry this run."""
        Wiring.current(self).cut(baseline.placing(circuit).complement(), baseline)

    def knock_out(self, circuit: Circuit, baseline: AblatedRun) -> None:
        """First thing in a trace: let every edge but the circuit's carry this run."""
        Wiring.current(self).cut(baseline.placing(circuit), baseline)
