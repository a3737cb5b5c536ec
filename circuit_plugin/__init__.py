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
    from .evaluation.controls import cross_evaluate, random_circuit
    from .evaluation.evaluate import evaluate
    from .evaluation.mib import mib_curve
    from .evaluation.result import Result
    from .evaluation.roc import Roc, roc
    from .evaluation.smallest import smallest_circuit
    from .features.behaviours import find_behaviours
    from .features.circuit import FeatureCircuit, FeatureRanking
    from .features.debiased import Debiased
    from .features.model import FeatureModel, attach_saes
    from .features.probe import Probe
    from .features.shift import Shift
    from .features.texts import load_labelled
    from .features.training import train_saes
    from .graph import Circuit, Graph, Ranking
    from .graph.loading import load_edges
    from .graph.published import published_circuit
    from .methods.discover import discover
    from .methods.resample import resample
    from .models import Architecture
    from .plugin.activations import Activations, record_activations
    from .plugin.loading import load
    from .plugin.model import Model
    from .remote.server import Server
    from .report.export import export
    from .report.figures import draw
    from .report.study import Study, study
    from .tasks.loading import load_task
    from .tasks.task import Pair, Task

__version__ = "0.2.0"

_MODULES = {
    "audit.audit": ["Audit"],
    "evaluation.compare": ["Comparison", "compare"],
    "methods.resample": ["resample"],
    "evaluation.check": ["Check", "check"],
    "evaluation.evaluate": ["evaluate"],
    "evaluation.result": ["Result"],
    "evaluation.roc": ["Roc", "roc"],
    "evaluation.smallest": ["smallest_circuit"],
    "features.behaviours": ["find_behaviours"],
    "features.circuit": ["FeatureCircuit", "FeatureRanking"],
    "features.debiased": ["Debiased"],
    "features.model": ["FeatureModel", "attach_saes"],
    "features.probe": ["Probe"],
    "features.shift": ["Shift"],
    "features.texts": ["load_labelled"],
    "features.training": ["train_saes"],
    "evaluation.controls": ["cross_evaluate", "random_circuit"],
    "evaluation.mib": ["mib_curve"],
    "graph.loading": ["load_edges"],
    "report.export": ["export"],
    "report.figures": ["draw"],
    "report.study": ["Study", "study"],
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
    "Debiased",
    "FeatureCircuit",
    "FeatureModel",
    "FeatureRanking",
    "Graph",
    "InputError",
    "Model",
    "Pair",
    "Probe",
    "Ranking",
    "Result",
    "Roc",
    "Server",
    "Shift",
    "Study",
    "Task",
    "attach_saes",
    "check",
    "compare",
    "cross_evaluate",
    "discover",
    "draw",
    "evaluate",
    "export",
    "find_behaviours",
    "load",
    "load_edges",
    "load_labelled",
    "load_task",
    "mib_curve",
    "published_circuit",
    "random_circuit",
    "record_activations",
    "resample",
    "roc",
    "smallest_circuit",
    "study",
    "train_saes",
]


def __getattr__(name: str) -> Any:
    for module, names in _MODULES.items():
        if name in names:
            return getattr(import_module(f".{module}", __name__), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
