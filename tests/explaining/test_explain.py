"""Direct effects, attention scores, roles and the account."""

import json

import numpy as np
import pytest
import torch

import circuit_plugin as cp
from circuit_plugin.explaining.roles import RULES, played_here, roles_of

import planted
import slow
import tiny


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        *(
            (family, {})
            for family in ("gpt2", "neox-parallel", "gemma2", "olmo2", "qwen3.5", "gemma4-small", "granite")
        ),
        *(("llama", {"metric": metric}) for metric in ("prob_diff", "log_prob", "kl")),
        *(("gpt2", {"ablation": ablation}) for ablation in ("mean", "zero")),
    ],
)
def test_direct_effects_add_up_to_the_gap_and_random_weights_have_no_roles(family, settings):
    model, task = tiny.model(family), cp.load_task(tiny.rows(5) + tiny.unequal_rows(2))
    about = cp.explain(model, task, cp.Circuit.full(model), **settings)
    result = cp.evaluate(model, task, cp.Circuit.empty(model), **settings)
    gap = (result.model_metric - result.empty_metric) * (-1 if settings.get("metric") == "kl" else 1)
    assert sum(node.direct_effect for node in about.values()) == pytest.approx(gap, rel=2e-3, abs=2e-5)
    assert about["a1.h0"].total_effect == pytest.approx(cp.patch_map(model, task, **settings)["a1.h0"], abs=1e-5)
    assert {node.name: node.roles for node in about.values() if node.roles} == {}


def test_under_zero_ablation_a_direct_effect_is_the_usual_logit_attribution():
    model, task = (
        cp.load(tiny.module("qwen3", torch.float64), tokenizer=tiny.tokenizer()),
        tiny.task(1, ablation="zero"),
    )
    _, outputs = slow.run(model, slow.ids(model, task[0].clean))
    final, module = sum(outputs.values())[-1], model.module
    scaled = outputs["a1.h2"][-1] * module.model.norm.weight * (final.square().mean() + 1e-6).rsqrt()
    expected = slow.logit_diff(model, task[0], module.lm_head(scaled).detach())
    assert cp.explain(model, task, cp.Circuit.full(model))["a1.h2"].direct_effect == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_every_head_with_a_pattern_has_attention(family):
    model = tiny.model(family)
    about = cp.explain(model, tiny.task(2), cp.Circuit.from_edges(model, ["a1.h0->logits"]))
    assert "previous token" in about["a1.h0"].scores
    assert ("previous token" in about["a0.h0"].scores) == (family != "qwen3.5")


def test_attention_figures_equal_the_models_own_weights():
    model, task = tiny.model("llama"), tiny.task(3)
    node, eager = cp.explain(model, task, cp.Circuit.full(model))["a1.h1"], tiny.module("llama")
    eager.set_attn_implementation("eager")
    to_name, to_copy, to_next = [], [], []
    for pair in task:
        ids = slow.ids(model, pair.clean)
        weights = eager(torch.tensor([ids]), output_attentions=True).attentions[1][0, 1].detach()
        to_name.append(weights[-1, ids.index(slow.ids(model, pair.answer[0])[1])])
        copies = [[k for k in range(1, q) if ids[k] == ids[q]] for q in range(len(ids))]
        to_copy.append(max(weights[q, keys].sum() for q, keys in enumerate(copies)))
        to_next.append(max(weights[q, [k + 1 for k in keys if k + 1 < q]].sum() for q, keys in enumerate(copies)))
    assert node.attends_from == "last" and node.attends_to["IO"] == pytest.approx(np.mean(to_name), abs=1e-5)
    assert node.scores["duplicate token here"] == pytest.approx(np.mean(to_copy), abs=1e-5)
    assert node.scores["induction here"] == pytest.approx(np.mean(to_next), abs=1e-5)


def test_a_role_needs_each_figure_unless_the_task_gives_no_occasion():
    assert not roles_of({"induction": 0.9, "induction here": 0.05})
    assert played_here(roles_of({"induction": 0.9, "induction here": 0.5})) == "induction"
    assert list(waived := roles_of({"induction": 0.9})) == ["induction"] and played_here(waived) is None
    assert not roles_of({"copy suppression": 0.9, "direct share": 0.2})
    assert list(roles_of({"copy suppression": 0.9, "direct share": -0.2})) == ["suppressor"]


def test_an_explanation_is_stored_drawn_and_printed(tmp_path):
    model, task = planted.model(0), planted.task(16, 0)
    about = cp.explain(model, task, cp.discover(model, task, "eap-ig").top(8))
    assert about.groups and all(node in about for nodes in about.groups.values() for node in nodes)
    assert all(role in RULES for node in about.values() for role in node.roles)
    about.save(tmp_path / "about.json")
    again = cp.Explanation.load(tmp_path / "about.json")
    assert str(again) == str(about) and again.to_table() == about.to_table()
    assert cp.export(again, tmp_path / "about.svg").read_text().count("logits") >= 1


def test_the_commands_print_and_export_a_runs_account(circuits, tmp_path):
    circuits("discover --model training/step-2 --task pairs.csv --method eap-ig --edges 8 --out run")
    code, printed, _ = circuits("explain run")
    assert code == 0 and "The behaviour is a gap of" in printed and "~" in printed
    full = json.loads(circuits("explain run --model training/step-2 --task pairs.csv --json")[1])
    assert all(node["is_patched"] for node in full["nodes"].values() if node["in_circuit"])
    assert circuits("explain run --out run/circuit.json")[0] == 2
    for name, options in [("a.svg", ""), ("b.csv", "--summary"), ("c.graphml", ""), ("d.png", "--edges 5")]:
        assert circuits(f"export run --out {name} {options}")[0] == 0
    assert (tmp_path / "b.csv").read_text().startswith("node,roles")
