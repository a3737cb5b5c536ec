"""The assets of an audit and their checks. The work, and the reuse of earlier work, are `Partition`'s."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

import dagster as dg

from circuit_plugin import Audit, InputError
from circuit_plugin.audit.audit import Partition
from circuit_plugin.audit.failures import record_failure
from circuit_plugin.audit.findings.webhook import alert_not_audited
from circuit_plugin.audit.reports import OVERVIEW, write_overview
from circuit_plugin.audit.sources.hub import Hub
from circuit_plugin.audit.sources.store import digest
from circuit_plugin.audit.steps.features import steps_of
from circuit_plugin.audit.steps.prompts import PARTS, Made

from . import verdicts
from .feature_assets import behaviours, feature_circuit, saes, shift, shift_review
from .names import POOL, Names
from .pages import link

type Step = Callable[[Partition, dg.AssetExecutionContext], dg.MaterializeResult]
OWN_OVERVIEW = "circuits/own_overview"
"""A tag on runs whose starter writes the overview, once for them all."""


def prompts(partition: Partition, _: dg.AssetExecutionContext) -> dg.MaterializeResult:
    """The task's usable pairs under the checkpoint's tokenizer, as training and test pairs that share no prompt."""
    made = {part: partition.prompts(part) for part in PARTS}
    size = sum(each.facts["cache_bytes"] for each in made.values())
    return _result(made, ["pairs"], {"skipped rows": made["test"].facts["skipped"], "cache megabytes": size / 1e6})


def activations(partition: Partition, context: dg.AssetExecutionContext) -> dg.MaterializeResult:
    """Every head's and MLP's output on those prompts, in Parquet.

    They are recorded if a later step needs them, or if this asset is materialized alone.
    """
    caches = partition.caches()
    alone = context.run.asset_selection == {context.asset_key}
    recorded = [not cache.ensure()[1] for cache in (caches if alone else partition.caches_to_record())]
    held = {cache.part: (cache.folder, facts) for cache in caches if (facts := cache.entry.facts())}
    metadata = {
        "reused": not any(recorded),
        "prompts": sum(facts["prompts"] for _, facts in held.values()),
        "megabytes": sum(sum(facts["shards"].values()) for _, facts in held.values()) / 1e6,
        **{f"{part} folder": dg.MetadataValue.path(str(folder)) for part, (folder, _) in held.items()},
    }
    return dg.MaterializeResult(metadata=metadata, data_version=dg.DataVersion(digest([x.key for x in caches])))


def ranking(partition: Partition, _: dg.AssetExecutionContext) -> dg.MaterializeResult:
    """Each method's score for every edge, from the training pairs."""
    made = {method: partition.ranking(method) for method in partition.audit.methods}
    tables = {
        f"{method} top edges": dg.MetadataValue.table(
            [dg.TableRecord({"edge": edge, "score": round(score, 4)}) for edge, score in each.facts["top"].items()],
            dg.TableSchema([dg.TableColumn("edge"), dg.TableColumn("score", "float")]),
        )
        for method, each in made.items()
    }
    return _result(made, [], tables | _folder(partition))


def circuit(partition: Partition, _: dg.AssetExecutionContext) -> dg.MaterializeResult:
    """Each ranking's best edges, less those that cannot affect the result."""
    made = {method: partition.circuit(method) for method in partition.audit.methods}
    return _result(made, ["edges", "nodes"], _folder(partition))


def evaluation(partition: Partition, _: dg.AssetExecutionContext) -> dg.MaterializeResult:
    """The model's metric on the test pairs, and each circuit's metric, KL and faithfulness."""
    made = {method: partition.evaluation(method) for method in partition.audit.methods}
    return _result(made, ["model_metric", "metric", "kl", "faithfulness"], _folder(partition))


def drift(partition: Partition, _: dg.AssetExecutionContext) -> dg.MaterializeResult:
    """The checkpoint against its baseline: is the behaviour still there, and is it done the same way?"""
    findings = partition.drift()
    return verdicts.verdict(partition.audit, findings, verdicts.data_version(findings))


def report(partition: Partition, _: dg.AssetExecutionContext) -> dg.MaterializeResult:
    """A page for each circuit that opens offline, with its curves and controls, and the overview of the audit."""
    made, output = {method: partition.report(method) for method in partition.audit.methods}, partition.audit.output
    shown: dict[str, Any] = {"overview": link(output, output / OVERVIEW)}
    for method, each in made.items():
        shown[f"{method} report"] = link(output, partition.folder / method / "report.html")
        shown[f"{method} circuit"] = dg.MetadataValue.md(
            f"![The circuit](data:image/png;base64,{each.facts['picture']})"
        )
    return _result(made, [], shown)


PARENTS: dict[Step, list[Step]] = {
    prompts: [],
    activations: [prompts],
    ranking: [prompts, activations],
    circuit: [ranking],
    evaluation: [prompts, activations, circuit],
    drift: [circuit, evaluation],
    report: [ranking, circuit, drift],
}
ON_FEATURES: dict[Step, list[Step]] = {
    saes: [],
    feature_circuit: [prompts, saes],
    shift_review: [saes],
    shift: [saes, shift_review],
    behaviours: [saes],
}
WITH_PAGES = (report, feature_circuit, shift_review)
"""The steps that write a page for the overview to link to."""


def steps(audit: Audit) -> list[Step]:
    """Those that every audit has, then those that this one's file asks for."""
    asked = [step for step in ON_FEATURES if step.__name__ in steps_of(audit.settings)]
    needed = {*asked, *(parent for step in asked for parent in ON_FEATURES[step])}
    always = [step for step in PARENTS if step is not report or audit.settings.reports]
    return [*always, *(step for step in ON_FEATURES if step in needed)]


def assets(names: Names) -> Iterator[dg.AssetsDefinition]:
    for step in steps(names.audit):
        yield _asset(names, step)


def _asset(names: Names, step: Step) -> dg.AssetsDefinition:
    key, partitions = names.asset(step.__name__), names.partitions
    checks = verdicts.check_specs(names) if step is drift else []
    spec = dg.AssetSpec(
        key,
        deps=[names.asset(parent.__name__) for parent in (PARENTS | ON_FEATURES)[step]],
        description=" ".join((step.__doc__ or "").split()),
        partitions_def=partitions,
        group_name=names("circuits"),
        skippable=bool(checks),
    )

    # Only an asset that can be subset may leave a check out, which Dagster then shows as skipped.
    @dg.multi_asset(
        name=key.to_python_identifier(),
        specs=[spec],
        check_specs=checks,
        can_subset=bool(checks),
        pool=None if step in (prompts, circuit) else POOL,
    )
    def asset(context: dg.AssetExecutionContext) -> Iterator[dg.MaterializeResult | dg.AssetCheckResult]:
        keys = partitions.get_partition_key_from_str(context.partition_key).keys_by_dimension
        partition = _partition(context.run.run_id, names.audit.path, names.hub, keys["checkpoint"], keys["task"])
        try:
            result = step(partition, context)
        except Exception as error:
            _tell_of_failure(partition, str(error), context)
            if isinstance(error, InputError):
                raise dg.Failure(str(error), allow_retries=False) from None
            raise
        if context.selected_asset_keys:
            yield dg.MaterializeResult(metadata=result.metadata, data_version=result.data_version)
        selected = {check.name for check in context.selected_asset_check_keys}
        yield from (check for check in result.check_results if check.check_name in selected)
        if step in WITH_PAGES:
            _refresh_overview(partition, context)

    return asset


@lru_cache(maxsize=1)
def _partition(run: str, path: Path, hub: Hub | None, checkpoint: str, task: str) -> Partition:
    """The steps of one run in one process share a look at the audit file and the checkpoint."""
    return Audit.read(path, hub).partition(checkpoint, task)


def _tell_of_failure(partition: Partition, reason: str, context: dg.AssetExecutionContext) -> None:
    alert_not_audited(partition, reason)
    with suppress(InputError, OSError):  # The same fault may stop this too, and must not hide the step's own reason.
        record_failure(partition.audit.history(), partition, reason)
        _refresh_overview(partition, context)


def _refresh_overview(partition: Partition, context: dg.AssetExecutionContext) -> None:
    if partition.audit.settings.reports and OWN_OVERVIEW not in context.run.tags:
        write_overview(partition.audit)


def _result(made: dict[str, Made], figures: list[str], more: dict[str, Any]) -> dg.MaterializeResult:
    """Numbers in an asset's metadata are plotted over its partitions."""
    values = {f"{name} {figure}": each.facts[figure] for name, each in made.items() for figure in figures}
    metadata = {name: value for name, value in values.items() if value is not None}
    metadata |= {"reused": all(each.reused for each in made.values()), **more}
    version = dg.DataVersion(digest([each.entry.key for each in made.values()]))
    return dg.MaterializeResult(metadata=metadata, data_version=version)


def _folder(partition: Partition) -> dict[str, Any]:
    return {"folder": dg.MetadataValue.path(str(partition.folder))}
