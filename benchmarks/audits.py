"""What the pipeline costs beside a script, and what its checks say of damaged copies of GPT-2."""

import json
import shutil
import sys
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any

import torch

import circuit_plugin as cp

from .measure import GPT2, Figures, timed
from .processes import CIRCUITS, command

SCRIPT = """
import tempfile, circuit_plugin as cp
model = cp.load({!r})
train, test = cp.load_task("ioi", size={}).split()
found = cp.study(model, test, cp.discover(model, train, {!r}), circuit=300)
with tempfile.TemporaryDirectory() as folder:
    found.save(folder)
    cp.draw(found, folder + "/circuit.png")
print(found.data["result"]["kl"])
"""
ZEROED = {"s-inhibition": [(7, 3), (7, 9), (8, 6), (8, 10)], "name-movers": [(9, 6), (9, 9), (10, 0)]}


def _write(folder: str, checkpoints: str, method: str, pairs: int, more: str = "") -> Path:
    path = Path(folder, "audit.toml")
    keys = f'checkpoints = ["{checkpoints}"]\ntasks = [{{source = "ioi", size = {pairs}}}]\nmethods = ["{method}"]'
    path.write_text(f"{keys}\nedges = 300\n{more}")
    return path


def _command(*words: object) -> tuple[float, float, Any]:
    """A command's seconds, its peak memory in gigabytes, and its last line as JSON."""
    seconds, peak, line = command(*words)
    return seconds, peak, json.loads(line)


def audit(*methods: str) -> Figures:
    """GPT-2 and 512 IOI pairs, from a cold start: a script, an audit, and the same audit again."""
    figures = {}
    for method in methods or ("learned", "eap-ig", "eap"):
        rounds = [_script_then_audit(method) for _ in range(1 if method == "learned" else 3)]
        figures[method] = {key: median(each[key] for each in rounds) for key in rounds[0]}
    return figures


def _script_then_audit(method: str) -> Figures:
    script, _, kl = _command(sys.executable, "-c", SCRIPT.format(GPT2, 512, method))
    with TemporaryDirectory() as folder:
        path = _write(folder, GPT2, method, 512)
        cold, _, found = _command(CIRCUITS, "audit", path, "--json")
        again, _, _ = _command(CIRCUITS, "audit", path, "--json")
    return {
        "script_seconds": script,
        "cold_over_script": cold / script,
        "again_seconds": again,
        "kl_difference": abs(found["results"][0]["kl"] - kl),
    }


def audit_memory() -> Figures:
    """The peak memory of an audit by EAP, on 512 pairs and on ten times as many."""
    figures: Figures = {}
    for pairs in (512, 5120):
        with TemporaryDirectory() as folder:
            seconds, peak, _ = _command(CIRCUITS, "audit", _write(folder, GPT2, "eap", pairs), "--json")
        figures |= {f"seconds_{pairs}": seconds, f"peak_GB_{pairs}": peak}
    return figures | {"memory_growth": figures["peak_GB_5120"] / figures["peak_GB_512"]}


def sensor() -> Figures:
    """The sensor's tick, and a repeated audit, with 200 known checkpoints of a small model."""
    import dagster as dg
    from transformers import AutoTokenizer, GPT2Config, GPT2LMHeadModel

    from pipelines.definitions import audit_definitions
    from pipelines.names import Names, partition_key
    from pipelines.verdicts import DATA_VERSION, data_version

    with TemporaryDirectory() as folder, dg.instance_for_test() as instance:
        AutoTokenizer.from_pretrained(GPT2).save_pretrained(f"{folder}/tokenizer")
        GPT2LMHeadModel(GPT2Config(n_embd=8, n_layer=2, n_head=4)).save_pretrained(f"{folder}/step-0")
        for step in range(1, 200):
            shutil.copytree(f"{folder}/step-0", f"{folder}/step-{step}")
        path = _write(folder, "step-*", "eap", 512, 'tokenizer = "tokenizer"\nreports = false')
        first, _, _ = _command(CIRCUITS, "audit", path, "--json")
        names = Names(cp.Audit.read(path))
        history = names.audit.history()
        for partition in names.audit.partitions():
            tags = {DATA_VERSION: data_version(history.of(partition))}
            instance.report_runless_asset_event(
                dg.AssetMaterialization("drift", partition=partition_key(partition), tags=tags)
            )
        tick = audit_definitions(path).resolve_sensor_def("new_checkpoints")
        seconds, answers = timed(lambda: list(tick(dg.build_sensor_context(instance))))  # type: ignore[arg-type]
        again, _, _ = _command(CIRCUITS, "audit", path, "--json")
    return {"tick_seconds": seconds, "tick": repr(answers), "first_audit_seconds": first, "again_seconds": again}


def drift(method: str = "learned") -> Figures:
    """Default checks on GPT-2 and IOI: a copy with tiny noise, and copies with known heads zeroed."""
    with TemporaryDirectory() as folder, torch.no_grad():
        for number, name in enumerate(["original", "noise", *ZEROED]):
            model = cp.load(GPT2)
            for weight in model.module.parameters() if name == "noise" else ():
                weight += 1e-3 * weight.std() * torch.randn(weight.shape, generator=torch.Generator().manual_seed(0))
            for layer, head in ZEROED.get(name, ()):
                model.module.transformer.h[layer].attn.c_proj.weight[64 * head : 64 * (head + 1)] = 0
            model.module.save_pretrained(f"{folder}/{number}-{name}")
            model.tokenizer.save_pretrained(f"{folder}/{number}-{name}")
        _, _, found = _command(CIRCUITS, "audit", _write(folder, "?-*", method, 256), "--json")
    keys = ("status", "model_metric", "faithfulness", "baseline_faithfulness", "overlap", "resampled_overlap")
    return {each["checkpoint"]: {key: each[key] for key in keys} for each in found["results"]}
