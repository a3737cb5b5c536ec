"""An audit's steps on features: SAEs → a task's feature circuit, SHIFT, and behaviours in raw text.

Only the feature circuit depends on the task. The other results are stored once for each checkpoint.
"""

import json
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ...errors import InputError
from ...files import has_content, write_bytes
from ...versions import ABLATION_STEPS, versions
from ..findings.banner import named_after, stamp_pages
from ..findings.history import current_history
from ..sources import folders
from ..sources.store import Entry, Facts, digest
from ..sources.weights import served_as

if TYPE_CHECKING:
    from ...features.debiasing.shift import Shift
    from ...features.model import FeatureModel
    from .circuits import CircuitSteps

STORED_STEPS = {
    "feature_circuit": ("prompts", "feature-circuit", *ABLATION_STEPS),
    "shift": ("shift-review", "shift"),
    "behaviours": ("behaviours",),
}
"""For each table of the audit file, the steps whose versions decide its results."""
FILE_KEYS = ("texts", "annotations", "train", "test", "balanced", "probe")
TRAINING_KEYS = ("texts", "layers", "kinds", "features", "k", "steps", "sampled_tokens")
type Outcome = tuple[str, Facts, bool]
"""A result's key, its facts, and whether it was reused."""


def steps_of(settings: Any) -> list[str]:
    """The steps that an audit file asks for, besides `saes`. Each is a table in it, and a method of `FeatureSteps`."""
    return [name for name in ("feature_circuit", "shift", "behaviours") if getattr(settings, name) is not None]


class FeatureSteps:
    def __init__(self, partition: CircuitSteps) -> None:
        self.partition, self.audit, self.settings = partition, partition.audit, partition.audit.settings
        self.folder = self.audit.output / partition.checkpoint.name

    def saes(self) -> Outcome:
        """Trained for this checkpoint, unless `source` names some."""
        options, store = self.settings.saes, self.audit.store
        if options.source is not None:
            folder = self.audit.file(options.source)
            files = folders.tree_digest(folder) if folder.is_dir() else None
            return digest(files or options.source, options.layers, options.ids), {}, True
        # Neither a version nor the machine: new SAEs would void the reviews of these.
        key = digest(self.partition.weights.contents, self._inputs(options, TRAINING_KEYS), self.settings.seed)
        folder = store.folder / "saes" / key

        def make(_: Path) -> Facts:
            from ...features.bases.training import train_saes

            given = options.model_dump(include=set(TRAINING_KEYS) - {"texts"})
            for left in list(folder.glob("*/*.safetensors")) if folder.exists() else ():  # by a run that was killed
                left.unlink()
            train_saes(self._model(), folder, self._path(options.texts), **given, seed=self.settings.seed)
            self.partition.checkpoint.refuse_if_changed()
            return {"folder": str(folder), "files": folders.tree_digest(folder)}

        entry = store.note("saes", key)
        if (facts := entry.facts()) and facts["files"] != folders.tree_digest(folder):
            entry.discard()
        facts, reused = entry.ensure(make)
        return facts["files"], {"folder": str(folder)}, reused

    def feature_circuit(self) -> Outcome:
        from ...features.circuits.circuit import FeatureCircuit
        from ...report.pages import write_feature_report

        partition, options = self.partition, self.settings.feature_circuit
        assert options is not None
        stamp = self._stamp("feature_circuit")
        pairs = [partition.prompts(part).facts["content"] for part in ("train", "test")]

        def make(path: Path) -> Facts:
            from ...features.jobs import circuit_job

            train, test = partition.pairs("train")[: options.pairs], partition.pairs("test")
            given = options.model_dump(exclude={"pairs"})
            given |= {x: self._path(getattr(options, x)) for x in FILE_KEYS[:2]}
            circuit, evaluation = circuit_job(self._attached(train), train, test, **given)
            circuit.save(path)
            return evaluation

        entry, facts, reused = self._make(
            "feature-circuit", ".json", make, pairs, self._inputs(options), versions(*ABLATION_STEPS)
        )
        circuit = FeatureCircuit.load(entry.path)
        circuit = replace(circuit, provenance=named_after(partition.checkpoint, circuit.provenance))
        write_feature_report(circuit, named_after(partition.checkpoint, facts), partition.folder / "features")
        stamp_pages(partition, current_history(self.audit).recorded(partition))
        return self._done(
            "feature_circuit", stamp, (entry.key, facts, reused), partition.folder / "features/circuit.json"
        )

    def shift_review(self) -> Outcome:
        """The probe and its features' evidence. The file for decisions is made from them if it is not there."""
        from ...report.pages import write_review_page

        options = self.settings.shift
        assert options is not None

        def make(path: Path) -> Facts:
            job = self._shift()
            path.unlink(missing_ok=True)
            job.write_review(path, options.count, self._path(options.annotations))
            return {"probe": job.probe.to_dict(), "effects": job.ranking.effects, "saes": job.digests}

        inputs = self._inputs(options, ("train", "columns", "probe", "site", "pooling", "count", "annotations"))
        entry, facts, reused = self._make("shift-review", ".csv", make, inputs)
        # A file with decisions is the user's. One that several checkpoints share is left alone too.
        stale = not reused and self.settings.saes.source is None and not _has_decisions(self.review_path)
        if stale or not self.review_path.exists():
            write_bytes(self.review_path, entry.path.read_bytes())
        write_review_page(self.review_path)
        return entry.key, facts, reused

    def shift(self) -> Outcome:
        """Waits, with no result, until the review has a decision."""
        from ...features.debiasing.review import read_review

        options = self.settings.shift
        assert options is not None
        key, ranked, _ = self.shift_review()
        stamp = self._stamp("shift")
        decisions = {} if options.automatic else read_review(self.review_path, ranked["saes"])
        if not (decisions or options.automatic):
            (self.folder / "shift" / "probe.safetensors").unlink(missing_ok=True)
            (self.folder / "shift" / "report.json").unlink(missing_ok=True)
            return self._done("shift", stamp, (key, {"waiting": str(self.review_path)}, True))
        removed = sorted(name for name, word in decisions.items() if word == "remove")

        def make(path: Path) -> Facts:
            from ...features.debiasing.shift import Selection

            job, (test, balanced) = self._shift(ranked), (self._labelled(name) for name in ("test", "balanced"))
            chosen = Selection(tuple(removed), "by review", frozenset(decisions))
            chosen = job.choose_by_spurious_labels(balanced, options.automatic) if options.automatic else chosen
            debiased = job.apply(chosen, test, retrain=options.retrain, balanced=balanced)
            debiased.save(path)
            return {"removed": list(debiased.removed), **debiased.report}

        entry, facts, reused = self._make("shift", ".safetensors", make, key, decisions, self._inputs(options))
        _publish(self.folder / "shift" / "probe.safetensors", entry.path.read_bytes())
        _publish(self.folder / "shift" / "report.json", json.dumps(facts, indent=1).encode())
        return self._done("shift", stamp, (entry.key, facts, reused), self.folder / "shift/probe.safetensors")

    def behaviours(self) -> Outcome:
        options, stamp = self.settings.behaviours, self._stamp("behaviours")
        assert options is not None

        def make(path: Path) -> Facts:
            from ...features.jobs import behaviours_job

            texts, given = self._path(options.texts), options.model_dump(exclude={"texts"})
            found = behaviours_job(self._attached(texts), texts, path, **given, seed=self.settings.seed)
            return {"clusters": [repr(each) for each in found]}

        entry, facts, reused = self._make("behaviours", ".json", make, self._inputs(options))
        _publish(self.folder / "behaviours.json", entry.path.read_bytes())
        return self._done("behaviours", stamp, (entry.key, facts, reused), self.folder / "behaviours.json")

    @property
    def review_path(self) -> Path:
        """SAEs that are trained for each checkpoint number their features apart, so each then has its own file."""
        shared = self.settings.saes.source is not None
        return (self.audit.output if shared else self.folder / "shift") / "review.csv"

    def request_keys(self) -> list[str]:
        """For each step, what would call for another run. This reads no file but the review."""
        return [self._stamp(step) for step in steps_of(self.settings)]

    def outcomes(self) -> dict[str, Facts | None]:
        """Each step's facts, if its last run was for what is asked for now and its files are still there."""
        found: dict[str, Facts | None] = {}
        for step, stamp in zip(steps_of(self.settings), self.request_keys(), strict=True):
            last = self._last_run(step).facts() or {}
            whole = last.get("stamp") == stamp and all((self.audit.output / name).exists() for name in last["files"])
            found[step] = last["facts"] if whole else None
        return found

    def _stamp(self, step: str) -> str:
        """Taken before the work, so that an edit during it is noticed."""
        tables, checkpoint = [self.settings.saes, getattr(self.settings, step)], self.partition.checkpoint
        paths = [self._path(getattr(table, key, None)) for table in tables for key in (*FILE_KEYS, "source")]
        files = [folders.tree_signature(path) for path in paths if path is not None]
        review = self.review_path.read_bytes() if step == "shift" and self.review_path.exists() else None
        tokenizer, task = self.audit.tokenizer, self.audit.task_keys[self.partition.task]
        where = checkpoint.signature, tokenizer and tokenizer.signature, self.settings.remote and served_as(checkpoint)
        model = self.settings.model_dump(include={"seed", "dtype", "device"}), self.audit.expected_placement
        options = [table.model_dump() for table in tables]
        return digest(where, task, model, options, files, review, versions(*STORED_STEPS[step]))

    def _last_run(self, step: str) -> Entry:
        return self.audit.store.note("feature-steps", digest(self.partition.checkpoint.name, self.partition.task, step))

    def _done(self, step: str, stamp: str, outcome: Outcome, *files: Path) -> Outcome:
        names = [file.relative_to(self.audit.output).as_posix() for file in files]
        self._last_run(step).replace({"stamp": stamp, "files": names, "facts": outcome[1]})
        return outcome

    @cached_property
    def _model_key(self) -> str:
        return digest(self.partition.weights.key, self.partition.weights.reading_key)

    def _model(self) -> Any:
        return self.partition.weights.model()

    def _make(
        self, kind: str, ending: str, make: Callable[[Path], Facts], *inputs: object
    ) -> tuple[Entry, Facts, bool]:
        key = digest(self._model_key, self.saes()[0], inputs, self.settings.seed, versions(kind))
        entry = self.audit.store.entry(kind, key, ending)

        def checked(path: Path) -> Facts:
            facts = make(path)
            self.partition.checkpoint.refuse_if_changed()
            return facts

        return entry, *entry.ensure(checked)

    def _path(self, text: str | None) -> Path | None:
        return None if text is None else self.audit.file(text)

    def _inputs(self, table: Any, keys: tuple[str, ...] | None = None) -> dict[str, Any]:
        """A table's settings, with each file's contents in place of its name."""
        values = table.model_dump(include=keys and set(keys))
        for key in set(values) & set(FILE_KEYS):
            if (path := self._path(values[key])) is not None:
                if not path.is_file():
                    raise InputError(f"There is no file {path}. Correct `{key}`.")
                values[key] = folders.tree_digest(path)
        return values

    def _attached(self, prompts: Any) -> FeatureModel:
        """Attaching checks anew, on each checkpoint, that the SAEs still fit."""
        from ...features.model import attach_saes

        options = self.settings.saes
        if options.source is None:
            return attach_saes(self._model(), self.saes()[1]["folder"], prompts, check=options.check)
        folder = self.audit.file(options.source)
        source = folder if folder.is_dir() else options.source
        return attach_saes(self._model(), source, prompts, layers=options.layers, ids=options.ids, check=options.check)

    def _labelled(self, key: str) -> Any:
        from ...features.texts import load_labelled

        options: Any = self.settings.shift
        return getattr(options, key) and load_labelled(self._path(getattr(options, key)), options.columns)

    def _shift(self, ranked: Facts | None = None) -> Shift:
        from ...features.circuits.circuit import FeatureRanking
        from ...features.debiasing.probe import Probe
        from ...features.debiasing.shift import Shift

        options: Any = self.settings.shift
        train, probe = self._labelled("train"), ranked and Probe.from_dict(ranked["probe"])
        if options.probe and not probe:
            probe = Probe.load(self.audit.file(options.probe), options.site, options.pooling, sorted(set(train.labels)))
        job = Shift(
            self._attached(train),
            train,
            probe or None,
            site=options.site,
            pooling=options.pooling,
            seed=self.settings.seed,
        )
        if ranked:
            job.ranking = FeatureRanking(ranked["effects"])
        return job


def _has_decisions(review: Path) -> bool:
    from ...features.debiasing.review import read_review

    try:
        return review.exists() and bool(read_review(review, None))
    except InputError:
        return True


def _publish(path: Path, content: bytes) -> None:
    if not has_content(path, content):
        write_bytes(path, content)
