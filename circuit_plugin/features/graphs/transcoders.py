"""Transcoders, per layer or cross-layer, from circuit-tracer's files or from sae-lens. Weights are read when used."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import yaml
from huggingface_hub import hf_hub_download, snapshot_download
from safetensors import SafetensorError, safe_open
from torch import Tensor

from ...engine.cpu import linear
from ...errors import InputError, choose, listing
from ...models.loading import loading
from ..bases.saes import each_sae

INPUT_HOOKS = ("hook_resid_mid", "ln2.hook_normalized", "mlp.hook_in")
OUTPUT_HOOKS = ("hook_mlp_out", "mlp.hook_out")
_SAME_HOOKS = {"ln2.hook_in": "hook_resid_mid", "hook_mlp_in": "hook_resid_mid", "ln2.hook_out": "mlp.hook_in"}


@dataclass(frozen=True)
class Transcoder:
    """One layer's. `weight` gives "W_enc" [feature, width], "W_dec" [feature, layers written, width] or without that
    middle axis, "b_enc", "b_dec", and any "threshold" and "W_skip", or else None. It may read only some rows."""

    weight: Callable[[str], Tensor | None]
    k: int | None = None
    rectified: bool = True
    """Whether a top-k transcoder also drops what is negative."""

    def __getitem__(self, name: str) -> Tensor:
        if (found := self.weight(name)) is None:
            raise InputError(f"A transcoder has no {name}. Give a whole set, in circuit-tracer's or sae-lens's format.")
        return found

    def encode(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Each feature's reading, and its activation."""
        before = linear(x, self["W_enc"].to(x), self["b_enc"].to(x))
        if self.k:
            best, places = before.topk(min(self.k, before.shape[1]))
            return before, torch.zeros_like(before).scatter(1, places, best.relu() if self.rectified else best)
        threshold = self.weight("threshold")
        return before, before.relu() if threshold is None else before * (before > threshold.to(x))

    def decoders(self, features: Tensor) -> Tensor:
        """[feature, layers written, width]"""
        rows = self["W_dec"][features.cpu()]
        return rows if rows.dim() == 3 else rows[:, None]


@dataclass(frozen=True)
class Transcoders:
    name: str
    layers: dict[int, Transcoder]
    input_hook: str
    output_hook: str
    links: dict[int, str] = field(default_factory=dict)
    """Each layer's source on Neuronpedia, where it has one."""
    made_for: str | None = None
    """The model that their config.yaml names: a folder, a name, or "" for any. None if they have no such file."""

    def are_meant_for(self, model: str) -> bool:
        if self.made_for is None:
            return False
        if Path(self.made_for).is_absolute():
            return Path(self.made_for) == Path(model).resolve()
        return Path(self.made_for).name.casefold() in ("", Path(model).name.casefold())


def load_transcoders(source: Any) -> Transcoders:
    """A folder or a hub repository with a config.yaml; or, of sae-lens, a release, a folder, or its transcoders."""
    if isinstance(source, Transcoders):
        return source
    if isinstance(source, str | os.PathLike):
        name, folder = os.fspath(source), Path(source)
        if not folder.exists() and (hub := re.fullmatch(r"([\w.-]+/[\w.-]+)(?:/([^@]+))?(?:@(.+))?", name)):
            inside = f"{hub[2]}/" if hub[2] else ""
            with loading("transcoders", hub[1]):
                wanted = [f"{inside}{pattern}" for pattern in ("config.yaml", "layer_*.safetensors", "W_*.safetensors")]
                folder = Path(snapshot_download(hub[1], revision=hub[3], allow_patterns=wanted), inside)
        if (folder / "config.yaml").is_file():
            return _from_config(name, folder)
        if folder.is_dir() and not any(folder.rglob("cfg.json")):
            raise InputError(f"{name} has neither circuit-tracer's config.yaml nor transcoders that sae-lens saved.")
    return _from_sae_lens(source)


def _from_config(name: str, folder: Path) -> Transcoders:
    with _reading(folder / "config.yaml"):
        config = yaml.safe_load((folder / "config.yaml").read_bytes()) or {}
        kind = choose("model_kind", config["model_kind"], ("transcoder_set", "cross_layer_transcoder"))
        hooks = _hooks(config["feature_input_hook"], config["feature_output_hook"])
        activation = choose("activation", config.get("activation") or "relu", ("relu", "jump_relu", "topk"))
        k = int(config["k"]) if activation == "topk" else None
        listed = [_local_file(folder, str(path)) for path in config.get("transcoders") or ()]
        named = str(config.get("model_name") or "")
        made_for = str((folder / named).resolve()) if named and (folder / named).is_dir() else named
    if kind == "cross_layer_transcoder":
        layers = {layer: Transcoder(partial(_of_cross_layer, folder, layer)) for layer in _numbered(folder, "W_enc_")}
    else:
        files = dict(enumerate(listed)) or {x: folder / f"layer_{x}.safetensors" for x in _numbered(folder, "layer_")}
        layers = {layer: Transcoder(partial(_of_layer, path), k, rectified=False) for layer, path in files.items()}
    return Transcoders(name, layers, *hooks, made_for=made_for)


def _numbered(folder: Path, start: str) -> list[int]:
    numbers = (path.stem.removeprefix(start) for path in folder.glob(f"{start}*.safetensors"))
    return sorted(int(number) for number in numbers if number.isdecimal())


def _local_file(folder: Path, path: str) -> Path:
    if not (hub := re.fullmatch(r"hf://([^/]+/[^/]+)/([^?]+)(?:\?revision=(.+))?", path)):
        return folder / path
    with loading("transcoders", hub[1]):
        return Path(hf_hub_download(hub[1], hub[2], revision=hub[3]))


def _of_layer(path: Path, name: str) -> Tensor | None:
    if path.suffix != ".npz":
        return _stored(path, "activation_function.threshold" if name == "threshold" else name)
    with (
        _reading(path),
        np.load(path, allow_pickle=False) as arrays,
    ):  # Gemma Scope's, whose encoders lie on their side.
        return torch.from_numpy(arrays[name].T if name == "W_enc" else arrays[name]) if name in arrays else None


def _of_cross_layer(folder: Path, layer: int, name: str) -> Tensor | None:
    return _stored(folder / f"W_{'dec' if name == 'W_dec' else 'enc'}_{layer}.safetensors", f"{name}_{layer}")


def _stored(path: Path, name: str) -> Tensor | None:
    """The file is mapped into memory, so only the rows that are used are read."""
    with _reading(path), safe_open(path, "pt") as file:
        return file.get_tensor(name) if name in file.keys() else None  # noqa: SIM118


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, KeyError, TypeError, SafetensorError, yaml.YAMLError) as error:
        cause = f"it has no {error}" if isinstance(error, KeyError) else str(error).rstrip(".")
        raise InputError(f"Cannot read {path}: {cause}.") from error


def _hooks(reads: str, writes: str) -> tuple[str, str]:
    reads, writes = (re.sub(r"^blocks\.[^.]+\.", "", str(hook)) for hook in (reads, writes))
    return choose("input hook", _SAME_HOOKS.get(reads, reads), INPUT_HOOKS), choose("output hook", writes, OUTPUT_HOOKS)


def _from_sae_lens(source: Any) -> Transcoders:
    layers, hooks, links = {}, set(), dict[int, str]()
    for _, each in each_sae(source, None, None):
        config, metadata = each.cfg, each.cfg.metadata
        if "transcoder" not in config.architecture() or config.normalize_activations != "none":
            raise InputError(
                f"An SAE ({config.architecture()}) is no transcoder, or scales its input. Give transcoders."
            )
        if not (number := re.match(r"blocks\.([0-9]+)\.", metadata.hook_name or "")) or int(number[1]) in layers:
            raise InputError(f"Give one transcoder for each layer, with its hooks. One has {metadata.hook_name!r}.")
        hooks.add(_hooks(metadata.hook_name, metadata.hook_name_out))
        weights = {name: value.detach().cpu() for name, value in each.state_dict().items()}
        weights["W_enc"] = weights["W_enc"].T
        if getattr(config, "rescale_acts_by_decoder_norm", False):
            norms = weights["W_dec"].norm(dim=1, keepdim=True)
            weights |= {"W_enc": weights["W_enc"] * norms, "b_enc": weights["b_enc"] * norms[:, 0]}
            weights["W_dec"] = weights["W_dec"] / norms
        if "threshold" in weights:
            weights["threshold"] = weights["threshold"].relu()
        layers[int(number[1])] = Transcoder(weights.get, getattr(config, "k", None))
        links |= {int(number[1]): metadata.neuronpedia_id} if metadata.neuronpedia_id else {}
    if len(hooks) != 1:
        raise InputError(f"The transcoders must share their hooks, and have {listing(hooks) or 'none'}.")
    name = os.fspath(source) if isinstance(source, str | os.PathLike) else "sae-lens's transcoders"
    return Transcoders(name, dict(sorted(layers.items())), *hooks.pop(), links)
