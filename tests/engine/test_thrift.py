"""Results under a budget that not even one pair fits."""

import pytest
from numpy.testing import assert_allclose

import circuit_plugin as cp
from circuit_plugin.engine import thrift
from circuit_plugin.methods import acdc

import tiny


@pytest.mark.parametrize("family", ["gpt2", "neox-parallel", "gemma2", "olmo2", "mixtral", "gemma4-small"])
def test_recomputing_positions_in_parts_changes_no_result(family, monkeypatch):
    model, task = tiny.model(family), cp.load_task(tiny.rows(1) + tiny.unequal_rows(1))
    circuits, recomputed = [tiny.random_circuit(model.graph, share, 0) for share in (0.5, 0.9)], []

    def checkpoint(function, part, own=thrift.checkpoint, **options):
        recomputed.append(part.shape[-2])
        return own(function, part, **options)

    def results(memory):
        scores = [cp.discover(model, task, method, memory=memory).scores for method in ("eap", "eap-ig")]
        return scores + [result.pair_metric for result in cp.evaluate(model, task, circuits, memory=memory)]

    monkeypatch.setattr(thrift, "checkpoint", checkpoint)
    expected = results(None)
    assert not recomputed
    for found, plain in zip(results(1e-6), expected, strict=True):
        assert_allclose(found, plain, atol=3e-5)
    assert max(recomputed) == 4


def test_masks_learn_the_same_in_parts():
    model, task = tiny.model("llama"), tiny.task(4)
    found = [cp.discover(model, task, effort=0.01, memory=memory) for memory in (None, 1e-6)]
    assert found[0].order[:8].tolist() == found[1].order[:8].tolist()


@pytest.mark.parametrize("rows", [tiny.rows(5), tiny.unequal_rows(5)], ids=["equal", "unequal"])
def test_acdc_finds_the_same_when_it_streams_its_pairs(rows, monkeypatch):
    model, task = tiny.model(), cp.load_task(rows)
    options = {"candidates": cp.discover(model, task, "eap").fill(45), "tau": 0.002}
    held = cp.discover(model, task, "acdc", **options)
    monkeypatch.setattr(acdc, "_Held", None)
    monkeypatch.setattr(acdc, "CPU_HELD_BYTES", 0)
    streamed = cp.discover(model, task, "acdc", batch_size=2, **options)
    assert streamed.circuit == held.circuit and 0 < len(held.circuit) < 45
    assert_allclose(streamed.scores, held.scores, atol=1e-5)
