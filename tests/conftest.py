import os
import shutil
import socket
import sys
from functools import partial

import huggingface_hub.constants
import huggingface_hub.file_download
import huggingface_hub.hf_api
import pytest
import torch
from transformers.utils.hub import hf_api

import planted
import servers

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


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A stand-in that this process takes for the hub, with an empty cache."""
    transformers_client, look_up = hf_api(), socket.getaddrinfo

    def only_loopback(host, *arguments, **options):
        assert host == "127.0.0.1"
        return look_up(host, *arguments, **options)

    monkeypatch.setattr(socket, "getaddrinfo", only_loopback)
    with servers.serving(stand_in := servers.Hub()) as address:
        settings = {
            "ENDPOINT": address,
            "HUGGINGFACE_CO_URL_TEMPLATE": address + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "hub"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_ETAG_TIMEOUT": 15,
        }
        for name, value in settings.items():
            monkeypatch.setattr(huggingface_hub.constants, name, value)
        # Its default time-out was taken from the environment, which may ask for more than a plain socket allows.
        metadata = partial(huggingface_hub.file_download.get_hf_file_metadata, timeout=15)
        monkeypatch.setattr(huggingface_hub.file_download, "get_hf_file_metadata", metadata)
        # Clients that outlive a test keep the address that they were made with.
        for client in (huggingface_hub.hf_api.api, transformers_client):
            monkeypatch.setattr(client, "endpoint", address)
        yield stand_in
