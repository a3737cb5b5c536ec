"""Backward rules change gradients as they say, and no forward value."""

import pytest
import torch
from numpy.testing import assert_allclose

import circuit_plugin as cp
from circuit_plugin.engine.batch import Batch
from circuit_plugin.engine.record import Recording
from circuit_plugin.engine.rules import PLAIN
from circuit_plugin.runner.experiment import Experiment

import slow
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


class Tempered(torch.autograd.Function):
    @staticmethod
    def forward(ctx, scores):
        ctx.soft = (scores / 2).softmax(-1)
        return scores.softmax(-1)

    @staticmethod
    def backward(ctx, gradient):
        return ctx.soft * (gradient - (gradient * ctx.soft).sum(-1, keepdim=True))


@pytest.mark.parametrize("method", ["relp", "gim"])
@pytest.mark.parametrize("family", ["llama", "mistral"])
def test_relp_and_gim_equal_plain_autograd_under_their_papers_rules(method, family, monkeypatch):
    model, task = tiny.model(family), tiny.task(1)
    found, module, entering = cp.discover(model, task, method).node_scores["input"], tiny.module(family), []
    module.set_attn_implementation("eager")
    shares = {"gate_proj": 0.5, "up_proj": 0.5} | (
        {"q_proj": 0.25, "k_proj": 0.25, "v_proj": 0.5} if method == "gim" else {}
    )
    for path, part in module.named_modules():
        if "Norm" in type(part).__name__:
            part.register_forward_hook(with_scale_held)
        elif share := shares.get(path.rpartition(".")[2]):
            part.register_forward_hook(lambda _, __, y, share=share: share * y + (1 - share) * y.detach())
        elif path.endswith("act_fn") and method == "relp":
            part.register_forward_hook(lambda _, x, y: x[0] * (y / x[0]).detach())
    if method == "gim":
        monkeypatch.setattr(torch.nn.functional, "softmax", lambda scores, **_: Tempered.apply(scores))
    module.model.embed_tokens.register_forward_hook(lambda _, __, y: entering.append(y))
    logits = module(torch.tensor([slow.ids(model, task[0].clean)])).logits[0, -1]
    module(torch.tensor([slow.ids(model, task[0].corrupted)]))
    right, wrong = (slow.ids(model, x[0])[1] for x in (task[0].answer, task[0].wrong_answer))
    (gradient,) = torch.autograd.grad(logits[right] - logits[wrong], entering[0])
    assert found == pytest.approx((gradient * (entering[0] - entering[1])).sum().item(), abs=1e-4)


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_the_rules_run_on_every_family_or_say_why_not(family):
    model, task = tiny.model(family), tiny.task(2)
    assert cp.discover(model, task, "gim").scores.any()
    if family == "gpt-oss":
        with pytest.raises(cp.InputError, match="no module for their activation"):
            cp.discover(model, task, "relp")
    else:
        assert cp.discover(model, task, "relp").scores.any()
