"""A partition's verdict as Dagster shows it. The store has the last word, whoever wrote to it."""

import threading
import warnings
from collections.abc import Iterator

import dagster as dg

from circuit_plugin import Audit
from circuit_plugin.audit.audit import Partition
from circuit_plugin.audit.failures import reason_for
from circuit_plugin.audit.findings.finding import Finding
from circuit_plugin.audit.findings.history import History
from circuit_plugin.audit.findings.verdict import CHECKS, outcome
from circuit_plugin.audit.sources.store import digest

from .names import QUIET, Names, partition_key

DATA_VERSION = "dagster/data_version"
FIGURES = ("behaviour", "baseline_faithfulness", "overlap", "weighted_overlap", "rank_correlation")
NOT_AUDITED = "not audited"
COPY_JOB = "verdict_from_history"
_ONE_RUN_AT_A_TIME = threading.Lock()
"""Two runs in one process can deadlock, and the sensor and the schedule may tick together."""


def data_version(findings: list[Finding]) -> str:
    return digest([(x.origin.circuit, x.origin.baseline, x.status, x.failed, x.warned, x.notes) for x in findings])


def check_specs(names: Names) -> list[dg.AssetCheckSpec]:
    with warnings.catch_warnings(action="ignore", category=dg.PreviewWarning):  # for partitioned checks
        return [
            dg.AssetCheckSpec(name, asset=names.asset("drift"), description=meaning, partitions_def=names.partitions)
            for name, meaning in CHECKS.items()
        ]


def verdict(audit: Audit, findings: list[Finding], version: str) -> dg.MaterializeResult:
    """A check that was not judged has no result, which Dagster shows as skipped."""
    values = {f"{x.method} {name}": getattr(x, name) for x in findings for name in ("status", "baseline", *FIGURES)}
    metadata = {name: value for name, value in values.items() if value is not None}
    metadata["history"] = dg.MetadataValue.path(str(audit.output / "history.parquet"))
    checks = [
        dg.AssetCheckResult(
            check_name=check,
            passed=found == "passed",
            severity=dg.AssetCheckSeverity.WARN if found == "warned" else dg.AssetCheckSeverity.ERROR,
            metadata={finding.method: finding.notes.get(check, "Nothing to report.") for finding in findings},
        )
        for check in CHECKS
        if (found := outcome(check, findings)) != "not judged"
    ]
    return dg.MaterializeResult(metadata=metadata, data_version=dg.DataVersion(version), check_results=checks)


def shown_versions(names: Names, instance: dg.DagsterInstance) -> dict[str, str]:
    """The data version of the verdict that Dagster shows for each partition."""
    tags = instance.event_log_storage.get_latest_tags_by_partition(
        names.asset("drift"), dg.DagsterEventType.ASSET_MATERIALIZATION, [DATA_VERSION]
    )
    return {key: each[DATA_VERSION] for key, each in tags.items()}


def correct_verdicts(names: Names, instance: dg.DagsterInstance, history: History) -> bool:
    """Replace each verdict that Dagster shows and that no longer holds. Gives whether there was one.

    This loads no model, and needs no sensor. Such a copy has a data version of its own, from which the sensor knows
    that the other assets still need a run.
    """
    shown, corrected = shown_versions(names, instance), False
    for partition in history.audit.partitions():
        if (key := partition_key(partition)) not in shown:
            continue
        findings = history.of(partition) if history.has_current_findings(partition) else []
        version = data_version(findings) if findings else NOT_AUDITED
        if shown[key] not in (version, copy := f"copy of {version}"):
            result = verdict(history.audit, findings, copy) if findings else _no_verdict(history, partition, copy)
            _show(names, instance, key, result)
            corrected = True
    return corrected


def _no_verdict(history: History, partition: Partition, version: str) -> dg.MaterializeResult:
    """With warnings, since a partition whose checks are merely skipped looks well."""
    reason = f"Not audited. {reason_for(history, partition)}"
    metadata = {f"{method} status": NOT_AUDITED for method in history.audit.methods} | {"reason": reason}
    checks = [
        dg.AssetCheckResult(check_name=check, passed=False, severity=dg.AssetCheckSeverity.WARN, description=reason)
        for check in CHECKS
    ]
    return dg.MaterializeResult(metadata=metadata, data_version=dg.DataVersion(version), check_results=checks)


def _show(names: Names, instance: dg.DagsterInstance, key: str, result: dg.MaterializeResult) -> None:
    """In a run of its own. Outside a run, Dagster can skip no check, and takes only one result for each partition."""
    spec = dg.AssetSpec(names.asset("drift"), partitions_def=names.partitions, skippable=True)

    @dg.multi_asset(specs=[spec], check_specs=check_specs(names), can_subset=True)
    def drift() -> Iterator[dg.MaterializeResult]:
        yield result

    job = dg.define_asset_job(names(COPY_JOB))
    with _ONE_RUN_AT_A_TIME:
        dg.Definitions([drift], jobs=[job]).resolve_job_def(job.name).execute_in_process(QUIET, instance, key)
