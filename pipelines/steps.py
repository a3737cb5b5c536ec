"""What each asset does for one checkpoint and task. Steps hand their results on through files."""

from __future__ import annotations

import json
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import circuit_plugin as cp
from circuit_plugin.files import write_text
from circuit_plugin.methods.catalogue import aimed_at, chosen_circuit
from circuit_plugin.tasks.storage import load_prompts, save_prompts

from .config import Audit, Entry

Metadata = dict[str, Any]


def load_task(audit: Audit, entry: Entry) -> cp.Task:
    return cp.load_task(entry.source, **{"seed": audit.seed, **entry.options})


@lru_cache(maxsize=1)
def _model(run: str, source: str, revision: str | None) -> cp.Model:
    """One model at a time, shared by the steps of a run and not beyond it: its folder may be overwritten."""
    _model.cache_clear()
    return cp.load(source, revision=revision)


@dataclass(frozen=True)
class Partition:
    audit: Audit
    checkpoint: str
    task: str
    run: str = ""

    @property
    def folder(self) -> Path:
        return self.audit.output / self.checkpoint / self.task

    @property
    def model(self) -> cp.Model:
        entry = self.audit.checkpoints[self.checkpoint]
        return _model(self.run, entry.source, entry.options.get("revision"))

    def pairs(self, part: str) -> cp.Task:
        return load_prompts(self.folder / "prompts" / f"{part}.json")

    def cache(self, part: str) -> cp.Activations:
        return cp.Activations(self.folder / "activations" / part)

    def prompts(self) -> Metadata:
        from circuit_plugin.plugin.experiment import Experiment

        checked = Experiment(self.model, load_task(self.audit, self.audit.tasks[self.task]))
        train, test = checked.usable_task().split(seed=self.audit.seed, by=self.audit.split_by)
        for part, pairs in [("train", train), ("test", test)]:
            save_prompts(pairs, self.folder / "prompts" / f"{part}.json")
        return {"train pairs": len(train), "test pairs": len(test), "skipped rows": len(checked.encoded.unusable)}

    def activations(self) -> Metadata:
        folder = self.folder / "activations"
        caches = [cp.record_activations(self.model, self.pairs(part), folder / part) for part in ("train", "test")]
        return {"prompts": sum(map(len, caches)), "megabytes": sum(cache.nbytes for cache in caches) / 1e6}

    def ranking(self) -> Metadata:
        metadata: Metadata = {}
        for name, method in self.audit.methods.items():
            options = {"seed": self.audit.seed, **aimed_at(method.source, self.audit.edges), **method.options}
            options |= {"activations": self.cache("train"), "resume": self.folder / name}
            ranking = cp.discover(self.model, self.pairs("train"), method.source, **options)
            ranking.save(self.folder / name / "ranking.parquet")
            metadata[f"{name} top edges"] = ", ".join(ranking.graph.names(ranking.order[:10]))
        return metadata

    def circuit(self) -> Metadata:
        metadata: Metadata = {}
        for name, method in self.audit.methods.items():
            ranking = cp.Ranking.load(self.folder / name / "ranking.parquet")
            circuit = chosen_circuit(ranking, method.options.get("edges", self.audit.edges))
            circuit.save(self.folder / name / "circuit.json")
            metadata |= {f"{name} edges": len(circuit), f"{name} nodes": len(circuit.nodes)}
        return metadata

    def evaluation(self) -> Metadata:
        metadata: Metadata = {}
        for name in self.audit.methods:
            circuit = cp.Circuit.load(self.folder / name / "circuit.json")
            result = cp.evaluate(self.model, self.pairs("test"), circuit, activations=self.cache("test")).to_dict()
            write_text(self.folder / name / "evaluation.json", json.dumps(result, indent=1))
            metadata |= {f"{name} {figure}": result[figure] for figure in ("metric", "kl", "faithfulness")}
        return metadata
