"""Files for other tools, figures and notebooks."""

import csv
import gzip
import json
from pathlib import Path
from xml.etree import ElementTree

import networkx as nx
import numpy as np
import pytest
import torch
from matplotlib.colors import to_hex

import circuit_plugin as cp
from circuit_plugin.cli.summary import out
from circuit_plugin.graph.loading import as_circuit
from circuit_plugin.picture import HURTS

import planted
import tiny

THEIRS = {
    "cfg": {"n_layers": 1, "n_heads": 1, "parallel_attn_mlp": False, "d_model": 8},
    "nodes": {
        "input": {"in_graph": True},
        "a0.h0": {"in_graph": True},
        "m0": {"in_graph": False},
        "logits": {"in_graph": True},
    },
    "edges": {
        name: {"score": score, "in_graph": name in ("input->a0.h0<v>", "a0.h0->logits")}
        for name, score in zip(
            [
                "input->a0.h0<q>",
                "input->a0.h0<k>",
                "input->a0.h0<v>",
                "input->m0",
                "input->logits",
                "a0.h0->m0",
                "a0.h0->logits",
                "m0->logits",
            ],
            [0.1, 0.0, -0.4, 0.7, 1e-9, 0.3, -0.6, 0.2],
            strict=True,
        )
    },
}


def test_their_graph_comes_back_unchanged(tmp_path):
    (tmp_path / "in.json.gz").write_bytes(gzip.compress(json.dumps(THEIRS).encode()))
    ranking = cp.load_edges(tmp_path / "in.json.gz")
    assert ranking.circuit.edges == ["a0.h0->logits", "input->a0.h0<v>"] and next(iter(ranking)) == "input->m0"
    ranking.save(tmp_path / "kept.parquet")
    assert json.loads(cp.export(cp.load_edges(tmp_path / "kept.parquet"), tmp_path / "out.json").read_text()) == THEIRS


@pytest.mark.parametrize("family", ["gpt2", "llama", "neox-parallel", "gemma2"])
@pytest.mark.parametrize("size", [0, 30])
def test_our_graphs_have_their_shape_and_come_back(family, size, tmp_path):
    model = tiny.model(family)
    ranking = cp.discover(model, tiny.task(3), "eap")
    stored = json.loads(cp.export(ranking, tmp_path / "a.json", edges=size).read_text())
    back = cp.load_edges(tmp_path / "a.json")
    assert back.circuit == ranking.top(size) and np.allclose(back.scores, ranking.scores)
    grouped = model.graph.n_kv_heads == 2
    assert stored["edges"]["m0->a1.h3<v>"]["score"] == ranking["m0->a1.kv1<v>" if grouped else "m0->a1.h3<v>"]
    assert ("a0.h0->m0" in stored["edges"]) != model.graph.parallel and stored["cfg"][
        "d_model"
    ] == model.config.hidden_size

    tensors = torch.load(cp.export(ranking, tmp_path / "a.pt", edges=size), weights_only=True)
    assert tensors["edges_scores"].shape == (1 + 2 * 5, 2 * 13 + 1) and tensors["nodes_in_graph"].shape == (11,)
    # By their order: m0 follows the input and four heads; layer 1's last v follows a layer, four q and four k.
    assert float(tensors["edges_scores"][5, 13 + 11]) == pytest.approx(stored["edges"]["m0->a1.h3<v>"]["score"])
    assert int(tensors["edges_in_graph"].sum()) == sum(edge["in_graph"] for edge in stored["edges"].values())


def test_their_query_heads_scores_add_up_and_half_a_shared_input_is_no_circuit(tmp_path):
    model = tiny.model("llama")
    edges = {"input->a0.h0<k>": {"score": 1, "in_graph": True}, "input->a0.h1<k>": {"score": 2, "in_graph": False}}
    (tmp_path / "a.json").write_text(
        json.dumps({"cfg": THEIRS["cfg"] | {"n_layers": 2, "n_heads": 4}, "nodes": {}, "edges": edges})
    )
    ranking = cp.load_edges(tmp_path / "a.json", model)
    assert ranking["input->a0.kv0<k>"] == 3 and ranking.circuit is None
    with pytest.raises(cp.InputError, match="only some of the heads"):
        cp.export(ranking, tmp_path / "a.csv")


def their_file(folder, nodes, edges=(), heads=2):
    stored = {"cfg": THEIRS["cfg"] | {"n_layers": 2, "n_heads": heads}, "nodes": nodes, "edges": dict(edges)}
    (folder / "theirs.json").write_text(json.dumps(stored))
    return folder / "theirs.json"


def among(graph, nodes):
    """The edges between these nodes, where no input is shared."""
    return {x for x in graph.names(np.arange(len(graph))) if set(x.split("<")[0].split("->")) <= {*nodes, "logits"}}


@pytest.mark.parametrize("first", [9.0, float("nan")])
def test_a_file_of_node_scores_ranks_the_edges_among_its_best_nodes_first(tmp_path, first):
    scores = {"input": first, "a1.h0": -5, "m0": 4, "a0.h1": 3, "m1": -2, "a0.h0": 1, "a1.h1": 0.5}
    nodes = {name: {"in_graph": False, "score": score} for name, score in scores.items()}
    ranking = cp.load_edges(their_file(tmp_path, nodes, {"m0->m1": {"score": 0.0, "in_graph": False}}))
    for count in range(2, len(scores)):
        expected = among(ranking.graph, list(scores)[:count])
        assert set(ranking.top(len(expected)).edges) == expected
    assert ranking["m0->a1.h0<v>"] == 4 and len(as_circuit(ranking)) == len(ranking)
    ranking.save(tmp_path / "kept.parquet")
    assert list(cp.load_edges(tmp_path / "kept.parquet")) == list(ranking)


@pytest.mark.parametrize("member", [True, {"in_graph": True}, {"in_graph": 1}])
def test_a_circuit_of_whole_nodes_has_the_edges_among_them(tmp_path, member):
    ranking = cp.load_edges(their_file(tmp_path, dict.fromkeys(["input", "a0.h1", "m1"], member)))
    assert set(as_circuit(ranking).edges) == among(ranking.graph, ["input", "a0.h1", "m1"])
    with pytest.raises(cp.InputError, match="no scores, so it has no other size"):
        as_circuit(ranking, 3)
    grouped = cp.load_edges(
        their_file(tmp_path, dict.fromkeys(["input", "a0.h1"], member), heads=4), tiny.model("llama")
    )
    assert {"input->a0.kv0<v>", "input->a0.h1<q>"} < set(grouped.circuit.edges) and len(grouped.circuit) == 5


def test_a_file_of_scores_alone_is_no_empty_circuit_and_one_of_zeros_is_refused(tmp_path):
    scored = their_file(tmp_path, {}, {"input->logits": {"score": 2, "in_graph": False}})
    assert as_circuit(cp.load_edges(scored)).edges[0] == "input->logits"
    with pytest.raises(cp.InputError, match="no scores, and no edge or node"):
        cp.load_edges(their_file(tmp_path, {}, {"input->logits": {"score": 0, "in_graph": False}}))


def test_a_submission_keeps_the_order_of_a_method_whose_scores_do_not_give_it(tmp_path):
    ranking = cp.discover(planted.model(0), planted.task(8, 0), "eap-acdc")
    path = cp.export(ranking, tmp_path / "ioi_gpt2", to="mib")
    scores = {name: edge["score"] for name, edge in json.loads(path.read_text())["edges"].items()}
    assert path.name == "importances.json" and sorted(scores, key=scores.get, reverse=True) == list(ranking)


@pytest.mark.parametrize("text", ["=1+1", "</script>", "{{x}}", "$a_$"])
def test_a_users_words_stay_text(text, tmp_path):
    rows = [{**row, f"span:{text}": row["span:IO"], "span:IO": None} for row in tiny.rows(3)]
    circuit = cp.discover(tiny.model(), cp.load_task(rows), "eap", positions="span").top(400)
    spans = {row["span"] for row in csv.DictReader(cp.export(circuit, tmp_path / "a.csv").open())}
    assert ("'" * (text[0] == "=") + text) in spans
    graph = nx.read_graphml(cp.export(circuit, tmp_path / "a.graphml"))
    assert graph.number_of_edges() == len(circuit) and text in {span for *_, span in graph.edges(data="span")}
    features = cp.FeatureCircuit({f"m0.f1@{text}": 1.0}, {f"m0.f1@{text}->logits": 1.0})
    drawn = ElementTree.parse(cp.export(features, tmp_path / "a.svg"))
    assert f"f1@{text}" in [element.text for element in drawn.iter()]
    assert "<script" not in features._repr_html_().replace("</script", "<script")


def test_figures_and_tables(tmp_path):
    model, task = planted.model(0), planted.task(8, 0)
    ranking = cp.discover(model, task, "eap")
    result = cp.evaluate(model, task, ranking.top(4))
    assert cp.export(ranking, tmp_path / "a.png", edges=4).read_bytes().startswith(b"\x89PNG")
    assert all(label in cp.draw(ranking.top(4))._repr_svg_() for label in (">0.1<", ">MLP 0<", ">1.2<", "into v"))
    assert "logits" in cp.draw(cp.Circuit.empty(model))._repr_svg_()
    assert (
        ranking.to_table()["edge"].to_pylist() == list(ranking)
        and result.to_table().column("kl").to_numpy().mean() == result.kl
    )
    assert "a1.h2-&gt;logits" in ranking._repr_html_() and "100 more rows" in ranking._repr_html_()
    assert "faithfulness" in result._repr_html_() and "<iframe" in cp.study(model, task, ranking.top(4))._repr_html_()


def test_a_graph_exported_at_another_size_does_not_stand_for_the_methods_own(tmp_path):
    ranking = cp.discover(planted.model(0), planted.task(8, 0), "learned", edges=30, effort=0.1)
    back = cp.load_edges(cp.export(ranking, tmp_path / "a.json", edges=4))
    assert back.chosen() == back.chosen(4) == ranking.top(4) != ranking.top(30) == back.chosen(30)


def test_exported_ranks_are_not_drawn_as_effects(tmp_path):
    model, task = planted.model(0), planted.task(8, 0)
    ranking = cp.discover(model, task, "exact", candidates=cp.discover(model, task, "eap"), keep=8)
    back = cp.load_edges(cp.export(ranking, tmp_path / "a.json"))
    assert "helps" in cp.draw(ranking.top(8))._repr_svg_() and "helps" not in cp.draw(back.top(8))._repr_svg_()


def test_a_feature_is_coloured_by_its_own_effect():
    circuit = cp.FeatureCircuit({"m0.f1@after subject": -1.0}, {"m0.f1@after subject->logits": 0.1})
    axes = cp.draw(circuit).axes[0]
    assert to_hex(axes.patches[-1].get_facecolor()) == HURTS and "f1@after subject" in [
        x.get_text() for x in axes.texts
    ]


def test_their_graph_is_compared_with_ours_under_grouped_queries(circuits):
    ranking = cp.discover(tiny.model("llama"), tiny.task(3), "eap")
    stored = json.loads(cp.export(ranking, "a.json", edges=30).read_text())
    Path("theirs.json").write_text(json.dumps({key: stored[key] for key in THEIRS}))
    ranking.top(30).save("ours.json")
    assert json.loads(circuits("compare theirs.json ours.json --json")[1])["overlap"] == 1


ON = "--model training/step-2 --task pairs.csv"


def test_the_commands(circuits):
    for run, step in [("a", 2), ("b", 10)]:
        assert (
            circuits(f"discover --model training/step-{step} --task pairs.csv --edges 4 --effort 0.1 --out {run}")[0]
            == 0
        )
    page = Path("a/report.html").read_text()
    assert "carry the behaviour" in page and "held-out pairs" in page
    assert circuits("report a --out again")[0] == 0 and Path("again/report.html").read_text() == page
    assert "12 held-out pairs" in circuits(f"report a {ON} --with minimality --with stability --out more")[1]
    assert "Minimality" in Path("more/report.html").read_text()

    assert (
        circuits("export a/ranking.parquet --out graph.json")[0] == circuits("export a/study.json --out a.svg")[0] == 0
    )
    assert circuits("export a/study.json --curves --out curves.svg")[0] == 0
    assert "KL from the model" in Path("curves.svg").read_text() and "logits" in Path("a.svg").read_text()
    assert json.loads(circuits(f"evaluate {ON} --circuit graph.json --json")[1])["faithfulness"] > 0.95
    assert circuits(f"report graph.json {ON} --out imported")[0] == 0
    found = json.loads(
        circuits(
            "compare a/circuit.json b/ranking.parquet --model training/step-2 --model training/step-10 "
            "--task pairs.csv --json"
        )[1]
    )
    assert found["overlap"] == 1 and [run["second"]["faithfulness"] > 0.95 for run in found["runs"]] == [True, True]
    assert "Rank correlation" in circuits("compare a/ranking.parquet b/ranking.parquet")[1]
    Path("bad.json.gz").write_bytes(gzip.compress(b"{}" * 99)[:20])
    for command, message in [
        ("export graph.pt --out a.csv", "pickle"),
        ("export graph.json --out a.xls", "Unknown format"),
        ("export a/study.json --edges 2 --out a.svg", "only its own size"),
        ("export a/study.json --out a.csv", "exported as pictures"),
        ("export graph.json --curves --out a.svg", "has no curves"),
        ("compare bad.json.gz graph.json", "Cannot read"),
    ]:
        Path("graph.pt").touch()
        code, _, err = circuits(command)
        assert code == 2 and message in err


def test_an_audit_has_a_report_for_each_partition_and_an_overview(circuits):
    Path("audit.toml").write_text('checkpoints = ["training/*"]\ntasks = ["pairs.csv"]\nmethods = ["eap"]\nedges = 4')
    assert circuits("audit audit.toml")[0] == 0
    overview, page = Path("runs/index.html").read_text(), Path("runs/training_step-10/pairs/eap/report.html")
    assert 'href="./training_step-10/pairs/eap/report.html"' in overview and "No check fails" in overview
    written = page.read_text()
    page.unlink()
    assert "1 of 2" in circuits("audit audit.toml")[2] and page.read_text() == written and "held-out pairs" in written


def test_an_audits_table_keeps_names_whole_in_a_narrow_terminal(circuits, monkeypatch):
    Path("training").rename(name := "pythia-70m-deduped-finetuned")
    Path("audit.toml").write_text(
        f'checkpoints = ["{name}/*"]\ntasks = ["pairs.csv"]\nmethods = ["eap"]\nedges = 4\nreports = false'
    )
    for width, beside in [(80, False), (120, True)]:
        monkeypatch.setattr(out, "_width", width)
        lines = circuits("audit audit.toml")[1].splitlines()
        (row,) = [line for line in lines if line.startswith(f"{name}_step-10")]
        assert ("stable" in row) == beside and max(map(len, lines[:-1])) <= width
