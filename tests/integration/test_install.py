"""The wheel, away from the checkout."""

import json
import sys

import pytest

from benchmarks.measure import PYTHIA

from processes import Processes

pytestmark = pytest.mark.integration


def test_the_wheel_discovers_and_audits_from_any_folder(installed, tmp_path):
    user, circuits = Processes(tmp_path, PYTHONPATH=str(installed)), installed / "bin/circuits"
    program = "import circuit_plugin.files as f, pipelines as p; print(f.DATASETS, p.__file__)"
    assert [x.startswith(str(installed)) for x in user.run(sys.executable, "-c", program).stdout.split()] == [True] * 2
    keys = f'checkpoints = "{PYTHIA}"\ntasks = [{{source = "agreement", size = 16}}]\nmethods = "eap"\nedges = 100'
    (tmp_path / "audit.toml").write_text(keys)
    options = f"--model {PYTHIA} --task agreement --size 16 --method eap --edges 100 --out run --json"
    runs = user.run(circuits, "discover", *options.split()), user.run(circuits, "audit", "audit.toml", "--json")
    assert [run.returncode for run in runs] == [0, 0], [run.stderr for run in runs]
    found, audited = (json.loads(run.stdout) for run in runs)
    assert audited["results"][0]["kl"] == pytest.approx(found["kl"], abs=1e-3)
    assert (tmp_path / "run/report.html").exists() and (tmp_path / "runs/index.html").exists()
