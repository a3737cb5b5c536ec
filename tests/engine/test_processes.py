"""Two processes under torchrun, against one."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose

import as_one_of_several
from processes import CIRCUITS, free_port


def torchrun(*command):
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    done = subprocess.run([*launch, f"--master-port={free_port()}", *command], capture_output=True, env=environment)
    assert done.returncode == 0, done.stderr.decode()
    return done


def test_two_processes_share_out_the_pairs_and_give_the_result_of_one(tmp_path):
    torchrun(as_one_of_several.__file__, tmp_path)
    for rank in range(2):
        found, expected = np.load(tmp_path / f"{rank}.npz"), as_one_of_several.results(rank)
        assert (expected.pop("pairs run"), found["pairs run"]) == (9, 5 - rank)
        for name, values in expected.items():
            assert_allclose(found[name], values, atol=1e-4, err_msg=name)
    first = np.load(tmp_path / "0.npz")
    assert_allclose(first["alone"], first["own task"])


def test_the_command_under_torchrun_writes_and_prints_one_result(circuits, tmp_path):
    command = "discover --model training/step-2 --task pairs.csv --method eap --edges 8 --json --out"
    done = torchrun("--no-python", CIRCUITS, *command.split(), "shared")
    alone = json.loads(circuits(f"{command} alone")[1])
    assert json.loads(done.stdout)["top_edges"] == alone["top_edges"]
    assert json.loads(done.stdout)["kl"] == pytest.approx(alone["kl"], abs=1e-5)
    assert not (tmp_path / "shared" / ".unfinished").exists()
