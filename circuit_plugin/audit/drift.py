"""The last step: compare a partition with its baseline, record the finding, and raise any alert."""

from __future__ import annotations

import json
from contextlib import suppress
from datetime import UTC, datetime
from typing import TYPE_CHECKING

from ..errors import InputError
from ..evaluation.compare import compare
from ..files import write_text
from ..graph import Circuit, Ranking
from .checkpoints import step_of
from .finding import Finding, Origin
from .prompts import PARTS
from .store import digest
from .verdict import LEARNED_EFFECT, exempt_status, judge, needs_resampling, retained
from .webhook import alert

if TYPE_CHECKING:
    from .history import History
    from .partition import Partition
    from .store import Entry, Facts


def drift(partition: Partition) -> list[Finding]:
    audit, limits = partition.audit, partition.audit.settings.checks
    history = audit.history()
    findings = [_own_figures(partition, method, history) for method in audit.methods]
    named = history.named_baseline(partition.task)
    if named and named.checkpoint.name != partition.checkpoint.name and not history.is_current(named):
        # That fails the baseline's own partition. This one goes on without it.
        with suppress(InputError):
            named.drift()
        history = audit.history()
    for finding in findings:
        baseline = history.baseline_for(finding)
        if baseline is not None:
            finding.baseline, finding.origin.baseline = baseline.checkpoint, baseline.origin.circuit
            if baseline.faithfulness is not None:
                _compare(partition, finding, baseline, history)
        if status := exempt_status(finding, baseline, limits):
            finding.status = status
        elif baseline is not None:
            if needs_resampling(finding, limits):
                noise = _resampled(partition, baseline, history)
                finding.resampled_overlap = noise["overlap"]
                finding.resampled_weighted_overlap = noise["weighted_overlap"]
            judge(finding, baseline, limits)
    for finding in findings:
        history.add(finding)
    # Read back, for what only the whole history shows: duplicates, and the overlap with the checkpoint before.
    whole = {finding.key: finding for finding in history.write().findings}
    findings = [whole.get(finding.key, finding) for finding in findings]
    for finding in findings:
        write_text(partition.folder / finding.method / "drift.json", json.dumps(finding.to_dict(), indent=1))
        alert(audit, finding)
    return findings


def _own_figures(partition: Partition, method: str, history: History) -> Finding:
    checkpoint, circuit, facts = partition.checkpoint, partition.circuit(method), partition.evaluation(method).facts
    edges = Circuit.load(circuit.entry.path)
    origin = Origin(
        label=checkpoint.label,
        pattern=checkpoint.pattern,
        contents=digest(partition.weights.key, partition.weights.reading_key),
        shards=partition.weights.shards,
        settings=history.settings_key(partition.task, method),
        prompts=digest([partition.prompts(part).facts["content"] for part in PARTS]),
        graph=circuit.facts["graph"],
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
        **{name: value for name, value in facts.items() if name != "spread"},
    )
    finding.first_audited = history.first_audited(finding)
    # A ratio of two gaps near zero is noise. Naming a baseline vouches for its behaviour, however weak.
    if not learned and checkpoint.label != history.named:
        finding.faithfulness = None
    return finding


def _compare(partition: Partition, finding: Finding, baseline: Finding, history: History) -> None:
    for what, name in [("tokenizer", "prompts"), ("architecture", "graph")]:
        if getattr(finding.origin, name) != getattr(baseline.origin, name):
            raise InputError(
                f"{finding.checkpoint} has another {what} than the baseline, {baseline.checkpoint}, so they cannot "
                "be compared. Give it an audit file of its own."
            )
    ranking, circuit = _stored(partition, baseline, history)
    finding.behaviour = retained(finding, baseline)
    own = Ranking.load(partition.ranking(finding.method).entry.path)
    found = compare(Ranking.load(ranking.path), own, partition.audit.methods[finding.method].edges)
    finding.overlap, finding.weighted_overlap = found.overlap, found.weighted_overlap
    finding.rank_correlation = found.rank_correlation
    if finding.learned or finding.behaviour >= partition.audit.settings.checks.min_behaviour:
        finding.baseline_faithfulness = partition.measure(circuit, finding.method).facts["faithfulness"]


def _stored(partition: Partition, baseline: Finding, history: History) -> tuple[Entry, Entry]:
    """The baseline's ranking and circuit, which outlive its weights."""
    store = partition.audit.store
    entries = (
        store.entry("ranking", baseline.origin.ranking, ".parquet"),
        store.entry("circuit", baseline.origin.circuit),
    )
    if all(entry.facts() for entry in entries):
        return entries
    if baseline.state == "gone":
        raise InputError(
            f"The results of the baseline, {baseline.checkpoint}, are damaged, and its weights are gone. "
            "Name another `baseline` under [checks]."
        )
    again = history.partition_of(baseline)
    return again.ranking(baseline.method).entry, again.circuit(baseline.method).entry


def _resampled(partition: Partition, baseline: Finding, history: History) -> Facts:
    """How far resampling moves the baseline's circuit or, if its weights are gone by now, this one's."""
    known = partition.resampled_entry(baseline.origin.circuit).facts()
    return known or (partition if baseline.state == "gone" else history.partition_of(baseline)).resampled(
        baseline.method
    )
