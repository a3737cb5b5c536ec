import json
import shutil
from collections import Counter
from pathlib import Path

import pytest

from circuit_plugin.engine.network import Network
from circuit_plugin.plugin import loading
from circuit_plugin.runner.experiment import Experiment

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
