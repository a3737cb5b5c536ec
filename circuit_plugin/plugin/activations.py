"""The activation cache: every sender's output on a task's prompts, in Parquet. docs/formats.md has the schema."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
import xxhash
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from ..engine.ablation import record_prompts
from ..engine.record import final_residual
from ..errors import UnfitCacheError
from ..files import PathLike, as_path, atomic, make_folder, open_to_seek, refuse_without_room, write_text
from ..graph.storage import check_format, header, reading
from ..tasks.encoding import distinct_prompts
from .budget import recorded_width, token_bytes
from .experiment import Experiment

if TYPE_CHECKING:
    from ..engine.ablation import Means
    from ..engine.batch import Batch
    from ..engine.bench import Bench, State
    from ..engine.network import Network
    from ..tasks.task import Task
    from .model import Model

INDEX = "index.json"
KIND = "set of activations"


class Activations:
    """A cache on disk. Pass it to `discover` or `evaluate` as `activations=`, or read it by prompt."""

    def __init__(self, folder: PathLike) -> None:
        self.folder = as_path(folder)
        with reading(KIND, self.folder / INDEX, UnfitCacheError):
            index = json.loads((self.folder / INDEX).read_bytes())
            check_format("activations", index)
            self.model: dict[str, Any] = index["provenance"]["model"]
            self.dtypes = {name: getattr(torch, dtype) for name, dtype in index["columns"].items()}
            self.shards: dict[str, dict[str, Any]] = index["shards"]
            self._places = {
                key: (name, group, checksum)
                for name, shard in self.shards.items()
                for group, (key, checksum) in enumerate(shard["prompts"])
            }
            self._seed = _seed(self.model["weights"], index["columns"])
        self._open = lru_cache(8)(lambda name: pq.ParquetFile(open_to_seek(self.folder / name), pre_buffer=True))

    def __len__(self) -> int:
        return len(self._places)

    @property
    def nbytes(self) -> int:
        return sum(shard["bytes"] for shard in self.shards.values())

    def __getitem__(self, tokens: Sequence[int]) -> dict[str, Tensor]:
        """For the prompt with these token ids, a [position, width] tensor for `input`, `a0`, `m0` and so on."""
        if _key(tokens) not in self._places:
            raise UnfitCacheError(f"{self.folder} does not hold the prompt {tokens[:20]}. Record it for this task.")
        shard, group, checksum = self._places[_key(tokens)]
        with reading(KIND, self.folder / shard, UnfitCacheError):
            table = self._open(shard).read_row_group(group, use_threads=False)
            cells = {name: np.frombuffer(table[name][0].as_buffer(), np.uint8).copy() for name in self.dtypes}
            if _checksum(self._seed, tokens, cells.values()) != checksum:
                raise ValueError("it was altered after it was recorded")
        return {
            name: torch.from_numpy(cell).view(self.dtypes[name]).view(len(tokens), -1) for name, cell in cells.items()
        }

    def check(self, experiment: Experiment) -> None:
        if experiment.identity["weights"] != self.model["weights"]:
            raise UnfitCacheError(f"{self.folder} is of other weights ({self.model['name']}). Record it again.")
        for example in experiment.examples:
            if any(_key(prompt) not in self._places for prompt in distinct_prompts([example])):
                raise UnfitCacheError(f"{self.folder} does not hold row {example['row']}. Record it for this task.")

    def corrupted_outputs(self, batch: Batch) -> list[Tensor]:
        return self._rows(batch, "corrupted", batch.n_rows)

    def clean_residual(self, net: Network, batch: Batch) -> Tensor:
        return final_residual(net, self._rows(batch, "clean", batch.n_answers))

    def sum_by_position(self, net: Network, prompts: list[list[int]]) -> Means:
        senders = zip(*(self[prompt].values() for prompt in prompts), strict=True)
        return [pad_sequence(list(outputs)).to(net.device, net.dtype).sum(1) for outputs in senders]

    def _rows(self, batch: Batch, side: str, count: int) -> list[Tensor]:
        rows: list[Tensor] = []
        pairs, positions = batch.pair[:count].cpu(), batch.position[:count].cpu()
        for pair, example in enumerate(batch.examples):
            outputs = list(self[example[side]].values())  # type: ignore[literal-required]
            rows = rows or [output.new_empty(count, output.shape[1]) for output in outputs]
            mine = (pairs == pair).nonzero()[:, 0]
            theirs = positions[mine]
            for into, output in zip(rows, outputs, strict=True):
                into.index_copy_(0, mine, output.index_select(0, theirs))
        return rows


def record_activations(model: Model, task: Task, folder: PathLike, **settings: Any) -> Activations:
    """Run the task's clean and corrupted prompts once, and write every sender's output to `folder`."""
    experiment = Experiment(model, task, **settings)
    folder = make_folder(folder)
    prompts = [list(prompt) for prompt in distinct_prompts(experiment.examples)]
    size = sum(map(len, prompts)) * recorded_width(experiment.config) * model.itemsize
    refuse_without_room(folder, size, "Work without the cache. In an audit, set `cache_gigabytes` or `activations`.")
    names = ["input", *(f"{kind}{layer}" for layer in range(model.graph.n_layers) for kind in "am")]
    shards: dict[str, dict[str, Any]] = {}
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
        seed = _seed(experiment.identity["weights"], columns)
        # Named by content, so that a second writer in this folder cannot replace a shard with another.
        name = xxhash.xxh3_64_hexdigest(" ".join(_key(prompts[index]) for index in indices).encode(), seed) + ".parquet"
        shards[name] = _write_shard(folder / name, names, cells, seed)

    with experiment:
        per_token = token_bytes(model.graph, experiment.config, gradients=False)
        experiment.run("Recording activations", _record, {}, receive=write, per_token=per_token, ablates=False)
    try:
        replaced = set(Activations(folder).shards) - set(shards)
    except UnfitCacheError:
        replaced = set()
    index = {**header("activations", model.graph, provenance), "columns": columns, "shards": shards}
    write_text(folder / INDEX, json.dumps(index))
    for shard in replaced:
        (folder / Path(shard).name).unlink(missing_ok=True)
    return Activations(folder)


def _record(bench: Bench, state: State) -> Iterator[Any]:
    """Work that yields a batch's indices, the rows of each prompt, each sender's rows as bytes, and their type."""
    for indices, (batch, outputs) in bench.map(
        state, lambda some: record_prompts(bench.net, [x["clean"] for x in some])
    ):
        bench.advance(len(indices))
        # The engine widens some outputs for its sums. The type that the model computed them in holds them exactly.
        dtype = bench.net.layers[0].dtype
        arrays = [output.to("cpu", dtype).view(torch.uint8).numpy() for output in outputs]
        yield indices, batch.spread(torch.arange(batch.n_rows)).numpy(), arrays, str(dtype).removeprefix("torch.")


def _write_shard(
    path: Path, names: list[str], prompts: Iterable[tuple[list[int], list[np.ndarray]]], seed: int
) -> dict[str, Any]:
    """Write each prompt as a row group of its own, and give the shard's entry in the index."""
    schema = pa.schema([("tokens", pa.list_(pa.int32())), *((name, pa.large_binary()) for name in names)])
    listed = []
    with atomic(path, durable=False) as scratch:
        with pq.ParquetWriter(
            scratch, schema, compression="none", use_dictionary=False, write_statistics=False
        ) as file:
            for tokens, cells in prompts:
                file.write_table(pa.table([[tokens], *([cell.tobytes()] for cell in cells)], schema=schema))
                listed.append([_key(tokens), _checksum(seed, tokens, cells)])
        return {"bytes": scratch.stat().st_size, "prompts": listed}


def _key(tokens: Sequence[int]) -> str:
    return xxhash.xxh3_64_hexdigest(np.array(tokens, dtype="<i4").tobytes())


def _seed(weights: str, columns: dict[str, str]) -> int:
    """Ties every checksum to the index's account of what the bytes are."""
    return xxhash.xxh3_64_intdigest(json.dumps([weights, columns]).encode())


def _checksum(seed: int, tokens: Sequence[int], cells: Iterable[np.ndarray]) -> str:
    digest = xxhash.xxh3_64(_key(tokens).encode(), seed)
    for cell in cells:
        digest.update(cell.data)
    return digest.hexdigest()
