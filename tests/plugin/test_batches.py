"""Precision, memory budgets and the activation cache."""

from types import SimpleNamespace

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from numpy.testing import assert_allclose

import circuit_plugin as cp
from circuit_plugin import InputError
from circuit_plugin.engine.thrift import Thrift
from circuit_plugin.runner.batching import Batcher

import slow
import tiny


def test_an_overflow_stops_the_run_and_names_the_pair():
    module, tokenizer = tiny.module("llama", torch.float16), tiny.tokenizer()
    model = cp.load(module, tokenizer=tokenizer)
    module.model.embed_tokens.weight.data[tokenizer("!").input_ids] = torch.inf
    rows = tiny.rows(4)
    rows[2] = {**rows[2], **{side: rows[2][side].replace(" met", "! met") for side in ("clean", "corrupted")}}
    task = cp.load_task(rows)
    for run in (
        lambda: cp.discover(model, task, "eap"),
        lambda: cp.discover(model, task, "acdc"),
        lambda: cp.discover(model, task, "edge-pruning"),
        lambda: cp.evaluate(model, task, cp.Circuit.empty(model)),
    ):
        with pytest.raises(InputError, match="^Row 3 of the table gave a value that is not finite"):
            run()


def test_bfloat16_adds_up_in_float32():
    model, rows = tiny.model("llama", torch.bfloat16), tiny.rows(4, mixed=False)
    few = cp.discover(model, cp.load_task(rows), "eap")
    many = cp.discover(model, cp.load_task(rows * 500), "eap", batch_size=4)
    assert many.scores.dtype == np.float32
    assert_allclose(many.scores, few.scores, rtol=1e-4, atol=1e-6)
    assert np.corrcoef(few.scores, cp.discover(tiny.model("llama"), cp.load_task(rows), "eap").scores)[0, 1] > 0.99


@pytest.mark.parametrize("seed", range(10))
def test_batches_keep_to_the_budget_and_cover_each_pair_once(seed):
    rng = np.random.default_rng(seed)
    examples = [{"clean": [0] * length, "corrupted": None, "positions": []} for length in rng.integers(1, 60, 50)]
    net = SimpleNamespace(fuses_attention=True, thrift=Thrift())
    batches = list(
        Batcher(net, {"batch_size": None, "per_token": 1, "per_chunk": 0, "per_answer": 0}, 100, 100).map(
            examples, list
        )
    )
    assert sorted(index for indices, _ in batches for index in indices) == list(range(50))
    assert all(sum(len(example["clean"]) for example in batch) <= 100 for _, batch in batches)


def test_batches_shrink_when_memory_runs_out():
    model, task, sizes = tiny.model(), tiny.task(16), []

    def needing(most):
        def metric(logits, target):
            sizes.append(len(logits))
            if len(logits) > most:
                torch.empty(2**60, dtype=torch.uint8)
            return (logits * target.answer).sum(-1)

        return metric

    expected = cp.discover(model, task, "eap", metric=needing(16)).scores
    assert_allclose(cp.discover(model, task, "eap", metric=needing(3)).scores, expected, atol=1e-5)
    assert sizes[:2] == [16, 16] and sizes[-1] <= 3
    with pytest.raises(InputError, match="alone.*does not fit in memory"):
        cp.discover(model, task, "eap", metric=needing(0))
    sizes.clear()
    cp.discover(model, task, "eap", metric=needing(16), memory=3e-4)
    assert 1 < max(sizes) < 8


@pytest.mark.parametrize("family", ["gpt2", "neox-parallel", "gemma2"])
def test_the_cache_stands_in_for_the_models_runs(tmp_path, family, monkeypatch):
    model, task = tiny.model(family), tiny.task()
    cache = cp.record_activations(model, task, tmp_path, batch_size=3)
    for method in ("eap", "eap-ig"):
        assert_allclose(
            cp.discover(model, task, method, activations=cache).scores,
            cp.discover(model, task, method).scores,
            atol=1e-5,
        )
    circuit = tiny.random_circuit(model.graph, 0.6, 0)
    expected = cp.evaluate(model, task[2:], circuit)
    monkeypatch.setattr("circuit_plugin.engine.record.Recording.record", None)
    found = cp.evaluate(model, task[2:], circuit, activations=cp.Activations(tmp_path))
    assert_allclose([found.pair_kl, found.pair_model_metric], [expected.pair_kl, expected.pair_model_metric], atol=1e-5)


@pytest.mark.parametrize("first_difference", ["first token", "last token"])
def test_the_cache_serves_prompts_with_no_prefix_or_little_else(tmp_path, first_difference):
    shape = "{1}{0}" if first_difference == "first token" else "{0}{1}"
    rows = [
        {**row, "clean": shape.format(row["clean"], " Mary"), "corrupted": shape.format(row["clean"], " Tom")}
        for row in tiny.rows(4)
    ]
    model, task = tiny.model("gemma2"), cp.load_task(rows, bos=False)
    cache = cp.record_activations(model, task, tmp_path)
    found, expected = (cp.discover(model, task, "eap-ig", per_pair=True, activations=x) for x in (cache, None))
    assert_allclose(found.pair_scores, expected.pair_scores, atol=1e-5)


@pytest.mark.parametrize("family", ["gemma2", "granite"])
def test_a_cache_in_bfloat16_is_exact_and_no_larger_than_foretold(tmp_path, family):
    model, task = tiny.model(family, torch.bfloat16), tiny.task(1)
    cache = cp.record_activations(model, task, tmp_path)
    (shard,) = tmp_path.glob("*.parquet")
    cells = [cell for row in pq.read_table(shard).drop("tokens").to_pylist() for cell in row.values()]
    assert sum(map(len, cells)) == cp.check(model, task).cost.cache_bytes
    assert_allclose(*(cp.discover(model, task, "eap", activations=x).scores for x in (cache, None)), atol=1e-6)


def test_the_cache_is_plain_parquet(tmp_path):
    model = tiny.model()
    cp.record_activations(model, tiny.task(2), tmp_path)
    rows = [row for shard in tmp_path.glob("*.parquet") for row in pq.read_table(shard).to_pylist()]
    assert len(rows) == 4
    for row in rows:
        stored = np.frombuffer(row["m1"], "<f4").reshape(len(row["tokens"]), -1)
        assert_allclose(stored, slow.run(model, row["tokens"])[1]["m1"], atol=1e-5)


def test_a_cache_that_does_not_match_is_never_used(tmp_path):
    model, task, circuit = tiny.model(), tiny.task(), cp.Circuit.empty(tiny.model())
    cache = cp.record_activations(model, task, tmp_path)
    with pytest.raises(InputError, match="other weights"):
        cp.evaluate(cp.load(tiny.module("gpt2", seed=1), tokenizer=model.tokenizer), task, circuit, activations=cache)
    with pytest.raises(InputError, match="does not hold row 1"):
        cp.evaluate(model, tiny.task(seed=1), circuit, activations=cache)
    shard = next(tmp_path.glob("*.parquet"))
    damaged = bytearray(shard.read_bytes())
    damaged[500] ^= 1
    shard.write_bytes(damaged)
    with pytest.raises(InputError, match=shard.name):
        cp.evaluate(model, task, circuit, activations=cache)
