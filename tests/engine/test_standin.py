"""Transfers, waits and memory on an accelerator, as counted on make-believe ones."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

TESTS = Path(__file__).parents[1]


@pytest.fixture(scope="module")
def figures():
    environment = os.environ | {"PYTHONPATH": str(TESTS.parent)}
    done = subprocess.run([sys.executable, TESTS / "on_standin.py"], capture_output=True, text=True, env=environment)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def runs(figures):
    return {name: counts for name, counts in figures.items() if ": " in name}


def test_results_are_the_cpus(figures):
    assert len(runs(figures)) == 21
    assert {name: counts["error"] for name, counts in runs(figures).items() if not counts["error"] < 2e-4} == {}


def test_the_peak_keeps_to_the_budget(figures):
    shares = {name: x["peak"] / x["budget"] for name, x in figures.items() if isinstance(x, dict) and "budget" in x}
    assert {name: share for name, share in shares.items() if share > 1.25} == {}


def test_weights_stay_on_the_device(figures):
    assert figures["spread: eap"]["bytes_down"] < 0.02 * figures["weight_bytes"]
    assert figures["contracted on"] == ["sim:0", "sim:1"]


def test_the_digest_is_the_cpus_before_and_after_a_change(figures):
    here, there, changed_here, changed_there = figures["digests"]
    assert here == there != changed_here == changed_there


def test_mask_learning_seldom_waits_or_uploads(figures):
    assert 0 < figures["for 40 pairs"]["waits"] <= 10 and 0 < figures["for 40 pairs"]["uploads"] <= 60
