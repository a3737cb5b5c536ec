"""The unit of time, and what the benchmarks share.

Times are in F: one plain Hugging Face float32 forward pass over the same clean prompts, in batches of 32,
without gradients or a cache, keeping one position's logits, timed in the same process.
"""

from __future__ import annotations

import resource
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

import circuit_plugin as cp
from circuit_plugin.runner.experiment import Experiment

from .processes import GIGABYTES_PER_RSS

DATA = Path(__file__).with_name("data")
GPT2, PYTHIA, SMOLLM = "openai-community/gpt2", "EleutherAI/pythia-70m-deduped", "HuggingFaceTB/SmolLM2-135M-Instruct"

Figures = dict[str, Any]


def reference_pairs() -> tuple[cp.Task, cp.Task]:
    return cp.load_task(DATA / "ioi_train.jsonl"), cp.load_task(DATA / "ioi_test.jsonl")


def timed[T](work: Callable[[], T]) -> tuple[float, T]:
    start = time.perf_counter()
    result = work()
    return time.perf_counter() - start, result


def plain_pass(model: cp.Model, task: cp.Task) -> Callable[[], None]:
    prompts = sorted((example["clean"] for example in Experiment(model, task).examples), key=len)
    groups = [prompts[start : start + 32] for start in range(0, len(prompts), 32)]
    batches = [torch.tensor([ids + ids[-1:] * (len(group[-1]) - len(ids)) for ids in group]) for group in groups]

    def run() -> None:
        with torch.no_grad():
            for ids in batches:
                model.module(ids.to(model.device), logits_to_keep=1, use_cache=False).logits[0, 0, 0].item()

    return run


def forward_seconds(model: cp.Model, task: cp.Task) -> float:
    """F in seconds: the median of three passes."""
    run = plain_pass(model, task)
    return statistics.median(timed(run)[0] for _ in range(3))


def ratio(work: Callable[[], object], base: Callable[[], object], repeats: int = 5) -> float:
    """The median time of `work` over that of `base`. They take turns, so that drift affects both."""
    times = [(timed(work)[0], timed(base)[0]) for _ in range(repeats)]
    return statistics.median(first for first, _ in times) / statistics.median(second for _, second in times)


def peak_gigabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * GIGABYTES_PER_RSS
