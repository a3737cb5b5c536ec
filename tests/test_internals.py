"""The private parts of libraries that the project relies on, and what it leaves alone in its host."""

import ast
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from nnsight.intervention.backends.remote import RemoteBackend
from nnsight.intervention.interleaver import Mediator
from nnsight.modeling import huggingface

from circuit_plugin.engine import torch_internals
from circuit_plugin.runner.heap import OWN_PROCESS

import tiny

ROOT = Path(__file__).parents[1]
PRIVATE = {
    "torch_internals.py": {
        "_forward_hooks",
        "_forward_pre_hooks",
        "_linear_pointwise",
        "_reorder_linear_weight",
        "_attn_implementation",
    },
    "nnsight_internals.py": {"_module", "_edits", "_remoteable_get_env", "_serialize", "_ID_CACHE"},
}


def test_private_names_of_other_packages_stand_in_their_own_files():
    trees = {
        path: ast.parse(path.read_bytes())
        for package in ("circuit_plugin", "pipelines")
        for path in (ROOT / package).rglob("*.py")
    }
    nodes = [node for tree in trees.values() for node in ast.walk(tree)]
    ours = {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
    ours |= {node.attr for node in nodes if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)}
    ours -= {"_attn_implementation"}
    found = {}
    for path, tree in trees.items():
        for node in ast.walk(tree):
            names = [node.attr] if isinstance(node, ast.Attribute) else []
            if isinstance(node, ast.ImportFrom) and not node.level:
                names = [*node.module.split("."), *(alias.name for alias in node.names)]
            for name in set(names) - ours - {"_replace", "_asdict", "_exit"}:  # The standard library documents these.
                if name.startswith("_") and not name.endswith("__"):
                    found.setdefault(path.name, set()).add(name)
    assert found == PRIVATE


def test_torch_still_has_them():
    layer, x = torch.nn.Linear(8, 4).requires_grad_(False), torch.randn(3, 8)
    handles = layer.register_forward_hook(print), layer.register_forward_pre_hook(print)
    assert set(torch_internals.hooks_of(layer)) == {handle.id for handle in handles}
    paths = [path for path, _ in torch.nn.Sequential(torch.compile(layer)).named_modules()]
    assert [*filter(None, map(torch_internals.compiled_child, paths))] == ["0"]
    assert torch_internals.attention_implementation(tiny.module("llama")) == "sdpa"
    if torch.backends.mkldnn.is_available():
        product = torch_internals.onednn_linear(x, torch_internals.onednn_layout(layer.weight, 3), layer.bias)
        torch.testing.assert_close(product, x @ layer.weight.T + layer.bias)


def test_nnsight_still_has_them():
    model = tiny.model()
    assert model.nnsight._module is model.module and not model.nnsight._edits
    assert isinstance(model.nnsight._remoteable_get_env(), dict) and isinstance(huggingface._ID_CACHE, dict)
    assert callable(RemoteBackend._serialize) and callable(Mediator.current) and callable(Mediator.start)


def test_dagster_still_has_them():
    with pytest.importorskip("dagster").instance_for_test() as instance:
        storage = instance.event_log_storage
        assert callable(storage.claim_concurrency_slot) and callable(storage.free_concurrency_slot_for_step)


PROGRAM = """
import ctypes, os, nnsight, torch, tiny
module, tokenizer, task = tiny.module("gpt2"), tiny.tokenizer(), tiny.task()
nnsight.TransformersModel(tiny.module("gpt2"), task="text-generation", tokenizer=tiny.tokenizer())
torch.compiler.set_stance("default")  # Libraries set variables of their own when they are first used.
before, threads, random = dict(os.environ), torch.get_num_threads(), torch.get_rng_state()
opened, original = [], ctypes.CDLL.__init__
ctypes.CDLL.__init__ = lambda self, name, *more, **rest: opened.append(name) or original(self, name, *more, **rest)
tiny.cp.discover(tiny.cp.load(module, tokenizer=tokenizer), task, "eap")
assert dict(os.environ) == before, set(os.environ.items()) - set(before.items())
assert None not in opened and torch.get_num_threads() == threads and torch.get_rng_state().equal(random)
"""


def test_the_library_leaves_its_process_alone():
    plain = {name: x for name, x in os.environ.items() if name != OWN_PROCESS and "CACHE_CAPACITY" not in name}
    ended = subprocess.run([sys.executable, "-c", PROGRAM], cwd=ROOT / "tests", env=plain, capture_output=True)
    assert ended.returncode == 0, ended.stderr.decode()
