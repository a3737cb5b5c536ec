"""The engine runs unchanged on a server that has another Python and does not have this package."""

import faulthandler
import subprocess
import sys

import nnsight
import pytest
import torch
from nnsight.modeling.huggingface import _ID_CACHE

import circuit_plugin as cp
from circuit_plugin.engine.attribute import attribute
from circuit_plugin.engine.batch import Batch
from circuit_plugin.engine.network import Network
from circuit_plugin.engine.patch import patch
from circuit_plugin.engine.plan import Plan
from circuit_plugin.engine.record import record
from circuit_plugin.engine.selfcheck import self_check
from circuit_plugin.plugin.experiment import Experiment
from circuit_plugin.tasks.metrics import Metric

import tiny

pytestmark = pytest.mark.integration


def my_metric(logits, target):
    return (logits.softmax(-1) * target.answer).sum(-1)


def job(model, spec, examples, metric, mask):
    with Network(model, spec) as net:
        batch = Batch(examples, net.device)
        with torch.no_grad():
            ablated = record(net, batch)
        groups = torch.zeros(batch.n_live, dtype=torch.long)
        scores, _ = attribute(net, batch, None, metric, [0.0, 0.5, 1.0], groups, 1)
        mask = mask.clone().requires_grad_()
        with torch.enable_grad():
            logits = net.logits(patch(net, batch, ablated, Plan(net, spec["valid"], True), mask))
            batch.score(metric, logits, logits).sum().backward()
        values = {"record": ablated.outputs(), "attribute": scores, "patch": logits.detach(), "gradient": mask.grad}
        return values, self_check(net, list(range(300, 308))), sys.prefix


def test_record_attribute_and_patch_equal_their_local_results(ndif):
    url, folder = ndif
    local = cp.load(folder)
    examples, spec, metric = Experiment(local, tiny.task()).examples, local.spec, Metric(my_metric)
    mask = torch.rand(local.graph.shape, generator=torch.Generator().manual_seed(0)) * torch.tensor(spec["valid"])
    expected, _, _ = job(local.nnsight, spec, examples, metric, mask)

    _ID_CACHE[folder] = folder  # Otherwise nnsight asks the hub for the model's id.
    model = nnsight.TransformersModel(folder, task="text-generation", tokenizer=folder)
    nnsight.register("circuit_plugin")
    nnsight.register(__name__)
    faulthandler.dump_traceback_later(120, exit=True, file=sys.__stderr__)  # nnsight has no deadline.
    try:
        with model.session(remote=url):
            result = nnsight.save(job(model, spec, examples, metric, mask))
    finally:
        faulthandler.cancel_dump_traceback_later()

    found, fault, prefix = result
    assert fault is None and model.device.type == "meta"
    assert subprocess.run([f"{prefix}/bin/python", "-I", "-c", "import circuit_plugin"], capture_output=True).returncode
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=1e-4)
