"""Other types and devices, against float32 on the CPU."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

import circuit_plugin as cp
from circuit_plugin.engine import projections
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


def test_sixteen_bit_logits_are_not_rounded_to_a_large_offset():
    module, task = tiny.module("llama", torch.bfloat16), tiny.task(8, metric="prob_diff")
    module.lm_head.bias = torch.nn.Parameter(torch.zeros(module.lm_head.out_features, dtype=torch.bfloat16))
    found = []
    for offset in (0, 1024):
        module.lm_head.bias.data.fill_(offset)
        model = cp.load(module, tokenizer=tiny.tokenizer())
        found += [cp.evaluate(model, task, cp.Circuit.empty(model)).pair_kl, cp.discover(model, task, "eap").scores]
    assert_allclose(found[2], found[0], atol=2e-3)
    assert np.linalg.norm(found[3] - found[1]) < 0.02 * np.linalg.norm(found[1])


def test_the_widened_product_has_the_plain_ones_value_and_gradient(monkeypatch):
    monkeypatch.setattr(projections, "WIDENED_ROWS", 4)
    generator = torch.Generator().manual_seed(0)
    x, weight = torch.randn(3, 5, generator=generator, requires_grad=True), torch.randn(10, 5, generator=generator)
    found = [projections.Widened.apply(x, weight.bfloat16()), x @ weight.bfloat16().float().T]
    torch.testing.assert_close(*found)
    torch.testing.assert_close(*(torch.autograd.grad(each.square().sum(), x) for each in found))
