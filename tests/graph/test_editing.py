"""Circuits in the hand: sets, nodes, and positions that are written out."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import circuit_plugin as cp
from circuit_plugin import InputError

import slow
import tiny


@pytest.mark.parametrize("seed", range(3))
def test_circuits_combine_as_sets_do(seed):
    a, b = (tiny.random_circuit(cp.Graph(2, 4, 2), 0.4, seed + more) for more in (0, 10))
    own, other = set(a.edges), set(b.edges)
    assert [set(x.edges) for x in (a | b, a & b, a - b)] == [own | other, own & other, own - other]
    assert len(a | b) == len(own | other)
    with pytest.raises(InputError, match="different graphs"):
        a | cp.Circuit.full(cp.Graph(1, 2, 2))


def test_without_takes_nodes_inputs_and_edges():
    full = cp.Circuit.full(cp.Graph(2, 4, 2))
    gone = {name: set(full.edges) - set(full.without(name).edges) for name in ("a1.h0", "a1.h0<k>", "m0->m1", "m0")}
    assert gone["a1.h0"] == {x for x in full.edges if "a1.h0" in x}
    assert gone["a1.h0<k>"] == {x for x in full.edges if x.endswith("a1.kv0<k>")}
    assert gone["m0->m1"] == {"m0->m1"} and gone["m0"] == {x for x in full.edges if "m0" in x}
    with pytest.raises(InputError, match="Unknown node 'a5.h0'"):
        full.without("a5.h0")


def test_a_rankings_edges_into_and_out_of_a_node_keep_its_order():
    ranking = cp.discover(tiny.model(), tiny.task(3), "eap", positions="span")
    assert ranking.into("a1.h2").edges == [x for x in ranking if "->a1.h2<" in x]
    leaving = ranking.out_of("m0")
    assert leaving.edges == [x for x in ranking if x.startswith("m0->")]
    assert leaving.scores.tolist() == [ranking[x] for x in leaving.edges]
    pytest.importorskip("pandas")
    assert leaving.to_pandas()["edge"].tolist() == leaving.edges


def test_edges_with_positions_run_as_on_the_tasks_own_graph():
    model = tiny.model()
    rows = [row | {"span:IO": " ".join(row["clean"].split()[1:3])} for row in tiny.rows(3, mixed=False)]
    task, ending = cp.load_task(rows), ["a0.h1->logits@{}"]

    def metric(first, last, graph=model):
        edges = [f"input->a0.h1<v>@{at}" for at in first] + [ending[0].format(last)]
        return cp.evaluate(model, task, cp.Circuit.from_edges(graph, edges), ablation="mean").pair_metric

    whole = metric([2, 3], 8)
    assert_allclose(metric(["IO"], "last"), whole, atol=1e-6)
    assert_allclose(
        metric(["IO"], "last", cp.discover(model, task, "eap", positions="span[-1]").graph), whole, atol=1e-6
    )
    assert_allclose(metric(["IO[-1]"], "last"), metric([3], 8), atol=1e-6)
    assert np.abs(metric(["IO[-1]"], "last") - whole).max() > 1e-4
    with pytest.raises(InputError, match="Unknown span 'subject'"):
        metric(["subject"], "last")
    with pytest.raises(InputError, match="some have none"):
        cp.Circuit.from_edges(model, ["m0->logits@last", "input->m0"])


def test_a_written_circuit_is_knocked_out_at_its_own_positions_alone():
    model, task = tiny.model(), tiny.task(2)
    circuit, baseline = cp.Circuit.from_edges(model, ["input->m0@IO"]), model.baseline(task, positions="span")
    with pytest.raises(InputError, match="no complement"):
        circuit.complement()
    with model.trace(baseline.clean):
        model.knock_out(circuit, baseline)
        logits = model.output.logits[:, -1].save()
    expected = cp.evaluate(model, task, cp.evaluate(model, task, circuit).circuit.complement()).pair_metric
    assert_allclose([slow.logit_diff(model, *x) for x in zip(task, logits.detach(), strict=True)], expected, atol=1e-5)


def test_attribution_within_a_circuit_is_the_slow_patchers_derivative():
    model, task = tiny.model("llama"), tiny.task(2)
    circuit = tiny.random_circuit(model.graph, 0.6, 0).prune()
    ranking, kept = cp.discover(model, task, "eap", within=circuit), set(circuit.edges)
    best = next(iter(ranking))

    def at(step):
        return slow.measure(model, task, lambda _, u, v: (f"{u}->{v}" in kept) + step * (f"{u}->{v}" == best))[0].mean()

    assert ranking[best] == pytest.approx((at(0.01) - at(-0.01)) / 0.02, rel=5e-3)
    assert set(ranking.graph.names(np.flatnonzero(ranking.scores))) <= kept
    result, along = cp.evaluate(model, task, circuit), cp.discover(model, task, "eap-ig", within=circuit, steps=24)
    assert along.scores.sum() == pytest.approx(result.metric - result.empty_metric, abs=0.01)
