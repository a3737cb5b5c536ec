"""Nodes, receivers and circuits inside the user's own trace."""

import pytest
import torch
from nnsight.intervention.interleaver import OutOfOrderError
from torch.testing import assert_close

import circuit_plugin as cp
from circuit_plugin import InputError

import slow
import tiny

PROMPT, OTHER = "<s>When Mary and John met John gave to", "<s>When Anna and John met Tom gave to"
some_families = pytest.mark.parametrize(
    "family", ["gpt2", "gptj", "neox-parallel", "opt", "llama", "gemma2", "granite"]
)


def differences(model, task, logits):
    return [slow.logit_diff(model, pair, row[-1].detach()) for pair, row in zip(task, logits, strict=True)]


def slow_run(model, text, weight=None, ablated=None):
    return slow.run(model, model.tokenizer(text).input_ids, weight, ablated)


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_applying_or_knocking_out_a_circuit_reproduces_evaluate(family):
    model, task = tiny.model(family), tiny.task(4)
    circuit, baseline = tiny.random_circuit(model.graph, 0.6, 1), model.baseline(task)
    with model.trace(baseline.clean):
        model.apply_circuit(circuit, baseline)
        applied = model.output.logits.save()
    with model.trace(baseline.clean):
        model.knock_out(circuit, baseline)
        knocked = model.output.logits.save()
    for logits, result in zip(
        (applied, knocked), cp.evaluate(model, task, [circuit, circuit.complement()]), strict=True
    ):
        assert differences(model, task, logits) == pytest.approx(result.pair_metric, abs=1e-4)


@pytest.mark.parametrize("ablation", ["corrupted", "mean", "position-mean", "zero"])
def test_circuits_by_span_and_granularity_under_each_ablation(ablation):
    model, task = tiny.model("llama"), tiny.task(4, ablation=ablation)
    graph = cp.discover(model, task, "eap", positions="span", granularity="head").graph
    circuit, baseline = tiny.random_circuit(graph, 0.6, 0), model.baseline(task, positions="span")
    with model.trace(baseline.clean):
        model.apply_circuit(circuit, baseline)
        logits = model.output.logits.save()
    assert differences(model, task, logits) == pytest.approx(cp.evaluate(model, task, circuit).pair_metric, abs=1e-4)


def test_a_circuit_composes_with_native_edits():
    model = tiny.model()
    circuit, baseline = tiny.random_circuit(model.graph, 0.6, 2), model.baseline(OTHER)
    with model.trace(PROMPT):
        model.apply_circuit(circuit, baseline)
        model.transformer.h[0].attn.c_proj.input[..., :6] = 0
        model.transformer.h[0].mlp.output = model.transformer.h[0].mlp.output * 2
        found = model.output.logits.save()
    with model.trace(PROMPT):
        model.apply_circuit(circuit, baseline)
        model.node("a0.h0").output = 0
        model.node("m0").output *= 2
        by_name = model.output.logits.save()

    edited = cp.load(tiny.module("gpt2"), tokenizer=model.tokenizer)
    block = edited.module.transformer.h[0]
    with torch.no_grad():
        block.attn.c_proj.weight[:6] = 0
        for weight in block.mlp.c_proj.parameters():
            weight *= 2
    edges = set(circuit.edges)
    expected, _ = slow_run(edited, PROMPT, lambda u, v: float(f"{u}->{v}" in edges), slow_run(model, OTHER)[1])
    assert_close([found[0], by_name[0]], [expected, expected], atol=1e-4, rtol=0)


def test_an_edit_to_a_norms_output_composes_or_is_refused():
    model = tiny.model()
    baseline, into_mlp = model.baseline(OTHER), cp.Circuit.from_edges(model, ["input->m0", "a0.h1->m0"])
    with model.trace(PROMPT):
        model.transformer.h[0].ln_2.output[:] = 0
        alone = model.output.logits.save()
    with model.trace(PROMPT):
        model.knock_out(into_mlp, baseline)
        model.transformer.h[0].ln_2.output[:] = 0
        both = model.output.logits.save()
    assert_close(both, alone, atol=1e-5, rtol=0)
    with pytest.raises(InputError, match="ln_1's output was edited"):  # noqa: SIM117
        with model.trace(PROMPT):
            model.knock_out(into_mlp, baseline)
            model.transformer.h[0].ln_1.output[:] = 0


@some_families
def test_reading_gives_each_output_and_changes_nothing(family):
    model = tiny.model(family)
    expected_logits, expected = slow_run(model, PROMPT)
    with model.trace(PROMPT):
        outputs = {name: model.node(name).output[0] for name in model.graph.senders}.save()
        model.receiver("logits").input.save()
        logits = model.output.logits.save()
    assert_close(outputs, expected, atol=1e-5, rtol=1e-4)
    assert torch.equal(logits[0], expected_logits)


@some_families
@pytest.mark.parametrize("node", ["input", "a0.h2", "m0"])
def test_setting_a_node_equals_ablating_all_its_edges(family, node):
    model = tiny.model(family)
    other = slow_run(model, OTHER)[1]
    with model.trace(PROMPT):
        model.node(node).output = other[node]
        assigned = model.output.logits.save()
    with model.trace(PROMPT):
        model.node(node).output[:] = other[node]
        in_place = model.output.logits.save()
    expected, _ = slow_run(model, PROMPT, lambda sender, _: float(sender != node), other)
    assert_close([assigned[0], in_place[0]], [expected, expected], atol=1e-4, rtol=0)


def test_zeroing_a_head_equals_the_same_edit_by_hand():
    model = tiny.model("llama")
    with model.trace(PROMPT):
        model.node("a1.h2").output = 0
        named = model.output.logits.save()
    with model.trace(PROMPT):
        model.model.layers[1].self_attn.o_proj.input[..., 16:24] = 0
        by_hand = model.output.logits.save()
    assert_close(named, by_hand, atol=1e-5, rtol=0)
    assert (named[0] - slow_run(model, PROMPT)[0]).abs().max() > 0.01


@some_families
def test_setting_a_receiver_changes_it_alone(family):
    model = tiny.model(family)
    clean, other = slow_run(model, PROMPT)[1], slow_run(model, OTHER)[1]
    change, shared = other["input"] - clean["input"], model.graph.receivers[-3]
    names = [shared, "a1.h1<q>", shared.replace("<v>", "<k>"), "m1", "logits"]
    with model.trace(PROMPT):
        for name in names[:2]:
            model.receiver(name).input = model.receiver(name).input + change
        for name in names[2:]:
            model.receiver(name).input[:] += change
        logits = model.output.logits.save()
    expected, _ = slow_run(model, PROMPT, lambda u, v: float(not (u == "input" and v in names)), other)
    assert_close(logits[0], expected, atol=1e-4, rtol=0)


def test_each_invoke_has_its_own_edits():
    model = tiny.model()
    short, baseline = "<s>When Mary met", model.baseline("<s>When Anna met")
    with model.trace() as tracer:
        with tracer.invoke(PROMPT):
            plain = model.output.logits.save()
        with tracer.invoke(short):
            model.apply_circuit(cp.Circuit.empty(model), baseline)
            empty = model.output.logits.save()
    assert_close(plain[0], slow_run(model, PROMPT)[0], atol=1e-4, rtol=0)
    assert_close(empty[0, -1], slow_run(model, "<s>When Anna met")[0][-1], atol=1e-4, rtol=0)


@pytest.mark.parametrize("pairs", [1, 2])
def test_a_receivers_gradient_gives_the_eap_score(pairs):
    model, task = tiny.model(), tiny.task(pairs, mixed=False)
    clean, corrupted = (["<s>" + getattr(pair, side) for pair in task] for side in ("clean", "corrupted"))
    right, wrong = (
        [slow.ids(model, getattr(pair, kind)[0])[1] for pair in task] for kind in ("answer", "wrong_answer")
    )
    with model.trace(corrupted):
        before = model.node("a0.h1").output.save()
    with model.trace(clean):
        delta, read = model.node("a0.h1").output - before, model.receiver("a1.h3<k>").input
        last = model.output.logits[:, -1]
        (gradient,) = torch.autograd.grad((last[range(pairs), right] - last[range(pairs), wrong]).mean(), read)
        score = (delta * gradient).sum().item().save()
    assert score == pytest.approx(cp.discover(model, task, "eap")["a0.h1->a1.h3<k>"], rel=1e-3)


@pytest.mark.parametrize("node", ["input", "a0.h1", "m0"])
def test_an_edit_that_comes_too_late_is_an_error(node):
    model = tiny.model()
    with pytest.raises(OutOfOrderError):  # noqa: SIM117
        with model.trace(PROMPT):
            model.node(node).output.save()
            model.node("m1").output.save()
            model.node(node).output = 0


def test_misuse_is_explained():
    model = tiny.model()
    baseline = model.baseline("<s>When Anna")
    with pytest.raises(InputError, match="only inside `with model.trace"):
        model.node("m0").output = 0
    with pytest.raises(InputError, match="Did you mean 'a1.h3'"):
        model.node("a1h3")
    with pytest.raises(InputError, match=r"have \[9\] tokens and the baseline's \[3\]"):  # noqa: SIM117
        with model.trace(PROMPT):
            model.apply_circuit(cp.Circuit.full(model), baseline)


@pytest.mark.parametrize("family", ["gemma4-small", "gemma4-experts"])
def test_a_native_edit_inside_gemma4s_mlp_composes_with_a_circuit(family):
    model, task = tiny.model(family), tiny.task(1)
    circuit, baseline = tiny.random_circuit(model.graph, 0.6, 1), model.baseline(task)
    with model.trace(baseline.clean):
        model.apply_circuit(circuit, baseline)
        model.model.layers[1].mlp.output = model.model.layers[1].mlp.output * torch.arange(24)
        found = model.output.logits.save()
    edited, edges = cp.load(tiny.module(family), tokenizer=model.tokenizer), set(circuit.edges)
    edited.module.model.layers[1].mlp.down_proj.weight.data *= torch.arange(24)[:, None]
    ablated = slow.ablated_outputs(model, task, task[0], "corrupted")
    expected, _ = slow.run(edited, slow.ids(model, task[0].clean), lambda u, v: float(f"{u}->{v}" in edges), ablated)
    assert_close(found[0], expected, atol=1e-3, rtol=0)


def test_an_input_that_is_no_one_tensor_is_refused():
    model = tiny.model("gemma4-small")
    with pytest.raises(InputError, match="an embedding for each layer"), model.trace(PROMPT):
        model.node("input").output.save()
