"""The layers that NDIF's servers and GPU images run, from source on their Python."""

from pathlib import Path

import pytest
from numpy.testing import assert_allclose

import circuit_plugin as cp

import tiny
from processes import SERVERS, Processes

pytestmark = pytest.mark.integration

ROOT = Path(__file__).parents[2]
LAYERS = ("graph", "tasks", "models", "engine", "runner", "plugin", "evaluation", "methods", "explaining", "features")
PROGRAM = """
import importlib, sys
assert sys.version_info[:2] == (3, 12)
for name in sys.argv[1:]:
    importlib.import_module(name)
import circuit_plugin as cp, tiny
cp.discover(tiny.model("llama"), tiny.task(), "eap-ig").save("ranking.parquet")
"""


def test_the_lower_layers_and_the_gpu_tests_run_there(tmp_path):
    files = [path for layer in LAYERS for path in (ROOT / "circuit_plugin" / layer).rglob("*.py")]
    modules = [".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__") for path in files]
    old = Processes(tmp_path, PYTHONPATH=f"{ROOT}:{ROOT / 'tests'}")
    ended = old.run(SERVERS / "python", "-c", PROGRAM, *modules, "benchmarks.gpu")
    assert ended.returncode == 0, ended.stderr
    here = cp.discover(tiny.model("llama"), tiny.task(), "eap-ig")
    assert_allclose(cp.Ranking.load(tmp_path / "ranking.parquet").scores, here.scores, atol=1e-5)

    collected = old.run(
        SERVERS / "python", "-m", "pytest", "--collect-only", "-m", "gpu", ROOT / "tests/engine/test_devices.py"
    )
    assert collected.returncode == 0 and "test_a_gpu_gives_the_cpus_results" in collected.stdout, collected.stdout
