"""The activation cache: every sender's output on a task's prompts, in Parquet. docs/formats.md has the schema."""

from __future__ import annotations

import json
from collections.abc import Iterable, Sequence
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, TypedDict

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
import xxhash
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from ..engine.record import final_residual
from ..errors import UnfitCacheError
from ..files import PathLike, as_path, atomic, open_to_seek
from ..graph.storage import check_format, reading
from ..tasks.example import Example, distinct_prompts

if TYPE_CHECKING:
    from ..engine.ablation import Means
    from ..engine.batch import Batch
    from ..engine.network import Network
    from ..graph.provenance import ModelIdentity

INDEX = "index.json"
KIND = "set of activations"


class Shard(TypedDict):
    """A Parquet file's entry in the index."""

    bytes: int
    prompts: list[list[str]]
    """The key and the checksum of each row group."""


class Activations:
    """A cache on disk. Pass it to `discover` or `evaluate` as `activations=`, or read it by prompt."""

    def __init__(self, folder: PathLike) -> None:
        self.folder = as_path(folder)
        with reading(KIND, self.folder / INDEX, UnfitCacheError):
            index = json.loads((self.folder / INDEX).read_bytes())
            check_format("activations", index)
            self.model: ModelIdentity = index["provenance"]["model"]
            self.dtypes = {name: getattr(torch, dtype) for name, dtype in index["columns"].items()}
            self.shards: dict[str, Shard] = index["shards"]
            self._stored = {
                key: (name, group, checksum)
                for name, shard in self.shards.items()
                for group, (key, checksum) in enumerate(shard["prompts"])
            }
            self._seed = checksum_seed(self.model["weights"], index["columns"])
        self._open = lru_cache(8)(lambda name: pq.ParquetFile(open_to_seek(self.folder / name), pre_buffer=True))

    def __len__(self) -> int:
        return len(self._stored)

    @property
    def nbytes(self) -> int:
        return sum(shard["bytes"] for shard in self.shards.values())

    def __getitem__(self, tokens: Sequence[int]) -> dict[str, Tensor]:
        """For the prompt with these token ids, a [position, width] tensor for `input`, `a0`, `m0` and so on."""
        if prompt_key(tokens) not in self._stored:
            raise UnfitCacheError(f"{self.folder} does not hold the prompt {tokens[:20]}. Record it for this task.")
        shard, group, checksum = self._stored[prompt_key(tokens)]
        with reading(KIND, self.folder / shard, UnfitCacheError):
            table = self._open(shard).read_row_group(group, use_threads=False)
            cells = {name: np.frombuffer(table[name][0].as_buffer(), np.uint8).copy() for name in self.dtypes}
            if _checksum(self._seed, tokens, cells.values()) != checksum:
                raise ValueError("it was altered after it was recorded")
        return {
            name: torch.from_numpy(cell).view(self.dtypes[name]).view(len(tokens), -1) for name, cell in cells.items()
        }

    def check(self, weights: str, examples: list[Example]) -> None:
        if weights != self.model["weights"]:
            raise UnfitCacheError(f"{self.folder} is of other weights ({self.model['name']}). Record it again.")
        for example in examples:
            if any(prompt_key(prompt) not in self._stored for prompt in distinct_prompts([example])):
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
        pairs, positions = (
            batch.pair[:count].cpu(),
            (batch.position if side == "clean" else batch.aligned())[:count].cpu(),
        )
        for pair, example in enumerate(batch.examples):
            outputs = list(self[example[side]].values())  # type: ignore[literal-required]
            rows = rows or [output.new_empty(count, output.shape[1]) for output in outputs]
            mine = (pairs == pair).nonzero()[:, 0]
            theirs = positions[mine]
            for into, output in zip(rows, outputs, strict=True):
                into.index_copy_(0, mine, output.index_select(0, theirs))
        return rows


def write_shard(
    path: Path, names: list[str], prompts: Iterable[tuple[list[int], list[np.ndarray]]], seed: int
) -> Shard:
    """Write each prompt as a row group of its own, and give the shard's entry in the index."""
    schema = pa.schema([("tokens", pa.list_(pa.int32())), *((name, pa.large_binary()) for name in names)])
    listed = []
    with atomic(path, durable=False) as scratch:
        with pq.ParquetWriter(
            scratch, schema, compression="none", use_dictionary=False, write_statistics=False
        ) as file:
            for tokens, cells in prompts:
                file.write_table(pa.table([[tokens], *([cell.tobytes()] for cell in cells)], schema=schema))
                listed.append([prompt_key(tokens), _checksum(seed, tokens, cells)])
        return {"bytes": scratch.stat().st_size, "prompts": listed}


def prompt_key(tokens: Sequence[int]) -> str:
    return xxhash.xxh3_64_hexdigest(np.array(tokens, dtype="<i4").tobytes())


def checksum_seed(weights: str, columns: dict[str, str]) -> int:
    """Ties every checksum to the index's account of what the bytes are."""
    return xxhash.xxh3_64_intdigest(json.dumps([weights, columns]).encode())


def _checksum(seed: int, tokens: Sequence[int], cells: Iterable[np.ndarray]) -> str:
    digest = xxhash.xxh3_64(prompt_key(tokens).encode(), seed)
    for cell in cells:
        digest.update(cell.data)
    return digest.hexdigest()
