"""Edge Pruning (Bhaskar et al., arXiv 2406.16778): learn a hard-concrete mask on every edge and sender.

The loss is KL + λ₁ (s - t) + λ₂ (s - t)², where s is the sparsity of the drawn masks and t its target,
which rises over the first five sixths of the run. The multipliers are trained by gradient ascent. Unlike
the reference code, s counts an edge as off when its sender is, and the circuit is cut at the size asked for.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from ..errors import InputError
from ..graph import Ranking
from .job import Job
from .scales import unrelated_tasks
from .training import EdgeMasks, divergence, hard_concrete, train

if TYPE_CHECKING:
    from ..graph.provenance import Provenance
    from ..runner.worker import State, Worker
    from .options import EdgePruningOptions

LEARNING_RATE = 0.8
OPEN = 10.0
"""The first log α. All but about one mask in 2,000 then start at exactly 1, as the whole model."""


def edge_pruning(job: Job, options: EdgePruningOptions) -> Ranking:
    graph, size, steps = job.experiment.graph, job.size(options["edges"]), options["steps"]
    start = options["start"]
    if start is not None and not isinstance(start, Ranking):
        raise InputError(f"start is a {type(start).__name__}. Give a ranking.")
    # From a ranking, the best edges start on and the others stay off.
    support = job.candidates(start, keep=8 * size)
    others, penalties = unrelated_tasks(job, options["unrelated"])
    arguments = {"support": support, "penalties": penalties, "size": size, "steps": steps}
    arguments |= {"group": options["pairs_per_step"], "seed": job.seed}
    scores = np.zeros(len(graph))
    scores[support] = job.experiment.run("Pruning edges", _prune, arguments, total=steps, others=others, in_step=True)[
        "open"
    ]
    if (learned := int((scores > 0.5).sum())) > (size + support.sum()) / 2:
        raise InputError(f"After {steps:,} steps {learned:,} edges are still on, not {size:,}. Give it more steps.")
    ranking = job.ranking(scores, [support, scores], "probability of the mask", start)
    circuit = ranking.fill(size)
    if not circuit:
        raise InputError(f"No circuit of {size:,} edges reaches the logits. Ask for more edges, or more steps.")
    reached: Provenance = {"edges_learned": learned, "sparsity": 1 - len(circuit) / len(graph)}
    return replace(ranking, circuit=circuit).with_provenance(reached)


def _prune(
    worker: Worker,
    state: State,
    support: np.ndarray,
    penalties: list[float],
    size: int,
    steps: int,
    group: int,
    seed: int,
) -> Iterator[None]:
    masks = EdgeMasks(worker, group, seed, penalties)
    masks.restrict(np.flatnonzero(support))
    device = worker.net.device
    sender = torch.from_numpy(worker.graph.ends(np.flatnonzero(support))[1]).to(device, torch.long)
    edge_logits, node_logits, multipliers = (
        torch.full((count,), first, device=device).requires_grad_()
        for count, first in [(len(sender), OPEN), (worker.graph.shape[1], OPEN), (2, 0.0)]
    )
    # The weight decay and the clipping are unstated defaults of the reference code that matter.
    groups: list[dict[str, Any]] = [{"params": [edge_logits, node_logits]}, {"params": [multipliers], "maximize": True}]
    optimizer = torch.optim.AdamW(groups, weight_decay=0.01)
    final_sparsity = max(0.0, 1 - size / len(sender))

    def step(number: int, generator: torch.Generator) -> None:
        done = number / steps
        for settings in optimizer.param_groups:
            settings["lr"] = LEARNING_RATE * min(15 * (number + 1) / steps, (1 - done) * 15 / 14)
        mask = hard_concrete(edge_logits, generator) * hard_concrete(node_logits, generator)[sender]
        gradient, _ = masks.backward(number, mask, divergence)
        miss = 1 - mask.mean() - final_sparsity * min(1, done * 6 / 5)
        (mask @ gradient + multipliers[0] * miss + multipliers[1] * miss**2).backward()
        torch.nn.utils.clip_grad_norm_([edge_logits, node_logits, multipliers], 1.0)

    yield from train(worker, state, optimizer, steps, seed, step)
    log_open = torch.nn.functional.logsigmoid
    state["open"] = (log_open(edge_logits.cpu().double()) + log_open(node_logits.cpu().double())[sender.cpu()]).exp()
