"""Run by `peer.py` in auto-circuit's environment. Reads tokenised pairs as JSON, and prints the seconds of its work."""

import json
import sys
import time
from collections.abc import Callable
from importlib import import_module
from typing import Any

import torch

# auto-circuit calls `torch.optim.adam.Adam`, a name that torch has dropped.
torch.optim.adam = import_module("torch.optim.adam")  # type: ignore[attr-defined]


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def main(examples: list[dict[str, Any]]) -> dict[str, float]:
    from auto_circuit.data import PromptDataLoader, PromptDataset
    from auto_circuit.experiment_utils import load_tl_model
    from auto_circuit.prune import run_circuits
    from auto_circuit.prune_algos.mask_gradient import mask_gradient_prune_scores
    from auto_circuit.prune_algos.subnetwork_probing import subnetwork_probing_prune_scores
    from auto_circuit.utils.graph_utils import patchable_model

    def loader(pairs: list[dict[str, Any]], size: int) -> Any:
        prompts = [torch.tensor([pair[side] for pair in pairs]) for side in ("clean", "corrupted")]
        answers = [[torch.tensor(pair[kind][0]) for pair in pairs] for kind in ("answers", "wrong_answers")]
        return PromptDataLoader(PromptDataset(*prompts, *answers), None, 0, batch_size=size)

    model = patchable_model(load_tl_model("gpt2", torch.device("cpu")), True, "last_seq", separate_qkv=True)
    batches, scores = loader(examples, 4), {}  # It is fastest on four pairs at once.
    eap = seconds(lambda: scores.update(mask_gradient_prune_scores(model, batches, None, "logit", "avg_diff", 0.0)))
    one, three = (seconds(lambda n=n: run_circuits(model, batches, [300] * n, scores)) for n in (1, 3))  # type: ignore[misc]
    few, more = (
        seconds(lambda n=n: subnetwork_probing_prune_scores(model, loader(examples[:8], 8), None, epochs=n))  # type: ignore[misc]
        for n in (2, 10)
    )
    return {"eap": eap, "circuit": (three - one) / 2, "mask_step": (more - few) / 8}


if __name__ == "__main__":
    print(json.dumps(main(json.load(sys.stdin))))
