"""Other types and devices, against float32 on the CPU."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

import circuit_plugin as cp
from circuit_plugin.methods.catalogue import METHODS

import planted
import tiny

ACCELERATOR = torch.accelerator.current_accelerator(check_available=True)
on_gpu = pytest.mark.gpu


def pair(family, dtype, device):
    """The same weights twice: as asked for, and in float32 on the CPU."""
    modules = tiny.module(family, dtype).to(device), tiny.module(family, dtype).float()
    return [cp.load(module, tokenizer=tiny.tokenizer()) for module in modules]


@pytest.mark.parametrize("device", ["cpu", pytest.param(ACCELERATOR, marks=on_gpu, id="gpu")])
@pytest.mark.parametrize("family", ["gpt2", "neox-parallel", "llama", "gemma2"])
def test_bfloat16_stays_near_float32(family, device):
    models, task = pair(family, torch.bfloat16, device), tiny.task(24)
    for method in ("eap", "eap-ig"):
        narrow, wide = (cp.discover(model, task, method).scores for model in models)
        assert 0 < np.linalg.norm(narrow - wide) < 0.08 * np.linalg.norm(wide)
    circuit = tiny.random_circuit(models[0].graph, 0.6, 0)
    narrow, wide = (cp.evaluate(model, task, circuit).pair_metric for model in models)
    assert np.linalg.norm(narrow - wide) < 0.08 * np.linalg.norm(wide)


@on_gpu
@pytest.mark.parametrize("family", tiny.FAMILIES)
@pytest.mark.parametrize("ablation", ["corrupted", "mean"])
def test_a_gpu_gives_the_cpus_results(family, ablation, tmp_path):
    models, task = pair(family, torch.float32, ACCELERATOR), tiny.task(ablation=ablation)
    cache, circuit = cp.record_activations(models[0], task, tmp_path), tiny.random_circuit(models[0].graph, 0.6, 0)
    scores, metric = cp.discover(models[1], task, "eap").scores, cp.evaluate(models[1], task, circuit).pair_metric
    for stored in (None, cache):
        assert_allclose(cp.discover(models[0], task, "eap", activations=stored).scores, scores, atol=1e-4)
        assert_allclose(cp.evaluate(models[0], task, circuit, activations=stored).pair_metric, metric, atol=1e-4)


@on_gpu
@pytest.mark.parametrize("method", sorted(set(METHODS) - {"exact"}))
def test_every_method_ranks_alike_on_a_gpu(method, saved):
    task = planted.task(16, 0)
    there, here = (cp.discover(cp.load(saved / "seed-0", device=x), task, method) for x in (ACCELERATOR, "cpu"))
    assert set(there.top(6).edges) == set(here.top(6).edges)
