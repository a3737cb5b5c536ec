"""A digest of all that decides a loaded model's outputs."""

from __future__ import annotations

import json
from contextlib import nullcontext
from typing import Any

import torch
import xxhash
from accelerate.utils import align_module_device, has_offloaded_params

INCIDENTAL = ("_name_or_path", "architectures", "dtype", "transformers_version", "use_cache")
"""Fields of a config that change no output."""


def weights_digest(model: Any) -> str:
    """Of its config, its adapters' switches, and the weights and buffers that a checkpoint would hold."""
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
                digest.update(b"" if weight.is_meta else weight.cpu().reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()
