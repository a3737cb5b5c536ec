import json
import re
from pathlib import Path

import networkx as nx
import numpy as np
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose

import circuit_plugin as cp
from circuit_plugin import Circuit, Graph, InputError, Ranking
from circuit_plugin.graph.ranking import falling_order

import tiny

GPT2 = Graph(12, 12, 12)


def ranked(graph, scores):
    values = np.zeros(len(graph), dtype=np.float32)
    values[graph.indices(scores)] = list(scores.values())
    return Ranking.by_magnitude(graph, values)


def test_gpt2_small_has_the_published_counts():
    assert (len(GPT2.nodes), len(GPT2.senders), len(GPT2.receivers), len(GPT2)) == (158, 157, 445, 32_491)


def test_published_circuits_exist_and_reach_the_logits():
    ioi, greater_than = cp.published_circuit("ioi"), cp.published_circuit("greater-than")
    assert set(ioi.edges) == set(
        json.loads((Path(__file__).parents[1] / "data/gpt2_ioi_published_edges.json").read_text())
    )
    assert (len(ioi), len(greater_than)) == (963, 235)
    assert ioi.prune() == ioi and greater_than.prune() == greater_than


def test_a_head_feeds_its_own_mlp_only_in_sequential_blocks():
    assert "a0.h0->m0" in Circuit.full(tiny.model("neox-sequential"))
    with pytest.raises(InputError, match="m0 is read before a0.h0 is written"):
        Circuit.from_edges(tiny.model("neox-parallel"), ["a0.h0->m0"])


def test_grouped_keys_and_values_belong_to_their_own_head():
    circuit = Circuit.from_edges(Graph(1, 4, 2), ["input->a0.kv1<v>", "a0.h3->logits"])
    assert circuit.nodes == ["input", "a0.h2", "a0.h3", "logits"]
    assert circuit.prune() == circuit
    assert not Circuit.from_edges(circuit.graph, ["input->a0.kv0<v>", "a0.h3->logits"]).prune().edges
    assert set(circuit.to_networkx().edges()) == {("input", "a0.h2"), ("input", "a0.h3"), ("a0.h3", "logits")}


@pytest.mark.parametrize("granularity", ["qkv", "head", "layer"])
@pytest.mark.parametrize("spans", [(), ("first", "after it")])
def test_every_name_leads_back_to_its_edge(granularity, spans):
    graph = Graph(2, 4, 2, granularity=granularity, positions="span" if spans else None, spans=spans)
    assert graph.indices(Circuit.full(graph).edges).tolist() == list(range(len(graph)))


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("a9.h9->logit", "Did you mean 'logits'"),
        ("a12.h0->logits", "Unknown sender 'a12.h0'"),
        ("m0->a1.h1", "Unknown receiver"),
        ("m0 logits", "sender->receiver"),
    ],
)
def test_unknown_edges_are_named(name, message):
    with pytest.raises(InputError, match=re.escape(message)):
        Circuit.from_edges(GPT2, [name])


def test_top_ranks_by_magnitude_and_says_so():
    ranking = ranked(GPT2, {"input->logits": 3, "input->m0": -5, "m0->logits": 1})
    assert list(ranking)[:3] == ["input->m0", "input->logits", "m0->logits"]
    assert ranking["input->m0"] == -5 and ranking.provenance["ranked_by"] == "absolute score"
    two = ranking.top(2)
    assert two.edges == ["input->logits"] and two.provenance["edges_asked"] == 2
    assert ranking.fill(1).edges == ["input->logits"] and len(ranking.fill(3)) == 3
    with pytest.raises(InputError, match="number of edges is 0.5"):
        ranking.top(0.5)


def test_a_chain_that_never_reaches_the_logits_goes_whole():
    assert not Circuit.from_edges(GPT2, ["input->m0", "m0->m1", "m1->m2"]).prune().edges


@pytest.mark.parametrize("seed", range(20))
def test_pruning_keeps_exactly_the_edges_on_a_path(seed):
    circuit = tiny.random_circuit(Graph(3, 4, 2, parallel=seed % 2 == 0), 0.15, seed)
    network = circuit.to_networkx()
    network.add_nodes_from(["input", "logits"])
    on_a_path = {
        name
        for sender, node, name in network.edges(keys=True)
        if nx.has_path(network, "input", sender) and nx.has_path(network, node, "logits")
    }
    assert set(circuit.prune().edges) == on_a_path
    assert circuit.prune().prune() == circuit.prune()


@pytest.mark.parametrize("family", ["llama", "gemma2"])
@pytest.mark.parametrize("ablation", ["corrupted", "mean"])
@pytest.mark.parametrize("positions", [None, "token", "span"])
def test_pruning_never_changes_a_result(family, ablation, positions):
    model, task = tiny.model(family), tiny.task(3, mixed=False, ablation=ablation)
    graph = cp.discover(model, task, "eap", positions=positions).graph
    circuits = [
        Circuit(graph, tiny.random_circuit(graph, 0.2, seed).indices, None, {"ablation": ablation}) for seed in range(6)
    ]
    pruned = [circuit.prune() for circuit in circuits]
    assert sum(map(len, pruned)) < sum(map(len, circuits))
    before, after = ([result.pair_kl for result in cp.evaluate(model, task, each)] for each in (circuits, pruned))
    assert_allclose(before, after, atol=1e-5)


def test_saved_files_come_back_whole_with_what_made_them(tmp_path):
    ranking = cp.discover(tiny.model("llama"), tiny.task(), "acdc", tau=0.02, positions="span", seed=3)
    ranking.save(tmp_path / "ranking.parquet")
    ranking.top(40).save(tmp_path / "circuit.json")
    loaded, circuit = Ranking.load(tmp_path / "ranking.parquet"), Circuit.load(tmp_path / "circuit.json")
    assert list(loaded.items()) == list(ranking.items()) and loaded.provenance == ranking.provenance
    assert len(loaded.circuit) and loaded.circuit == ranking.circuit
    assert circuit.edges == ranking.top(40).edges and circuit.scores.tolist() == ranking.top(40).scores.tolist()
    assert {"model", "task", "metric", "sign", "ablation", "bos", "versions", "ranked_by"} < set(circuit.provenance)
    assert circuit.provenance["seed"] == 3 and {"weights", "tokenizer"} < set(circuit.provenance["model"])
    assert sorted(path.name for path in tmp_path.iterdir()) == ["circuit.json", "ranking.parquet"]


def test_a_failed_save_leaves_the_old_file(tmp_path, monkeypatch):
    path, ranking = tmp_path / "ranking.parquet", ranked(Graph(1, 2, 2), {"m0->logits": 1})
    ranking.save(path)

    def write_half(*_):
        raise OSError("disk full")

    monkeypatch.setattr("pyarrow.parquet.ParquetWriter.write_table", write_half)
    with pytest.raises(OSError, match="disk full"):
        ranking.save(path)
    assert Ranking.load(path)["m0->logits"] == 1 and list(tmp_path.iterdir()) == [path]


def test_damaged_newer_and_foreign_files_are_refused(tmp_path):
    path, stored = tmp_path / "circuit.json", Circuit.from_edges(GPT2, ["m0->logits"]).to_dict()
    cases = {
        json.dumps({**stored, "format_version": 2}): "Upgrade circuit-plugin",
        json.dumps({**stored, "edges": ["m99->logits"]}): "no edge 'm99->logits'",
        json.dumps(stored)[:50]: "Give a circuit saved by",
        "[]": "Give a circuit saved by",
    }
    for text, message in cases.items():
        path.write_text(text)
        with pytest.raises(InputError, match=message):
            Circuit.load(path)
    with pytest.raises(InputError, match="Give a ranking saved by"):
        Ranking.load(path)


@pytest.mark.parametrize(
    ("best", "why"),
    [
        (["input->m0", "m0->m1"], "enters the logits"),
        (["m0->m1", "m1->logits"], "leaves the input"),
        (["input->m0", "m1->logits"], "lies on a whole path"),
    ],
)
def test_an_empty_top_says_why(best, why):
    graph = Graph(2, 2, 2)
    scores = np.zeros(len(graph))
    scores[graph.indices(best)] = 1
    ranking = Ranking.by_magnitude(graph, scores)
    with pytest.warns(UserWarning, match=f"none of the best 2 edges {why}") as caught:
        circuit = ranking.top(2)
    assert caught[0].filename == __file__ and not circuit and why in circuit.provenance["why_empty"]
    assert "why_empty" not in ranking.top(len(graph)).provenance | ranking.top(0).provenance


@pytest.mark.parametrize("granularity", ["qkv", "head", "layer"])
def test_columns_of_names_agree_with_names_one_by_one(granularity):
    graph = Graph(3, 4, 2, granularity=granularity, positions="span", spans=("start", "a->b", "last"))
    edges = np.random.default_rng(0).permutation(len(graph))
    assert graph.name_column(edges).to_pylist() == graph.names(edges)
    assert graph.column_indices(graph.name_column(edges)).tolist() == edges.tolist()
    for wrong in ["m2->m0@last", "m0->m1", "m0", "m9->logits@last"]:
        with pytest.raises(InputError, match=wrong):
            graph.column_indices(pa.array(["m0->m1@start", wrong]))


@pytest.mark.parametrize("seed", range(3))
def test_the_quick_sort_of_scores_is_the_plain_one(seed):
    sizes = np.abs(np.random.default_rng(seed).normal(size=500).round(1) * 10.0 ** (15 * seed - 20)).astype(np.float32)
    assert falling_order(sizes).tolist() == np.argsort(-sizes, kind="stable").tolist()
