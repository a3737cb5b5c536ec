"""The activation cache: every sender's output on a task's prompts, in Parquet. docs/formats.md has the schema."""

from __future__ import annotations

import json
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
import xxhash
from torch import Tensor

from ..engine.ablation import record_prompts
from ..engine.record import Run, final_residual, rebuild
from ..errors import InputError
from ..files import PathLike, atomic, make_folder, write_text
from ..graph.storage import check_format, header, reading
from .experiment import Experiment

if TYPE_CHECKING:
    from ..engine.batch import Batch
    from ..engine.network import Network
    from ..tasks.task import Task
    from .model import Model

INDEX = "index.json"


class Activations:
    """A cache on disk. Pass it to `discover` or `evaluate` as `activations=`, or read it by prompt."""

    def __init__(self, folder: PathLike) -> None:
        self.folder = Path(folder)
        with reading("set of activations", self.folder / INDEX):
            index = json.loads((self.folder / INDEX).read_bytes())
            check_format("activations", index)
            self.model: dict[str, Any] = index["provenance"]["model"]
            self.dtypes = {name: getattr(torch, dtype) for name, dtype in index["columns"].items()}
            self.shards: dict[str, list[str]] = index["shards"]
        self._places = {key: (shard, group) for shard, keys in self.shards.items() for group, key in enumerate(keys)}
        self._open = lru_cache(8)(lambda shard: pq.ParquetFile(self.folder / shard, page_checksum_verification=True))

    def __len__(self) -> int:
        return len(self._places)

    @property
    def nbytes(self) -> int:
        return sum((self.folder / shard).stat().st_size for shard in self.shards)

    def __getitem__(self, tokens: list[int]) -> dict[str, Tensor]:
        """For the prompt with these token ids, a [position, width] tensor for `input`, `a0`, `m0` and so on."""
        if _key(tokens) not in self._places:
            raise InputError(f"{self.folder} does not hold the prompt {tokens[:20]}. Record it for this task.")
        shard, group = self._places[_key(tokens)]
        with reading("set of activations", self.folder / shard):
            table = self._open(shard).read_row_group(group, use_threads=False)
            if table["tokens"][0].as_py() != list(tokens):
                raise ValueError("it holds other prompts than the index says")
        cells = {name: np.frombuffer(table[name][0].as_buffer(), np.uint8).copy() for name in self.dtypes}
        return {
            name: torch.from_numpy(cell).view(self.dtypes[name]).view(len(tokens), -1) for name, cell in cells.items()
        }

    def check(self, experiment: Experiment) -> None:
        if experiment.identity["weights"] != self.model["weights"]:
            raise InputError(f"{self.folder} was recorded from other weights ({self.model['name']}). Record it again.")
        for example in experiment.examples:
            if any(_key(prompt) not in self._places for prompt in _prompts([example])):
                raise InputError(f"{self.folder} does not hold row {example['row']}. Record it for this task.")

    def corrupted_run(self, net: Network, batch: Batch) -> Run:
        with torch.no_grad():
            return rebuild(net, batch, self._rows(batch, "corrupted", batch.n_rows), real=True)

    def clean_residual(self, net: Network, batch: Batch) -> Tensor:
        return final_residual(net, self._rows(batch, "clean", batch.n_answers))

    def _rows(self, batch: Batch, side: str, count: int) -> list[Tensor]:
        rows: list[Tensor] = []
        pairs, positions = batch.pair[:count].cpu(), batch.position[:count].cpu()
        for pair, example in enumerate(batch.examples):
            outputs = list(self[example[side]].values())  # type: ignore[literal-required]
            rows = rows or [output.new_empty(count, output.shape[1]) for output in outputs]
            mine = (pairs == pair).nonzero()[:, 0]
            for into, output in zip(rows, outputs, strict=True):
                into.index_copy_(0, mine, output.index_select(0, positions[mine]))
        return rows


def record_activations(model: Model, task: Task, folder: PathLike, **settings: Any) -> Activations:
    """Run the task's clean and corrupted prompts once, and write every sender's output to `folder`."""
    experiment = Experiment(model, task, **settings)
    folder = make_folder(folder)
    names = ["input", *(f"{kind}{layer}" for layer in range(model.graph.n_layers) for kind in "am")]
    schema = pa.schema([("tokens", pa.list_(pa.int32())), *((name, pa.large_binary()) for name in names)])
    shards: dict[str, list[str]] = {}
    columns: dict[str, str] = {}
    done: set[str] = set()

    def write(prompts: list[list[int]]) -> None:
        batch, outputs = record_prompts(experiment.net, prompts)
        columns.update({name: str(x.dtype).removeprefix("torch.") for name, x in zip(names, outputs, strict=True)})
        keys = [_key(prompt) for prompt in prompts]
        # Named by content, so that a second writer in this folder cannot replace a shard with another.
        shard = xxhash.xxh3_64_hexdigest(" ".join([experiment.identity["weights"], *keys]).encode()) + ".parquet"
        options = {"compression": "none", "use_dictionary": False, "write_statistics": False}
        rows = batch.spread(torch.arange(batch.n_rows))
        stored = [output.cpu() for output in outputs]
        with (
            atomic(folder / shard) as path,
            pq.ParquetWriter(path, schema, write_page_checksum=True, **options) as file,
        ):
            for prompt, mine in zip(prompts, rows, strict=True):
                cells = [[x[mine[: len(prompt)]].view(torch.uint8).numpy().tobytes()] for x in stored]
                file.write_table(pa.table([[prompt], *cells], schema=schema))
        shards[shard] = keys
        done.update(keys)

    def write_new(examples: list[Any]) -> None:
        prompts = {key: prompt for prompt in _prompts(examples) if (key := _key(prompt)) not in done}
        if prompts:
            write(list(prompts.values()))

    with experiment:
        for _ in experiment.map("Recording activations", write_new):
            pass
    index = {**header("activations", model.graph, experiment.provenance()), "columns": columns, "shards": shards}
    replaced = set(Activations(folder).shards) - set(shards) if (folder / INDEX).is_file() else ()
    write_text(folder / INDEX, json.dumps(index))
    for shard in replaced:
        (folder / Path(shard).name).unlink(missing_ok=True)
    return Activations(folder)


def _prompts(examples: list[Any]) -> list[list[int]]:
    return [example[side] for example in examples for side in ("clean", "corrupted") if example[side]]


def _key(tokens: list[int]) -> str:
    return xxhash.xxh3_64_hexdigest(np.array(tokens, dtype="<i4").tobytes())
