"""The steps for one checkpoint and task: prompts → activations → ranking → circuit → evaluation.

Each step first sees to those before it, and does its own work only if the store lacks the result. It then
copies the result to a folder named after the checkpoint, the task and the method, where people look for it.
"""

import base64
import json
from collections.abc import Callable
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ...errors import choose
from ...files import has_content, write_bytes, write_text
from ...graph import Circuit, Ranking
from ...graph.loading import load_edges
from ...methods.catalogue import METHODS
from ...versions import ABLATION_STEPS, versions
from ..findings.banner import named_after, stamped
from ..findings.history import History, current_history
from ..findings.roles import holders
from ..sources.store import Entry, Facts, digest
from .caches import Cache
from .prompts import PARTS, Made, PromptSteps

if TYPE_CHECKING:
    from ...evaluation.result import Result
    from ...tasks.task import Task
    from ..sources.audit_file import Method

FILES = {
    "ranking": "ranking.parquet",
    "circuit": "circuit.json",
    "evaluation": "evaluation.json",
    "drift": "drift.json",
    "study": "study.json",
    "report": "report.html",
}
TOP_EDGES = 10


class CircuitSteps(PromptSteps):
    @cached_property
    def _results(self) -> dict[str, Result]:
        """What this process has measured, by the circuit's key, so that a report need not do so again."""
        return {}

    def cache(self, part: str) -> Cache:
        return Cache(self, part)

    def caches(self) -> list[Cache]:
        """Both, unless caching is off or they would not fit under its limit."""
        size, settings = sum(self.prompts(part).facts["cache_bytes"] for part in PARTS), self.audit.settings
        return [self.cache(part) for part in PARTS if settings.records and size <= settings.cache_gigabytes * 1e9]

    def caches_to_record(self) -> list[Cache]:
        """Those that are damaged, and those that are absent although a step still has to read them."""
        steps = {"train": "ranking", "test": "evaluation"}

        def is_wanted(part: str) -> bool:
            # From a server they are never read, and so are recorded only because the user asked for them.
            readers = [x for x in self._methods if self._reads_cache(part, x) or self.audit.settings.remote]
            return not all(self.entry(steps[part], name).facts() for name in readers)

        return [x for x in self.caches() if x.is_damaged() or (not x.is_whole() and is_wanted(x.part))]

    def ranking(self, method: str) -> Made:
        def make(path: Path) -> Facts:
            from ...methods.discover import discover

            ranking = self._search(discover, method)
            ranking.save(path)
            return {"top": {name: ranking[name] for name in ranking.graph.names(ranking.order[:TOP_EDGES])}}

        return self._publish("ranking", method, self._make(self.entry("ranking", method), make))

    def circuit(self, method: str) -> Made:
        ranking = self.ranking(method)

        def make(path: Path) -> Facts:
            circuit = Ranking.load(ranking.entry.path).chosen(self._methods[method].edges)
            circuit.save(path)
            return {"edges": len(circuit), "nodes": len(circuit.nodes)}

        return self._publish("circuit", method, self._make(self.entry("circuit", method), make))

    def evaluation(self, method: str) -> Made:
        return self._publish("evaluation", method, self.measure(self.circuit(method).entry, method))

    def study(self, method: str) -> Made:
        """The figures that the report shows."""
        ranking, circuit = self.ranking(method), self.circuit(method)

        def make(path: Path) -> Facts:
            from ...report.study import study

            own = self._results.get(circuit.entry.key) or Circuit.load(circuit.entry.path)
            work = partial(study, circuit=own, **self._evaluation_settings(method))
            data = self._run(work, "test", method, Ranking.load(ranking.entry.path)).data
            write_text(path, json.dumps(data))
            return {"sizes": len(data["curve"]), "roles": holders(data["explanation"])}

        return self._make(self.entry("study", method), make)

    def report(self, method: str) -> Made:
        """The page, and the study that it is made from."""
        from ...report.study import Study

        def render(path: Path) -> Facts:
            from ...report.figures import draw

            found = Study(named_after(self.checkpoint, Study.load(measured.entry.path).data))
            write_text(path, found.html())
            return {"picture": base64.b64encode(draw(found).encoded("png")).decode()}

        measured = self._publish("study", method, self.study(method))
        page = self._make(self.entry("report", method), render)
        content = self._shown("report", method, page.entry, current_history(self.audit))
        if not has_content(self.folder / method / FILES["report"], content):
            write_bytes(self.folder / method / FILES["report"], content)
        return page

    def measure(self, circuit: Entry, method: str) -> Made:
        """Evaluate a stored circuit, this checkpoint's or another's, on the test pairs."""

        def make(path: Path) -> Facts:
            from ...evaluation.evaluate import evaluate

            result = self._run(
                partial(evaluate, **self._evaluation_settings(method)), "test", method, Circuit.load(circuit.path)
            )
            result.save(path)
            self._results[circuit.key] = result
            gaps = result.pair_gap
            figures = ("metric_name", "metric", "kl", "faithfulness", "model_metric", "empty_metric")
            facts = {name: getattr(result, name) for name in figures} | {"gap": float(gaps.mean())}
            return facts | {
                "spread": float(gaps.std()),
                "ablation": result.provenance["ablation"],
                "weights": result.provenance["model"]["weights"],
            }

        return self._make(self._evaluation_entry(circuit.key), make)

    def resampled(self, method: str) -> Facts:
        """The least overlap, and weighted overlap, of this circuit with those from resampled prompts."""

        def make(_: Path) -> Facts:
            from ...evaluation.compare import compare
            from ...methods.resample import resample

            circuit, size = Circuit.load(self.circuit(method).entry.path), self._methods[method].edges
            others = self._search(partial(resample, repeats=self.audit.settings.checks.resamples), method)
            found = [compare(circuit, other, size) for other in others]
            return {name: min(getattr(each, name) for each in found) for name in ("overlap", "weighted_overlap")}

        return self._make(self.resampled_entry(self.entry("circuit", method).key), make).facts

    def resampled_entry(self, circuit: str) -> Entry:
        return self.audit.store.note(
            "resampled", digest(circuit, self.audit.settings.checks.resamples, versions("resampled"))
        )

    def entry(self, step: str, method: str) -> Entry:
        """Where a method's "ranking", "circuit", "evaluation", "study" or "report" is, or will be, stored."""
        chosen, store = self._methods[choose("method", method, self._methods)], self.audit.store
        pairs = self.prompts("train").facts["content"]
        ranking = digest(self.weights.key, pairs, chosen.key, versions("ranking", *ABLATION_STEPS))
        if step == "ranking":
            return store.entry(step, ranking, ".parquet")
        circuit = digest(ranking, chosen.edges, versions("circuit"))
        if step in ("circuit", "evaluation"):
            return store.entry(step, circuit) if step == "circuit" else self._evaluation_entry(circuit)
        study = digest(self._evaluation_entry(circuit).key, versions("study"))
        page = digest(study, self.checkpoint.label, self.checkpoint.commit, versions("report"))
        return store.entry(step, study) if step == "study" else store.entry(step, page, ".html")

    def is_intact(self, history: History) -> bool:
        """Whether every result is stored and copied to this partition's folder, and no cache is damaged."""
        for finding in history.of(self) if self.audit.settings.celery else ():
            self.weights.placement = finding.origin.placement or self.weights.placement  # The workers', not this one's.
        if not all(self._prompts_entry(part).facts() for part in PARTS):
            return False
        for method in self._methods:
            for step in ("ranking", "circuit", "evaluation", *("study", "report") * self.audit.settings.reports):
                entry, copy = self.entry(step, method), self.folder / method / FILES[step]
                if not entry.facts() or not has_content(copy, self._shown(step, method, entry, history)):
                    return False
        for finding in history.of(self):
            if not has_content(self.folder / finding.method / FILES["drift"], history.stored[finding.key].to_json()):
                return False
        return not self.caches_to_record()

    @property
    def _methods(self) -> dict[str, Method]:
        return self.audit.methods

    def _evaluation_entry(self, circuit: str) -> Entry:
        pairs = self.prompts("test").facts["content"]
        key = digest(self.weights.key, pairs, circuit, versions("evaluation", *ABLATION_STEPS))
        return self.audit.store.entry("evaluation", key)

    def _shown(self, step: str, method: str, entry: Entry, history: History) -> bytes:
        """A result as it lies in this partition's folder. A report there also says what the audit found."""
        if step != "report":
            return entry.path.read_bytes()
        findings = [finding for finding in history.recorded(self) if finding.method == method]
        return stamped(entry.path.read_bytes(), self, findings)

    def _publish(self, step: str, method: str, made: Made) -> Made:
        folder, content = self.folder / method, made.entry.path.read_bytes()
        if not has_content(folder / FILES[step], content):
            # What followed from an earlier result must never lie beside this one.
            for later in list(FILES)[: list(FILES).index(step) : -1]:
                (folder / FILES[later]).unlink(missing_ok=True)
            write_bytes(folder / FILES[step], content)
        return made

    def _reads_cache(self, part: str, method: str) -> bool:
        """A method's own metric or ablation can need other tokens than the task's. And a cache is rounded as its own
        batches were, so masks that were trained on it would differ from a script's."""
        chosen = self._methods[method]
        own = {"metric", "ablation"} & set(chosen.options) or (part == "train" and METHODS[chosen.name].trains)
        return bool(self.caches()) and not own and not self.audit.settings.remote

    def _evaluation_settings(self, method: str) -> dict[str, Any]:
        limits = {name: x for name, x in self._methods[method].options.items() if name in ("batch_size", "memory")}
        return {**limits, "unrelated": self._unrelated(method, 1), "resume": self.audit.store.folder / "progress"}

    def _unrelated(self, method: str, half: int) -> list[Task]:
        return [task.split(seed=self.audit.settings.seed)[half] for task in self._methods[method].unrelated]

    def _search[T](self, search: Callable[..., T], method: str) -> T:
        chosen = self._methods[method]
        options = {name: load_edges(x) if isinstance(x, Path) else x for name, x in chosen.options.items()}
        if chosen.unrelated:
            options["unrelated"] = self._unrelated(method, 0)
        work = partial(search, resume=self.audit.store.folder / "progress", **options)
        return self._run(work, "train", method, chosen.name)

    def _run[T](self, work: Callable[..., T], part: str, method: str, argument: object) -> T:
        """Call `discover`, `evaluate` or the like with the model, the pairs of `part` and their cache."""
        call = partial(work, self.weights.model(), self.pairs(part), argument)
        cached = self._reads_cache(part, method)
        result = self.cache(part).use(lambda cache: call(activations=cache)) if cached else call()
        self.checkpoint.refuse_if_changed()
        return result
