"""The user's own model: from anywhere, left as it was found, or refused."""

import copy
import gc
from dataclasses import replace

import huggingface_hub
import nnsight
import pytest
import torch
import transformers
from numpy.testing import assert_allclose

import circuit_plugin as cp
from circuit_plugin import InputError
from circuit_plugin.models import FAMILIES

import slow
import tiny


def scores(model):
    return cp.discover(model, tiny.task(), "eap").scores


def saved(folder, family="llama", dtype=torch.float32):
    tiny.module(family, dtype).save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return folder


def test_folders_and_loaded_models_give_the_same_scores(tmp_path):
    folder = saved(tmp_path / "any name")
    sources = [folder, transformers.AutoModelForCausalLM.from_pretrained(folder)]
    sources.append(nnsight.TransformersModel(str(folder), task="text-generation", tokenizer=str(folder)))
    for source in sources:
        assert_allclose(scores(cp.load(source)), scores(tiny.model("llama")), atol=1e-6)


def test_a_cpu_computes_in_float32_unless_asked(tmp_path):
    folder = saved(tmp_path, dtype=torch.bfloat16)
    assert cp.load(folder, device="cpu").module.dtype == torch.float32
    assert cp.load(folder, dtype="bfloat16").module.dtype == torch.bfloat16


def test_an_unmerged_adapter_with_added_tokens_equals_the_merged_model(tmp_path):
    peft = pytest.importorskip("peft")
    base = transformers.AutoModelForCausalLM.from_pretrained(saved(tmp_path / "base"))
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens([f"<extra{number}>" for number in range(tiny.VOCABULARY + 3 - len(tokenizer))])
    torch.manual_seed(0)
    base.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    settings = peft.LoraConfig(
        r=4, target_modules=["o_proj", "v_proj", "up_proj"], init_lora_weights=False, lora_dropout=0.5
    )
    adapted = peft.get_peft_model(base, settings)
    adapted.save_pretrained(tmp_path / "adapter", save_embedding_layers=True)
    tokenizer.save_pretrained(tmp_path / "adapter")
    added = tokenizer.decode([len(tokenizer) - 1])
    task = cp.load_task(
        [{**row, "clean": added + row["clean"], "corrupted": added + row["corrupted"]} for row in tiny.rows()]
    )

    merged = cp.load(copy.deepcopy(adapted).merge_and_unload(), tokenizer=tokenizer)
    circuit = tiny.random_circuit(merged.graph, 0.6, 0)
    for model in (cp.load(adapted, tokenizer=tokenizer), cp.load(tmp_path / "adapter")):
        assert_allclose(cp.discover(model, task, "eap").scores, cp.discover(merged, task, "eap").scores, atol=2e-5)
        assert cp.evaluate(model, task, circuit).kl == pytest.approx(cp.evaluate(merged, task, circuit).kl, abs=1e-5)
    assert abs(scores(merged) - scores(tiny.model("llama"))).max() > 0.01


@pytest.fixture
def revisions(tmp_path, monkeypatch):
    """team/model as if it had been downloaded, with other weights on each of two branches."""
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    repository, modules = tmp_path / "models--team--model", {}
    (repository / "refs").mkdir(parents=True)
    for seed, branch in enumerate(["main", "step1000"]):
        commit, modules[branch] = str(seed) * 40, tiny.module("llama", seed=seed)
        (repository / "refs" / branch).write_text(commit)
        for part in (modules[branch], tiny.tokenizer()):
            part.save_pretrained(repository / "snapshots" / commit)
    return modules


def test_each_revision_has_its_own_weights_and_its_own_key_in_an_audit(revisions, tmp_path):
    (tmp_path / "audit.toml").write_text('checkpoints = ["team/model@main", "team/model@step1000"]\ntasks = ["ioi"]')
    audited = [partition.weights for partition in cp.Audit.read(tmp_path / "audit.toml").partitions()]
    assert audited[0].key != audited[1].key
    for weights, (branch, module) in zip(audited, revisions.items(), strict=True):
        for model in (cp.load("team/model", revision=branch), weights.model()):
            assert torch.equal(model.module.lm_head.weight.cpu(), module.lm_head.weight)


def test_an_adapter_is_put_on_the_revision_that_it_names(revisions, tmp_path):
    peft = pytest.importorskip("peft")
    base = transformers.AutoModelForCausalLM.from_pretrained("team/model", revision="step1000")
    adapted = peft.get_peft_model(base, peft.LoraConfig(r=2, target_modules=["v_proj"]), revision="step1000")
    adapted.save_pretrained(tmp_path / "adapter", save_embedding_layers=False)
    assert torch.equal(cp.load(tmp_path / "adapter").module.lm_head.weight.cpu(), revisions["step1000"].lm_head.weight)


def test_the_digest_tells_adapters_and_configs_apart():
    peft = pytest.importorskip("peft")
    adapted = peft.get_peft_model(tiny.module("llama"), peft.LoraConfig(r=2, target_modules=["v_proj"]))
    model = cp.load(adapted, tokenizer=tiny.tokenizer())
    on = model.identity()["weights"]
    with adapted.disable_adapter():
        assert model.identity()["weights"] != on
    assert model.identity()["weights"] == on
    other = cp.load(tiny.module("llama", rms_norm_eps=0.1), tokenizer=tiny.tokenizer())
    assert other.identity()["weights"] != tiny.model("llama").identity()["weights"]


def test_a_model_spread_by_accelerate(tmp_path):
    places = {"model.embed_tokens": "cpu", "model.rotary_emb": "cpu", "model.layers.0": "cpu"}
    places |= {"model.layers.1": "disk", "model.norm": "disk", "lm_head": "disk"}
    module = transformers.AutoModelForCausalLM.from_pretrained(
        saved(tmp_path), device_map=places, offload_folder=tmp_path / "off"
    )
    model, circuit = cp.load(module), tiny.random_circuit(tiny.model("llama").graph, 0.6, 0)
    assert module.model.layers[1].self_attn.q_proj.weight.is_meta
    assert model.identity()["weights"] == cp.load(tmp_path).identity()["weights"]
    assert_allclose(scores(model), scores(tiny.model("llama")), atol=2e-5)
    expected = cp.evaluate(tiny.model("llama"), tiny.task(), circuit).kl
    assert cp.evaluate(model, tiny.task(), circuit).kl == pytest.approx(expected, abs=1e-5)


def test_gemma_3_with_a_vision_tower():
    vision = {
        "hidden_size": 8,
        "intermediate_size": 8,
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
        "image_size": 8,
        "patch_size": 4,
    }
    text = tiny.module("gemma3")
    config = transformers.Gemma3Config(text_config=text.config.to_dict(), vision_config=vision, mm_tokens_per_image=4)
    whole = transformers.Gemma3ForConditionalGeneration(config)
    whole.model.language_model.load_state_dict(text.model.state_dict())
    assert_allclose(scores(cp.load(whole, tokenizer=tiny.tokenizer())), scores(tiny.model("gemma3")), atol=1e-5)


SMALL = {
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "intermediate_size": 40,
}


def agrees_with_the_slow_patcher(model):
    circuit, task = tiny.random_circuit(model.graph, 0.6, 0), tiny.task(2)
    assert_allclose(
        cp.evaluate(model, task, circuit).pair_metric, slow.measure_circuit(model, task, circuit.edges)[0], atol=1e-4
    )


@pytest.mark.parametrize("model_type", ["stablelm", "starcoder2", "flex_olmo"])
def test_an_unlisted_family_that_fits_a_known_layout_passes(model_type):
    module = tiny.build(model_type, SMALL)
    agrees_with_the_slow_patcher(cp.load(module, tokenizer=tiny.tokenizer()))


def test_a_user_describes_another_family(monkeypatch):
    module = tiny.build("xglm", {"d_model": 32, "num_layers": 2, "attention_heads": 4, "ffn_dim": 40})
    for layer in module.model.layers:  # Under a name that no family has.
        layer.odd_norm = layer._modules.pop("final_layer_norm")
    monkeypatch.setattr(type(layer), "final_layer_norm", property(lambda layer: layer.odd_norm), raising=False)
    with pytest.raises(InputError, match="XGLMForCausalLM.* is refused: .*describe it with architecture="):
        cp.load(module, tokenizer=tiny.tokenizer())
    layout = cp.Architecture(
        final_norm="model.layer_norm",
        attention_norm="self_attn_layer_norm",
        attention_out="self_attn.out_proj",
        mlp_norm="odd_norm",
        mlp=("fc1", "activation_fn", "fc2"),
    )
    agrees_with_the_slow_patcher(cp.load(module, tokenizer=tiny.tokenizer(), architecture=layout))


@pytest.mark.parametrize("model_type", ["gemma3", "mistral3"])
def test_the_text_part_of_a_multimodal_checkpoint_loads_by_name(model_type, tmp_path):
    text = tiny.module(model_type.removesuffix("3") if model_type == "mistral3" else model_type).config.to_dict()
    vision = {**SMALL, "num_hidden_layers": 1, "image_size": 8, "patch_size": 4}
    more = {"mm_tokens_per_image": 4} if model_type == "gemma3" else {}
    config = transformers.AutoConfig.for_model(model_type, text_config=text, vision_config=vision, **more)
    tiny.randomised(transformers.AutoModelForImageTextToText.from_config(config)).save_pretrained(tmp_path)
    tiny.tokenizer().save_pretrained(tmp_path)
    agrees_with_the_slow_patcher(cp.load(tmp_path))


@pytest.mark.parametrize(("family", "name"), [("olmo2", "a1<k>"), ("qwen3.5", "a1")])
def test_a_coarser_graph_says_so_and_is_stored_and_reported(family, name, tmp_path):
    model, task = tiny.model(family), tiny.task(4)
    ranking = cp.discover(model, task, "eap-ig")
    assert f"m0->{name}" in ranking and "cannot be split by head" in ranking.provenance["task"]["notes"][-1]
    ranking.save(tmp_path / "ranking.parquet")
    assert cp.Ranking.load(tmp_path / "ranking.parquet").graph == model.graph
    assert cp.discover(model, task, "eap-ig", granularity="head")["m0->a1"] == pytest.approx(
        sum(score for edge, score in ranking.items() if edge.startswith("m0->a1")), abs=1e-5
    )
    assert cp.study(model, task, ranking, circuit=30).save(tmp_path).exists()
    searched = cp.discover(model, task, "acdc", tau=0.003)
    assert searched.provenance["searches"][0]["loss"] == pytest.approx(
        cp.evaluate(model, task, searched.circuit).kl, abs=1e-5
    )
    assert all(len(cp.discover(model, task, *how)) == len(ranking) for how in [("hisp",), ("exact",)])


@pytest.mark.parametrize(
    ("module", "layout", "message"),
    [
        (lambda: tiny.module("olmoe"), cp.Architecture(), "norm across heads"),
        (lambda: tiny.module("bloom", apply_residual_connection_post_layernorm=True), None, "stream itself"),
        (lambda: tiny.module("opt", do_layer_norm_before=False), None, "OPTForCausalLM"),
        (lambda: tiny.module("granite"), cp.Architecture(), "do not add up"),
        (lambda: tiny.module("gemma2"), cp.Architecture(), "is refused"),
        (lambda: tiny.module("gemma3", use_bidirectional_attention=True), None, "is refused"),
        (lambda: tiny.module("neox-parallel"), replace(FAMILIES["gpt_neox"], parallel=False), "do not add up"),
        (
            lambda: tiny.module("neox-parallel"),
            replace(FAMILIES["gpt_neox"], qkv_layout="concatenated"),
            "reaches other heads",
        ),
        (lambda: tiny.module("gpt2"), replace(FAMILIES["gpt2"], qkv_layout="interleaved"), "reaches other heads"),
        (lambda: tiny.module("gpt2").transformer, None, "not a causal language model"),
    ],
)
def test_a_model_that_the_graph_does_not_describe_is_refused(module, layout, message):
    with pytest.raises(InputError, match=message):
        cp.load(module(), tokenizer=tiny.tokenizer(), architecture=layout)


def test_bad_sources_and_options_are_named(tmp_path):
    tiny.module("gpt2").save_pretrained(tmp_path / "bare")
    tiny.module("llama").model.save_pretrained(saved(tmp_path / "headless"))
    (saved(tmp_path / "pickled") / "model.safetensors").unlink()
    torch.save(tiny.module("llama").state_dict(), tmp_path / "pickled" / "pytorch_model.bin")
    for source, options, message in [
        (tmp_path / "absent", {}, "There is no model folder"),
        (tmp_path / "bare", {}, "holds no tokenizer"),
        (tmp_path / "headless", {}, "lacks weights for lm_head.weight"),
        (tmp_path / "pickled", {}, "only .bin weights.*save_pretrained"),
        (tmp_path / "bare", {"revison": "step1000"}, "Did you mean 'revision'"),
        (tmp_path / "bare", {"revision": "step1000"}, "is a folder"),
        (tmp_path / "headless", {"dtype": "bf16"}, "Unknown dtype"),
        (tmp_path / "headless", {"device": "gpu"}, "Cannot use the device"),
        (tiny.module("gpt2"), {"dtype": "float32"}, "used as it is"),
    ]:
        with pytest.raises(InputError, match=message):
            cp.load(source, **options)


def state(module, tokenizer):
    return (
        [(name, type(part), part.training, len(part._forward_hooks)) for name, part in module.named_modules()],
        [(weight.requires_grad, weight.grad, weight.tolist()) for weight in module.parameters()],
        module.config.to_dict(),
        module.generation_config.to_dict(),
        (tokenizer.padding_side, tokenizer.pad_token, len(tokenizer)),
    )


def test_the_model_and_tokenizer_are_left_as_found_even_after_an_error():
    module, tokenizer = (
        tiny.module("gpt2", task_specific_params={"text-generation": {"max_length": 50}}).train(),
        tiny.tokenizer(),
    )
    module.transformer.wpe.requires_grad_(False)
    before = state(module, tokenizer)
    model = cp.load(module, tokenizer=tokenizer)
    assert_allclose(scores(model), scores(tiny.model()), atol=1e-6)
    cp.discover(model, tiny.task(), effort=0.01)
    with pytest.raises(ZeroDivisionError):
        cp.discover(model, tiny.task(), "eap", metric=lambda logits, target: 1 / 0)
    assert state(module, tokenizer) == before


def test_gradients_work_with_frozen_weights_and_under_no_grad():
    model = cp.load(tiny.module("gpt2").requires_grad_(False), tokenizer=tiny.tokenizer())
    for context in (torch.no_grad, torch.inference_mode):
        with context():
            assert_allclose(scores(model), scores(tiny.model()), atol=1e-6)


def test_later_changes_to_the_model_are_followed_or_refused():
    module = tiny.module("gpt2")
    model = cp.load(module, tokenizer=tiny.tokenizer())
    before = cp.discover(model, tiny.task(), "eap")
    for weight, other in zip(module.parameters(), tiny.module("gpt2", seed=1).parameters(), strict=True):
        weight.data.copy_(other)
    after = cp.discover(model, tiny.task(), "eap")
    assert_allclose(after.scores, scores(cp.load(tiny.module("gpt2", seed=1), tokenizer=tiny.tokenizer())), atol=1e-6)
    assert after.provenance["model"]["weights"] != before.provenance["model"]["weights"]
    module.transformer.h[0].register_forward_hook(lambda *arguments: arguments[-1] * 2)
    with pytest.raises(InputError, match="have changed since its self-check"):
        scores(model)
    with pytest.raises(InputError, match="do not add up"):
        cp.load(model)


def test_no_tensor_waits_for_the_garbage_collector():
    model, task = tiny.model(), tiny.task(200)
    counts = []

    def counting(logits, target):
        counts.append(sum(type(each) is torch.Tensor for each in gc.get_objects()) if len(counts) % 50 == 9 else None)
        return logits[:, 0]

    gc.collect()
    gc.disable()
    try:
        cp.discover(model, task, "eap", batch_size=1, metric=counting)
    finally:
        gc.enable()
    assert len(counts) == 200 and counts[159] - counts[9] < 20
