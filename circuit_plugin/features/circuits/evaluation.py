"""Run the model with every feature and error node outside a circuit ablated."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from ...errors import InputError
from ...evaluation.evaluate import disagrees
from ...evaluation.intervals import interval
from ...evaluation.result import has_behaviour
from ...graph.storage import stamp
from ...runner.experiment import check_inputs
from ...tasks.metrics import KL, Metric
from ..bases.worker import FeatureWorker
from .circuit import FeatureCircuit
from .nodes import ablation_setup, check_circuit, check_positions, numbered, open_experiment

if TYPE_CHECKING:
    from ...graph.provenance import Provenance
    from ...runner.worker import State, Worker
    from ...tasks.task import Task
    from ..bases.attached import Attached
    from ..bases.worker import FeatureSetup

SHARES = ("faithfulness", "faithfulness_without_errors", "completeness", "completeness_without_errors")


@dataclass(frozen=True)
class FeatureResult:
    """Shares are of (model - empty), and are None where the model lacks the behaviour. They cover nodes, not edges."""

    nodes: int
    error_nodes: int
    metric_name: str
    metric: float
    kl: float
    model_metric: float
    empty_metric: float
    faithfulness: float | None
    faithfulness_without_errors: float | None
    """With the circuit's error nodes ablated too. Poor SAEs can look faithful through their errors alone."""
    completeness: float | None
    """What is left with the circuit knocked out. 0 is best."""
    completeness_without_errors: float | None
    """What is left with only the circuit's features knocked out."""
    agreement: float
    """The share of pairs on which the circuit's likeliest token is the model's."""
    intervals: dict[str, tuple[float, float] | None]
    """The 95% bootstrap intervals, over pairs, of the metric, KL and each share."""
    pairs: int
    provenance: Provenance

    def to_dict(self) -> dict[str, Any]:
        return {**asdict(self), "tested": "nodes only, not edges", **stamp("feature-evaluation")}

    def __repr__(self) -> str:
        shares = ("faithfulness", "faithfulness_without_errors", "completeness")
        figures = [f"{name}={value:.3f}" for name in shares if (value := getattr(self, name)) is not None]
        return f"FeatureResult({self.nodes:,} nodes, {', '.join(figures) or 'no behaviour'}; edges are not tested)"


def evaluate(
    features: Attached,
    task: Task,
    circuits: FeatureCircuit | Sequence[FeatureCircuit],
    *,
    ablation: str | None = None,
    **settings: Any,
) -> Any:
    """A `FeatureResult` for one circuit, or a list of them for a list. Sites without an SAE stay intact.

    The default `ablation` is the task's, or else the corrupted prompts, or else the mean.
    """
    check_inputs(features.model, task)
    many: list[Any] = list(circuits) if isinstance(circuits, list | tuple) else [circuits]
    for circuit in many:
        check_circuit(features, circuit)
    if len(kinds := {circuit.provenance.get("positions") for circuit in many}) > 1:
        raise InputError("The circuits differ in their kind of positions. Evaluate them separately.")
    ablation = ablation or task.default_ablation
    with open_experiment(features, task, ablation, **{"positions": next(iter(kinds), None), **settings}) as experiment:
        runs: dict[tuple[tuple[str, ...], bool], int] = {((), False): 0, ((), True): 1}  # The model, and nothing.
        run_numbers = []
        for circuit in many:
            check_positions(circuit, experiment)
            errors = set(circuit.error_nodes)
            versions = [tuple(circuit.nodes), tuple(name for name in circuit.nodes if name not in errors)]
            run_numbers.append(
                [runs.setdefault((nodes, keep), len(runs)) for keep in (True, False) for nodes in versions]
            )
        masks = [(numbered(features, nodes, experiment.graph.spans), keep) for nodes, keep in runs]
        setup = ablation_setup(features, experiment, ablation)
        table = features.run(experiment, "Evaluating", _evaluate, setup, holds_all=True, masks=masks)["table"]

    provenance = experiment.provenance() | {"ablation": ablation, "saes": features.digest}
    results = [
        _result(circuit, experiment.metric.name, table[:2, 0], table[mine], provenance)
        for circuit, mine in zip(many, run_numbers, strict=True)
    ]
    return results if isinstance(circuits, list | tuple) else results[0]


def _result(
    circuit: FeatureCircuit, metric_name: str, ends: np.ndarray, runs: np.ndarray, provenance: Provenance
) -> FeatureResult:
    """`ends` is each pair's metric in the model and the empty circuit. `runs` has a row for each of `SHARES`."""
    (model, empty), (metric, kl, disagreements) = ends, runs[0]
    gained = dict(zip(SHARES, runs[:, 0] - empty, strict=True)) if has_behaviour(metric_name, model, empty) else {}
    shares: dict[str, Any] = {name: float(x.mean() / (model - empty).mean()) for name, x in gained.items()}
    intervals = {"metric": interval(metric), "kl": interval(kl)} | dict.fromkeys(SHARES)
    return FeatureResult(
        nodes=len(circuit),
        error_nodes=len(circuit.error_nodes),
        metric_name=metric_name,
        metric=float(metric.mean()),
        kl=float(kl.mean()),
        model_metric=float(model.mean()),
        empty_metric=float(empty.mean()),
        **dict.fromkeys(SHARES) | shares,
        agreement=float((disagreements == 0).mean()),
        intervals=intervals | {name: interval(x, model - empty) for name, x in gained.items()},
        pairs=len(metric),
        provenance=provenance,
    )


def _evaluate(worker: Worker, state: State, setup: FeatureSetup, masks: list[Any]) -> Iterator[None]:
    """Each of `masks` is some nodes, and whether they are all that is kept or all that is ablated."""
    features, net = FeatureWorker(worker, setup), worker.net
    metrics = worker.metric, KL, Metric(disagrees)
    state.setdefault("table", np.zeros((len(masks), 3, len(worker.examples))))

    def work(examples: list[Any]) -> Tensor:
        batch, references = features.batch(examples), features.references(examples)
        groups, ordinary = features.groups(batch), features.ordinary(batch)[:, None]
        ablated: dict[str, Any] = {}

        def run(nodes: dict[str, Any], keep: bool) -> Tensor:
            def visit(site: str, x: Tensor) -> Tensor:
                if site not in features.bases or (site not in nodes and not keep):
                    return x
                basis = features.bases[site]
                if site not in ablated or setup["ablation"] == "zero":
                    ablated[site] = features.ablated(site, batch, x, references)
                vector, strengths = ablated[site]
                if site in nodes:
                    kept = x.new_full((features.n_groups, basis.size + 1), not keep)
                    kept[*torch.as_tensor(nodes[site]).T] = float(keep)
                    error, each = kept[groups, -1:], kept[groups, :-1]
                    vector = torch.lerp(vector, x, error) + basis.write(
                        (each - error) * (basis.strengths(x) - strengths)
                    )
                return torch.where(ordinary, vector, x)

            return net.logits(features.run(batch, visit)[: batch.n_answers])

        model = run(*masks[0])
        every = (run(*mask) if index else model for index, mask in enumerate(masks))
        values = torch.stack([torch.stack([batch.score(x, logits, model) for x in metrics]) for logits in every])
        worker.refuse_non_finite(batch, values.isfinite().all(0).all(0))
        return values

    for indices, values in worker.map(state, work):
        state["table"][:, :, indices] = values.cpu().numpy()
        worker.advance(len(indices))
        yield None
