"""The assets of an audit, partitioned by checkpoint and task. Loading them does not import torch."""

from collections.abc import Iterator

import dagster as dg

from .config import Audit
from .steps import Partition

# Each asset's parents, and its description. Its work is the `Partition` method of the same name.
ASSETS = {
    "prompts": ([], "The task's usable pairs, split into training and test pairs that share no prompt."),
    "activations": (["prompts"], "Every head's and MLP's output on those prompts, in Parquet."),
    "ranking": (["prompts", "activations"], "Each method's score for every edge, from the training pairs."),
    "circuit": (["ranking"], "Each ranking's best edges, less those that cannot affect the result."),
    "evaluation": (
        ["prompts", "activations", "circuit"],
        "Each circuit's metric, KL and faithfulness on the test pairs.",
    ),
}
JOB = "audit"


def definitions(audit: Audit) -> dg.Definitions:
    """The assets, a job that materializes them, and the audit's schedule if it has one."""
    partitions = dg.MultiPartitionsDefinition(
        {
            "checkpoint": dg.StaticPartitionsDefinition(list(audit.checkpoints)),
            "task": dg.StaticPartitionsDefinition(list(audit.tasks)),
        }
    )

    def build(name: str) -> dg.AssetsDefinition:
        parents, description = ASSETS[name]

        @dg.asset(name=name, deps=parents, description=description, partitions_def=partitions, group_name="circuits")
        def asset(context: dg.AssetExecutionContext) -> dg.MaterializeResult:
            key = partitions.get_partition_key_from_str(context.partition_key).keys_by_dimension
            partition = Partition(audit, key["checkpoint"], key["task"], context.run.run_id)
            return dg.MaterializeResult(metadata={**getattr(partition, name)(), "folder": str(partition.folder)})

        return asset

    def every_partition(context: dg.ScheduleEvaluationContext) -> Iterator[dg.RunRequest]:
        yield from (dg.RunRequest(partition_key=key) for key in partitions.get_partition_keys())

    job = dg.define_asset_job(JOB, list(ASSETS), executor_def=dg.in_process_executor)
    schedule = audit.schedule and dg.ScheduleDefinition(
        job=job, cron_schedule=audit.schedule, execution_fn=every_partition
    )
    return dg.Definitions(assets=[build(name) for name in ASSETS], jobs=[job], schedules=[schedule] if schedule else [])
