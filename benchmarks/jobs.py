"""Each feature as it is used from Python, on the command line and in Dagster. Paths are in the inputs' folder."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import circuit_plugin as cp
from circuit_plugin.features.jobs import circuit_job

from .inputs import SAES, Inputs


@dataclass(frozen=True)
class Job:
    python: Callable[[Inputs], Callable[[], object]] | None = None
    """Prepares the call that is timed."""
    cli: str | None = None
    """The arguments of `circuits`, in which MODEL stands for the model."""
    dagster: str | None = None
    """The end of an audit file."""
    needs_saes: bool = False
    repeated: bool = False
    """Whether it is the second run that is timed."""


def _method(name: str, **options: Any) -> Job:
    def python(given: Inputs) -> Callable[[], object]:
        ranking: dict[str, Any] = {"candidates": cp.Ranking.load("ranking.parquet")} if "candidates" in options else {}
        return partial(cp.discover, given.model, given.halves[0], name, **options | ranking)

    flags = "".join(f" --set keep={x}" if key == "keep" else f" --{key} {x}" for key, x in options.items())
    keys = ", ".join(f"{key} = {json.dumps(value)}" for key, value in {"name": name, **options}.items())
    return Job(
        python, f"discover --model MODEL --task pairs.csv --out out --method {name}{flags}", f"methods = [{{{keys}}}]"
    )


def _shift(features: cp.FeatureModel) -> object:
    job = cp.Shift(features, "train.csv")
    return job.apply(job.choose_by_spurious_labels("balanced.csv", 20), "test.csv", balanced="balanced.csv")


def _audit_steps() -> object:
    return [(partition.drift(), partition.report("eap")) for partition in cp.Audit.read("audit.toml").partitions()]


EAP = 'methods = ["eap"]'
ON_SAES, WITH_SAES = "--model MODEL --saes saes --out out", f'{EAP}\n[saes]\nsource = "saes"\n'
JOBS = {
    "eap": _method("eap"),
    "eap-ig": _method("eap-ig"),
    "learned": _method("learned"),
    "hisp": _method("hisp"),
    # The slow methods get a part of their default work.
    "acdc": _method("acdc", tau=0.1),
    "eap-acdc": _method("eap-acdc", tau=0.1, keep=300),
    "edge-pruning": _method("edge-pruning", steps=400),
    "subnetwork-probing": _method("subnetwork-probing", steps=100),
    "exact": _method("exact", candidates="ranking.parquet", keep=10),
    "evaluate": Job(
        lambda x: partial(cp.evaluate, x.model, x.halves[1], cp.Circuit.load("circuit.json")),
        "evaluate --model MODEL --task half.csv --circuit circuit.json",
    ),
    "cache": Job(lambda x: partial(cp.record_activations, x.model, x.halves[0], "out")),
    "report": Job(
        lambda x: partial(
            lambda *given: cp.study(*given).save("out"), x.model, x.halves[1], cp.Ranking.load("ranking.parquet")
        ),
        "report --model MODEL --task half.csv --out out ranking.parquet",
    ),
    "train-saes": Job(
        lambda x: partial(cp.train_saes, x.model, "out", "train.csv", **SAES),  # type: ignore[arg-type]
        "features train --model MODEL --texts train.csv --out out --layer 2 --layer 3 --steps 100",
    ),
    "feature-circuit": Job(
        lambda x: partial(circuit_job, x.features, *x.halves, nodes=50),
        f"features circuit {ON_SAES} --task pairs.csv --nodes 50 --train-pairs 10000",
        WITH_SAES + "[feature_circuit]\nnodes = 50\npairs = 10000",
        needs_saes=True,
    ),
    "shift": Job(
        lambda x: partial(_shift, x.features),
        f"features shift {ON_SAES} --train train.csv --test test.csv --balanced balanced.csv --automatic 20",
        WITH_SAES + '[shift]\ntrain = "train.csv"\ntest = "test.csv"\nbalanced = "balanced.csv"\nautomatic = 20',
        needs_saes=True,
    ),
    "behaviours": Job(
        lambda x: partial(cp.find_behaviours, x.features, "train.csv", clusters=3),
        f"features behaviours {ON_SAES} --texts train.csv --clusters 3",
        WITH_SAES + '[behaviours]\ntexts = "train.csv"\nclusters = 3',
        needs_saes=True,
    ),
    "audit": Job(lambda _: _audit_steps, dagster=EAP),
    "audit-again": Job(dagster=EAP, repeated=True),
    "start-up": Job(lambda x: partial(cp.load, x.source), "--help"),
}
