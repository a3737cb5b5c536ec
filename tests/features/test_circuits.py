"""Effects and evaluation, against slow runs of the plain model in float64."""

from collections import Counter
from functools import cache

import numpy as np
import pytest
import torch
from torch.autograd.functional import jvp

import circuit_plugin as cp
from circuit_plugin.evaluation.intervals import interval
from circuit_plugin.features.bases.names import Node

import planted
import saes
import tiny

SITES = ["input", "a0", "m0", "r0", "z1", "m1", "r1"]


@cache
def setup(architecture="standard"):
    model, made = tiny.model("gpt2", torch.float64), saes.random_saes(SITES, architecture=architecture)
    features = cp.attach_saes(model, made, tiny.task(), check=False)
    return model, {site: sae.to(dtype=torch.float64) for site, sae in made.items()}, features


def split(sae, x):
    """Features and error, side by side."""
    return torch.cat([sae.encode(x), x - sae(x)], 1)


def joined(sae, parts):
    return parts[:, :32] @ sae.W_dec + parts[:, 32:]


def only(node, parts):
    """`parts` with all but this node's entries at zero. The BOS has no nodes."""
    mask = torch.zeros_like(parts)
    rows = slice(1, None) if node.position is None else int(node.position)
    mask[rows, slice(32, None) if node.index is None else node.index] = 1
    return parts * mask


class Slow:
    """One pair's changes and total gradients at every node."""

    def __init__(self, model, made, pair, paired):
        self.model, self.made, self.pair = model, made, pair
        self.clean = {site: x.detach() for site, x in saes.run(model, pair.clean, SITES)[1].items()}
        other = saes.run(model, pair.corrupted, SITES)[1]
        self.changes = {
            s: split(made[s], x) - paired * split(made[s], other[s].detach()) for s, x in self.clean.items()
        }
        nudges = {site: torch.zeros_like(x, requires_grad=True) for site, x in self.changes.items()}
        logits, _ = saes.run(model, pair.clean, SITES, lambda site, x: x + joined(made[site], nudges[site]))
        found = torch.autograd.grad(saes.logit_diff(model, pair, logits), list(nudges.values()))
        self.gradients = dict(zip(nudges, found, strict=True))

    def effect(self, node):
        return float((only(node, self.changes[node.site]) * self.gradients[node.site]).sum())

    def edges(self, sender, receivers):
        """The Jacobian's product with the sender's change, while every other site is held at its clean value."""

        def arrivals(nudge):
            def hold(site, _):
                return self.clean[site] + (joined(self.made[site], nudge) if site == sender.site else 0)

            logits, arrived = saes.run(self.model, self.pair.clean, SITES, hold)
            return (
                *(split(self.made[site], arrived[site]) for site in SITES),
                saes.logit_diff(self.model, self.pair, logits),
            )

        change = only(sender, self.changes[sender.site])
        with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
            *moved, direct = jvp(arrivals, 0 * change, change)[1]
        found = {str(x): float((only(x, moved[SITES.index(x.site)]) * self.gradients[x.site]).sum()) for x in receivers}
        return found | {"logits": float(direct)}


@pytest.mark.parametrize(
    ("architecture", "paired", "positions"), [("standard", True, "token"), ("topk", False, None), ("gated", True, None)]
)
def test_nodes_and_edges_agree_with_a_brute_force_jacobian(architecture, paired, positions):
    (model, made, features), task = setup(architecture), tiny.task(3, mixed=positions is None)
    slow = [Slow(model, made, pair, paired) for pair in task]
    ranking = features.rank(task, "attribution", positions=positions, ablation=None if paired else "zero", batch_size=2)
    for name in list(ranking)[::7]:
        assert ranking[name] == pytest.approx(sum(each.effect(Node.parse(name)) for each in slow) / 3, abs=1e-6)
    circuit = features.connect(task, ranking.top(16), edges=1000)
    nodes, expected = [Node.parse(name) for name in circuit.nodes], Counter()
    for each in slow:
        for sender in nodes:
            expected.update({f"{sender}->{name}": value / 3 for name, value in each.edges(sender, nodes).items()})
    assert len(circuit.edges) > 20 and any(".error" in edge.partition("->")[0] for edge in circuit.edges)
    assert {edge: circuit.edges.get(edge, 0) for edge in expected} == pytest.approx(dict(expected), abs=1e-6)


def test_a_nodes_edges_add_up_to_its_effect_so_no_path_is_lost_or_counted_twice():
    (_, _, features), task = setup(), tiny.task(2)
    ranking = features.rank(task, "attribution", ablation="zero")
    graph = features.connect(task, ranking.top(len(ranking)), edges=10**6).to_networkx()
    leaving = dict(graph.out_degree(weight="effect"))
    assert {name: leaving[name] for name in ranking} == pytest.approx(dict(ranking), abs=1e-6)


def test_integrated_gradients_approach_a_sites_true_ablation():
    (model, _, features), task = setup(), tiny.task(2)
    true = 0
    for pair in task:
        other = saes.run(model, pair.corrupted, ["m0"])[1]["m0"]
        runs = saes.run(model, pair.clean)[0], saes.run(model, pair.clean, ["m0"], lambda *_, x=other: x)[0]
        true += float(saes.logit_diff(model, pair, runs[0] - runs[1]).detach()) / 2
    errors = [abs(sum(features.only(["m0"]).rank(task, steps=steps).values()) - true) for steps in (2, 16, 128)]
    assert errors[2] < errors[1] / 4 < errors[0] / 16 and errors[2] < 0.02 * abs(true)
    residual = [
        sum(x for name, x in features.rank(task, steps=64).items() if name.startswith(site)) for site in ("input", "r0")
    ]
    whole = cp.evaluate(model, task, cp.Circuit.empty(model))
    assert residual == pytest.approx([whole.model_metric - whole.empty_metric] * 2, rel=0.05)


@pytest.mark.parametrize("ablation", ["corrupted", "mean", "zero"])
def test_evaluation_agrees_with_slow_ablation(ablation, monkeypatch):
    monkeypatch.setattr("circuit_plugin.features.circuits.evaluation.has_behaviour", lambda *_: True)
    (model, made, features), task = setup("topk"), tiny.task(4, mixed=False)
    circuit = features.rank(task, "attribution", positions="token").top(150)
    others = [
        {s: split(made[s], x.detach()) for s, x in saes.run(model, pair.corrupted, SITES)[1].items()} for pair in task
    ]

    def metric(names, keep):
        total = 0
        for pair, other in zip(task, others, strict=True):

            def edit(site, x, other=other):
                parts = split(made[site], x)
                mask = sum(
                    (only(node, 1 + 0 * parts) for node in map(Node.parse, names) if node.site == site), 0 * parts
                )
                base = {"corrupted": other[site], "mean": sum(each[site] for each in others) / 4, "zero": 0 * parts}[
                    ablation
                ]
                mixed = torch.lerp(base, parts, mask if keep else 1 - mask)
                return torch.cat([x[:1], (joined(made[site], mixed) + made[site].b_dec)[1:]])

            total += float(saes.logit_diff(model, pair, saes.run(model, pair.clean, SITES, edit)[0]).detach())
        return total / 4

    result, plain = (
        features.evaluate(task, circuit, ablation=ablation, batch_size=3),
        set(circuit.nodes) - set(circuit.error_nodes),
    )
    whole, empty = metric([], False), metric([], True)
    expected = [
        (metric(names, keep) - empty) / (whole - empty) for keep in (True, False) for names in (circuit.nodes, plain)
    ]
    found = [
        result.faithfulness,
        result.faithfulness_without_errors,
        result.completeness,
        result.completeness_without_errors,
    ]
    assert found == pytest.approx(expected, abs=1e-5) and len({round(x, 4) for x in found}) == 4
    assert (result.model_metric, result.empty_metric) == pytest.approx((whole, empty), abs=1e-6)


def test_all_neurons_give_the_model_and_spans_serve_prompts_of_any_length():
    neurons, task = setup()[2].neurons(), tiny.task(5)
    ranking = neurons.rank(task, "attribution", positions="span", ablation="zero")
    assert {Node.parse(name).position for name in ranking} == {"start", "IO", "after IO", "last"}
    result = neurons.evaluate(task, ranking.top(len(ranking)), ablation="zero")
    assert result.error_nodes == 0 and result.metric == pytest.approx(result.model_metric, abs=1e-9)
    assert 0 < len(ranking.above(abs(list(ranking.values())[10]))) == 10


def test_a_circuit_keeps_its_positions_and_its_metric():
    features, task = setup()[2], tiny.task(3, mixed=False)
    ranking = features.rank(task, "attribution", positions="token", metric="log_prob")
    edges = [
        features.connect(each, ranking.top(5)).edges for each in (task, tiny.task(3, mixed=False, metric="log_prob"))
    ]
    assert edges[0] == edges[1]
    longer = cp.load_task(
        [
            {**row, "clean": row["clean"] + " to", "corrupted": row["corrupted"] + " to"}
            for row in tiny.rows(3, mixed=False)
        ]
    )
    with pytest.raises(cp.InputError, match="same shape"):
        features.evaluate(longer, ranking.top(5))


def test_cards_show_the_strongest_passages_and_survive_saving(tmp_path):
    model, texts = tiny.model(), [row["clean"] for row in tiny.rows(30)]
    sae = saes.random_sae("r1", metadata={"neuronpedia_id": "tiny/1-res"})
    unembedding = model.module.lm_head.weight * model.module.transformer.ln_f.weight
    features = cp.attach_saes(model, sae, texts, check=False)
    ranking = features.rank(tiny.task(), "attribution")
    name = next(name for name in ranking if "error" not in name)
    index = Node.parse(name).index
    (tmp_path / "labels.csv").write_text(f"Labels\n\nFeature;Annotation\nresid_1/{index};=1+1\n")
    circuit = features.describe(
        features.connect(tiny.task(), ranking.top(5)), texts, passages=3, annotations=tmp_path / "labels.csv"
    )
    card, peaks = (
        circuit.cards[name],
        {text: features.activations(text)["r1"][1:, index].max().item() for text in texts},
    )
    assert [each["activation"] for each in card.passages] == pytest.approx(sorted(peaks.values())[::-1][:3], abs=1e-5)
    assert "{before}{token}{after}".format(**card.passages[0]) in max(peaks, key=peaks.get)
    best = (unembedding @ (sae.W_dec[index] - sae.W_dec[index].mean())).topk(3).indices
    assert card.promotes[:3] == [model.tokenizer.decode([token]) for token in best.tolist()]
    assert card.link == f"https://www.neuronpedia.org/tiny/1-res/{index}"
    circuit.save(tmp_path / "circuit.json")
    ranking.save(tmp_path / "ranking.json")
    assert cp.FeatureCircuit.load(tmp_path / "circuit.json") == circuit
    assert list(cp.FeatureRanking.load(tmp_path / "ranking.json").items()) == list(ranking.items())
    assert circuit.to_networkx().nodes[name]["label"] == "=1+1"
    with pytest.raises(cp.InputError, match="other SAEs"):
        cp.attach_saes(model, saes.random_sae("r1", seed=5), texts, check=False).evaluate(tiny.task(), circuit)


def test_a_circuit_of_features_has_intervals_over_its_pairs():
    model, task = planted.model(0), planted.task(12, 0)
    features = cp.attach_saes(model, saes.random_sae("m0", 80), task, check=False)
    circuit = features.rank(task, "attribution").top(5)
    result, alone = features.evaluate(task, circuit), [features.evaluate(task[n : n + 1], circuit) for n in range(12)]
    metric, whole, empty = (
        np.array([getattr(x, name) for x in alone]) for name in ("metric", "model_metric", "empty_metric")
    )
    assert result.intervals["faithfulness"] == pytest.approx(interval(metric - empty, whole - empty), abs=1e-3)
    for name, (low, high) in result.intervals.items():
        assert low < getattr(result, name) < high


def test_on_unequal_pairs_the_empty_circuit_gives_the_corrupted_run():
    (model, _, features), task = setup(), cp.load_task(tiny.unequal_rows(6))
    ranking, edges = features.rank(task, "attribution"), cp.evaluate(model, task, cp.Circuit.empty(model))
    result = features.evaluate(task, ranking.top(len(ranking)))
    assert (result.model_metric, result.empty_metric) == pytest.approx((edges.model_metric, edges.empty_metric))
    assert result.metric != pytest.approx(result.empty_metric, abs=1e-3)
