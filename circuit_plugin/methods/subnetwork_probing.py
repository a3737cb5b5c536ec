"""Subnetwork Probing (Cao et al., arXiv 2104.03514), as the ACDC paper uses it.

Each unit has a hard-concrete gate between its own value and its ablated one. The loss is KL plus `penalty`
times the expected share of open gates. Every unit costs the same, and the circuit comes from the gates'
medians rather than from a random draw. Small batches at a higher rate replace 3,000 full-batch steps.
"""

from __future__ import annotations

import math
from dataclasses import replace
from typing import TYPE_CHECKING

import torch

from ..engine.units import gated
from ..errors import whole_number
from .job import Job, positive
from .nodes import induced_ranking, refuse_positions
from .training import Pairs, divergence, hard_concrete, train

if TYPE_CHECKING:
    from ..graph import Ranking

LEARNING_RATE = 0.1


def subnetwork_probing(job: Job, *, penalty: float = 2.0, steps: int = 300, pairs_per_step: int = 8) -> Ranking:
    net, graph = job.experiment.net, job.experiment.graph
    refuse_positions("subnetwork-probing", graph)
    penalty, steps = positive("penalty", penalty), whole_number("steps", steps)
    pairs = Pairs(job.experiment, whole_number("pairs_per_step", pairs_per_step), job.seed)
    theta = torch.full((len(graph.receivers) - 1,), math.log(5), requires_grad=True)

    def step(number: int, generator: torch.Generator) -> None:
        drawn = hard_concrete(theta, generator)[None, graph.receiver_of[:-1]]
        gates = drawn.detach().to(net.device, net.dtype).requires_grad_()
        pairs.backward(number, lambda prepared: gated(net, prepared.batch, prepared.ablated, gates), divergence)
        assert gates.grad is not None
        open_share = torch.sigmoid(theta + 2 / 3 * math.log(11)).mean()
        ((drawn * gates.grad.to(drawn)).sum() + penalty * open_share).backward()

    train(job, "Learning gates", torch.optim.Adam([theta], LEARNING_RATE), steps, step)
    ranking = induced_ranking(job, theta.detach().numpy())
    return replace(ranking, circuit=ranking.top(int((ranking.scores > 0).sum())))
