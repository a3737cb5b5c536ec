"""An audit never reuses a result whose inputs have changed, and asks the hub little."""

import json
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch

import circuit_plugin as cp
from circuit_plugin.audit.sources import hub as hub_client
from circuit_plugin.audit.sources import placement
from circuit_plugin.audit.sources.placement import Placement

import planted
import tiny

ONE = ["training/step-2"]


def read():
    return cp.Audit.read("audit.toml")


def ranking_key():
    return read().partitions()[0].entry("ranking", "eap").key


@pytest.fixture
def accelerator(monkeypatch):
    def plug_in(kind):
        monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: kind and torch.device(kind))

    plug_in(None)
    return plug_in


def test_a_default_device_and_type_count_as_what_they_come_to(project, accelerator):
    project.write(checkpoints=ONE)
    project.run()
    on_cpu = ranking_key()
    accelerator("cuda")
    assert read().placement == Placement("cuda", None)
    assert [finding.state for finding in read().history().findings] == ["outdated"]
    on_gpu = read().partitions()[0].weights.key
    project.write(checkpoints=ONE, device="cpu", dtype="float32")
    assert read().partitions()[0].weights.key != on_gpu
    project.run()
    assert ranking_key() == on_cpu and not project.work


def test_without_torch_the_noted_device_counts_only_on_the_same_machine(project, accelerator, monkeypatch):
    accelerator("cuda")
    assert read().placement.device == "cuda"
    program = (
        "import sys, circuit_plugin as cp; print(cp.Audit.read('audit.toml').placement.device, 'torch' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True).split() == ["cuda", "False"]
    before = placement._machine()
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "none")
    assert placement._machine() != before


def test_no_result_is_filed_under_a_device_that_has_since_failed(project, accelerator):
    accelerator("cuda")
    weights = read().partitions()[0].weights
    assert weights.placement.device == "cuda"
    accelerator(None)
    with pytest.raises(cp.InputError, match="now cpu, not cuda"):
        weights.model()


def test_a_changed_buffer_is_noticed(project):
    module = tiny.module("gpt2")
    module.transformer.register_buffer("scale", torch.ones(2))
    keys = set()
    for value in (1, 2):
        module.transformer.scale.fill_(value)
        module.save_pretrained("training/step-2")
        keys.add(ranking_key())
    assert len(keys) == 2


@pytest.mark.parametrize("where", ["training/lora", "team/model@lora"])
def test_an_adapter_is_audited_again_when_its_base_moves_on_the_hub(project, hub, where):
    peft = pytest.importorskip("peft")
    options = peft.LoraConfig(r=2, target_modules=["c_attn"], fan_in_fan_out=True)
    peft.get_peft_model(planted.model(0).module, options).save_pretrained("training/lora", save_embedding_layers=False)
    config = Path("training/lora/adapter_config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | {"base_model_name_or_path": "team/model"}))
    hub.push("lora", config.parent)
    hub.push("main", project.saved / "seed-0")
    project.write(checkpoints=[where])
    assert list(project.statuses().values()) == ["baseline"]
    assert list(project.statuses().values()) == ["baseline"] and not project.counts
    hub.push("main", project.saved / "lost")
    assert list(project.statuses(1).values()) == ["behaviour lost"]


@pytest.mark.parametrize("listed", [True, False])
def test_requests_to_the_hub_grow_only_as_the_revisions_do(project, hub, listed):
    asked = []
    for count in (2, 4):
        for step in range(count):
            hub.push(f"step{step}", project.saved / "seed-0")
        project.write(checkpoints=[f"team/model@step{x}" for x in (range(count) if listed else "*")])
        shutil.rmtree("runs", ignore_errors=True)
        hub.requests.clear()
        assert len(project.run()) == count
        asked.append(sum(path.endswith("/refs") or "/revision/step" in path for path in hub.requests))
    hub.requests.clear()
    project.run()
    assert asked == [1, 1] and hub.requests == ["/api/models/team/model/refs"]


@pytest.mark.parametrize("entries", [["team/model@step*"], ["team/model@step1", "team/model@step2", "team/model"]])
def test_a_hub_that_never_answers_is_waited_for_once(project, hub, monkeypatch, entries):
    monkeypatch.setattr(hub_client, "TIMEOUT", 0.2)
    hub.held = threading.Event()
    project.write(checkpoints=entries)
    try:
        problems = [checkpoint.problem for checkpoint in read().checkpoints.values()]
    finally:
        hub.held.set()
    assert len(problems) == len(entries) and all("timed out" in x for x in problems) and len(hub.requests) == 1
