"""A digest of all that decides a loaded model's outputs."""

from __future__ import annotations

import json
from collections.abc import Buffer, Callable
from contextlib import nullcontext
from functools import cache
from typing import Any
from weakref import WeakKeyDictionary

import torch
import xxhash
from accelerate.utils import align_module_device, has_offloaded_params

INCIDENTAL = ("_name_or_path", "architectures", "dtype", "transformers_version", "use_cache")
"""Fields of a config that change no output."""
WIDTH = 4096
"""A checksum takes up to this many rows of this many words at once."""

_known: WeakKeyDictionary[Any, tuple[str, str]] = WeakKeyDictionary()
"""For a model on an accelerator, the digest of its weights' checksums, and the true digest that went with it."""


def weights_digest(model: Any) -> str:
    """Of its config, its adapters' switches, and the weights and buffers that a checkpoint would hold.

    Weights are fetched from an accelerator only if checksums that are taken there have changed.
    """
    if all(weight.device.type in ("cpu", "meta") for weight in model.parameters()):
        return _digest(model, _content)
    sums: list[torch.Tensor] = []
    multipliers = cache(_multipliers)

    def note(weight: torch.Tensor) -> bytes:
        sums.append(_checksum(weight, multipliers(weight.device)))
        return b""

    check = _digest(model, note) + xxhash.xxh3_128_hexdigest(_content(torch.cat([x.to(sums[0].device) for x in sums])))
    if _known.get(model, ("",))[0] != check:
        _known[model] = check, _digest(model, _content)
    return _known[model][1]


def _digest(model: Any, content: Callable[[torch.Tensor], Buffer]) -> str:
    config = {key: value for key, value in model.config.to_diff_dict().items() if key not in INCIDENTAL}
    digest, seen = xxhash.xxh3_128(json.dumps(config, sort_keys=True, default=str).encode()), set[int]()
    saved = model.state_dict().keys()
    for path, part in model.named_modules():
        if hasattr(part, "adapter_layer_names"):
            switches = ("disable_adapters", "active_adapters", "merged", "scaling")
            digest.update(repr(tuple(getattr(part, name, None) for name in switches)).encode())
        buffers = [(name, x) for name, x in part.named_buffers(recurse=False) if f"{path}.{name}".lstrip(".") in saved]
        own = {name: id(x) for name, x in (*part.named_parameters(recurse=False), *buffers) if id(x) not in seen}
        seen.update(own.values())
        with align_module_device(part) if own and has_offloaded_params(part) else nullcontext():
            for name in own:
                weight = getattr(part, name).detach()
                digest.update(f"{path}.{name} {tuple(weight.shape)} {weight.dtype}".encode())
                digest.update(b"" if weight.is_meta else content(weight))
    return digest.hexdigest()


def _content(weight: torch.Tensor) -> Buffer:
    return weight.cpu().reshape(-1).view(torch.uint8).numpy().data


def _multipliers(device: torch.device) -> torch.Tensor:
    """Odd, so that a change to one word always changes a sum, and unrelated, so that several hardly ever cancel."""
    x = torch.arange(WIDTH, device=device) * 0x2545F4914F6CDD1D
    return (x ^ (x >> 29)) * 0x5851F42D4C957F2D | 1


def _checksum(weight: torch.Tensor, multipliers: torch.Tensor) -> torch.Tensor:
    """An exact 64-bit sum of the weight's words, each times a multiplier for its row and one for its column."""
    words = weight.reshape(-1).view({1: torch.int8, 2: torch.int16}.get(weight.itemsize, torch.int32))
    words = words.view(torch.int32) if words.nbytes % 4 == 0 == words.storage_offset() else words
    total = multipliers.new_zeros(1)
    for part in words.split(WIDTH * WIDTH):
        rows = torch.nn.functional.pad(part, (0, -len(part) % WIDTH)) if len(part) % WIDTH else part
        total = (
            total * multipliers[1]
            + ((rows.view(-1, WIDTH) * multipliers).sum(1) * multipliers.flip(0)[: len(rows) // WIDTH]).sum()
        )
    return total
