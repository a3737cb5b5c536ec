"""Load a Hugging Face model and its tokenizer. No code and no pickle from a checkpoint is ever run."""

from __future__ import annotations

import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch
import xxhash
from accelerate.utils import align_module_device, has_offloaded_params
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer
from transformers.utils import find_adapter_config_file, has_file, logging

from ..errors import InputError, choose, listing, need_extra

DTYPES = {name: getattr(torch, name) for name in ("float32", "bfloat16", "float16", "float64")}


@contextmanager
def loading(what: str, name: str) -> Iterator[None]:
    if not Path(name).is_dir() and (name.startswith((".", "/")) or name.count("/") > 1 or Path(name).exists()):
        raise InputError(f"There is no model folder {name}. Give a folder that holds config.json, or a hub id.")
    bars = logging.is_progress_bar_enabled()
    if Path(name).is_dir() or not sys.stderr.isatty():
        logging.disable_progress_bar()
    try:
        yield
    except (InputError, MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:  # transformers, the hub, safetensors and peft share no exception class.
        cause = (str(error).strip().splitlines() or [type(error).__name__])[0]
        raise InputError(
            f"Cannot load the {what} {name!r}: {cause}\nCheck the name and revision. A model without safetensors "
            "weights, or with code of its own, must be loaded by you and passed to `load`."
        ) from error
    finally:
        if bars:
            logging.enable_progress_bar()


def _adapter_base(name: str, revision: str | None) -> tuple[str, str | None] | None:
    """The model that a PEFT adapter was trained on, and its revision. None if `name` is a whole model."""
    if (path := find_adapter_config_file(name, revision=revision)) is None:
        return None
    config = json.loads(Path(path).read_bytes())
    return (base, config.get("revision")) if (base := config["base_model_name_or_path"]) else None


def refuse_adapter(name: str, revision: str | None) -> None:
    if _adapter_base(name, revision):
        raise InputError(f"{name} is a PEFT adapter, which cannot run remotely. Load it here, or name a whole model.")


def load_config(name: str, revision: str | None = None) -> Any:
    with loading("model", name):
        name, revision = _adapter_base(name, revision) or (name, revision)
        return AutoConfig.from_pretrained(name, revision=revision, trust_remote_code=False)


def load_tokenizer(name: str, revision: str | None = None) -> Any:
    with loading("tokenizer of", name):
        base = _adapter_base(name, revision)
        if base and not has_file(name, "tokenizer_config.json", revision=revision):
            name, revision = base
        tokenizer = AutoTokenizer.from_pretrained(name, revision=revision, trust_remote_code=False)
    # Given a folder with no tokenizer files, transformers builds one that has only special tokens.
    if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
        raise InputError(f"{name} holds no tokenizer. Save one there, or name one with tokenizer= (--tokenizer).")
    return tokenizer


def has_weights(name: str) -> bool:
    """False for a folder that holds only a config."""
    return not Path(name).is_dir() or any(path.suffix in (".safetensors", ".bin") for path in Path(name).iterdir())


def weightless(config: Any) -> Any:
    """The model's modules and shapes, on the meta device."""
    with loading("model", config.name_or_path), torch.device("meta"):
        return AutoModelForCausalLM.from_config(config, trust_remote_code=False)


def placement(device: str | torch.device | None, dtype: str | torch.dtype | None) -> tuple[Any, Any]:
    """The device map and type to load with: any accelerator as the checkpoint is stored, or CPU float32."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if device is None:
        device = "cpu" if accelerator is None else "auto"
    if device != "auto":
        try:
            torch.empty(0, device=device)
        except (RuntimeError, AssertionError) as error:
            raise InputError(f"Cannot use the device {device!r}: {error}. Choose another, or 'auto'.") from error
    on_cpu = accelerator is None if device == "auto" else torch.device(device).type == "cpu"
    if isinstance(dtype, str):
        dtype = DTYPES[choose("dtype", dtype, DTYPES)]
    return device, dtype or (torch.float32 if on_cpu else "auto")


def weight_bytes(config: Any, dtype: Any) -> int:
    """The size of one weight, in the type that `placement` gave."""
    return (config.dtype or torch.float32 if dtype == "auto" else dtype).itemsize


def load_weights(name: str, revision: str | None, device: Any, dtype: Any, vocab_size: int) -> Any:
    device_map, dtype = placement(device, dtype)
    with loading("model", name):
        base = _adapter_base(name, revision)
        whole, whole_revision = base or (name, revision)
        model, report = AutoModelForCausalLM.from_pretrained(
            whole,
            revision=whole_revision,
            dtype=dtype,
            device_map=device_map,
            use_safetensors=True,
            trust_remote_code=False,
            output_loading_info=True,
        )
        if report["missing_keys"]:
            raise InputError(
                f"{name} lacks weights for {listing(sorted(report['missing_keys']), 4)}, which would be random. "
                "Use a whole checkpoint of a causal language model."
            )
        return _with_adapter(model, name, revision, vocab_size) if base else model


def _with_adapter(model: Any, name: str, revision: str | None, vocab_size: int) -> Any:
    need_extra("peft", "peft", f"The adapter {name}")
    if not has_file(name, "adapter_model.safetensors", revision=revision):
        raise InputError(f"{name} has no adapter_model.safetensors. Save the adapter in that format.")
    from peft import PeftModel, load_peft_weights

    embeddings = model.get_input_embeddings()
    if vocab_size > embeddings.num_embeddings:
        saved = load_peft_weights(name, revision=revision, device="cpu").values()
        rows = [len(weight) for weight in saved if weight.dim() == 2 and len(weight) >= vocab_size]
        if not rows:
            raise InputError(f"{name} adds tokens but not their embeddings. Save it with save_embedding_layers=True.")
        model.resize_token_embeddings(min(rows), mean_resizing=False)
    return PeftModel.from_pretrained(model, name, revision=revision).eval()


def without_peft_wrapper(model: Any) -> Any:
    """The transformers model inside a PEFT model. Its adapters stay in place, and in use."""
    if not hasattr(model, "get_base_model"):
        return model
    settings = model.active_peft_config
    if settings.is_prompt_learning or getattr(settings, "alora_invocation_tokens", None):
        raise InputError("This adapter changes the prompt's handling, not only weights. Use one such as LoRA.")
    return model.get_base_model()


def weights_digest(model: Any) -> str:
    """A digest of all that decides the model's outputs: its weights, its config and its adapters' switches."""
    incidental = ("_name_or_path", "architectures", "dtype", "transformers_version", "use_cache")
    config = {key: value for key, value in model.config.to_diff_dict().items() if key not in incidental}
    digest, seen = xxhash.xxh3_128(json.dumps(config, sort_keys=True, default=str).encode()), set[int]()
    for path, part in model.named_modules():
        if hasattr(part, "adapter_layer_names"):
            switches = part.disable_adapters, part.active_adapters, part.merged, getattr(part, "scaling", None)
            digest.update(repr(switches).encode())
        own = {name: id(weight) for name, weight in part.named_parameters(recurse=False) if id(weight) not in seen}
        seen.update(own.values())
        with align_module_device(part) if own and has_offloaded_params(part) else nullcontext():
            for name in own:
                weight = getattr(part, name).detach()
                digest.update(f"{path}.{name} {tuple(weight.shape)} {weight.dtype}".encode())
                digest.update(b"" if weight.is_meta else weight.cpu().reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def tokenizer_digest(tokenizer: Any) -> str:
    vocabulary = sorted(tokenizer.get_vocab().items())
    return xxhash.xxh3_128_hexdigest(json.dumps([vocabulary, tokenizer.bos_token, tokenizer.chat_template]).encode())
