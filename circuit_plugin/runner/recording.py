"""`record_activations`: fill an activation cache."""

from __future__ import annotations

import json
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, Unpack

import numpy as np
import torch
import xxhash

from ..engine.ablation import record_prompts
from ..errors import UnfitCacheError
from ..files import PathLike, make_folder, refuse_without_room, write_text
from ..graph.storage import header
from ..tasks.example import distinct_prompts
from .cache import INDEX, Activations, Shard, checksum_seed, prompt_key, write_shard
from .experiment import Experiment
from .memory import recorded_width

if TYPE_CHECKING:
    from ..tasks.task import Task
    from .model import RunnableModel
    from .settings import Settings
    from .worker import State, Worker


def record_activations(model: RunnableModel, task: Task, folder: PathLike, **settings: Unpack[Settings]) -> Activations:
    """Run the task's clean and corrupted prompts once, and write every sender's output to `folder`."""
    experiment = Experiment(model, task, **settings)
    folder = make_folder(folder)
    prompts = [list(prompt) for prompt in distinct_prompts(experiment.examples)]
    size = sum(map(len, prompts)) * recorded_width(experiment.config) * model.itemsize
    refuse_without_room(folder, size, "Work without the cache. In an audit, set `cache_gigabytes` or `activations`.")
    names = ["input", *(f"{kind}{layer}" for layer in range(model.graph.n_layers) for kind in "am")]
    shards: dict[str, Shard] = {}
    columns: dict[str, str] = {}
    provenance = experiment.provenance()
    experiment = Experiment.of_prompts(model, prompts, batch_size=experiment.batch_size, memory=experiment.memory)

    def write(piece: tuple[list[int], np.ndarray, list[np.ndarray], str]) -> None:
        indices, rows, arrays, dtype = piece
        columns.update(dict.fromkeys(names, dtype))
        cells = (
            (prompts[index], [array[mine[: len(prompts[index])]] for array in arrays])
            for index, mine in zip(indices, rows, strict=True)
        )
        seed = checksum_seed(experiment.identity["weights"], columns)
        # Named by content, so that a second writer in this folder cannot replace a shard with another.
        name = (
            xxhash.xxh3_64_hexdigest(" ".join(prompt_key(prompts[index]) for index in indices).encode(), seed)
            + ".parquet"
        )
        shards[name] = write_shard(folder / name, names, cells, seed)

    with experiment:
        experiment.run("Recording activations", _record, {}, receive=write, gradients=False, ablates=False)
    try:
        replaced = set(Activations(folder).shards) - set(shards)
    except UnfitCacheError:
        replaced = set()
    index = {**header("activations", model.graph, provenance), "columns": columns, "shards": shards}
    write_text(folder / INDEX, json.dumps(index))
    for shard in replaced:
        (folder / Path(shard).name).unlink(missing_ok=True)
    return Activations(folder)


def _record(worker: Worker, state: State) -> Iterator[Any]:
    """Work that yields a batch's indices, the rows of each prompt, each sender's rows as bytes, and their type."""
    for indices, (batch, outputs) in worker.map(
        state, lambda some: record_prompts(worker.net, [x["clean"] for x in some])
    ):
        worker.advance(len(indices))
        # The engine widens some outputs for its sums. The type that the model computed them in holds them exactly.
        dtype = worker.net.layers[0].dtype
        arrays = [output.to("cpu", dtype).view(torch.uint8).numpy() for output in outputs]
        yield indices, batch.spread(torch.arange(batch.n_rows)).numpy(), arrays, str(dtype).removeprefix("torch.")
