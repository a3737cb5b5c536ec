import json
import shutil
import socket
from collections import Counter
from functools import partial
from pathlib import Path

import huggingface_hub.constants
import huggingface_hub.file_download
import huggingface_hub.hf_api
import pytest
from transformers.utils.hub import hf_api

from circuit_plugin.engine.network import Network
from circuit_plugin.plugin import loading
from circuit_plugin.runner.experiment import Experiment

import servers

KEYS = {"checkpoints": ["training/step-*"], "tasks": ["pairs.csv"], "methods": ["eap"], "edges": 4, "reports": False}


class Project:
    """The working folder's audit.toml, and counts of what the last audit made the model do."""

    def __init__(self, circuits, saved):
        self.circuits, self.saved, self.counts = circuits, saved, Counter()
        self.write()

    def write(self, more="", **keys):
        """Values are written as JSON, except for text that starts with a bracket."""
        values = {key: x if isinstance(x, str) and x[0] == "[" else json.dumps(x) for key, x in (KEYS | keys).items()}
        Path("audit.toml").write_text("".join(f"{key} = {value}\n" for key, value in values.items()) + more)

    def put(self, kind, name):
        shutil.copytree(self.saved / kind, f"training/{name}", dirs_exist_ok=True)

    def run(self, expected_code=0):
        """The results by checkpoint and, where there are several of them, by task and method."""
        self.counts.clear()
        code, out, self.err = self.circuits("audit audit.toml --json")
        assert code == expected_code, (out, self.err)
        self.results, self.failures, *self.on_features = json.loads(out).values()
        return {result["checkpoint"].removeprefix("training_"): result for result in self.results}

    def statuses(self, expected_code=0):
        return {name: result["status"] for name, result in self.run(expected_code).items()}

    @property
    def work(self):
        """How many times each kind of pass over the pairs was made."""
        return {name: count for name, count in self.counts.items() if name not in ("loads", "forward passes")}


@pytest.fixture
def project(circuits, saved, monkeypatch):
    made = Project(circuits, saved)

    def count(owner, name, label):
        original = getattr(owner, name)

        def counted(*arguments, **options):
            made.counts[label or arguments[1]] += 1
            return original(*arguments, **options)

        monkeypatch.setattr(owner, name, counted)

    count(loading, "load_weights", "loads")
    count(Network, "trace", "forward passes")
    count(Experiment, "run", None)
    return made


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
