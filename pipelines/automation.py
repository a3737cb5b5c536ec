"""The sensor and the schedule. Both ask for the partitions that are not up to date, in the audit's order."""

from collections.abc import Iterator
from pathlib import Path

import dagster as dg

from circuit_plugin import Audit, InputError
from circuit_plugin.audit.failures import reason_for
from circuit_plugin.audit.reports import write_overview
from circuit_plugin.audit.sources.checkpoints import Checkpoint
from circuit_plugin.audit.sources.folders import TOKENIZER_FILES, is_among
from circuit_plugin.errors import listing

from .names import Names, partition_key
from .verdicts import correct_verdicts, data_version, shown_versions

SECONDS_BETWEEN_TICKS = 30
SETTLED_SECONDS = 10
"""A folder that looks whole is audited once its files have been left alone this long."""
ABANDONED_SECONDS = 900
"""One that does not is audited after this long, so that it fails where people see it."""
REQUEST = "circuits/request"
"""A tag on each run that was asked for here. The sensor never asks for the same thing twice."""


def sensor(names: Names, job: dg.JobDefinition) -> dg.SensorDefinition:
    @dg.sensor(
        name=names("new_checkpoints"),
        description="Audits each checkpoint folder and hub revision that is new or has changed.",
        job=job,
        minimum_interval_seconds=SECONDS_BETWEEN_TICKS,
        default_status=dg.DefaultSensorStatus.RUNNING if names.audit.settings.watch else dg.DefaultSensorStatus.STOPPED,
    )
    def new_checkpoints(context: dg.SensorEvaluationContext) -> Iterator[dg.RunRequest | dg.SkipReason]:
        yield from _requests(names, context.instance, retry=False)

    return new_checkpoints


def schedule(names: Names, job: dg.JobDefinition, cron: str) -> dg.ScheduleDefinition:
    @dg.schedule(
        name=names("scheduled_audit"),
        description="Audits what is new, and tries again what failed.",
        job=job,
        cron_schedule=cron,
        execution_timezone=names.audit.settings.timezone,
        default_status=dg.DefaultScheduleStatus.RUNNING,
    )
    def scheduled_audit(context: dg.ScheduleEvaluationContext) -> Iterator[dg.RunRequest | dg.SkipReason]:
        yield from _requests(names, context.instance, retry=True)

    return scheduled_audit


def _requests(names: Names, instance: dg.DagsterInstance, retry: bool) -> list[dg.RunRequest] | list[dg.SkipReason]:
    try:
        history = Audit.read(names.audit.path).history()
        if correct_verdicts(names, instance, history) and history.audit.settings.reports:
            write_overview(history.audit)
        history.refuse_unknown_baseline()
    except InputError as error:  # Such as a named baseline that has not been written yet.
        return [dg.SkipReason(str(error))]
    audit, requests, waiting, failed = history.audit, [], {}, {}
    names.register(instance, audit)
    shown = shown_versions(names, instance)
    for partition in audit.partitions():
        key, is_current = partition_key(partition), partition.is_current(history)
        if reason := _reason_to_wait(partition.checkpoint, audit):
            waiting[partition.checkpoint.name] = reason
        elif partition.task in names.audit.task_names and not (
            is_current and shown.get(key) == data_version(history.of(partition))
        ):
            request = partition.request_key(history)
            latest = _latest_run(names, instance, key)
            if latest is not None and not latest.is_finished:
                continue
            # What another process has audited since the latest run needs one more, which reuses its results.
            if latest is None or retry or latest.tags.get(REQUEST) != request or (is_current and latest.is_success):
                # A schedule's requests need run keys, which last for one tick. A sensor's would last for ever.
                requests.append(dg.RunRequest(str(key) if retry else None, partition_key=key, tags={REQUEST: request}))
            elif reason := reason_for(history, partition):
                failed[partition.checkpoint.name] = reason
    groups = {"Not audited:": failed, "Waiting for": waiting}
    reasons = [f"{words} {listing(group)}. {next(iter(group.values()))}" for words, group in groups.items() if group]
    return requests or [dg.SkipReason(" ".join(reasons) or "Nothing is new.")]


def _reason_to_wait(checkpoint: Checkpoint, audit: Audit) -> str | None:
    if not checkpoint.signature:
        return checkpoint.problem
    if checkpoint.idle < SETTLED_SECONDS:
        return f"{checkpoint.label} is still being written."
    if checkpoint.idle >= ABANDONED_SECONDS:
        return None
    names = [path.name for path in Path(checkpoint.source).glob("*")]
    if audit.settings.tokenizer or any(is_among(name, (*TOKENIZER_FILES, "adapter_config.json")) for name in names):
        return checkpoint.problem
    return checkpoint.problem or f"{checkpoint.label} has no tokenizer yet. If it gets none, set `tokenizer`."


def _latest_run(names: Names, instance: dg.DagsterInstance, key: str) -> dg.DagsterRun | None:
    """Of those for this partition, by whoever started them, the latest that reaches this audit's last asset."""
    runs = instance.get_runs(dg.RunsFilter(tags={"dagster/partition": str(key)}), limit=20)
    mine = (
        run for run in runs if run.job_name == names("audit") or names.asset("drift") in (run.asset_selection or ())
    )
    return next(mine, None)
