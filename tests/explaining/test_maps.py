"""Patch maps, paths, backups and the lens, against the slow patcher and plain hooks."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

import circuit_plugin as cp
from circuit_plugin import InputError

import slow
import tiny

SHAPES = ["gpt2", "neox-parallel", "llama", "gemma2", "olmo2", "granite-moe", "qwen3.5", "gemma4-small"]


def ablating(model, task, cut, ablation="corrupted"):
    """The fall in the logit difference when `cut(pair, sender, receiver)` is the share of an edge that is ablated."""
    runs = [slow.measure(model, task, weight, ablation)[0].mean() for weight in (lambda *_: 1, lambda *x: 1 - cut(*x))]
    return runs[0] - runs[1]


@pytest.mark.parametrize("family", SHAPES)
def test_maps_of_nodes_equal_the_slow_patcher(family):
    model, task = tiny.model(family), cp.load_task(tiny.rows(2) + tiny.unequal_rows(1))
    effects = {**cp.patch_map(model, task), **cp.patch_map(model, task, of="mlps")}
    assert set(effects) == set(model.graph.senders[1:])
    for node in ("a0.h1", "m0", model.graph.senders[-2], model.graph.senders[-1], "a1.h0"):
        assert effects[node] == pytest.approx(ablating(model, task, lambda _, u, v, x=node: u == x), abs=1e-4)


def swapped(model, own, other, layer, position):
    """The logits on `own`, with the stream that enters a block taken from `other` at one position."""
    block, seen = model.module.get_submodule(model.architecture.blocks)[layer], []

    def hook(_, arguments):
        seen.append(arguments[0].clone())
        seen[-1][:, position] = seen[0][:, position]
        return seen[-1], *arguments[1:]

    with block.register_forward_pre_hook(hook):
        slow.plain_logits(model, other)
        return slow.plain_logits(model, own)


@pytest.mark.parametrize("family", SHAPES)
@pytest.mark.parametrize("direction", ["noise", "denoise"])
def test_maps_of_the_stream_equal_plain_hooks(family, direction):
    model, task = tiny.model(family), tiny.task(2, mixed=False)
    effects = cp.patch_map(model, task, of="residual", positions="token", direction=direction)
    for site, layer, position in [("input", 0, 2), ("r0", 1, 2), ("r0", 1, 6), ("r0", 1, 8), ("r0", 1, 1)]:
        changes = []
        for pair in task:
            own, other = (pair.clean, pair.corrupted)[:: 1 if direction == "noise" else -1]
            runs = slow.plain_logits(model, own), swapped(model, own, other, layer, position)
            changes.append(np.subtract(*(slow.logit_diff(model, pair, logits) for logits in runs)))
        expected = np.mean(changes) * (1 if direction == "noise" else -1)
        assert effects[f"{site}@{position}"] == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("ablation", ["corrupted", "mean"])
def test_a_head_at_one_position_equals_the_slow_patcher(ablation):
    model, task = tiny.model("llama"), tiny.task(3, mixed=False, ablation=ablation)
    effects, at = cp.patch_map(model, task, positions="token"), (torch.arange(9) == 6).float()[:, None]
    expected = ablating(model, task, lambda _, u, v: at * (u == "a0.h2"), ablation)
    assert effects["a0.h2@6"] == pytest.approx(expected, abs=1e-4) and abs(expected) > 1e-3


@pytest.mark.parametrize("metric", ["logit_diff", "kl"])
def test_restoring_the_last_stream_of_unequal_pairs_gives_the_whole_gap(metric):
    model = tiny.model("llama")
    rows = [
        row | {"span:first": row["clean"].split()[0]}
        for row in tiny.unequal_rows(12)
        if row["clean"].count(row["clean"].split()[0]) == 1
    ]
    task = cp.load_task(rows, metric=metric)
    result = cp.evaluate(model, task, cp.Circuit.empty(model))
    gap = (result.model_metric - result.empty_metric) * (-1 if metric == "kl" else 1)
    for direction in ("noise", "denoise"):
        assert cp.patch_map(model, task, "residual", direction=direction)["r1@last"] == pytest.approx(gap, abs=1e-4)


def test_estimates_are_eaps_node_scores_and_add_up_over_positions():
    model, task = tiny.model("gemma2"), tiny.task(4)
    expected, effects = cp.discover(model, task, "eap").node_scores, cp.patch_map(model, task, estimate=True)
    assert_allclose(list(effects.values()), [expected[name] for name in effects], atol=1e-5)
    by_span = cp.patch_map(model, task, estimate=True, positions="span[-1]")
    assert "IO[-1]" in by_span.spans
    assert_allclose(by_span.effects.sum(1), effects.effects[:, 0], atol=1e-5)


def test_a_denoising_estimate_is_near_the_exact_one_for_the_last_mlp():
    model, task = tiny.model("llama"), tiny.task(8)
    exact, estimate = (cp.patch_map(model, task, direction="denoise", estimate=x).effects[-4:] for x in (False, True))
    assert np.corrcoef(exact[:, 0], estimate[:, 0])[0, 1] > 0.8


def test_paths_equal_the_slow_patcher():
    model, task = tiny.model("llama"), tiny.task(2)
    found = cp.path_patch(model, task, ["a0.h1", "m0"], ["a1.h0<q>", "a1.h3<v>", "logits"])
    into = ("a1.h0<q>", "a1.kv1<v>", "logits")
    assert found["m0"] == pytest.approx(ablating(model, task, lambda _, u, v: u == "m0" and v in into), abs=1e-4)
    both = ablating(model, task, lambda _, u, v: u in ("m0", "a0.h1") and v in into)
    assert found.together == pytest.approx(both, abs=1e-4)
    assert sorted(cp.path_patch(model, task, None, "a1.h0")) == ["a0.h0", "a0.h1", "a0.h2", "a0.h3"]


def test_backups_are_the_growth_of_each_pairs_derivative():
    model, task = tiny.model("gpt2", torch.float64), tiny.task(2)
    found = cp.backups(model, task, ["a0.h1"])

    def size(removed):
        runs = [
            slow.measure(model, task, lambda _, u, v, x=x: 0 if u in removed else 1 + x * (u == "a1.h2"))[0]
            for x in (1e-5, -1e-5)
        ]
        return np.abs(runs[0] - runs[1]).mean() / 2e-5

    assert found["a1.h2"] == pytest.approx(size(["a0.h1"]) - size([]), abs=1e-6)
    assert "a0.h1" not in found and list(found.values()) == sorted(found.values(), reverse=True)


def test_the_lens_equals_the_models_hidden_states():
    model, task = tiny.model("llama"), tiny.task(3)
    lens, module = cp.logit_lens(model, task), model.module
    with torch.no_grad():
        runs = [module(torch.tensor([slow.ids(model, x.clean)]), output_hidden_states=True) for x in task]
        logits = [module.lm_head(module.model.norm(run.hidden_states[1][0, -1])) for run in runs]
    assert lens.metric[1] == pytest.approx(
        np.mean([slow.logit_diff(model, *x) for x in zip(task, logits, strict=True)]), abs=1e-5
    )
    chances = [run.logits[0, -1].softmax(0)[slow.ids(model, x.answer[0])[1]] for x, run in zip(task, runs, strict=True)]
    assert lens.probability[-1] == pytest.approx(np.mean(chances), abs=1e-6) and lens.sites == ["input", "r0", "r1"]


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda m, t: cp.patch_map(m, t, of="head"), "Did you mean 'heads'"),
        (lambda m, t: cp.patch_map(m, t, direction="denoise", ablation="mean"), "none under mean"),
        (lambda m, t: cp.patch_map(m, t, estimate=True, metric="kl"), "cannot use KL"),
        (lambda m, t: cp.patch_map(m, t, granularity="head"), "Unknown option"),
        (lambda m, t: cp.path_patch(m, t, ["m1"], ["m0"]), "m1 writes after"),
        (lambda m, t: cp.backups(m, t, []), "No node is named"),
        (lambda m, t: cp.backups(m, t, ["a9.h9"]), "Unknown node 'a9.h9'"),
    ],
)
def test_mistakes_are_named(call, words):
    with pytest.raises(InputError, match=words):
        call(tiny.model(), tiny.task(3))
