"""Backward rules change gradients as they say, and no forward value."""

import pytest
import torch
from numpy.testing import assert_allclose

from circuit_plugin.engine.batch import Batch
from circuit_plugin.engine.norm import PLAIN
from circuit_plugin.engine.record import Recording
from circuit_plugin.runner.experiment import Experiment

import tiny


def with_scale_held(norm, inputs, _):
    """A hook that computes a norm again, with its scale as a constant."""
    x, is_layer_norm = inputs[0], isinstance(norm, torch.nn.LayerNorm)
    x = x - x.mean(-1, keepdim=True) if is_layer_norm else x
    scale = (x.square().mean(-1, keepdim=True) + (norm.eps if is_layer_norm else norm.variance_epsilon)).rsqrt()
    return x * scale.detach() * norm.weight + (norm.bias if is_layer_norm else 0)


@pytest.mark.parametrize("family", ["gpt2", "neox-parallel", "llama", "exaone4"])
def test_holding_the_norms_scales_equals_plain_autograd_with_detached_scales(family):
    model, task = tiny.model(family), tiny.task(1)
    found = []
    with Experiment(model, task) as experiment, torch.enable_grad():
        net, (example,) = experiment.host.net, experiment.examples
        batch = Batch([{**example, "corrupted": None}], net.device)
        for rules in (PLAIN, {**PLAIN, "hold_norm_scale": True}):
            run = Recording(net, batch, rules=rules).record(lambda x: x.detach().requires_grad_())
            logit = net.logits(run.inputs[-1], None, rules)[0, 5]
            found.append((logit.item(), batch.spread(torch.autograd.grad(logit, run.embedded)[0])))

    module, entering = tiny.module(family), []
    for path, part in module.named_modules():
        if "Norm" in type(part).__name__ and not path.endswith(("q_norm", "k_norm")):
            part.register_forward_hook(with_scale_held)
    module.get_submodule(model.layout["blocks"])[0].register_forward_pre_hook(lambda _, x: entering.append(x[0]))
    (expected,) = torch.autograd.grad(module(torch.tensor([example["clean"]])).logits[0, -1, 5], entering)

    (plain_logit, plain), (held_logit, held) = found
    assert held_logit == pytest.approx(plain_logit, abs=1e-5)
    assert_allclose(held, expected, atol=1e-4)
    assert (plain - expected).abs().max() > 1e-2
