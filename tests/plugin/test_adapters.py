"""Every tensor of an adapter is applied, or the load is refused."""

import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import circuit_plugin as cp

import slow
import tiny

peft = pytest.importorskip("peft")


def save_adapter(folder, family="llama", vocabulary=None, **settings):
    """Gives the tuned model. Its base is in `folder`/base, and the adapter in `folder`/adapter."""
    for part in (tiny.module(family), tiny.tokenizer()):
        part.save_pretrained(folder / "base")
    base = transformers.AutoModelForCausalLM.from_pretrained(folder / "base")
    torch.manual_seed(0)
    if vocabulary:
        base.resize_token_embeddings(vocabulary, mean_resizing=False)
    options = {"r": 2, "target_modules": ["q_proj", "v_proj"], "init_lora_weights": False, **settings}
    tuned = peft.get_peft_model(base, peft.LoraConfig(**options)).eval()
    for name, weight in tuned.named_parameters():
        if "modules_to_save" in name:
            weight.data += 0.2 * torch.randn_like(weight)
    tuned.save_pretrained(folder / "adapter", save_embedding_layers=bool(vocabulary))
    return tuned


@pytest.mark.parametrize(
    "settings",
    [
        {"modules_to_save": ["input_layernorm", "lm_head"]},
        {"modules_to_save": ["embed_tokens", "post_attention_layernorm"]},
        {"modules_to_save": ["o_proj", "mlp"]},
        {"modules_to_save": ["model.norm"], "use_dora": True},
        {"vocabulary": tiny.VOCABULARY - 30},
        {"vocabulary": tiny.VOCABULARY - 4, "modules_to_save": ["embed_tokens", "lm_head"]},
    ],
    ids=str,
)
def test_the_tuned_model_is_the_one_that_is_measured(settings, tmp_path):
    tuned, task = save_adapter(tmp_path, **settings), tiny.task(3)
    model = cp.load(tmp_path / "adapter")
    result = cp.evaluate(model, task, cp.Circuit.empty(model))
    for side, found in [("clean", result.pair_model_metric), ("corrupted", result.pair_metric)]:
        with torch.no_grad():
            logits = [tuned(torch.tensor([slow.ids(model, getattr(pair, side))])).logits[0, -1] for pair in task]
        assert found == pytest.approx(
            [slow.logit_diff(model, *each) for each in zip(task, logits, strict=True)], abs=1e-4
        )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda saved: {f"_orig_mod.{key}": x for key, x in saved.items()}, "match nothing: _orig_mod"),
        (
            lambda saved: {key.replace("layers.1", "layers.7"): x for key, x in saved.items()},
            "match nothing.*layers.7.* no tensors for",
        ),
        (lambda saved: {key: x for key, x in saved.items() if "v_proj" not in key}, "no tensors for.*v_proj"),
        (lambda saved: saved | {"base_model.model.score.weight": torch.ones(2)}, "match nothing.*score"),
        (lambda saved: {}, "is empty"),
        (lambda saved: {key: torch.empty(0) for key in saved}, "is empty"),
    ],
)
def test_an_adapter_that_does_not_match_is_refused(change, message, tmp_path):
    save_adapter(tmp_path)
    weights = tmp_path / "adapter/adapter_model.safetensors"
    save_file(change({key: x.clone() for key, x in load_file(weights).items()}), weights)
    with pytest.raises(cp.InputError, match=message):
        cp.load(tmp_path / "adapter")


def test_a_model_and_an_adapter_are_never_mixed_up(tmp_path):
    save_adapter(tmp_path)
    config = json.loads((tmp_path / "adapter/adapter_config.json").read_bytes())

    def variant(name, *sources, **changes):
        for source in sources:
            shutil.copytree(tmp_path / source, tmp_path / name, dirs_exist_ok=True)
        (tmp_path / name / "adapter_config.json").write_text(json.dumps(config | changes))
        return tmp_path / name

    unmerged = load_file(tmp_path / "base/model.safetensors") | load_file(
        tmp_path / "adapter/adapter_model.safetensors"
    )
    shutil.copytree(tmp_path / "base", tmp_path / "unmerged")
    save_file(unmerged, tmp_path / "unmerged/model.safetensors")
    for folder, message in [
        (variant("both", "base", "adapter"), "both a whole model and an adapter"),
        (variant("baseless", "adapter", base_model_name_or_path=None), "names no base model"),
        (variant("stacked", "adapter", base_model_name_or_path=str(tmp_path / "adapter")), "is an adapter too"),
        (tmp_path / "unmerged", "adapter's weights among its own"),
    ]:
        with pytest.raises(cp.InputError, match=message):
            cp.load(folder, tokenizer=tiny.tokenizer())
