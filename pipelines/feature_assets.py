"""The steps of the assets on features. An audit has those that its file has a table for."""

from typing import Any

import dagster as dg

from circuit_plugin.audit.audit import Partition
from circuit_plugin.audit.steps.features import Outcome

from .pages import link


def saes(partition: Partition, _: dg.AssetExecutionContext) -> dg.MaterializeResult:
    """Sparse autoencoders for the checkpoint: those that the audit file names, or else trained for it."""
    outcome = partition.features.saes()
    return _result(outcome, outcome[1])


def feature_circuit(partition: Partition, _: dg.AssetExecutionContext) -> dg.MaterializeResult:
    """The task's circuit of features, and its faithfulness on the test pairs with and without error nodes."""
    outcome = partition.features.feature_circuit()
    facts = outcome[1]
    names = (
        "nodes",
        "error_nodes",
        "faithfulness",
        "faithfulness_without_errors",
        "completeness",
    )
    page = link(partition.audit.output, partition.folder / "features" / "report.html")
    least = min(fit["explained_variance"] for fit in facts["fit"].values())
    shown = {name: facts[name] for name in names}
    shown["faithfulness of as many MLP neurons"] = facts["neuron_faithfulness"]
    return _result(outcome, {**shown, "least explained variance": least, "report": page})


def shift_review(partition: Partition, _: dg.AssetExecutionContext) -> dg.MaterializeResult:
    """A probe, and the file in which to mark each of its strongest features as keep or remove."""
    outcome, file = partition.features.shift_review(), partition.features.review_path
    page = link(partition.audit.output, file.with_suffix(".html"))
    return _result(outcome, {"file": dg.MetadataValue.path(str(file)), "page": page})


def shift(partition: Partition, _: dg.AssetExecutionContext) -> dg.MaterializeResult:
    """The probe with the marked features ablated, beside its controls. It waits for the first decision."""
    outcome = partition.features.shift()
    facts = outcome[1]
    if "waiting" in facts:
        return _result(outcome, {"status": f"Waiting for decisions in {facts['waiting']}"})
    figures = {
        f"{probe}: {name}": row[name]
        for probe, row in facts["accuracy"].items()
        for name in ("intended", "spurious", "worst_group")
    }
    return _result(outcome, {"removed": len(facts["removed"]), "chosen": facts["chosen"], **figures})


def behaviours(partition: Partition, _: dg.AssetExecutionContext) -> dg.MaterializeResult:
    """Clusters of the predictions that the checkpoint gets right in raw text, each with its circuit of features."""
    outcome = partition.features.behaviours()
    return _result(outcome, {"clusters": dg.MetadataValue.json(outcome[1]["clusters"])})


def _result(outcome: Outcome, metadata: dict[str, Any]) -> dg.MaterializeResult:
    known = {name: value for name, value in metadata.items() if value is not None}
    return dg.MaterializeResult(metadata={**known, "reused": outcome[2]}, data_version=dg.DataVersion(outcome[0]))
