"""Every finding of an audit in order, and which of them still hold.

Findings outlive their checkpoints: trainers delete old folders and overwrite `latest/`, and a baseline that
slid along with them would hide a slow decline. Such findings stay, in the state "gone".
"""

import json
from collections import defaultdict
from functools import cached_property
from itertools import pairwise
from pathlib import Path, PurePath
from typing import TYPE_CHECKING, Any

from ..errors import InputError, NewerFormatError, choose
from ..evaluation.compare import jaccard
from ..files import code_version, read_all
from .baselines import is_comparable, named_baseline, running_baseline
from .checkpoints import Checkpoint, covers, training_order
from .finding import Finding
from .store import digest
from .table import to_table, write_table
from .webhook import is_unsent
from .weights import served_as

if TYPE_CHECKING:
    import pyarrow as pa

    from .audit import Audit
    from .partition import Partition

EVERY_PACKAGE = ("audit", "engine", "evaluation", "graph", "methods", "models", "plugin", "report", "tasks")


class History:
    def __init__(self, audit: Audit) -> None:
        self.audit, self.folder = audit, audit.store.folder / "findings"
        self.stored = {finding.key: finding for finding in self._read()}
        """As they were recorded. `findings` has copies, brought up to date."""
        self._by_label = {checkpoint.label: checkpoint for checkpoint in audit.checkpoints.values()}
        known = [
            each for each in self.stored.values() if each.task in audit.task_keys and self._entry(each) is not None
        ]
        placed = sorted(map(self._with_state, known), key=self._place)
        # Other settings can leave several findings on the same files. The one that is current stands for them.
        by_state = sorted(placed, key=lambda each: each.state == "current")
        self._present = {(x.checkpoint, x.task, x.method): x for x in by_state if x.state != "gone"}
        kept = [x for x in placed if x.state == "gone" or self._present[x.checkpoint, x.task, x.method] is x]
        self._gone = [each for each in kept if each.state == "gone"]
        self.findings = [each for each in kept if each.method in audit.methods]
        self._series: dict[tuple[str, str], list[Finding]] = defaultdict(list)
        for finding in self.findings:
            self._series[finding.task, finding.method].append(finding)
        for series in self._series.values():
            self._check_baselines(series)
            _relate_neighbours(series)

    def table(self) -> pa.Table:
        """One row for each checkpoint, task and method."""
        return to_table(self.findings)

    def of(self, partition: Partition) -> list[Finding]:
        """The findings on the files that a partition's checkpoint has now."""
        keys = [(partition.checkpoint.name, partition.task, method) for method in self.audit.methods]
        return [self._present[key] for key in keys if key in self._present]

    def has_current_findings(self, partition: Partition) -> bool:
        states = [finding.state for finding in self.of(partition)]
        return states == ["current"] * len(self.audit.methods)

    def is_current(self, partition: Partition) -> bool:
        """Whether auditing it again would find and do nothing new. This reads no weights."""
        unsent = any(is_unsent(self.audit, finding) for finding in self.of(partition))
        return self.has_current_findings(partition) and not unsent and all(partition.features.outcomes().values())

    def request_key(self, partition: Partition) -> str:
        """Changes when a run of this partition could end differently."""
        baselines = [self.baseline_for(finding) for finding in self.of(partition)]
        prints = [self.fingerprint(partition.checkpoint, partition.task, method) for method in self.audit.methods]
        return digest(prints, [each.origin.circuit for each in baselines if each], partition.features.request_keys())

    def settings_key(self, task: str, method: str) -> str:
        chosen = self.audit.methods[method]
        return digest(self.audit.task_keys[task], chosen.key, chosen.edges, self.audit.settings.dtype)

    def fingerprint(self, checkpoint: Checkpoint, task: str, method: str) -> str:
        settings, tokenizer = self.audit.settings, self.audit.tokenizer
        limits = settings.checks.model_dump(exclude={"webhook"})
        model = (
            checkpoint.signature,
            tokenizer and tokenizer.signature,
            settings.device,
            settings.remote and served_as(checkpoint),
        )
        return digest(model, self.settings_key(task, method), limits, settings.reports, code_version(*EVERY_PACKAGE))

    @cached_property
    def named(self) -> str | None:
        """The label of the checkpoint, present or gone, that `baseline` under [checks] names."""
        text = self.audit.settings.checks.baseline
        names = {each.origin.label: each.checkpoint for each in self._gone}
        names |= {label: checkpoint.name for label, checkpoint in self._by_label.items()}
        if text is None or text in names:
            return text
        found = [
            label
            for label, name in names.items()
            if text in (name, PurePath(label).name, label.rpartition("@")[2]) or PurePath(text) == PurePath(label)
        ]
        return found[0] if len(found) == 1 else choose("baseline", text, found or names)

    def _earlier(self, finding: Finding) -> list[Finding]:
        """What came before a checkpoint that is present, its folder's earlier contents included."""
        place = self._place(finding)[:2]
        found = [each for each in self._candidates(finding) if self._place(each)[:2] <= place]
        # Weights that were rolled back stand twice: where they first were, and now.
        return found[:-1] if found[-1] is finding else found

    def baseline_for(self, finding: Finding) -> Finding | None:
        """The named baseline or, with none or one that lacks the behaviour, the best of the earlier checkpoints."""
        if self.named is not None:
            versions = [
                x for x in self._candidates(finding) if x.origin.label == self.named and is_comparable(x, finding)
            ]
            if (baseline := named_baseline(versions)) or (not versions and self.named in self._by_label):
                return baseline
        earlier = self._earlier(finding)
        baseline = running_baseline([each for each in earlier if is_comparable(each, finding)])
        # One that is gone, and was tested on other pairs, still shows that there was a behaviour to lose.
        witnesses = [each for each in earlier if each.state == "gone" and not finding.learned]
        return baseline or running_baseline(witnesses)

    def path_of(self, finding: Finding) -> Path:
        return self.folder / f"{finding.key}.json"

    def forget(self) -> list[Finding]:
        """Delete the findings on checkpoints that are gone, and give them."""
        for finding in self._gone:
            self.path_of(finding).unlink(missing_ok=True)
        return self._gone

    def _read(self) -> list[Finding]:
        findings = []
        for content in read_all(self.folder, ".json"):
            try:
                findings.append(Finding.from_dict(json.loads(content)))
            except NewerFormatError as error:
                raise InputError(f"Cannot read {self.folder}. {error}") from error
            except ValueError, LookupError, TypeError:
                continue  # A damaged finding is made again from the stored results.
        return findings

    def _with_state(self, stored: Finding) -> Finding:
        checkpoint, changes = self._by_label.get(stored.origin.label), {"state": "gone"}
        if checkpoint is not None and checkpoint.signature == stored.origin.signature:
            wanted = stored.method in self.audit.methods and self.fingerprint(checkpoint, stored.task, stored.method)
            state = "current" if stored.origin.fingerprint == wanted else "outdated"
            changes = {"state": state, "checkpoint": checkpoint.name}
        return stored.model_copy(update={**changes, "warned": [*stored.warned], "notes": {**stored.notes}})

    def _entry(self, finding: Finding) -> int | None:
        """The number of the audit file's first entry that names its checkpoint."""
        label, patterns = finding.origin.label, self.audit.settings.checkpoints
        if label in self._by_label:
            return patterns.index(self._by_label[label].pattern)
        return next((number for number, pattern in enumerate(patterns) if covers(pattern, label)), None)

    def _place(self, finding: Finding) -> tuple[Any, ...]:
        return self._entry(finding), training_order(finding.origin.label), finding.first_audited, finding.key

    def _candidates(self, finding: Finding) -> list[Finding]:
        """Its series in order, with itself, and with what only other methods found on checkpoints that are gone."""
        series = [each for each in self._series[finding.task, finding.method] if each.key != finding.key]
        covered = {(each.origin.label, each.origin.contents) for each in (*series, finding)}
        others = {(x.origin.label, x.origin.contents): x for x in self._gone if x.task == finding.task}
        return sorted([*series, finding, *(x for key, x in others.items() if key not in covered)], key=self._place)

    def _check_baselines(self, series: list[Finding]) -> None:
        for finding in series:
            if finding.state == "current":
                baseline = self.baseline_for(finding)
                if finding.origin.baseline != (baseline and baseline.origin.circuit):
                    finding.state = "outdated"


def refresh_table(audit: Audit) -> History:
    """Write history.parquet, and give the history that it holds. Of two writers, the later sees both's work."""
    history = audit.history()
    while True:
        write_table(history.table(), audit.output / "history.parquet")
        written, history = history, audit.history()
        if written.findings == history.findings:
            return history


def _relate_neighbours(series: list[Finding]) -> None:
    """Fill in what depends on the other checkpoints, so that a late one updates it."""
    for earlier, later in pairwise(series):
        if earlier.origin.graph == later.origin.graph:
            later.previous_overlap = jaccard(set(earlier.edges), set(later.edges))
    owners: dict[str, Finding] = {}
    for finding in (each for each in series if each.state != "gone"):
        for part in (finding.weights, *finding.origin.shards):
            owner = owners.setdefault(part, finding)
            if owner is not finding and "distinct_weights" not in finding.warned:
                what = "the same weights as" if part == finding.weights else "a shard of its weights in common with"
                finding.warned.append("distinct_weights")
                finding.notes["distinct_weights"] = f"{finding.checkpoint} has {what} {owner.checkpoint}."
