"""Graphs of millions of edges, on narrow random models with the layers and heads of large ones."""

import os
import subprocess
import sys
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter
from typing import Any
from unittest.mock import patch

import pyarrow as pa
import pyarrow.csv
import torch
import transformers

import circuit_plugin as cp
from circuit_plugin.errors import choose
from circuit_plugin.methods.training import EdgeMasks, Pairs

from .gpu import WORDS, random_task, word_tokenizer
from .measure import Figures, timed

SHAPES = {"llama-3-8b": (32, 32, 8), "llama-3-70b": (80, 64, 8)}
"""Layers, heads and key-value heads."""
D_HEAD, PAIRS, TOKENS, EDGES = 2, 16, 8, 1000


def scale(*shapes: str) -> Figures:
    """Seconds for each million edges, the command's peak, and a step of `learned` over its two passes."""
    figures = {}
    for shape in shapes or SHAPES:
        with TemporaryDirectory() as scratch:
            folder = Path(scratch)
            _save(SHAPES[choose("shape", shape, SHAPES)], folder)
            figures[shape] = _command(folder) | _in_python(folder)
    return figures


def _save(shape: tuple[int, int, int], folder: Path) -> None:
    layers, heads, kv_heads = shape
    sizes = {"num_hidden_layers": layers, "num_attention_heads": heads, "num_key_value_heads": kv_heads}
    sizes |= {"hidden_size": heads * D_HEAD, "intermediate_size": 2 * heads * D_HEAD, "vocab_size": len(WORDS)}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model("llama", initializer_range=0.1, **sizes)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder / "model")
    word_tokenizer().save_pretrained(folder / "model")
    rows = [
        {"clean": x.clean, "corrupted": x.corrupted, "answer": x.answer[0], "wrong_answer": x.wrong_answer[0]}
        for x in random_task(2 * PAIRS, TOKENS)
    ]
    pyarrow.csv.write_csv(pa.Table.from_pylist(rows), folder / "pairs.csv")


def _command(folder: Path) -> Figures:
    """Through to its report, in a process of its own."""
    command = [str(Path(sys.executable).with_name("circuits")), "discover", "--model", "model", "--task", "pairs.csv"]
    start = perf_counter()
    process = subprocess.Popen([*command, "--method", "eap", "--out", "run"], cwd=folder, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise RuntimeError("The command failed.")
    figures = {"command_seconds": perf_counter() - start, "command_peak_GB": usage.ru_maxrss * 1024 / 1e9}
    priced = cp.check(folder / "model", cp.load_task(folder / "pairs.csv")[:PAIRS], weights=False).cost
    return figures | {"priced_GB": priced.memory_bytes / 1e9}


def _in_python(folder: Path) -> Figures:
    model, task = cp.load(folder / "model"), cp.load_task(folder / "pairs.csv")[:PAIRS]
    seconds, ranking = timed(partial(cp.discover, model, task, "eap"))
    circuit, path = ranking.fill(EDGES), folder / "ranking.parquet"
    jobs: dict[str, Any] = {
        "top": partial(ranking.top_or_empty, EDGES),
        "save": partial(ranking.save, path),
        "load": partial(cp.Ranking.load, path),
        "compare": partial(cp.compare, ranking, ranking, EDGES),
        "roc": partial(cp.roc, ranking, circuit),
        "export_json": partial(cp.export, circuit, folder / "graph.json"),
    }
    per_million = {name: timed(job)[0] / len(ranking) * 1e6 for name, job in jobs.items()}
    return {"edges": len(ranking), "eap_seconds": seconds, "seconds_per_million": per_million} | _step(model, task)


def _step(model: cp.Model, task: cp.Task) -> Figures:
    """`restrict` comes once in each step, and `Pairs.backward` is the two passes."""
    starts: list[float] = []
    passes: list[float] = []

    def restrict(*arguments: Any, own: Any = EdgeMasks.restrict) -> None:
        starts.append(perf_counter())
        own(*arguments)

    def backward(*arguments: Any, own: Any = Pairs.backward) -> Any:
        seconds, result = timed(partial(own, *arguments))
        passes.append(seconds)
        return result

    with patch.object(EdgeMasks, "restrict", restrict), patch.object(Pairs, "backward", backward):
        seconds, _ = timed(partial(cp.discover, model, task, edges=EDGES, effort=0.08))
    prepared = PAIRS // 4  # The first steps also record their pairs.
    return {"learned_seconds": seconds, "step_over_passes": (starts[-1] - starts[prepared]) / sum(passes[prepared:-1])}
