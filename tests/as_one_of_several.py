"""What each process runs under torchrun, and one alone. It saves its results in the folder that it is given."""

import os
import sys
from datetime import timedelta
from pathlib import Path

import numpy as np
import torch

import circuit_plugin as cp
from circuit_plugin.runner import team, worker

import tiny


def results(rank):
    model, task = tiny.model("llama", torch.float64), cp.load_task(tiny.rows(6) + tiny.unequal_rows(3))
    circuit, pairs = tiny.random_circuit(model.graph, 0.5, 0), []
    batch = worker.Worker.batch
    worker.Worker.batch = lambda self, examples: pairs.extend(examples) or batch(self, examples)
    found = {"eap": cp.discover(model, task, "eap").scores, "pairs run": len(pairs)}
    found["mean"] = cp.evaluate(model, task, circuit, ablation="mean").pair_kl
    found["learned"] = cp.discover(model, task, effort=0.02).scores
    found["edge-pruning"] = cp.discover(model, task, "edge-pruning", edges=len(model.graph), steps=3).scores
    found["own task"] = cp.discover(model, tiny.task(4, seed=rank), "eap").scores
    steered = tiny.module("llama", torch.float64)
    steered.model.layers[0].mlp.register_forward_hook(lambda _, __, output: output * (2 + rank))
    found["own hook"] = cp.discover(cp.load(steered, tokenizer=model.tokenizer), task, "eap").scores
    found["together again"] = cp.evaluate(model, task, circuit).pair_metric
    worker.Worker.batch = batch
    return found


if __name__ == "__main__":
    rank = int(os.environ["RANK"])
    found = results(rank)
    if rank == 0:
        team.PATIENCE = timedelta(seconds=1)
        found["alone"] = cp.discover(tiny.model("llama", torch.float64), tiny.task(4), "eap").scores
    np.savez(Path(sys.argv[1], f"{rank}.npz"), **found)
