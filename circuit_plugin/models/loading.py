"""Load a Hugging Face model and its tokenizer. No code and no pickle from a checkpoint is ever run."""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import xxhash
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoTokenizer,
)
from transformers.utils import find_adapter_config_file, has_file, logging

from ..errors import InputError, choose, listing, need_extra

DTYPES = {name: getattr(torch, name) for name in ("float32", "bfloat16", "float16", "float64")}
WHOLE_WEIGHTS = ("model.safetensors", "model.safetensors.index.json")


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
        lines = [line.strip() for line in str(error).strip().splitlines()] or [type(error).__name__]
        cause = " ".join(lines[: 2 if lines[0].endswith(":") else 1])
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
    if any(has_file(name, weights, revision=revision) for weights in WHOLE_WEIGHTS):
        raise InputError(
            f"{name} holds both a whole model and an adapter, and nothing says whether that is merged already. "
            "Move one of them to a folder of its own."
        )
    if not config.get("base_model_name_or_path"):
        raise InputError(f"The adapter {name} names no base model. Set base_model_name_or_path in its config.")
    return config["base_model_name_or_path"], config.get("revision")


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


def _auto_class(config: Any) -> Any:
    """Some multimodal checkpoints, such as Mistral 3's, have no class for their text part alone."""
    sees_images = (
        type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING and type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING
    )
    return AutoModelForImageTextToText if sees_images else AutoModelForCausalLM


def _refuse_pickled_weights(name: str, revision: str | None) -> None:
    def has(file: str) -> bool:
        return any(has_file(name, each, revision=revision) for each in (file, f"{file}.index.json"))

    if not has("model.safetensors") and has("pytorch_model.bin"):
        raise InputError(
            f"{name} has only .bin weights, which are pickles and are not read here. If you trust them, load the model "
            f"with AutoModelForCausalLM.from_pretrained({name!r}), and pass that to `load` or save it again with "
            "save_pretrained. On the hub, a pull request may hold safetensors: try revision='refs/pr/NUMBER'."
        )


def weightless(config: Any) -> Any:
    """The model's modules and shapes, on the meta device."""
    with loading("model", config.name_or_path), torch.device("meta"):
        return _auto_class(config).from_config(config, trust_remote_code=False)


def placement(device: str | torch.device | None, dtype: str | torch.dtype | None) -> tuple[Any, Any]:
    """The device map and type to load with: any accelerator as the checkpoint is stored, or CPU float32."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if device is None:
        # Under torchrun, each process has a copy of the model on its own device.
        own = accelerator and "LOCAL_RANK" in os.environ and int(os.environ.get("LOCAL_WORLD_SIZE", 1)) > 1
        device = "cpu" if accelerator is None else f"{accelerator.type}:{os.environ['LOCAL_RANK']}" if own else "auto"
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


def load_weights(name: str, revision: str | None, device: Any, dtype: Any) -> Any:
    device_map, dtype = placement(device, dtype)
    with loading("model", name):
        base = _adapter_base(name, revision)
        whole, whole_revision = base or (name, revision)
        if base and _adapter_base(*base):
            raise InputError(f"The base of {name}, {whole}, is an adapter too. Merge that one into its own base.")
        _refuse_pickled_weights(whole, whole_revision)
        config = AutoConfig.from_pretrained(whole, revision=whole_revision, trust_remote_code=False)
        model, report = _auto_class(config).from_pretrained(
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
        if stray := sorted(key for key in report["unexpected_keys"] if "lora_" in key):
            raise InputError(
                f"{whole} holds an adapter's weights among its own ({listing(stray, 2)}), which would be ignored. "
                "Merge the adapter before you save the model, or save it alone."
            )
        return _with_adapter(model, name, revision) if base else model


def _with_adapter(model: Any, name: str, revision: str | None) -> Any:
    """Every tensor of the adapter is applied, and every module that it targets gets its tensors."""
    need_extra("peft", "peft", f"The adapter {name}")
    if not has_file(name, "adapter_model.safetensors", revision=revision):
        raise InputError(f"{name} has no adapter_model.safetensors. Save the adapter in that format.")
    from peft import PeftModel, load_peft_weights

    saved = load_peft_weights(name, revision=revision, device="cpu")
    if not any(weight.numel() for weight in saved.values()):
        raise InputError(
            f"The adapter {name} is empty, as happens when sharded weights are saved ungathered. Save it again."
        )
    if (rows := _saved_vocabulary(model, saved)) not in (None, model.get_input_embeddings().num_embeddings):
        model.resize_token_embeddings(rows, mean_resizing=False)
    adapted = PeftModel.from_pretrained(model, name, revision=revision, strict_adapter_check="ignore")
    # Only this second reading says which keys matched.
    report = adapted.load_adapter(name, "default", revision=revision, strict_adapter_check="ignore")
    # peft saves an embedding layer that was trained whole under two names, and reads only one.
    unused = [key for key in report.unexpected_keys if not _is_saved_twice(key, saved)]
    if unused or report.missing_keys:
        faults = {"tensors that match nothing": unused, "no tensors for": report.missing_keys}
        found = ", and ".join(f"{fault}: {listing(keys, 2)}" for fault, keys in faults.items() if keys)
        raise InputError(f"The adapter {name} has {found}. Save it again from the unwrapped PEFT model.")
    return adapted.eval()


def _is_saved_twice(key: str, saved: dict[str, torch.Tensor]) -> bool:
    twin = key.replace(".modules_to_save.", ".")
    return twin != key and {key, twin} <= saved.keys() and torch.equal(saved[key], saved[twin])


def _saved_vocabulary(model: Any, saved: dict[str, torch.Tensor]) -> int | None:
    """How many tokens an adapter has embeddings for, if it saved those whole."""
    layers = (model.get_input_embeddings(), model.get_output_embeddings())
    paths = [path for path, part in model.named_modules() if part in layers]
    endings = tuple(f".{path}{wrapper}.weight" for path in paths for wrapper in ("", ".base_layer"))
    return next((len(weight) for key, weight in saved.items() if key.endswith(endings)), None)


def without_peft_wrapper(model: Any) -> Any:
    """The transformers model inside a PEFT model. Its adapters stay in place, and in use."""
    if not hasattr(model, "get_base_model"):
        return model
    settings = model.active_peft_config
    if settings.is_prompt_learning or getattr(settings, "alora_invocation_tokens", None):
        raise InputError("This adapter changes the prompt's handling, not only weights. Use one such as LoRA.")
    return model.get_base_model()


def tokenizer_digest(tokenizer: Any) -> str:
    vocabulary = sorted(tokenizer.get_vocab().items())
    return xxhash.xxh3_128_hexdigest(json.dumps([vocabulary, tokenizer.bos_token, tokenizer.chat_template]).encode())
