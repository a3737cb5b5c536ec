"""A step's results may change only together with its number in circuit_plugin/versions.py.

After raising a number, record the new results:    RECORD_STEPS=1 pytest tests/audit/test_versions.py

Each step gets fixed inputs, so that a change shows in its own step. Models are in float64, with weights from numpy's
frozen generator, which leaves rounding far below the tolerance on any CPU.
"""

import csv
import json
import os
import re
from functools import cache, partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pytest
import torch
import xxhash

import circuit_plugin as cp
from circuit_plugin.features.jobs import circuit_job
from circuit_plugin.methods.catalogue import METHODS
from circuit_plugin.runner import resume
from circuit_plugin.tasks.task import ABLATIONS
from circuit_plugin.versions import VERSIONS

import planted
import saes
import tiny

RECORDED = Path(__file__).with_name("step_results")
RELEASED = Path(__file__).parents[1] / "data" / "0.1.0"
RECORD = "RECORD_STEPS=1 pytest tests/audit/test_versions.py"
INCIDENTAL = ("provenance", "discovery", "origin", "first_audited", "weights", "saes")
"""These hold digests of exact bytes, times and the libraries' versions."""
TOLERANCE = 1e-4
INTERVAL_TOLERANCE = 0.1
"""On few pairs many resamples tie, and rounding decides on which side of a tie each falls."""
LOOSER = dict.fromkeys(("shift-review", "shift", "drift", "behaviours"), 2e-2)
"""scikit-learn's solvers stop where they see fit, and the planted model is in float32."""
QUICK = {
    "learned": {"edges": 8, "effort": 0.03},
    "edge-pruning": {"edges": 46, "steps": 12},
    "subnetwork-probing": {"steps": 6},
}


@cache
def model(family="gpt2"):
    module = tiny.module(family, torch.float64, **({"n_head": 2} if family == "gpt2" else {}))
    random = np.random.RandomState(0)
    for name, weight in sorted(module.named_parameters()):
        is_gain = weight.dim() == 1 and name.endswith("weight")
        weight.data = torch.tensor(is_gain + 0.25 * random.standard_normal(weight.shape))
    return cp.load(module, tokenizer=tiny.tokenizer())


def task(**options):
    return tiny.task(8, mixed=False, **options)


def fixed_circuit():
    return cp.Circuit(model().graph, np.flatnonzero(np.arange(len(model().graph)) % 5 != 3))


def fixed_ranking():
    return cp.Ranking.load(RELEASED / "ranking.parquet")


def audit_of(folder, *kinds, more=""):
    for step, kind in enumerate(kinds):
        planted.save(planted.variant(kind) if kind else planted.model(0), folder / f"step-{step}")
    planted.write_pairs(folder / "pairs.csv", 12)
    (folder / "audit.toml").write_text(f'checkpoints = ["step-*"]\nmethods = ["eap"]\nedges = 4\n{more}')
    return cp.Audit.read(folder / "audit.toml")


def prompts(folder):
    unspaced = {"clean": "When Tom met", "corrupted": "When Sam met", "answer": "Tom", "wrong_answer": "Sam"}
    uneven = {**unspaced, "clean": "When Tom met Anna at"}
    (folder / "rows.json").write_text(json.dumps([*tiny.rows(6), unspaced, uneven]))
    audit = audit_of(folder, None, more='tasks = ["pairs.csv", {source = "rows.json", skip_unusable = true}]')
    made = [each.prompts(part) for each in audit.partitions() for part in ("train", "test")]
    return [[each.facts[name] for name in ("pairs", "skipped", "cache_bytes", "tokens", "test")] for each in made]


def activations(folder):
    cache = cp.record_activations(model(), pairs := task()[:1], folder)
    tokens = [model().tokenizer.bos_token_id, *model().tokenizer(pairs.pairs[0].clean).input_ids]
    return {name: value[:, ::8].tolist() for name, value in cache[tokens].items()}


def ranking(_):
    found = {method: cp.discover(model(), task(), method, **QUICK.get(method, {})) for method in METHODS}
    for family in ("llama", "gemma2", "neox-parallel"):
        found[family] = cp.discover(model(family), task(), "eap", granularity="layer")
    return {name: dict(each) for name, each in found.items()}


def circuit(_):
    return [fixed_ranking().chosen(size).edges for size in (None, 3, 4, 12)]


def evaluation(_):
    metrics = ("logit_diff", "prob_diff", "log_prob", "kl")
    return {metric: cp.evaluate(model(), task(metric=metric), fixed_circuit()).to_dict() for metric in metrics}


def under(ablation, _):
    """What a baseline's finding keeps of its weights. Other ablations than the default also give their scores here."""
    result = cp.evaluate(model(), task(ablation=ablation), fixed_circuit())
    figures = {name: getattr(result, name) for name in ("model_metric", "empty_metric", "metric", "kl")}
    if ablation != "corrupted":
        figures["scores"] = dict(cp.discover(model(), task(ablation=ablation), "eap", granularity="head"))
    return figures


def resampled(_):
    first, *others = cp.resample(model(), task(), "eap", repeats=3)
    return [[(found := cp.compare(first, x, 16)).overlap, found.weighted_overlap] for x in others]


def drift(folder):
    audit = audit_of(folder, "weak", None, "moved", "lost", more='tasks = ["pairs.csv"]')
    names = ("status", "failed", "warned", "baseline", "learned", "behaviour", "baseline_faithfulness")
    findings = [finding for partition in audit.partitions() for finding in partition.drift()]
    return [[sorted(finding.notes), *(getattr(finding, name) for name in names)] for finding in findings]


def study(_):
    scored = cp.Circuit(model().graph, kept := fixed_circuit().indices[::-1], 1 / np.arange(1, len(kept) + 1))
    return cp.study(model(), task(), scored).data


def report(_):
    """Of a stored study, so no rounding comes in. matplotlib's drawings differ between its releases."""
    page = re.sub(r"<figure.*?</figure>", "", cp.Study.load(RELEASED / "study.json").html(), flags=re.DOTALL)
    return xxhash.xxh3_64_hexdigest(re.sub(r"(\d\.\d{4})\d+", r"\1", page).encode())


def features():
    return cp.attach_saes(model(), saes.random_sae("r0", size=12), task(), check=False)


def feature_circuit(_):
    found, measured = circuit_job(features(), task(), task(), nodes=4)
    return {"effects": found.effects, "edges": found.edges, "measured": measured}


def labelled(words):
    return [{"text": f" {name} {a} {b}", "label": name} for name in ("Mary", "John") for a in words for b in words]


def shift_review(folder):
    (job := cp.Shift(features(), labelled(tiny.WORDS[:3]))).write_review(folder / "review.csv", count=2)
    columns = next(csv.reader((folder / "review.csv").read_text(encoding="utf-8-sig").splitlines()))
    return {"effects": dict(job.ranking), "columns": columns}


def shift(_):
    return cp.Shift(features(), labelled(tiny.WORDS[:3])).apply(["r0.f1"], labelled(tiny.WORDS[3:5])).report


def behaviours(_):
    texts = [f" {name} {a} to {name}" for name in planted.NAMES[:2] for a in tiny.WORDS]
    attached = cp.attach_saes(planted.model(0), saes.random_sae("m0", 80, size=12), texts, check=False)
    found = cp.find_behaviours(attached, texts, 2, nodes=2)
    return {min(x["answer"] for x in each.examples): [len(each.examples), each.circuit.effects] for each in found}


def progress(_):
    layouts = {}

    def note(method, _, state, now=False):
        layouts.setdefault(method, {}).update({name: np.ndim(x) for name, x in resume.as_arrays(state).items()})

    for method in METHODS:
        with pytest.MonkeyPatch.context() as patch, TemporaryDirectory() as folder:
            patch.setattr(resume.SavedStates, "save", staticmethod(partial(note, method)))
            cp.discover(model(), task()[:4], method, resume=folder, **QUICK.get(method, {}))
    return layouts


EDGE_STEPS = (prompts, activations, ranking, circuit, evaluation, resampled, drift, study, report, progress)
STEPS = {
    **{
        step.__name__.replace("_", "-"): step
        for step in (*EDGE_STEPS, feature_circuit, shift_review, shift, behaviours)
    },
    **{f"{ablation} ablation": partial(under, ablation) for ablation in ABLATIONS},
}


def plain(value):
    """As JSON gives it back, to seven digits, without what is incidental."""
    if isinstance(value, dict):
        return {str(key): plain(item) for key, item in value.items() if key not in INCIDENTAL}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    return float(f"{value:.7g}") if isinstance(value, float | np.floating) else value


def differences(old, new, tolerance, place=""):
    if isinstance(old, dict) and isinstance(new, dict):
        for key in sorted(old.keys() | new.keys()):
            within = INTERVAL_TOLERANCE if key == "intervals" else tolerance
            yield from differences(old.get(key, "absent"), new.get(key, "absent"), within, f"{place}/{key}")
    elif isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        for index, (before, after) in enumerate(zip(old, new, strict=True)):
            yield from differences(before, after, tolerance, f"{place}/{index}")
    elif new != (pytest.approx(old, rel=tolerance, abs=tolerance / 10) if isinstance(old, float) else old):
        yield f"{place}: {old!r:.60} became {new!r:.60}"


@pytest.mark.parametrize("step", VERSIONS)
def test_results_change_only_with_the_version(step, tmp_path):
    path, results = RECORDED / f"{step.replace(' ', '-')}.json", plain(STEPS[step](tmp_path))
    recorded = json.loads(path.read_bytes()) if path.exists() else {"version": 0}
    if os.environ.get("RECORD_STEPS") and VERSIONS[step] > recorded["version"]:
        recorded = {"version": VERSIONS[step], "results": results}
        path.write_text(json.dumps(recorded, sort_keys=True) + "\n")
    assert recorded["version"] == VERSIONS[step], f"Record the results of this version: {RECORD}"
    changed = list(differences(recorded["results"], results, LOOSER.get(step, TOLERANCE)))
    assert not changed[:8], f"Raise {step!r} in circuit_plugin/versions.py, and then run: {RECORD}"


def test_a_change_in_results_is_told_from_rounding(tmp_path, monkeypatch):
    recorded = json.loads((RECORDED / "evaluation.json").read_bytes())["results"]
    head = model().module.transformer.ln_f.weight
    for factor, is_change in [(1 + 1e-7, False), (1.001, True)]:
        with monkeypatch.context() as patch:
            patch.setattr(head, "data", head.data * factor)
            changed = list(differences(recorded, plain(evaluation(tmp_path)), TOLERANCE))
        assert bool(changed) == is_change, changed[:8]


def test_unfinished_work_of_another_version_is_not_resumed(tmp_path, monkeypatch):
    before = resume.SavedStates(tmp_path).path("the same work")
    assert resume.SavedStates(tmp_path).path("the same work") == before
    monkeypatch.setitem(VERSIONS, "ranking", VERSIONS["ranking"] + 1)
    assert resume.SavedStates(tmp_path).path("the same work") != before
