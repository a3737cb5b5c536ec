"""`explain`: what each part of a circuit does."""

from __future__ import annotations

from typing import TYPE_CHECKING, Unpack

from ..errors import InputError, whole_number
from ..graph import Circuit
from ..runner.experiment import Experiment, check_graph, check_inputs
from ..runner.settings import RunSettings, check_settings
from ..runner.worker import NO_GRADIENTS
from .explanation import Explanation
from .measuring import measure_nodes

if TYPE_CHECKING:
    from ..plugin.model import Model
    from ..tasks.task import Task

PAIRS = 32
MOST_PATCHED = 100
"""The circuit's other nodes keep their estimates."""


def explain(
    model: Model, task: Task, circuit: Circuit, *, pairs: int = PAIRS, **settings: Unpack[RunSettings]
) -> Explanation:
    """Measure what each node does in the whole model, give roles by those figures, and group the circuit's nodes.

    Args:
        pairs: Direct effects are of all the task's pairs, and the other figures of a sample of this many.
        settings: As for `evaluate`.
    """
    check_inputs(model, task)
    if not isinstance(circuit, Circuit):
        raise InputError(f"Cannot explain a {type(circuit).__name__}. Give a circuit, such as ranking.top(300).")
    check_graph(model, circuit.graph)
    if not model.gradients:
        raise InputError(f"explain needs gradients. {NO_GRADIENTS}")
    if not (check_settings(settings).get("ablation") or task.ablation):
        settings["ablation"] = circuit.provenance.get("ablation")
    with Experiment(model, task, **settings) as experiment:
        return Explanation(measure_nodes(experiment, circuit, whole_number("pairs", pairs), MOST_PATCHED))
