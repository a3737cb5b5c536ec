"""Subnetwork Probing (Cao et al., arXiv 2104.03514), as the ACDC paper uses it.

Each q, k or v vector and each MLP has a hard-concrete gate between its own value and its ablated one. The loss is KL
plus `penalty` times the expected share of open gates. Every gate costs the same, and the circuit comes from the gates'
medians rather than from a random draw. Small batches at a higher rate replace 3,000 full-batch steps.
"""

from __future__ import annotations

import math
from dataclasses import replace
from typing import TYPE_CHECKING

import torch

from ..engine.gates import gated
from .job import Job
from .nodes import induced_ranking, refuse_positions
from .training import Pairs, divergence, hard_concrete, train

if TYPE_CHECKING:
    from collections.abc import Iterator

    from ..graph import Ranking
    from ..runner.worker import State, Worker
    from .options import SubnetworkProbingOptions

LEARNING_RATE = 0.1


def subnetwork_probing(job: Job, options: SubnetworkProbingOptions) -> Ranking:
    refuse_positions("subnetwork-probing", job.experiment.graph)
    steps = options["steps"]
    arguments = {"penalty": options["penalty"], "steps": steps, "group": options["pairs_per_step"], "seed": job.seed}
    ranking = induced_ranking(
        job, job.experiment.run("Learning gates", _learn, arguments, total=steps, in_step=True)["theta"]
    )
    return replace(ranking, circuit=ranking.top_or_empty(int((ranking.scores > 0).sum())))


def _learn(worker: Worker, state: State, penalty: float, steps: int, group: int, seed: int) -> Iterator[None]:
    net, graph, pairs = worker.net, worker.graph, Pairs(worker, group, seed)
    theta = torch.full((graph.shape[2] - 1,), math.log(5), requires_grad=True)

    def step(number: int, generator: torch.Generator) -> None:
        drawn = hard_concrete(theta, generator)[None, graph.receiver_of[:-1]]
        gates = drawn.detach().to(net.device, net.dtype).requires_grad_()
        gradient, _ = pairs.backward(number, gates, lambda x: gated(net, x.batch, x.ablated, gates), divergence, drawn)
        open_share = torch.sigmoid(theta + 2 / 3 * math.log(11)).mean()
        ((drawn * gradient).sum() + penalty * open_share).backward()

    yield from train(worker, state, torch.optim.Adam([theta], LEARNING_RATE), steps, seed, step)
    state["theta"] = theta
