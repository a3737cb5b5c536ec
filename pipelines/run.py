"""`circuits audit`: materialize the partitions that are not up to date, without a server."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import dagster as dg

from circuit_plugin import Audit, InputError
from circuit_plugin.audit.audit import Partition
from circuit_plugin.audit.sources.weights import release_model
from circuit_plugin.files import make_folder

from .assets import drift, report, steps
from .definitions import audit_definitions, definitions_for
from .instance import NO_TELEMETRY, enter_instance
from .names import Names, partition_key
from .one_run import run_here, run_on_workers

type Outcome = tuple[Partition, str | None]
"""A partition that was run, with the reason if it failed."""


def outstanding(audit: Audit) -> list[Partition]:
    """What a run would work on, after refusing what is wrong with the audit file itself."""
    history = audit.history()
    history.refuse_unknown_baseline()
    partitions = sorted(audit.partitions(), key=lambda each: each.checkpoint.label != history.named)
    if not any(checkpoint.signature for checkpoint in audit.checkpoints.values()):
        raise InputError("\n".join(str(checkpoint.problem) for checkpoint in audit.checkpoints.values()))
    audit_definitions(audit.path)
    if not all(partition.is_current(history) for partition in partitions):
        audit.check()
    return [
        partition for partition in partitions if not (partition.is_current(history) and partition.is_intact(history))
    ]


def bytes_to_record(partitions: list[Partition]) -> int:
    """The size of the activation caches that these partitions will record."""
    sizes: dict[str, int] = {}
    for partition in partitions:
        with suppress(Exception):  # Its own run will give the reason.
            sizes |= {x.key: partition.prompts(x.part).facts["cache_bytes"] for x in partition.caches_to_record()}
    return sum(sizes.values())


def run_audit(audit: Audit, partitions: list[Partition]) -> Iterator[Outcome]:
    """Yield each partition as it ends. One failure stops no other."""
    make_folder(audit.output)
    if audit.settings.celery:
        enter_instance(audit)
    instance = (
        dg.DagsterInstance.get() if audit.settings.celery else dg.DagsterInstance.ephemeral(settings=NO_TELEMETRY)
    )
    failed = set()
    with instance:
        instance.add_dynamic_partitions(Names(audit)("checkpoints"), list(audit.checkpoints))
        run = _on_workers if audit.settings.celery else _here
        asked: set[tuple[str, str]] = set()
        while partitions:
            for partition, reason in run(audit, instance, partitions):
                if reason:
                    failed.add(partition_key(partition))
                yield partition, reason
            # A checkpoint that came late may be the baseline of some that were up to date until now.
            history = audit.history()
            outdated = {
                (partition_key(partition), partition.request_key(history)): partition
                for partition in audit.partitions()
                if partition_key(partition) not in failed and any(x.state != "current" for x in history.of(partition))
            }
            partitions = [partition for request, partition in outdated.items() if request not in asked]
            asked |= set(outdated)
    release_model()


def _here(audit: Audit, instance: dg.DagsterInstance, partitions: list[Partition]) -> Iterator[Outcome]:
    job = definitions_for(Names(audit, hub=audit.hub)).resolve_job_def("audit")
    for partition in partitions:
        yield partition, run_here(job, instance, partition_key(partition))


def _on_workers(audit: Audit, _: dg.DagsterInstance, partitions: list[Partition]) -> Iterator[Outcome]:
    """Partitions run side by side as far as their evaluation. Drift then goes in order, as it needs baselines."""
    names = Names(audit)

    def execute(partition: Partition, last: bool) -> str | None:
        chosen = [names.asset(step.__name__) for step in steps(audit) if (step in (drift, report)) == last]
        return run_on_workers(str(partition_key(partition)), chosen)

    threads = ThreadPoolExecutor(audit.settings.models_at_once + 1)
    try:
        reasons = threads.map(lambda partition: execute(partition, last=False), partitions)
        for partition, reason in zip(partitions, reasons, strict=True):
            yield partition, reason or execute(partition, last=True)
    finally:
        threads.shutdown(cancel_futures=True)
