import os
import shutil
import sys

import pytest
import torch

import planted

os.environ["DAGSTER_DISABLE_TELEMETRY"] = "1"
os.environ.pop("DAGSTER_HOME", None)
os.environ["NDIF_HOST"] = "http://127.0.0.1:9"  # No test can reach the public service by mistake.
# Tiny tensors are slower on several threads.
torch.set_num_threads(1)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.accelerator.is_available():
        pytest.skip("No accelerator.")


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    """A folder of checkpoints of the model with a planted circuit."""
    folder = tmp_path_factory.mktemp("saved")
    for seed in range(2):
        planted.save(planted.model(seed), folder / f"seed-{seed}")
    for kind in ("noisy", "lost", "moved", "weak"):
        planted.save(planted.variant(kind), folder / kind)
    return folder


@pytest.fixture
def circuits(tmp_path, monkeypatch, capsys, saved):
    """Runs a command in a folder that holds two checkpoints and pairs.csv. Gives its exit code and output."""
    from pipelines.cli import main  # Not at the top: the GPU tests also run on Python 3.12, and the commands do not.

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "200")
    for seed, step in enumerate([2, 10]):
        shutil.copytree(saved / f"seed-{seed}", f"training/step-{step}")
    planted.write_pairs(tmp_path / "pairs.csv")
    planted.write_pairs(tmp_path / "flawed.csv", more=[[" Mary", " Tom", " [bold]", " [bold] Tom"]])

    def run(command):
        if command.startswith("audit "):
            pytest.importorskip("dagster")
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["circuits", *command.split()])
        with pytest.raises(SystemExit) as ended:
            main()
        return ended.value.code, *capsys.readouterr()

    return run
