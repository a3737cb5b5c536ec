"""Every finding of an audit in order, which of them still hold, and which is whose baseline.

Findings outlive their checkpoints: trainers delete old folders and overwrite `latest/`, and a baseline that
slid along with them would hide a slow decline. Such findings stay, in the state "gone".
"""

from __future__ import annotations

import json
from collections import defaultdict
from datetime import datetime
from functools import cached_property
from itertools import pairwise
from pathlib import PurePath
from typing import TYPE_CHECKING, Any

from ..errors import InputError, NewerFormatError, choose
from ..evaluation.compare import jaccard
from ..files import read_all, write_text
from .checkpoints import Checkpoint, numerically
from .finding import Finding
from .store import code_version, digest
from .table import to_table, write_table
from .verdict import outgrows
from .webhook import is_unsent

if TYPE_CHECKING:
    import pyarrow as pa

    from .audit import Audit
    from .partition import Partition

EVERY_PACKAGE = ("audit", "engine", "evaluation", "graph", "methods", "models", "plugin", "tasks")


class History:
    def __init__(self, audit: Audit) -> None:
        self.audit, self.folder = audit, audit.store.folder / "findings"
        self.path = audit.output / "history.parquet"
        self._stored = {finding.key: finding for finding in self._read()}
        self.findings = sorted(self._relevant(), key=self._place)
        self._series: dict[tuple[str, str], list[Finding]] = defaultdict(list)
        for finding in self.findings:
            self._series[finding.task, finding.method].append(finding)
        for series in self._series.values():
            self._relate(series)
        self._present = {(x.checkpoint, x.task, x.method): x for x in self.findings if x.state != "gone"}

    def table(self) -> pa.Table:
        """One row for each checkpoint, task and method."""
        return to_table(self.findings)

    def of(self, partition: Partition) -> list[Finding]:
        """The findings on the files that a partition's checkpoint has now."""
        keys = [(partition.checkpoint.name, partition.task, method) for method in self.audit.methods]
        return [self._present[key] for key in keys if key in self._present]

    def is_current(self, partition: Partition) -> bool:
        """Whether auditing it again would find and do nothing new. This reads no weights and no results."""
        findings = self.of(partition)
        settled = [each.state == "current" and not is_unsent(self.audit, each) for each in findings]
        return len(findings) == len(self.audit.methods) and all(settled)

    def request_key(self, partition: Partition) -> str:
        """Changes when a run of this partition could end differently."""
        baselines = [self.baseline_for(finding) for finding in self.of(partition)]
        prints = [self.fingerprint(partition.checkpoint, partition.task, method) for method in self.audit.methods]
        return digest(prints, [each.origin.circuit for each in baselines if each])

    def settings_key(self, task: str, method: str) -> str:
        chosen = self.audit.methods[method]
        return digest(self.audit.task_keys[task], chosen.key, chosen.edges, self.audit.settings.dtype)

    def fingerprint(self, checkpoint: Checkpoint, task: str, method: str) -> str:
        settings, tokenizer = self.audit.settings, self.audit.tokenizer
        limits = settings.checks.model_dump(exclude={"webhook"})
        model = checkpoint.signature, tokenizer and tokenizer.signature, settings.device
        return digest(model, self.settings_key(task, method), limits, code_version(*EVERY_PACKAGE))

    def partition_of(self, finding: Finding) -> Partition:
        return self.audit.partition(finding.checkpoint, finding.task)

    @cached_property
    def named(self) -> str | None:
        """The label of the checkpoint, present or gone, that `baseline` under [checks] names."""
        text = self.audit.settings.checks.baseline
        names = {each.origin.label: each.checkpoint for each in self.findings}
        names |= {each.label: name for name, each in self.audit.checkpoints.items()}
        if text is None or text in names:
            return text
        found = [
            label
            for label, name in names.items()
            if text in (name, PurePath(label).name, label.rpartition("@")[2]) or PurePath(text) == PurePath(label)
        ]
        return found[0] if len(found) == 1 else choose("baseline", text, found or names)

    def named_baseline(self, task: str) -> Partition | None:
        found = [name for name, each in self.audit.checkpoints.items() if each.label == self.named]
        return self.audit.partition(found[0], task) if found else None

    def baseline_for(self, finding: Finding) -> Finding | None:
        """The named baseline or, if none is named, the last earlier checkpoint that outgrew those before it."""
        mine, baseline = finding.origin, None
        series = [each for each in self._series[finding.task, finding.method] if each.key != finding.key]
        usable = [
            each
            for each in series
            if each.origin.settings == mine.settings
            and (each.state != "gone" or (each.origin.prompts, each.origin.graph) == (mine.prompts, mine.graph))
        ]
        if self.named is not None:
            named = [each for each in [*usable, finding] if each.origin.label == self.named]
            return max(named, key=lambda each: (each.state != "gone", each.first_audited), default=None)
        place = self._place(finding)
        for each in usable:
            if outgrows(each, baseline) and self._place(each) < place:
                baseline = each
        return baseline

    def first_audited(self, finding: Finding) -> datetime:
        return self._stored.get(finding.key, finding).first_audited

    def add(self, finding: Finding) -> None:
        write_text(self.folder / f"{finding.key}.json", json.dumps(finding.to_dict()))

    def write(self) -> History:
        """Write the table afresh, and give the history that it holds. Of two writers, the later sees both's work."""
        history = self.audit.history()
        while True:
            write_table(history.table(), self.path)
            written, history = history, self.audit.history()
            if written.findings == history.findings:
                return history

    def _read(self) -> list[Finding]:
        findings = []
        for content in read_all(self.folder, ".json"):
            try:
                findings.append(Finding.from_dict(json.loads(content)))
            except NewerFormatError as error:
                raise InputError(f"Cannot read {self.folder}. {error}") from error
            except (ValueError, LookupError, TypeError):
                continue  # A damaged finding is made again from the stored results.
        return findings

    def _relevant(self) -> list[Finding]:
        """The findings on this audit's entries, tasks and methods, each with its state."""
        audit = self.audit
        by_label = {checkpoint.label: checkpoint for checkpoint in audit.checkpoints.values()}
        findings = [x for x in self._stored.values() if x.task in audit.task_keys and x.method in audit.methods]
        newest: dict[tuple[str, str, str], Finding] = {}
        for finding in sorted(findings, key=lambda each: each.first_audited):
            finding.state, checkpoint = "gone", by_label.get(finding.origin.label)
            if checkpoint is not None and checkpoint.signature == finding.origin.signature:
                finding.checkpoint, finding.origin.pattern = checkpoint.name, checkpoint.pattern
                fresh = finding.origin.fingerprint == self.fingerprint(checkpoint, finding.task, finding.method)
                key = checkpoint.name, finding.task, finding.method
                finding.state = "current" if fresh else "outdated"
                if key not in newest or newest[key].state != "current":
                    newest[key] = finding
        present = list(newest.values())
        # Files that were only renamed are not gone.
        held = {(each.origin.contents, each.task, each.method) for each in present}
        return present + [
            each
            for each in findings
            if each.state == "gone"
            and each.origin.pattern in audit.settings.checkpoints
            and (each.origin.contents, each.task, each.method) not in held
        ]

    def _place(self, finding: Finding) -> tuple[Any, ...]:
        entry = self.audit.settings.checkpoints.index(finding.origin.pattern)
        return entry, numerically(finding.origin.label), finding.first_audited, finding.task, finding.method

    def _relate(self, series: list[Finding]) -> None:
        """Fill in what depends on a finding's neighbours, so that a late checkpoint updates them."""
        for earlier, later in pairwise(series):
            if earlier.origin.graph == later.origin.graph:
                later.previous_overlap = jaccard(set(earlier.edges), set(later.edges))
        owners: dict[str, Finding] = {}
        for finding in series:
            if finding.state != "gone":
                baseline = self.baseline_for(finding)
                if finding.origin.baseline != (baseline and baseline.origin.circuit):
                    finding.state = "outdated"
                elif baseline is not None:
                    finding.baseline = baseline.checkpoint
            for part in (finding.weights, *finding.origin.shards):
                owner = owners.setdefault(part, finding)
                if owner.origin.label != finding.origin.label and "distinct_weights" not in finding.warned:
                    what = "the same weights as" if part == finding.weights else "a shard of its weights in common with"
                    finding.warned.append("distinct_weights")
                    finding.notes["distinct_weights"] = f"{finding.checkpoint} has {what} {owner.checkpoint}."
