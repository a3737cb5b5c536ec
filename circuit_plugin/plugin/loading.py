"""`load`: from a name or a loaded model to a checked `Model`."""

from __future__ import annotations

import copy
import os
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from accelerate.utils import extract_model_from_parallel
from nnsight import Envoy, TransformersModel

from ..engine.nnsight_internals import has_edits, module_of
from ..engine.selfcheck import COUPLED_HEADS, LINKED_LAYERS, NOT_FINITE
from ..engine.torch_internals import compiled_child
from ..errors import InputError, choose, listing
from ..models.architecture import Architecture
from ..models.causes import block_modules, quantisation, rescales_stream, structural_cause
from ..models.families import candidates, own_family
from ..models.loading import load_tokenizer, load_weights, without_peft_wrapper
from ..runner.ndif.server import Server
from ..runner.turns import turn
from .model import Model


def load(
    source: Any,
    *,
    revision: str | None = None,
    tokenizer: Any = None,
    device: str | torch.device | None = None,
    dtype: str | torch.dtype | None = None,
    architecture: Architecture | None = None,
    remote: bool | str | Server = False,
    **unknown: object,
) -> Model:
    """Load a causal language model, and check on a few tokens that its graph is what the engine assumes.

    Args:
        source: A hub id, a folder (a model or a PEFT adapter), or a loaded Hugging Face or nnsight model.
            A loaded model is used as it is, with its own device and type, and is not copied.
        revision: A branch, tag or commit on the hub.
        tokenizer: A tokenizer, or its hub id or folder. The default is the model's own.
        device: A torch device, or "auto" to spread the model. The default is any accelerator, else the CPU.
        dtype: The default is float32 on a CPU, and the checkpoint's own type elsewhere.
        architecture: Where the modules are, for a family that is not built in.
        remote: Run on an NDIF server, with no weights here: True, its address, or a `Server`.
    """
    for option in unknown:
        choose("option", option, list(load.__kwdefaults__ or ()))
    if isinstance(tokenizer, str | os.PathLike):
        tokenizer = load_tokenizer(os.fspath(tokenizer))
    if isinstance(source, str | os.PathLike):
        name = os.fspath(source)
        if revision is not None and os.path.isdir(name):  # noqa: PTH112
            raise InputError(f"{name} is a folder, so it has no revision {revision!r}. Leave the revision out.")
        tokenizer = load_tokenizer(name, revision) if tokenizer is None else tokenizer
        if remote is not False:
            if (device, dtype) != (None, None):
                raise InputError("A server chooses its own devices and type. Leave out device and dtype.")
            from .remote import RemoteModel, weightless_wrapper

            kind = partial(RemoteModel, server=Server.of(remote))
            return _checked(
                kind, weightless_wrapper(name, revision, tokenizer), tokenizer, name, revision, architecture
            )
        module = load_weights(name, revision, device, dtype)
    else:
        if (revision, device, dtype, remote) != (None, None, None, False) or getattr(source, "remote", None) is True:
            raise InputError(
                "A loaded model is used as it is, here. Give a name, or leave out revision, device, dtype and remote."
            )
        module, tokenizer = _unwrap(source, tokenizer)
        name = module.name_or_path or type(module).__name__
    module = without_peft_wrapper(module)
    with turn(module):
        return _checked(Model, _wrap(module, tokenizer), tokenizer, name, revision, architecture)


def _unwrap(source: Any, tokenizer: Any) -> tuple[Any, Any]:
    if isinstance(source, Model):
        source, tokenizer = source.nnsight, source.tokenizer if tokenizer is None else tokenizer
    if isinstance(source, Envoy):
        if hasattr(type(source), "dispatch"):
            source.dispatch()
        if has_edits(source):
            raise InputError("This nnsight model has edits, which the engine would ignore. Edit its weights.")
        source, tokenizer = module_of(source), getattr(source, "tokenizer", None) if tokenizer is None else tokenizer
    if isinstance(source, torch.nn.Module):
        source = extract_model_from_parallel(source, keep_torch_compile=False)
    if not isinstance(source, torch.nn.Module) or not hasattr(source, "config"):
        raise InputError(f"Cannot load a {type(source).__name__}. Give a hub id, a folder or a Hugging Face model.")
    if tokenizer is None:
        if not source.name_or_path:
            raise InputError("The model does not say where its tokenizer is. Pass tokenizer=.")
        tokenizer = load_tokenizer(str(source.name_or_path))
    return source, tokenizer


def _wrap(module: Any, tokenizer: Any) -> Any:
    if not module.can_generate() or getattr(module.config, "is_encoder_decoder", False):
        raise InputError(f"{type(module).__name__} is not a causal language model. Load it with its LM head.")
    # nnsight changes the tokenizer's padding, and the pipeline that it builds may move the model.
    where = {} if hasattr(module, "hf_device_map") else {"device": module.device}
    return TransformersModel(module, task="text-generation", tokenizer=copy.deepcopy(tokenizer), **where)


def _checked(
    kind: Callable[..., Model], traced: Any, tokenizer: Any, name: str, revision: str | None, given: Architecture | None
) -> Model:
    module = module_of(traced)
    layouts = [given] if given else candidates(module)
    expected = [given] if given else own_family(module)
    faults = []
    if not getattr(module.config.get_text_config(), "num_attention_heads", None):
        layouts = []
    if rescales_stream(module) and not (layouts := [each for each in layouts if each.gemma4]):
        faults = ["each block rescales the residual stream"]
    if expected and all(missing := [each.missing(module) for each in expected]):
        layouts, faults = [], [f"it has no module {missing[0]!r}"]
    size = min(len(tokenizer), module.config.get_text_config().vocab_size)
    special = set(tokenizer.all_special_ids)
    ordinary = [token for token in range(size) if token not in special]
    tokens = ordinary[len(ordinary) // 100 :][:: max(1, len(ordinary) // 200)][:8]
    for layout in layouts:
        model = kind(traced, tokenizer, layout, name, revision)
        fault = model.self_check(tokens)
        if fault is None:
            return model
        faults.append(fault)
    raise InputError(f"{name} ({type(module).__name__}) is refused: {_refusal(module, faults)}")


def _refusal(module: Any, faults: list[str]) -> str:
    """The cause and the remedy. `faults` are the self-check's, under each layout that was tried."""
    if faults[:1] == [NOT_FINITE]:
        return f"{NOT_FINITE}. Its training may have diverged. In float16, try float32."
    if where := quantisation(module):
        return f"it is quantised ({where}), so its projections are not linear. Load it in bfloat16 or float32."
    if compiled := next(filter(None, (compiled_child(path) for path, _ in module.named_modules())), None):
        return f"{compiled} is wrapped by torch.compile. Compile the whole model, or none."
    if cause := structural_cause(module):
        return f"{cause}. Such models are not supported."
    if LINKED_LAYERS in faults:
        return f"{LINKED_LAYERS}, as where they share keys and values. Such models are not supported."
    if faults[:1] == [COUPLED_HEADS]:
        return f"{COUPLED_HEADS}, as under a norm across heads. Check `qkv_layout`, or coarsen `attention_inputs`."
    return (
        f"{faults[0] if faults else 'no known layout fits it'}. Its blocks have: {listing(block_modules(module))}. "
        "If each adds attention and an MLP to the residual stream, describe it with architecture=Architecture(...)."
    ) + " It is in 16 bits, so try float32 too." * (module.dtype.itemsize == 2)
