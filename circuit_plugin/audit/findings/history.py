"""Every finding of an audit in order, and which of them still hold.

Findings outlive their checkpoints: trainers delete old folders and overwrite `latest/`, and a baseline that
slid along with them would hide a slow decline. Such findings stay, in the state "gone", or "unknown" where
nothing proves that.
"""

import json
from collections import defaultdict
from functools import cached_property
from itertools import pairwise
from pathlib import Path, PurePath
from typing import TYPE_CHECKING, Any

from ...errors import InputError, NewerFormatError, choose
from ...evaluation.compare import jaccard
from ...files import read_all
from ...versions import ABLATION_STEPS, versions
from ..sources.checkpoints import Checkpoint, covers, training_order
from ..sources.store import digest
from ..sources.weights import served_as
from .baselines import LEADING, is_comparable, named_baseline, running_baseline, unmeasured_baseline
from .finding import Finding
from .table import to_table, write_table
from .whereabouts import Whereabouts

if TYPE_CHECKING:
    import pyarrow as pa

    from ..sources.audit_file import AuditFile
    from ..sources.subject import Subject

FINDING_STEPS = ("prompts", "activations", "ranking", "circuit", "evaluation", "resampled", "drift", *ABLATION_STEPS)


class History[A: AuditFile]:
    def __init__(self, audit: A) -> None:
        self.audit, self.folder = audit, audit.store.folder / "findings"
        read = [self._parse(content) for content in read_all(self.folder, ".json")]
        self.has_damaged_files = any(finding is None for finding in read)
        self.stored = {finding.key: finding for finding in read if finding is not None}
        """As they were recorded. `known` and `findings` have copies, brought up to date."""
        self.whereabouts = Whereabouts(audit, self.stored.values())
        self._by_label = {checkpoint.label: checkpoint for checkpoint in audit.checkpoints.values()}
        # Taking a checkpoint out of the audit file ends its part in the audit, unless that was because it had vanished.
        relevant = [x for x in self.stored.values() if self._entry(x) >= 0 or self.whereabouts.has_vanished(x)]
        placed = sorted(map(self._with_state, relevant), key=self._place)
        # Other settings can leave several findings on the same files. The one that is current stands for them.
        by_state = sorted(placed, key=lambda each: each.state == "current")
        self._present = {(x.checkpoint, x.task, x.method): x for x in by_state if not x.is_absent}
        self.known = [x for x in placed if x.is_absent or self._present[x.checkpoint, x.task, x.method] is x]
        """In order, also those of tasks, methods and entries that the audit file no longer has."""
        listed = [each for each in self.known if self._entry(each) >= 0]
        self._absent = [each for each in listed if each.is_absent]
        self._unlisted = [each for each in self.known if self._entry(each) < 0]
        self.findings = [each for each in listed if each.task in audit.task_keys and each.method in audit.methods]
        self._series: dict[tuple[str, str], list[Finding]] = defaultdict(list)
        for finding in self.findings:
            self._series[finding.task, finding.method].append(finding)
        for series in self._series.values():
            self._check_baselines(series)
            _relate_neighbours(series)

    def table(self) -> pa.Table:
        """One row for each checkpoint, task and method."""
        return to_table(self.findings)

    def of(self, partition: Subject) -> list[Finding]:
        """The findings on the files that a partition's checkpoint has now."""
        keys = [(partition.checkpoint.name, partition.task, method) for method in self.audit.methods]
        return [self._present[key] for key in keys if key in self._present]

    def recorded(self, partition: Subject) -> list[Finding]:
        """Those of them that are current, without what depends on other checkpoints."""
        return [self.stored[finding.key] for finding in self.of(partition) if finding.state == "current"]

    def has_current_findings(self, partition: Subject) -> bool:
        states = [finding.state for finding in self.of(partition)]
        return states == ["current"] * len(self.audit.methods)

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
            self.audit.expected_placement,
            settings.remote and served_as(checkpoint),
        )
        steps = versions(*FINDING_STEPS, *("study", "report") * settings.reports)
        return digest(model, self.settings_key(task, method), limits, steps)

    @cached_property
    def named(self) -> str | None:
        """The label of the checkpoint, present or gone, that `baseline` under [checks] names, or else that text."""
        text = self.audit.settings.checks.baseline
        return found[0] if text is not None and len(found := self._labels_matching(text)) == 1 else text

    def refuse_unknown_baseline(self) -> None:
        if self.named is not None and self.named not in self._names:
            choose("baseline", self.named, self._labels_matching(self.named) or self._names)

    def under_the_named_label(self, finding: Finding) -> list[Finding]:
        """What was found, for this finding's task, on each of the contents that the named baseline has had."""
        named = [each for each in self._candidates(finding) if each.origin.label == self.named]
        return [each for each in named if each.is_absent or is_comparable(each, finding)]

    def baseline_for(self, finding: Finding) -> Finding | None:
        """The named baseline or, with none or one that lacks the behaviour, the best of the earlier checkpoints.

        It may be one that `finding` cannot be compared with.
        """
        if self.named is not None:
            named = self.under_the_named_label(finding)
            if (baseline := named_baseline(named)) or not named:
                return baseline
        earlier = self._earlier(finding)
        comparable = [each for each in earlier if is_comparable(each, finding)]
        return unmeasured_baseline(earlier, finding) or running_baseline(comparable)

    def predecessor(self, finding: Finding) -> Finding | None:
        """What was last found on the same checkpoint: for this task or, if that is new, for one that it replaces."""
        related = [x for x in self.known if _is_same_checkpoint(x, finding) and self._is_same_task(x, finding)]
        return max(related, key=lambda x: (x.task == finding.task, x.method == finding.method), default=None)

    def out_of_reach(self) -> list[Finding]:
        """Findings on checkpoints that may still exist, and whose absence no partition would report."""
        return [x for x in self.findings if x.state == "unknown" and self.whereabouts.is_hidden(x.origin.label)]

    def path_of(self, finding: Finding) -> Path:
        return self.folder / f"{finding.key}.json"

    @cached_property
    def _names(self) -> dict[str, str]:
        """Each checkpoint's name, by its label."""
        names = {each.origin.label: each.checkpoint for each in self._absent}
        return names | {label: checkpoint.name for label, checkpoint in self._by_label.items()}

    def _labels_matching(self, text: str) -> list[str]:
        if text in self._names:
            return [text]
        return [
            label
            for label, name in self._names.items()
            if text in (name, PurePath(label).name, label.rpartition("@")[2]) or PurePath(text) == PurePath(label)
        ]

    @cached_property
    def baselines_key(self) -> str:
        leading = [each for each in self.known if each.status in LEADING]
        return digest([(each.key, each.origin.fingerprint) for each in leading], self.has_damaged_files)

    def _parse(self, content: bytes) -> Finding | None:
        """None if it is damaged. While its checkpoint exists, it is then made again from the stored results."""
        try:
            return Finding.from_dict(json.loads(content))
        except NewerFormatError as error:
            raise InputError(f"Cannot read {self.folder}. {error}") from error
        except ValueError, LookupError, TypeError:
            return None

    def _with_state(self, stored: Finding) -> Finding:
        checkpoint = self._by_label.get(stored.origin.label)
        if checkpoint is not None and checkpoint.signature == stored.origin.signature:
            asked = stored.method in self.audit.methods and stored.task in self.audit.task_keys
            wanted = asked and self.fingerprint(checkpoint, stored.task, stored.method)
            state = "current" if stored.origin.fingerprint == wanted else "outdated"
            changes = {"state": state, "checkpoint": checkpoint.name}
        else:
            changes = {"state": "gone" if self.whereabouts.is_gone(stored) else "unknown"}
        return stored.model_copy(update={**changes, "warned": [*stored.warned], "notes": {**stored.notes}})

    def _entry(self, finding: Finding) -> int:
        """The number of the audit file's first entry that names its checkpoint, or -1."""
        label, patterns = finding.origin.label, self.audit.settings.checkpoints
        if label in self._by_label:
            return patterns.index(self._by_label[label].pattern)
        return next((number for number, pattern in enumerate(patterns) if covers(pattern, label)), -1)

    def _place(self, finding: Finding) -> tuple[Any, ...]:
        return self._entry(finding), training_order(finding.origin.label), finding.first_audited, finding.key

    def _is_same_task(self, other: Finding, finding: Finding) -> bool:
        """A task that has left the audit file may be this one under its earlier name."""
        return other.task == finding.task or other.task not in self.audit.task_keys

    def _earlier(self, finding: Finding) -> list[Finding]:
        """What came before a checkpoint that is present, its folder's earlier contents included."""
        place = self._place(finding)[:2]
        found = [each for each in self._candidates(finding) if self._place(each)[:2] <= place]
        # Weights that were rolled back stand twice: where they first were, and now.
        return found[:-1] if found[-1] is finding else found

    def _candidates(self, finding: Finding) -> list[Finding]:
        """Its series in order, with itself, and with what is known of absent checkpoints only under other names."""
        series = [each for each in self._series[finding.task, finding.method] if not _is_same_checkpoint(each, finding)]
        series.append(finding)
        covered = {(each.origin.label, each.origin.contents) for each in series}
        absent = [x for x in (*self._absent, *self._left_behind(series)) if self._is_same_task(x, finding)]
        absent.sort(key=lambda x: (is_comparable(x, finding), x.task == finding.task, x.method == finding.method))
        others = {(each.origin.label, each.origin.contents): each for each in absent}
        return sorted([*series, *(x for key, x in others.items() if key not in covered)], key=self._place)

    def _left_behind(self, series: list[Finding]) -> list[Finding]:
        """The baselines of these weights that no entry covers any more, as after the run's folder was renamed."""
        if not self._unlisted:
            return []
        contents = {each.origin.contents for each in series}
        circuits = {each.origin.baseline for each in self.stored.values() if each.origin.contents in contents}
        return [x for x in self._unlisted if x.origin.circuit in circuits and x.origin.contents not in contents]

    def _check_baselines(self, series: list[Finding]) -> None:
        for finding in series:
            if finding.state == "current":
                baseline = self.baseline_for(finding)
                lacks_named = baseline is None and self.named is not None and not self.under_the_named_label(finding)
                if lacks_named or finding.origin.baseline != (baseline and baseline.origin.circuit):
                    finding.state = "outdated"


def current_history[A: AuditFile](audit: A) -> History[A]:
    """All that has been found so far, against the checkpoints' folders as they stand now."""
    return History(audit.afresh())


def refresh_table[A: AuditFile](audit: A) -> History[A]:
    """Write history.parquet, and give the history that it holds. Of two writers, the later sees both's work."""
    history = current_history(audit)
    while True:
        write_table(history.table(), audit.output / "history.parquet")
        written, history = history, current_history(audit)
        if written.findings == history.findings:
            return history


def _is_same_checkpoint(other: Finding, finding: Finding) -> bool:
    """`finding` is on a checkpoint that is present. Under other settings, the same files have other `contents`."""
    is_same = not other.is_absent or other.origin.contents == finding.origin.contents
    return is_same and other.origin.label == finding.origin.label


def _relate_neighbours(series: list[Finding]) -> None:
    """Fill in what depends on the other checkpoints, so that a late one updates it."""
    for earlier, later in pairwise(series):
        if earlier.origin.graph == later.origin.graph:
            later.previous_overlap = jaccard(set(earlier.edges), set(later.edges))
    owners: dict[str, Finding] = {}
    for finding in (each for each in series if not each.is_absent):
        for part in (finding.weights, *finding.origin.shards):
            owner = owners.setdefault(part, finding)
            if owner is not finding and "distinct_weights" not in finding.warned:
                what = "the same weights as" if part == finding.weights else "a shard of its weights in common with"
                finding.warned.append("distinct_weights")
                finding.notes["distinct_weights"] = f"{finding.checkpoint} has {what} {owner.checkpoint}."
