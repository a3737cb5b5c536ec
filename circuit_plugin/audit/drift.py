"""The last step: compare a partition with its baseline, record the finding, and raise any alert."""

from contextlib import suppress
from dataclasses import asdict
from datetime import UTC, datetime
from typing import TYPE_CHECKING

from ..errors import InputError
from ..evaluation.compare import compare
from ..files import write_bytes
from ..graph import Circuit, Ranking
from .baselines import is_comparable
from .checkpoints import step_of
from .finding import Finding, Origin
from .history import refresh_table
from .prompts import PARTS
from .store import digest
from .verdict import LEARNED_EFFECT, exempt_status, judge, judge_by_witness, needs_resampling, retained
from .webhook import alert_failed_checks

if TYPE_CHECKING:
    from .history import History
    from .partition import Partition
    from .store import Entry, Facts


def drift(partition: Partition) -> list[Finding]:
    audit = partition.audit
    history = audit.history()
    findings = [_own_figures(partition, method, history) for method in audit.methods]
    named = [audit.partition(x.name, partition.task) for x in audit.checkpoints.values() if x.label == history.named]
    if named and partition.checkpoint.label != history.named and not history.has_current_findings(named[0]):
        # That fails the baseline's own partition. This one goes on without it.
        with suppress(InputError):
            named[0].drift()
        history = audit.history()
    for finding in findings:
        _judge(partition, finding, history)
    for finding in findings:
        for path in (history.path_of(finding), partition.folder / finding.method / "drift.json"):
            write_bytes(path, finding.to_json())
    history = refresh_table(audit)
    alert_failed_checks(history)
    # The history adds what depends on other checkpoints: duplicates, and the overlap with the one before.
    return history.of(partition) or findings


def _judge(partition: Partition, finding: Finding, history: History) -> None:
    baseline, limits = history.baseline_for(finding), partition.audit.settings.checks
    if baseline is not None:
        finding.baseline, finding.origin.baseline = baseline.checkpoint, baseline.origin.circuit
        if not is_comparable(baseline, finding):
            return judge_by_witness(finding, baseline)
        _compare(partition, finding, baseline)
    if status := exempt_status(finding, baseline, history.named):
        finding.status = status
    elif baseline is not None:
        if needs_resampling(finding, limits):
            noise = _resampled(partition, baseline)
            finding.resampled_overlap, finding.resampled_weighted_overlap = noise["overlap"], noise["weighted_overlap"]
        judge(finding, baseline, limits)
    return None


def _own_figures(partition: Partition, method: str, history: History) -> Finding:
    checkpoint, circuit, facts = partition.checkpoint, partition.circuit(method), partition.evaluation(method).facts
    edges = Circuit.load(circuit.entry.path)
    origin = Origin(
        label=checkpoint.label,
        contents=digest(partition.weights.key, partition.weights.reading_key),
        shards=partition.weights.shards,
        settings=history.settings_key(partition.task, method),
        test=digest(partition.prompts("test").facts["test"], facts["ablation"]),
        model=digest(asdict(edges.graph.finest)),
        graph=digest(asdict(edges.graph)),
        ranking=partition.ranking(method).entry.key,
        circuit=circuit.entry.key,
        caches=[partition.cache(part).key for part in PARTS],
        fingerprint=history.fingerprint(checkpoint, partition.task, method),
        signature=checkpoint.signature,
    )
    learned = facts["faithfulness"] is not None and facts["gap"] >= LEARNED_EFFECT * facts["spread"]
    finding = Finding(
        checkpoint=checkpoint.name,
        step=step_of(checkpoint.label),
        task=partition.task,
        method=method,
        learned=learned,
        edges=edges.edges,
        scores=[] if edges.scores is None else edges.scores.tolist(),
        first_audited=datetime.now(UTC),
        origin=origin,
        **{name: value for name, value in facts.items() if name in Finding.model_fields},
    )
    finding.first_audited = history.stored.get(finding.key, finding).first_audited
    # A ratio of two gaps near zero is noise. Naming a baseline vouches for its behaviour, however weak.
    if not learned and checkpoint.label != history.named:
        finding.faithfulness = None
    return finding


def _compare(partition: Partition, finding: Finding, baseline: Finding) -> None:
    for what, name in [("tokenizer", "test"), ("architecture", "model")]:
        if getattr(finding.origin, name) != getattr(baseline.origin, name):
            raise InputError(
                f"{finding.checkpoint} has another {what} than the baseline, {baseline.checkpoint}, so they cannot "
                "be compared. Give it an audit file of its own, or run `circuits forget` if the baseline is gone."
            )
    finding.behaviour = retained(finding, baseline)
    ranking, circuit = _stored(partition, baseline)
    if finding.learned or finding.behaviour >= partition.audit.settings.checks.min_behaviour:
        finding.baseline_faithfulness = partition.measure(circuit, finding.method).facts["faithfulness"]
    # A baseline that is gone may have been found by another method, or with other options.
    if finding.origin.settings == baseline.origin.settings:
        own = Ranking.load(partition.ranking(finding.method).entry.path)
        found = compare(Ranking.load(ranking.path), own, partition.audit.methods[finding.method].edges)
        finding.overlap, finding.weighted_overlap = found.overlap, found.weighted_overlap
        finding.rank_correlation = found.rank_correlation


def _stored(partition: Partition, baseline: Finding) -> tuple[Entry, Entry]:
    """The baseline's ranking and circuit, which outlive its weights."""
    store, origin = partition.audit.store, baseline.origin
    entries = store.entry("ranking", origin.ranking, ".parquet"), store.entry("circuit", origin.circuit)
    if all(entry.facts() for entry in entries):
        return entries
    if baseline.state == "gone":
        raise InputError(
            f"The results of the baseline, {baseline.checkpoint}, are damaged, and its weights are gone. "
            "Run `circuits forget` to choose another."
        )
    again = partition.audit.partition(baseline.checkpoint, baseline.task)
    return again.ranking(baseline.method).entry, again.circuit(baseline.method).entry


def _resampled(partition: Partition, baseline: Finding) -> Facts:
    """How far resampling moves the baseline's circuit or, if its weights are gone by now, this one's."""
    source = partition if baseline.state == "gone" else partition.audit.partition(baseline.checkpoint, baseline.task)
    return partition.resampled_entry(baseline.origin.circuit).facts() or source.resampled(baseline.method)
