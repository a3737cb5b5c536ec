"""A remote model is asked about the answers' spelling as a local one is."""

from contextlib import nullcontext

import pytest

import circuit_plugin as cp

import planted
from processes import Ndif, Processes

pytestmark = pytest.mark.integration


def test_a_wrong_spelling_stops_a_remote_run_and_a_right_one_costs_one_request(tmp_path, monkeypatch):
    planted.save(planted.model(0), tmp_path / "model")
    wrong, right = (
        cp.load_task([{"clean": f" {name} met{ending}", "answer": name} for name in planted.NAMES], ablation="zero")
        for ending in (" (", "")
    )
    with Processes(tmp_path) as processes:
        ndif = Ndif(processes, tmp_path / "model")
        for path in (nullcontext, ndif.sandboxed):
            monkeypatch.setattr("circuit_plugin.runner.experiment._PLAIN_SCORES", {})
            with path():
                model, requests = cp.load(ndif.model, remote=ndif.url), []
                with pytest.raises(cp.InputError, match="spaced wrongly"):
                    cp.evaluate(model, wrong, cp.Circuit.full(model))
                for _ in range(2):
                    before = model.client.requests
                    assert cp.evaluate(model, right, cp.Circuit.full(model)).model_metric > -1
                    requests.append(model.client.requests - before)
                assert requests == [2, 1]
