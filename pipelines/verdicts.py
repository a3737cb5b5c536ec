"""A partition's verdict as Dagster shows it. The store has the last word, whoever wrote to it."""

from typing import Any

import dagster as dg
from dagster._core.definitions.asset_checks.asset_check_evaluation import AssetCheckEvaluationTargetMaterializationData

from circuit_plugin import Audit
from circuit_plugin.audit.failures import reason_for
from circuit_plugin.audit.finding import Finding
from circuit_plugin.audit.history import History
from circuit_plugin.audit.store import digest
from circuit_plugin.audit.verdict import CHECKS, outcome

from .names import Names, partition_key

DATA_VERSION = "dagster/data_version"
FIGURES = ("behaviour", "baseline_faithfulness", "overlap", "weighted_overlap", "rank_correlation")
NOT_AUDITED = "not audited"


def data_version(findings: list[Finding]) -> str:
    return digest([(x.origin.circuit, x.origin.baseline, x.status, x.failed, x.warned, x.notes) for x in findings])


def metadata(audit: Audit, findings: list[Finding]) -> dict[str, Any]:
    values = {f"{x.method} {name}": getattr(x, name) for x in findings for name in ("status", "baseline", *FIGURES)}
    known = {name: value for name, value in values.items() if value is not None}
    return known | {"history": dg.MetadataValue.path(str(audit.output / "history.parquet"))}


def check_result(check: str, findings: list[Finding]) -> dg.AssetCheckResult:
    found = outcome(check, findings)
    silent = "Nothing to report." if found == "passed" else "Not judged."
    return dg.AssetCheckResult(
        check_name=check,
        passed=found == "passed",
        severity=dg.AssetCheckSeverity.ERROR if found in ("passed", "failed") else dg.AssetCheckSeverity.WARN,
        description="Not judged." if found == "not judged" else None,
        metadata={finding.method: finding.notes.get(check, silent) for finding in findings},
    )


def shown_versions(names: Names, instance: dg.DagsterInstance) -> dict[str, str]:
    """The data version of the verdict that Dagster shows for each partition."""
    tags = instance.event_log_storage.get_latest_tags_by_partition(
        names.asset("drift"), dg.DagsterEventType.ASSET_MATERIALIZATION, [DATA_VERSION]
    )
    return {key: each[DATA_VERSION] for key, each in tags.items()}


def correct_verdicts(names: Names, instance: dg.DagsterInstance, history: History) -> bool:
    """Replace each verdict that Dagster shows and that no longer holds. Gives whether there was one.

    This needs no run, and so no sensor. Such a copy has a data version of its own, from which the sensor knows that the other assets still need a run.
    """
    shown, corrected = shown_versions(names, instance), False
    for partition in history.audit.partitions():
        if (key := partition_key(partition)) not in shown:
            continue
        findings = history.of(partition) if history.has_current_findings(partition) else []
        version = data_version(findings) if findings else NOT_AUDITED
        if shown[key] not in (version, f"copy of {version}"):
            details = metadata(history.audit, findings)
            if not findings:
                details |= {f"{method} status": NOT_AUDITED for method in history.audit.methods}
                details["reason"] = reason_for(history, partition)
            _report(names.asset("drift"), instance, key, f"copy of {version}", details, findings)
            corrected = True
    return corrected


def _report(
    asset: dg.AssetKey,
    instance: dg.DagsterInstance,
    key: str,
    version: str,
    details: dict[str, Any],
    findings: list[Finding],
) -> None:
    instance.report_runless_asset_event(
        dg.AssetMaterialization(asset, "From the audit's history.", details, key, {DATA_VERSION: version})
    )
    (record,) = instance.fetch_materializations(dg.AssetRecordsFilter(asset, asset_partitions=[key]), limit=1).records
    target = AssetCheckEvaluationTargetMaterializationData(
        storage_id=record.storage_id, run_id=record.run_id, timestamp=record.timestamp
    )
    # Only a run can skip a check. Here one that was not judged has to be a warning, or its last pass would stand.
    for result in (check_result(check, findings) for check in CHECKS):
        instance.report_runless_asset_event(
            dg.AssetCheckEvaluation(
                asset,
                str(result.check_name),
                result.passed,
                result.metadata,
                target,
                result.severity,
                result.description,
                partition=key,
            )
        )
