"""From sae-lens's SAEs, wherever they are kept, to the plain tensors that the engine runs."""

from __future__ import annotations

import json
import os
import re
import warnings
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import xxhash
from torch import Tensor

from ...engine.basis import BasisSettings
from ...engine.site_names import layer_and_kind
from ...errors import InputError, choose, need_extra
from ...files import as_path, local_copy
from .names import SITE, site_of_hook
from .releases import choose_ids

ARCHITECTURES = ("standard", "gated", "topk", "jumprelu")
WEIGHTS = "sae_weights.safetensors"


@dataclass(frozen=True, eq=False)
class Sae:
    """What `engine.basis.Basis` takes. With no tensors, a site's own dimensions are the features."""

    tensors: dict[str, Tensor]
    settings: BasisSettings
    hook: str | None = None
    neuronpedia: str | None = None

    @property
    def size(self) -> int:
        return self.settings["size"]

    @property
    def width(self) -> int:
        return len(self.tensors["encoder"]) if self.tensors else self.size

    @cached_property
    def digest(self) -> str:
        digest = xxhash.xxh3_128(json.dumps(self.settings, sort_keys=True).encode())
        for name, tensor in sorted(self.tensors.items()):
            digest.update(name.encode())
            digest.update(tensor.contiguous().numpy().data)
        return digest.hexdigest()


def load_saes(source: Any, layers: Iterable[int] | None, ids: Iterable[str] | None, rescales: bool) -> dict[str, Sae]:
    """SAEs by site, in the model's order. `attach_saes` says what a source may be. `rescales` is for `site_of_hook`."""
    wanted = None if layers is None else set(layers)
    found: dict[str, Sae] = {}
    for site, sae in each_sae(source, wanted, None if ids is None else list(ids)):
        hook = (sae.hook if isinstance(sae, Sae) else sae.cfg.metadata.hook_name) or ""
        if site is None and not hook:
            raise InputError("An SAE does not say where it belongs. Give a mapping, such as {'m3': sae}.")
        numbered = None if site else re.match(r"blocks\.([0-9]+)\.", hook)
        site = site if site and re.fullmatch(SITE, site) else site_of_hook(site or hook, rescales)
        # A hook's own number counts: what enters layer 8 is the site r7.
        if wanted is None or (int(numbered[1]) if numbered else max(0, layer_and_kind(site)[0])) in wanted:
            if site in found:
                raise InputError(f"Two SAEs are for the site {site}. Choose one, with ids= or a list of folders.")
            found[site] = sae if isinstance(sae, Sae) else _convert(sae, site)
    if not found:
        raise InputError("No SAE is left to attach. Check the source and `layers`.")
    return {site: found[site] for site in sorted(found, key=layer_and_kind)}


def each_sae(source: Any, layers: set[int] | None, ids: list[str] | None) -> Iterator[tuple[str | None, Any]]:
    """One at a time, so that only one of sae-lens's objects is in memory."""
    if isinstance(source, Mapping):
        for name, value in source.items():
            yield from ((str(name), sae) for _, sae in each_sae(value, None, ids))
    elif isinstance(source, list | tuple):
        for each in source:
            yield from each_sae(each, layers, ids)
    elif isinstance(source, str | os.PathLike) or hasattr(source, "fs"):
        need_extra("saes", "sae_lens", "Loading SAEs")
        folder = as_path(source)
        loaded = _from_folder(folder) if folder.is_dir() else _from_release(str(source), layers, ids)
        yield from ((None, sae) for sae in loaded)
    elif isinstance(source, Sae) or hasattr(source, "W_dec"):
        yield None, source
    else:
        raise InputError(
            f"Cannot take SAEs from a {type(source).__name__}. Give a release, a folder or sae-lens's SAEs."
        )


def _from_folder(folder: Path) -> Iterator[Any]:
    from sae_lens import SAE

    folders = sorted(path.parent for path in folder.rglob(WEIGHTS) if not str(path.relative_to(folder)).startswith("."))
    if not folders:
        raise InputError(f"{folder} holds no {WEIGHTS}. Save SAEs there with sae-lens's save_model or `train_saes`.")
    for each in folders:
        with local_copy(each) as local, warnings.catch_warnings(action="ignore", category=UserWarning):
            try:
                config = json.loads((local / "cfg.json").read_bytes())
                # sae-lens would load any other activation of its older format as a ReLU.
                activation = config.get("activation_fn_str") or config.get("activation_fn") or "relu"
                choose("activation function", activation, ("relu", "topk"))
                sae = SAE.load_from_disk(local, dtype="float32")
                if activation == "topk" and not hasattr(sae.cfg, "k"):
                    raise InputError("it is a top-k SAE with no k. Add that to `activation_fn_kwargs` in cfg.json.")
            except Exception as error:  # sae-lens, safetensors and torch share no exception class.
                raise InputError(f"Cannot load the SAE in {each}: {error}") from error
        yield sae


def _from_release(release: str, layers: set[int] | None, ids: list[str] | None) -> Iterator[Any]:
    from sae_lens import SAE
    from sae_lens.loading.pretrained_saes_directory import get_pretrained_saes_directory

    directory = get_pretrained_saes_directory()
    if ids is None:
        ids = choose_ids(release, list(directory[choose("SAE folder or release", release, directory)].saes_map), layers)
    for name in ids:
        try:
            with warnings.catch_warnings(action="ignore", category=UserWarning):
                sae = SAE.from_pretrained(release, name)
        except Exception as error:
            raise InputError(f"Cannot load the SAE {name!r} of {release}: {str(error).splitlines()[0]}") from error
        yield sae


def _convert(sae: Any, site: str) -> Sae:
    config, metadata = sae.cfg, sae.cfg.metadata
    architecture = choose("SAE architecture", config.architecture(), ARCHITECTURES)
    if hasattr(sae, "training_forward_pass"):
        raise InputError("This SAE is still in its training form. Save it with save_inference_model, and load that.")
    if config.normalize_activations not in ("none", "layer_norm", "constant_norm_rescale"):
        raise InputError(
            f"An SAE expects inputs scaled by {config.normalize_activations!r}, and does not hold that scale. "
            "Fold it into the weights, with fold_activation_norm_scaling_factor."
        )
    weights = {name: value.detach().to("cpu", torch.float32) for name, value in sae.state_dict().items()}
    tensors = {
        "encoder": weights["W_enc"].contiguous(),
        "directions": weights["W_dec"].contiguous(),
        "bias": weights["b_mag" if architecture == "gated" else "b_enc"],
        "output_bias": weights["b_dec"],
        "input_bias": weights["b_dec"] * config.apply_b_dec_to_input,
    }
    if architecture == "gated":
        tensors |= {"gain": weights["r_mag"].exp(), "gate_bias": weights["b_gate"]}
    elif architecture == "jumprelu":
        tensors["threshold"] = weights["threshold"]
    elif getattr(config, "rescale_acts_by_decoder_norm", False):
        norms = weights["W_dec"].norm(dim=1)
        tensors |= {"gain": norms, "bias": tensors["bias"] * norms, "directions": weights["W_dec"] / norms[:, None]}

    hook, processing = metadata.hook_name, metadata.model_from_pretrained_kwargs or {}
    of_heads = site.startswith("z")
    if metadata.hook_head_index is not None:
        raise InputError("An SAE of one head cannot be attached. Use one of all a layer's heads.")
    if of_heads and processing.get("fold_value_biases") and not processing.get("fold_ln"):
        raise InputError("An SAE of heads with value biases folded, but not norms, cannot be attached.")
    settings: BasisSettings = {
        "size": config.d_sae,
        "k": config.k if architecture == "topk" else None,
        "norm": None if config.normalize_activations == "none" else config.normalize_activations,
        "centred": bool(processing.get("center_writing_weights")) and not of_heads,
        "without_value_bias": of_heads and bool(processing.get("fold_value_biases")),
    }
    return Sae(tensors, settings, hook, metadata.neuronpedia_id)
