"""The last step: compare a partition with its baseline, record the finding, and raise any alert."""

from contextlib import suppress
from datetime import UTC, datetime
from typing import TYPE_CHECKING

from ...errors import InputError, choose
from ...evaluation.compare import compare
from ...files import write_bytes
from ...graph import Circuit, Ranking
from ...versions import versions
from ..findings.banner import stamp_pages
from ..findings.baselines import has_taken_over, is_comparable
from ..findings.finding import Finding, Origin
from ..findings.history import FINDING_STEPS, current_history, refresh_table
from ..findings.roles import role_changes
from ..findings.verdict import LEARNED_EFFECT, exempt_status, judge, needs_resampling, outcome, retained
from ..findings.webhook import alert_failed_checks
from ..sources.checkpoints import step_of
from ..sources.store import digest
from .circuits import CircuitSteps
from .prompts import PARTS

if TYPE_CHECKING:
    from ..findings.history import History
    from ..sources.store import Entry, Facts


def drift(partition: CircuitSteps) -> list[Finding]:
    audit = partition.audit
    history = current_history(audit)
    history.refuse_unknown_baseline()
    findings = [_own_figures(partition, method, history) for method in audit.methods]
    for finding in findings:
        history = _with_baseline_audited(partition, finding, history)
        _judge(partition, finding, history)
    for finding in findings:
        for path in (history.path_of(finding), partition.folder / finding.method / "drift.json"):
            write_bytes(path, finding.to_json())
    stamp_pages(partition, findings)
    history = refresh_table(audit)
    alert_failed_checks(history)
    # The history adds what depends on other checkpoints: duplicates, and the overlap with the one before.
    return history.of(partition) or findings


def _with_baseline_audited(partition: CircuitSteps, finding: Finding, history: History) -> History:
    """Runs come in any order, so a baseline that is still there may have to be audited first."""
    audit, tried = partition.audit, {partition.checkpoint.label}
    present = {
        checkpoint.label: CircuitSteps(audit, checkpoint, partition.task) for checkpoint in audit.checkpoints.values()
    }
    while True:
        baseline = history.baseline_for(finding)
        wanted = [history.named, baseline.origin.label if baseline and not is_comparable(baseline, finding) else None]
        due = [x for x in wanted if x in present and x not in tried and not history.has_current_findings(present[x])]
        if not due:
            return history
        tried.add(due[0])
        with suppress(InputError):  # Its own partition gives the reason.
            drift(present[due[0]])
        history = current_history(audit)


def _judge(partition: CircuitSteps, finding: Finding, history: History) -> None:
    baseline, limits = history.baseline_for(finding), partition.audit.settings.checks
    _refuse_without_baseline(finding, baseline, history)
    if baseline is not None:
        finding.baseline, finding.origin.baseline = baseline.checkpoint, baseline.origin.circuit
        _compare(partition, finding, baseline)
    if status := exempt_status(finding, baseline, history.named):
        finding.status = status
    elif baseline is not None:
        if needs_resampling(finding, limits):
            noise = _resampled(partition, baseline)
            finding.resampled_overlap, finding.resampled_weighted_overlap = noise["overlap"], noise["weighted_overlap"]
        judge(finding, baseline, limits)
        if limits.max_change is not None and not finding.failed and outcome("circuit", [finding]) == "not judged":
            raise _unmeasurable(baseline, "Its circuit was found in another way, so `max_change` cannot be checked")


def _refuse_without_baseline(finding: Finding, baseline: Finding | None, history: History) -> None:
    """Only the user may let another checkpoint take the place of a baseline that cannot be measured."""
    if history.named is not None and not history.under_the_named_label(finding):
        raise InputError(
            f"The baseline, {history.named}, cannot be measured on {finding.task}. "
            "Restore it, or name another as `baseline` under [checks]."
        )
    if baseline is not None and not is_comparable(baseline, finding):
        why = "It was tested on other tokens, or with another metric or ablation"
        raise _unmeasurable(baseline, why if baseline.is_absent else "It could not be audited again")
    before = history.predecessor(finding)
    if history.has_damaged_files and history.named is None and before and before.origin.baseline:
        circuits = {each.origin.circuit for each in (finding, *history.stored.values())}
        present = before.baseline != finding.checkpoint and before.baseline in history.audit.checkpoints
        if before.origin.baseline not in circuits and not present:
            raise InputError(
                f"What was found on the baseline, {before.baseline}, is damaged in {history.folder}. Restore it, or "
                "accept a new baseline: name one as `baseline` under [checks], or run `circuits forget`."
            )


def _unmeasurable(baseline: Finding, why: str) -> InputError:
    where = {"gone": ", and its weights are gone", "unknown": ", and its weights cannot be found"}
    forget = {"gone": ", or run `circuits forget`", "unknown": ", or run `circuits forget --unknown`"}
    return InputError(
        f"The baseline, {baseline.checkpoint}, can no longer be measured. {why}{where.get(baseline.state, '')}. "
        "Undo that change, or accept a new baseline: name one as `baseline` under [checks]"
        f"{forget.get(baseline.state, '')}."
    )


def _own_figures(partition: CircuitSteps, method: str, history: History) -> Finding:
    checkpoint, circuit, facts = partition.checkpoint, partition.circuit(method), partition.evaluation(method).facts
    edges = Circuit.load(circuit.entry.path)
    origin = Origin(
        label=checkpoint.label,
        contents=partition.weights.contents,
        shards=partition.weights.shards,
        settings=history.settings_key(partition.task, method),
        test=digest(partition.prompts("test").facts["test"], facts["ablation"]),
        model=digest(edges.graph.finest.to_dict()),
        graph=digest(edges.graph.to_dict()),
        ranking=partition.ranking(method).entry.key,
        circuit=circuit.entry.key,
        caches=[partition.cache(part).key for part in PARTS],
        fingerprint=history.fingerprint(checkpoint, partition.task, method),
        signature=checkpoint.signature,
        ablation=facts["ablation"],
        placement=partition.weights.placement,
        versions=versions(*FINDING_STEPS),
    )
    learned = facts["faithfulness"] is not None and facts["gap"] >= LEARNED_EFFECT * facts["spread"]
    finding = Finding(
        checkpoint=checkpoint.name,
        step=step_of(checkpoint.label),
        task=partition.task,
        method=method,
        learned=learned,
        roles=partition.study(method).facts["roles"] if partition.audit.settings.reports else None,
        edges=edges.edges,
        scores=[] if edges.scores is None else edges.scores.tolist(),
        first_audited=datetime.now(UTC),
        origin=origin,
        **{name: value for name, value in facts.items() if name in Finding.model_fields},
    )
    finding.first_audited = history.stored.get(finding.key, finding).first_audited
    finding.origin.took_over = has_taken_over(finding, history.predecessor(finding))
    # A ratio of two gaps near zero is noise. Naming a baseline vouches for its behaviour, however weak.
    if not learned and checkpoint.label != history.named:
        finding.faithfulness = None
    return finding


def _compare(partition: CircuitSteps, finding: Finding, baseline: Finding) -> None:
    for what, name in [("tokenizer", "test"), ("architecture", "model")]:
        if getattr(finding.origin, name) != getattr(baseline.origin, name):
            raise InputError(
                f"{finding.checkpoint} has another {what} than the baseline, {baseline.checkpoint}, so they cannot "
                "be compared. Give it an audit file of its own, or run `circuits forget` if the baseline is gone."
            )
    finding.behaviour = retained(finding, baseline)
    if finding.roles is not None and baseline.roles is not None:
        finding.role_changes = role_changes(baseline.roles, finding.roles)
    ranking, circuit = _stored(partition, baseline)
    if finding.learned or finding.behaviour >= partition.audit.settings.checks.min_behaviour:
        finding.baseline_faithfulness = partition.measure(circuit, finding.method).facts["faithfulness"]
    # A baseline that is gone may have been found by another method, with other options or by an earlier release.
    same_way = finding.origin.version("ranking") == baseline.origin.version("ranking")
    if same_way and finding.origin.settings == baseline.origin.settings:
        own = Ranking.load(partition.ranking(finding.method).entry.path)
        found = compare(Ranking.load(ranking.path), own, partition.audit.methods[finding.method].edges)
        finding.overlap, finding.weighted_overlap = found.overlap, found.weighted_overlap
        finding.rank_correlation = found.rank_correlation


def _stored(partition: CircuitSteps, baseline: Finding) -> tuple[Entry, Entry]:
    """The baseline's ranking and circuit, which outlive its weights."""
    store, origin = partition.audit.store, baseline.origin
    entries = store.entry("ranking", origin.ranking, ".parquet"), store.entry("circuit", origin.circuit)
    if all(entry.facts() for entry in entries):
        return entries
    if baseline.is_absent:
        raise _unmeasurable(baseline, "Its stored results are damaged")
    again = _steps_of(partition, baseline)
    return again.ranking(baseline.method).entry, again.circuit(baseline.method).entry


def _resampled(partition: CircuitSteps, baseline: Finding) -> Facts:
    """How far resampling moves the baseline's circuit or, if its weights are gone by now, this one's."""
    source = partition if baseline.is_absent else _steps_of(partition, baseline)
    return partition.resampled_entry(baseline.origin.circuit).facts() or source.resampled(baseline.method)


def _steps_of(partition: CircuitSteps, baseline: Finding) -> CircuitSteps:
    checkpoints = partition.audit.checkpoints
    return CircuitSteps(
        partition.audit, checkpoints[choose("checkpoint", baseline.checkpoint, checkpoints)], baseline.task
    )
