"""Remote work against NDIF's own server code, which runs another Python and does not have this package."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

import circuit_plugin as cp
from circuit_plugin.runner.ndif.backend import Backend
from circuit_plugin.runner.ndif.client import Client

import planted
import saes
import tiny
from processes import CIRCUITS, SERVERS, Ndif, Processes

pytestmark = pytest.mark.integration

METRIC = "def answer_probability(logits, target):\n    return (logits.softmax(-1) * target.answer).sum(-1)\n"


@pytest.fixture(scope="module")
def serving(tmp_path_factory):
    """Gives a server for a tiny model of a family, or for the one with a planted circuit."""
    started = {}

    def server(family, dtype="float32"):
        if (family, dtype) not in started:
            home = tmp_path_factory.mktemp("ndif")
            planted.save(planted.model(0) if family == "planted" else tiny.model(family), home / "model")
            started[family, dtype] = Ndif(Processes(home), home / "model", dtype)
        return started[family, dtype]

    yield server
    for each in started.values():
        each.processes.__exit__()


def test_every_method_equals_its_local_result_from_a_wheel(serving, installed, tmp_path):
    ndif = serving("llama")
    assert subprocess.run([SERVERS / "python", "-I", "-c", "import circuit_plugin"], capture_output=True).returncode
    shutil.copy(Path(__file__).with_name("remote_client.py"), tmp_path)
    (tmp_path / "my_metrics.py").write_text(METRIC)
    (tmp_path / "pairs.jsonl").write_text("\n".join(map(json.dumps, tiny.rows(8, mixed=False))))
    client = Processes(tmp_path, NDIF_HOST=ndif.url, PYTHONPATH=str(installed), HF_HUB_OFFLINE="1")
    run = client.run(sys.executable, "remote_client.py", ndif.model, "pairs.jsonl")
    assert run.returncode == 0, run.stderr
    found = json.loads(run.stdout)
    print(found)
    assert found["devices"] == ["meta"] and Path(found["package"]).parent == installed
    assert max(found["differences"].values()) <= 1e-4, found


def test_in_the_sandbox_forward_work_is_right_and_gradient_methods_refuse(serving):
    ndif, task = serving("gpt2"), tiny.task(4)
    local, trusted = cp.load(ndif.model), cp.load(ndif.model, remote=ndif.url)
    circuit = tiny.random_circuit(local.graph, 0.5, 0)
    few = cp.discover(local, task, "eap").top(25)
    with ndif.sandboxed():
        remote = cp.load(ndif.model, remote=ndif.url)
        there, here = (cp.evaluate(model, task, circuit, ablation="mean") for model in (remote, local))
        assert_allclose([there.pair_metric, there.pair_kl], [here.pair_metric, here.pair_kl], atol=1e-4)
        for method, options in [("exact", {}), ("acdc", {"tau": 1e-4})]:
            there, here = (cp.discover(model, task, method, candidates=few, **options) for model in (remote, local))
            assert_allclose(there.scores, here.scores, atol=1e-4)
            assert np.count_nonzero(here.scores) > 4 and there.circuit == here.circuit
        assert dict(cp.patch_map(remote, task, "mlps")) == pytest.approx(
            dict(cp.patch_map(local, task, "mlps")), abs=1e-4
        )
        asked = remote.client.requests
        for method in ("eap", "eap-ig", "eap-acdc", "learned", "edge-pruning", "hisp", "subnetwork-probing"):
            with pytest.raises(cp.InputError, match="needs gradients.*acdc, exact and evaluation work"):
                cp.discover(remote, task, method)
        assert remote.client.requests == asked and remote.module.device.type == "meta"
        # The key lost its trust after this model was loaded.
        with pytest.raises(cp.InputError, match="has no gradients"):
            cp.discover(trusted, task, "eap")


def test_unequal_pairs_and_coarser_graphs_give_the_local_results(serving):
    ndif, task = serving("olmo2"), cp.load_task(tiny.unequal_rows(6), only_correct=True)
    local, trusted = cp.load(ndif.model), cp.load(ndif.model, remote=ndif.url)
    there, here = (cp.discover(model, task, "eap-ig") for model in (trusted, local))
    assert_allclose(there.scores, here.scores, atol=1e-4)
    with ndif.sandboxed():
        models = cp.load(ndif.model, remote=ndif.url), local
        there, here = (cp.discover(model, task, "exact", within=here.top(20)) for model in models)
    assert_allclose(there.scores, here.scores, atol=1e-4)
    assert np.count_nonzero(here.scores) > 4


@pytest.mark.parametrize("method", ["learned", "acdc", "exact", "eap-ig"])
def test_work_that_is_cut_at_every_chance_gives_the_same_result(serving, method, monkeypatch):
    monkeypatch.setattr("circuit_plugin.runner.ndif.client.STRETCH", {True: 10})
    ndif, task = serving("gpt2"), tiny.task(4)
    options = {"batch_size": 2, **{"learned": {"effort": 0.02}, "acdc": {"tau": 1e-4}}.get(method, {})}
    whole, cut = (cp.load(ndif.model, remote=cp.Server(ndif.url, seconds=seconds)) for seconds in (100, 1e-6))
    assert np.array_equal(*(cp.discover(model, task, method, **options).scores for model in (whole, cut)))
    assert cut.client.requests > whole.client.requests + 1


def test_a_killed_worker_or_client_ends_in_the_same_result(serving, tmp_path, monkeypatch, caplog):
    ndif, task, options = serving("gpt2"), tiny.task(8), {"effort": 0.6}
    model = cp.load(ndif.model, remote=cp.Server(ndif.url, seconds=0.1, silence=3))
    expected = cp.discover(model, task, **options).scores
    before, note, ask = model.client.requests, Backend.note, Client.ask

    def interrupt(backend, reply):
        # A request that the worker has started, and that will now never be answered.
        if reply.status.name == "RUNNING" and model.client.requests > before + 2 and "fell silent" not in caplog.text:
            ndif.processes.kill(ndif.worker)
            ndif.start_worker()
        return note(backend, reply)

    monkeypatch.setattr(Backend, "note", interrupt)
    assert np.array_equal(cp.discover(model, task, **options).scores, expected)
    assert "fell silent. Trying again" in caplog.text

    def until_killed(*arguments):
        if any({"steps", "done"} <= set(np.load(path)) for path in tmp_path.iterdir()):
            raise KeyboardInterrupt
        return ask(*arguments)

    monkeypatch.setattr(Client, "ask", until_killed)
    with pytest.raises(KeyboardInterrupt):
        cp.discover(model, task, resume=tmp_path, **options)
    monkeypatch.setattr(Client, "ask", ask)
    assert np.array_equal(cp.discover(model, task, resume=tmp_path, **options).scores, expected)


def test_a_servers_bfloat16_agrees_roughly_and_its_faults_are_named(serving, tmp_path):
    ndif, task = serving("planted", "bfloat16"), planted.task(16, 0)
    remote = cp.load(ndif.model, remote=ndif.url)
    there, here = (cp.discover(model, task, "eap-ig") for model in (remote, cp.load(ndif.model)))
    assert there.provenance["model"]["dtype"] == "bfloat16" and there.scores.dtype == np.float32
    assert_allclose(there.scores, here.scores, atol=0.02 * np.abs(here.scores).max())

    def greedy(logits, target):
        if len(logits) > limit:
            torch.empty(2**60, dtype=torch.uint8)
        return (logits * target.answer).sum(-1)

    limit = 3
    assert set(cp.discover(remote, task, "eap", metric=greedy).top(4).edges) == planted.EDGES
    limit = 0
    with pytest.raises(cp.InputError, match="does not fit in memory"):
        cp.discover(remote, task, "eap", metric=greedy)
    with pytest.raises(cp.InputError, match="Row .* not finite"):
        cp.evaluate(remote, task, there.top(4), metric=lambda logits, _: logits[:, 0] / 0)
    with pytest.raises(cp.InputError, match="not deployed"):
        cp.load(shutil.copytree(ndif.model, tmp_path / "other"), remote=ndif.url)
    with remote.trace(" Mary and Tom"):
        hidden = remote.transformer.h[0].output.save()
    assert hidden.shape[-1] == 80 and remote.module.device.type == "meta"


def test_the_command_and_an_audit_run_remotely_and_keep_the_key_to_themselves(serving, tmp_path):
    ndif, key = serving("planted", "bfloat16"), "0b1f0a3e-5c1d-4a8e-9d57-c0ffee000001"
    planted.write_pairs(tmp_path / "pairs.csv")
    (tmp_path / "audit.toml").write_text(
        f'checkpoints = ["{ndif.model}"]\ntasks = ["pairs.csv"]\nmethods = ["eap"]\nedges = 4\nremote = true'
    )
    client = Processes(tmp_path, NDIF_HOST=ndif.url, NDIF_API_KEY=key, HF_HUB_OFFLINE="1")
    options = ["--task", "pairs.csv", "--method", "eap", "--edges", 4, "--out", "run", "--remote", "--json"]
    runs = [
        client.run(CIRCUITS, "discover", "--model", ndif.model, *options),
        client.run(CIRCUITS, "audit", "audit.toml", "--json"),
    ]
    assert [run.returncode for run in runs] == [0, 0], [run.stderr for run in runs]
    found, audited = json.loads(runs[0].stdout), json.loads(runs[1].stdout)["results"][0]
    assert (
        found["kl"] == audited["kl"]
        and found["provenance"]["model"]["remote"]
        and audited["provenance"]["model"]["remote"]
    )
    written = b"".join(path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
    assert key.encode() not in written and not any(key in run.stdout + run.stderr for run in runs)
    assert not (tmp_path / "runs/_store/activations").exists()


def test_feature_circuits_equal_their_local_results(serving):
    ndif, task = serving("gpt2"), tiny.task(4)
    made = saes.random_saes(["z0", "m0", "r0", "a1"], architecture="jumprelu")

    def attach(**where):
        return cp.attach_saes(cp.load(ndif.model, **where), made, task, check=False)

    there, here = attach(remote=cp.Server(ndif.url, seconds=1e-6)), attach()
    rankings = [features.rank(task, steps=3, ablation="mean") for features in (there, here)]
    assert dict(rankings[0].top(30).effects) == pytest.approx(dict(rankings[1].top(30).effects), abs=1e-4)
    circuit = rankings[1].top(12)
    assert there.connect(task, circuit, edges=9).edges == pytest.approx(
        here.connect(task, circuit, edges=9).edges, abs=1e-4
    )
    cards = [features.describe(circuit, task).cards for features in (there, here)]
    assert [card.promotes for card in cards[0].values()] == [card.promotes for card in cards[1].values()]
    rows = [{"text": row["clean"], "label": index % 2} for index, row in enumerate(tiny.rows(12))]
    shifted = [cp.Shift(features, rows[:8]).apply(["m0.f1"], rows[8:]).probe.weight for features in (there, here)]
    assert_allclose(*shifted, atol=1e-3)
    with ndif.sandboxed():
        assert there.evaluate(task, circuit).metric == pytest.approx(here.evaluate(task, circuit).metric, abs=1e-4)
        with pytest.raises(cp.InputError, match="has no gradients"):
            there.rank(task)


def test_a_large_reply_comes_through_the_object_store_and_nothing_fetches_the_weights(serving, tmp_path):
    ndif, rng = serving("gpt2"), np.random.default_rng(0)
    task = cp.load_task([{"clean": " ".join(rng.choice(tiny.NAMES, 200))} for _ in range(120)])
    remote = cp.load(ndif.model, remote=ndif.url)
    there, here = (cp.record_activations(x, task, tmp_path / str(x.remote)) for x in (remote, cp.load(ndif.model)))
    prompt = [0, *remote.tokenizer(task[7].clean).input_ids]
    assert remote.client.bytes_received > 9e6 and remote.client.requests == 2
    torch.testing.assert_close(there[prompt], here[prompt], atol=1e-4, rtol=0)
    for run in (lambda: remote.trace("When", trace=False), remote.nnsight.dispatch, lambda: remote.node("m0")):
        with pytest.raises(cp.InputError, match="weights"):
            run()
    assert remote.module.device.type == "meta"
