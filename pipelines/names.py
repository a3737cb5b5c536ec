"""What an audit's definitions are called, and how its partitions are keyed."""

from dataclasses import dataclass
from functools import cached_property

import dagster as dg

from circuit_plugin import Audit
from circuit_plugin.audit.audit import Partition
from circuit_plugin.audit.sources.hub import Hub

POOL = "models"
"""Every step that may load a model takes a slot of this pool. Audits that share an instance share it."""
QUIET = {"loggers": {"console": {"config": {"log_level": "CRITICAL"}}}}
"""The configuration of runs that a command starts."""


@dataclass(frozen=True)
class Names:
    """`audit` is the file as it was when the definitions were loaded. Steps and ticks read it afresh."""

    audit: Audit
    prefix: str | None = None
    hub: Hub | None = None
    """Answers that all runs share, when one command starts them all. Otherwise each asks the hub for itself."""

    def __call__(self, name: str) -> str:
        return f"{self.prefix}_{name}" if self.prefix else name

    def asset(self, name: str) -> dg.AssetKey:
        return dg.AssetKey([self.prefix, name] if self.prefix else name)

    @cached_property
    def checkpoints(self) -> dg.DynamicPartitionsDefinition:
        return dg.DynamicPartitionsDefinition(name=self("checkpoints"))

    @cached_property
    def partitions(self) -> dg.MultiPartitionsDefinition:
        tasks = dg.StaticPartitionsDefinition(self.audit.task_names)
        return dg.MultiPartitionsDefinition({"checkpoint": self.checkpoints, "task": tasks})

    def register(self, instance: dg.DagsterInstance, audit: Audit) -> None:
        """Make a partition of each checkpoint that is there."""
        found = [name for name, checkpoint in audit.checkpoints.items() if checkpoint.signature]
        known = set(instance.get_dynamic_partitions(self("checkpoints")))
        if new := [name for name in found if name not in known]:
            instance.add_dynamic_partitions(self("checkpoints"), new)


def partition_key(partition: Partition) -> dg.MultiPartitionKey:
    return dg.MultiPartitionKey({"checkpoint": partition.checkpoint.name, "task": partition.task})
