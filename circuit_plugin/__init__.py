"""Find and evaluate the circuits behind a language model's behaviour.

Names are imported when first used, so that the command line and Dagster start without torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from .errors import InputError

if TYPE_CHECKING:
    from .audit.audit import Audit
    from .evaluation.check import Check, check
    from .evaluation.compare import Comparison, compare
    from .evaluation.evaluate import evaluate
    from .evaluation.result import Result
    from .evaluation.roc import Roc, roc
    from .evaluation.smallest import smallest_circuit
    from .graph import Circuit, Graph, Ranking
    from .graph.published import published_circuit
    from .methods.discover import discover
    from .methods.resample import resample
    from .models import Architecture
    from .plugin.activations import Activations, record_activations
    from .plugin.loading import load
    from .plugin.model import Model
    from .remote.server import Server
    from .tasks.loading import load_task
    from .tasks.task import Pair, Task

_MODULES = {
    "audit.audit": ["Audit"],
    "evaluation.compare": ["Comparison", "compare"],
    "methods.resample": ["resample"],
    "evaluation.check": ["Check", "check"],
    "evaluation.evaluate": ["evaluate"],
    "evaluation.result": ["Result"],
    "evaluation.roc": ["Roc", "roc"],
    "evaluation.smallest": ["smallest_circuit"],
    "graph.published": ["published_circuit"],
    "graph": ["Circuit", "Graph", "Ranking"],
    "methods.discover": ["discover"],
    "models": ["Architecture"],
    "plugin.activations": ["Activations", "record_activations"],
    "plugin.loading": ["load"],
    "plugin.model": ["Model"],
    "remote.server": ["Server"],
    "tasks.loading": ["load_task"],
    "tasks.task": ["Pair", "Task"],
}

__all__ = [
    "Activations",
    "Architecture",
    "Audit",
    "Check",
    "Circuit",
    "Comparison",
    "Graph",
    "InputError",
    "Model",
    "Pair",
    "Ranking",
    "Result",
    "Roc",
    "Server",
    "Task",
    "check",
    "compare",
    "discover",
    "evaluate",
    "load",
    "load_task",
    "published_circuit",
    "record_activations",
    "resample",
    "roc",
    "smallest_circuit",
]


def __getattr__(name: str) -> Any:
    for module, names in _MODULES.items():
        if name in names:
            return getattr(import_module(f".{module}", __name__), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
