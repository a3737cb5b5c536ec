"""Attribution graphs, against autograd through the frozen model and dense, plain pruning."""

import json

import numpy as np
import pytest
from numpy.testing import assert_allclose

import circuit_plugin as cp
from circuit_plugin import InputError
from circuit_plugin.features.graphs import edges, influence

import slow
import slow_graph
import tiny

PROMPT = "When Mary and John met"
USUAL, OWN = ("mlp.hook_in", "hook_mlp_out"), ("hook_resid_mid", "mlp.hook_out")


@pytest.mark.parametrize(
    ("family", "kind", "hooks"),
    [
        ("gpt2", "cross", OWN),
        ("gpt2", "skip", USUAL),
        ("neox-parallel", "skip", USUAL),
        ("gptj", "relu", OWN),
        ("opt", "jump", USUAL),
        ("llama", "topk", USUAL),
        ("mistral", "cross", USUAL),
        ("gemma2", "skip", OWN),
        ("gemma3", "jump", USUAL),
        ("olmo2", "skip", USUAL),
        ("granite", "cross", OWN),
        ("mixtral", "relu", USUAL),
        ("bloom", "relu", USUAL),
    ],
)
def test_edges_equal_autograd_through_the_frozen_model(family, kind, hooks, tmp_path, monkeypatch):
    layers = {"n_layer" if family in ("gpt2", "gptj", "bloom") else "num_hidden_layers": 3}
    model = cp.load(tiny.module(family, **layers), tokenizer=tiny.tokenizer())
    tensors = slow_graph.write_transcoders(tmp_path, model, kind, hooks)
    monkeypatch.setattr(edges, "MOST_GROUP_BYTES", 4 * 6 * 24 * 5)
    # Their inputs are what enters the first block, which is not the embedding.
    skipped = ("input",) * (family in ("granite", "bloom"))
    expected = slow_graph.edges(
        model, tiny.module(family, **layers), slow.ids(model, PROMPT), tensors, kind, hooks, [7, 30]
    )
    nodes = {name for ends in expected for name in ends}
    expected = {ends: weight for ends, weight in expected.items() if not ends[0].startswith(skipped)}
    for middle in range(4):
        monkeypatch.setattr(edges, "_middle", lambda *_, middle=middle: middle)
        graph = cp.attribution_graph(model, PROMPT, transcoders=tmp_path, logits=[7, 30], check=False, tests=0)
        table = graph.adjacency.toarray()
        assert set(graph.nodes) == nodes
        found = [table[graph.numbers[target], graph.numbers[source]] for source, target in expected]
        assert_allclose(found, list(expected.values()), atol=1e-4)

    source = next(name for name in graph.strongest(99) if name.startswith("m0"))
    moved = graph.intervene(source, freeze="all").moved
    assert_allclose(list(moved.values()), [-graph.edges[source, target] for target in moved], atol=1e-4)


@pytest.mark.parametrize("family", ["qwen3", "gemma3", "olmo2"])
def test_without_biases_only_the_first_positions_mlps_are_a_constant(family):
    module = tiny.module(family)
    # A first token with no embedding leaves those MLPs nothing to write.
    module.get_input_embeddings().weight.data[0] = 0
    graph = cp.attribution_graph(cp.load(module, tokenizer=tiny.tokenizer()), PROMPT, max_nodes=10_000, tests=0)
    assert graph.details["active"] == (graph.kinds == "feature").sum() == 2 * 5 * 40
    assert_allclose(graph.adjacency.sum(axis=1), graph.readings, atol=2e-4)


@pytest.mark.parametrize("family", ["gpt2", "neox-parallel", "opt", "llama", "gemma2", "phi3"])
def test_neurons_that_are_left_out_become_the_error(family):
    model = tiny.model(family)
    whole, few = (cp.attribution_graph(model, PROMPT, max_nodes=count) for count in (10_000, 20))
    assert (few.kinds == "feature").sum() == 20 and few.completeness < whole.completeness == pytest.approx(1, abs=1e-4)
    assert_allclose(few.constants, [whole.constants[whole.numbers[name]] for name in few.nodes], atol=1e-4)
    one = cp.attribution_graph(model, PROMPT, max_nodes=20, logits=7)
    effects = cp.attribution_graph(model, PROMPT, max_nodes=10_000, logits=7)
    sizes = np.where(effects.kinds == "feature", np.abs(effects.effects), 0)
    assert set(one.strongest(20)) == {effects.nodes[node] for node in np.argsort(-sizes)[:20]}


def test_interventions_and_their_tests_equal_plain_hooks():
    model, ids = tiny.model("llama"), slow.ids(tiny.model("llama"), PROMPT)
    graph = cp.attribution_graph(model, ids, logits=7, against=9)
    outcome = graph.intervene(set_to={"m0.n3@2": 4.0}, freeze=None)
    assert_allclose(outcome.logits, slow_graph.with_neuron(model, ids, 0, 3, 2, 4.0), atol=1e-4)
    assert (graph.intervene(set_to={"m0.n3@2": 4.0}).logits - outcome.logits).abs().max() > 1e-3
    assert max(map(abs, graph.intervene(scale={"m0.n3": 1.0}).moved.values())) < 1e-4

    test, plain = graph.details["tests"][0], slow.run(model, ids)[0][-1]
    layer, neuron, at = map(int, test["node"].replace(".n", "@")[1:].split("@"))
    fall = plain - slow_graph.with_neuron(model, ids, layer, neuron, at, 0.0)
    assert test["real"] == pytest.approx(float(fall[7] - fall[9]), abs=1e-4)

    written = []
    for _ in range(3):
        written.append(int(slow_graph.with_neuron(model, ids + written, 1, 5, slice(1, None), 9.0).argmax()))
    assert graph.intervene(set_to={"m1.n5": 9.0}, freeze=None, generate=3).text == model.tokenizer.decode(written)


def dense_influence(table, weights):
    shares = np.abs(table) / np.abs(table).sum(1, keepdims=True).clip(1e-10)
    return shares, weights @ (np.linalg.inv(np.eye(len(table)) - shares) - np.eye(len(table)))


@pytest.mark.parametrize("seed", range(4))
def test_a_cut_equals_sorting_everything(seed):
    values = (np.random.default_rng(seed).random(5000) ** 8).astype(np.float32)
    ordered = np.sort(values)[::-1]
    for share in (0.01, 0.5, 0.98):
        assert (
            influence.cut(values, share)
            == ordered[np.searchsorted(ordered.cumsum(dtype=float), share * ordered.sum(dtype=float))]
        )


def test_scores_and_pruning_follow_their_definitions(tmp_path):
    model = tiny.model("llama")
    slow_graph.write_transcoders(tmp_path, model)
    graph = cp.attribution_graph(model, PROMPT, transcoders=tmp_path, check=False)
    shares, reach = dense_influence(graph.adjacency.toarray(), graph.probabilities)
    inputs, errors = (reach[graph.kinds == kind].sum() for kind in ("input", "error"))
    assert graph.replacement == pytest.approx(inputs / (inputs + errors), abs=1e-5)
    complete = np.average(1 - shares[:, graph.kinds == "error"].sum(1), weights=reach + graph.probabilities)
    assert graph.completeness == pytest.approx(complete, abs=1e-5)
    small = graph.prune(0.7, 0.9)
    assert len(small.nodes) < len(graph.nodes) and small.replacement == graph.replacement
    assert all(graph.edges[ends] == weight for ends, weight in small.edges.items())
    features = (
        small.adjacency.toarray()[small.kinds == "feature"],
        small.adjacency.toarray().T[small.kinds == "feature"],
    )
    assert all(side.any(1).all() for side in features)


def test_a_graph_is_saved_grouped_described_and_exported(tmp_path):
    model = tiny.model("llama")
    graph = cp.attribution_graph(model, PROMPT).describe([x.clean for x in tiny.task(6)])
    graph = graph.with_groups({"pair": graph.strongest(2)})
    graph.save(tmp_path / "graph.safetensors")
    again = cp.AttributionGraph.load(tmp_path / "graph.safetensors", model)
    assert again.nodes == graph.nodes and (again.adjacency != graph.adjacency).nnz == 0 and again.groups == graph.groups
    assert again.intervene("pair").moved == graph.intervene(graph.strongest(2)).moved
    with pytest.raises(InputError, match="other weights"):
        cp.AttributionGraph.load(tmp_path / "graph.safetensors", tiny.model("qwen3"))
    assert any(card["passages"] for card in graph.details["cards"].values())

    viewer = json.loads(cp.export(graph, tmp_path / "viewer.json").read_bytes())
    ids = [node["node_id"] for node in viewer["nodes"]]
    assert len(set(ids)) == len(ids) and {"slug", "scan", "prompt_tokens", "prompt"} <= set(viewer["metadata"])
    assert all({"feature", "layer", "ctx_idx", "feature_type", "jsNodeId", "clerp"} <= set(x) for x in viewer["nodes"])
    assert all({link["source"], link["target"]} <= set(ids) for link in viewer["links"])


def test_the_command_writes_a_page_and_keeps_the_readers_groups(circuits, tmp_path):
    command = "graph --model training/step-2 --prompt Mary --out graph"
    assert circuits(command)[0] == 0
    node = cp.AttributionGraph.load(tmp_path / "graph/graph.safetensors").strongest(1)
    (tmp_path / "graph/groups.json").write_text(json.dumps({"</script>": node}))
    assert circuits(command)[0] == 0
    assert cp.AttributionGraph.load(tmp_path / "graph/graph.safetensors").groups == {"</script>": node}
    assert circuits(command.replace("Mary", "John"))[0] == 2


def test_trained_transcoders_fit_their_own_model_and_hook(tmp_path):
    pytest.importorskip("sae_lens")
    model, texts = tiny.model("llama"), [x.clean for x in tiny.task(200)]
    cp.train_saes(model, tmp_path / "own", texts, kinds=["transcoder"], features=64, k=8, steps=300)
    graph = cp.attribution_graph(model, texts[0], transcoders=tmp_path / "own")
    assert max(graph.details["error_shares"]) < 0.2 and graph.replacement > 0.5
    with pytest.raises(InputError, match="does not fit this model"):
        cp.attribution_graph(
            cp.load(tiny.module("llama", seed=1), tokenizer=model.tokenizer), texts[0], transcoders=tmp_path / "own"
        )


@pytest.mark.parametrize(
    ("family", "options", "words"),
    [
        ("llama", {"prompt": " a" * 1100}, "limit is 1,024.*GB"),
        ("llama", {"prompt": ""}, "empty"),
        ("llama", {"prompt": [0, 9999]}, "no token 9999"),
        ("llama", {"logits": " Mary and"}, "2 tokens"),
        ("llama", {"against": 5}, "exactly one"),
        ("mixtral", {}, "mixtures of experts"),
        ("deepseek-v3", {}, "plain values"),
    ],
)
def test_mistakes_are_named(family, options, words):
    with pytest.raises(InputError, match=words):
        cp.attribution_graph(tiny.model(family), **{"prompt": PROMPT} | options)


def test_transcoders_of_another_width_or_with_damaged_files_are_refused(tmp_path):
    slow_graph.write_transcoders(tmp_path, tiny.model("phi"))
    with pytest.raises(InputError, match="width of 32"):
        cp.attribution_graph(tiny.model("llama"), PROMPT, transcoders=tmp_path)
    (tmp_path / "layer_0.safetensors").write_bytes(b"cut short")
    with pytest.raises(InputError, match="Cannot read .*layer_0"):
        cp.attribution_graph(tiny.model("phi"), PROMPT, transcoders=tmp_path)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"ablate": "m0.n3@2", "scale": {"m0.n3@2": 2}}, "two ways"),
        ({"ablate": "mine", "set_to": {"m0.n3": 2}}, "two ways"),
        ({"ablate": "m0.n3@2", "scale": 2}, "map names to numbers"),
        ({"ablate": "m0.n40@2"}, "2 layers of 40"),
    ],
)
def test_an_unclear_intervention_is_refused(options, words):
    graph = cp.attribution_graph(tiny.model("llama"), PROMPT, tests=0).with_groups({"mine": "m0.n3@2"})
    with pytest.raises(InputError, match=words):
        graph.intervene(**options)
