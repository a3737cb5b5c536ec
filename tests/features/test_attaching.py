"""Attached SAEs are sae-lens's own, at the right places, and leave the model's output alone."""

import json
import sys

import pytest
import torch
from torch.testing import assert_close

import circuit_plugin as cp
from circuit_plugin.features.bases.names import Node, site_of_hook
from circuit_plugin.features.bases.releases import choose_ids

import saes
import slow
import tiny

TEXT = "When Mary and John met John gave to"
SITES = ["input", "z0", "a0", "m0", "r0", "z1", "a1", "m1", "r1"]


def attach(model, source, **options):
    return cp.attach_saes(model, source, [TEXT], check=False, **options)


@pytest.mark.parametrize("architecture", saes.CLASSES)
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"apply_b_dec_to_input": False},
        {"normalize_activations": "layer_norm"},
        {"normalize_activations": "constant_norm_rescale"},
    ],
)
def test_features_equal_sae_lenss_and_logits_equal_the_models(architecture, settings, tmp_path):
    model, made = tiny.model(), saes.random_saes(SITES, architecture=architecture, **settings)
    for site, sae in made.items():
        sae.save_model(tmp_path / site)
    features, (logits, values) = attach(model, tmp_path), saes.run(model, TEXT, SITES)
    assert list(features.saes) == SITES
    found = features.activations(TEXT)
    for site, sae in made.items():
        assert_close(found[site], sae.encode(values[site]), atol=1e-4, rtol=1e-4)
        x = values[site][1:]
        explained = 1 - (x - sae(x)).square().sum() / (x - x.mean(0)).square().sum()
        assert features.fit[site].explained_variance == pytest.approx(explained.item(), rel=1e-3, abs=1e-3)
        assert (
            0 < features.fit[site].active_features == pytest.approx(float((found[site][1:] != 0).sum(1).float().mean()))
        )
    assert_close(features.logits(TEXT), logits, atol=1e-4, rtol=0)


@pytest.mark.parametrize("settings", [{"rescale_acts_by_decoder_norm": True}, {"apply_b_dec_to_input": False}])
def test_a_top_k_sae_with_a_folded_scale(settings, tmp_path):
    model, sae = tiny.model(), saes.random_sae("m1", k=4, **settings)
    sae.fold_activation_norm_scaling_factor(7.0)
    sae.save_model(tmp_path)
    features, (_, values) = attach(model, tmp_path), saes.run(model, TEXT, ["m1"])
    found = features.activations(TEXT)["m1"]
    assert_close(found, sae.encode(values["m1"]), atol=1e-4, rtol=1e-4)
    strongest = int(found[1:].sum(0).argmax())

    def without(_, x):
        kept = sae.encode(x).index_fill(1, torch.tensor(strongest), 0)
        return torch.cat([x[:1], (sae.decode(kept) + x - sae(x))[1:]])

    assert (found != 0).sum(1).max() <= 4
    assert_close(
        features.logits(TEXT, [f"m1.f{strongest}"]), saes.run(model, TEXT, ["m1"], without)[0], atol=1e-4, rtol=0
    )


@pytest.mark.parametrize("family", ["neox-parallel", "llama", "gemma2", "granite", "opt"])
def test_sites_add_up_in_every_family(family):
    model = tiny.model(family)
    width, sites = model.module.config.hidden_size, ["input", "a0", "m0", "r0"]
    heads = saes.random_sae("z1", 32 if family != "opt" else 24)
    features = attach(model, [*saes.random_saes(sites, width).values(), heads])
    values = features.neurons().activations(TEXT)
    ids = torch.tensor([[model.tokenizer.bos_token_id, *model.tokenizer(TEXT).input_ids]])
    plain = model.module(ids, output_hidden_states=True)
    assert_close(values["input"] + values["a0"] + values["m0"], plain.hidden_states[1][0], atol=1e-4, rtol=1e-4)
    assert_close(values["r0"], plain.hidden_states[1][0], atol=1e-4, rtol=1e-4)
    assert_close(features.logits(TEXT), plain.logits[0], atol=1e-4, rtol=0)


def test_an_sae_of_centred_activations_ignores_a_constant_in_the_residual_stream():
    shifted = tiny.module("gpt2")
    shifted.transformer.wpe.weight.data += 3
    models = tiny.model(), cp.load(shifted, tokenizer=tiny.tokenizer())
    for flag, same in [(True, True), (False, False)]:
        sae = saes.random_sae("r0", metadata={"model_from_pretrained_kwargs": {"center_writing_weights": flag}})
        found = [attach(model, sae).activations(TEXT)["r0"] for model in models]
        assert torch.allclose(*found, atol=1e-3) == same


def test_an_sae_of_heads_with_folded_biases_sees_what_a_folded_model_gives():
    folded = tiny.module("gpt2")
    block = folded.transformer.h[0]
    block.attn.c_attn.bias.data[48:] = -(block.ln_1.bias @ block.attn.c_attn.weight)[48:].detach()
    flags = {"fold_ln": True, "fold_value_biases": True, "center_writing_weights": True}
    sae = saes.random_sae("z0", metadata={"model_from_pretrained_kwargs": flags})
    _, values = saes.run(cp.load(folded, tokenizer=tiny.tokenizer()), TEXT, ["z0"])
    assert_close(attach(tiny.model(), sae).activations(TEXT)["z0"], sae.encode(values["z0"]), atol=1e-4, rtol=1e-4)


def test_trained_saes_fit_their_own_sites_and_are_refused_at_others(tmp_path):
    pytest.importorskip("sae_lens")
    model, texts = tiny.model(), [row["clean"] for row in tiny.rows(200)]
    options = {"kinds": ["z", "a", "r"], "features": 64, "k": 8, "steps": 150, "sampled_tokens": 500}
    folder = cp.train_saes(model, tmp_path / "saes", texts, **options)
    features = cp.attach_saes(model, folder, tiny.task(20, seed=1))
    assert sorted(path.name for path in folder.iterdir()) == sorted(features.saes)
    assert all(fit.explained_variance > 0.6 and 1 < fit.active_features <= 8 for fit in features.fit.values())
    assert list(cp.attach_saes(model, folder, texts, layers=[1]).saes) == ["z1", "a1", "r1"]
    again = cp.train_saes(model, tmp_path / "again", texts, **options, layers=[0])
    assert cp.attach_saes(model, again, texts).saes["r0"].digest == features.saes["r0"].digest
    for site, source in [("r1", "r0"), ("a0", "z0")]:
        with pytest.raises(cp.InputError, match=f"at {site} .* fits {source} clearly better"):
            cp.attach_saes(model, {site: folder / source}, texts)
    with pytest.raises(cp.InputError, match="another model's"):
        cp.attach_saes(model, saes.random_sae("r1"), texts)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: saes.random_sae("m5"), "has no site m5"),
        (lambda: saes.random_sae("m0", 16), "reads 16 numbers"),
        (lambda: [saes.random_sae("m0")] * 2, "Two SAEs"),
        (lambda: saes.random_sae("m0", metadata={"hook_name": "blocks.0.mlp.hook_post"}), "cannot be attached"),
        (lambda: saes.random_sae("m0", metadata={"hook_name": None}), "does not say where"),
        (lambda: saes.random_sae("m0", metadata={"hook_name": "hook_embed"}), "adds positions"),
        (lambda: saes.random_sae("m0", normalize_activations="expected_average_only_in"), "does not hold that scale"),
        (lambda: "gpt2-small-res-bj", "Did you mean 'gpt2-small-res-jb'"),
    ],
)
def test_what_cannot_be_attached_is_named(make, message):
    pytest.importorskip("sae_lens")
    with pytest.raises(cp.InputError, match=message):
        attach(tiny.model(), make())


def test_sae_lenss_older_format_keeps_its_activation_and_its_centring(tmp_path):
    centring = {"model_from_pretrained_kwargs": {"center_writing_weights": True}}
    model, sae = tiny.model(), saes.random_sae("r0", k=4)
    sae.save_model(tmp_path)

    def older(activation, **arguments):
        config = {"d_in": 24, "d_sae": 32, "hook_point": "blocks.0.hook_resid_post", **centring}
        config |= {"activation_fn_str": activation, "activation_fn_kwargs": arguments}
        (tmp_path / "cfg.json").write_text(json.dumps(config))
        return attach(model, tmp_path)

    x = saes.run(model, TEXT, ["r0"])[1]["r0"]
    assert_close(older("topk", k=4).activations(TEXT)["r0"], sae.encode(x - x.mean(1, True)), atol=1e-4, rtol=1e-4)
    for activation, message in [("tanh-relu", "Unknown activation function"), ("topk", "with no k")]:
        with pytest.raises(cp.InputError, match=message):
            older(activation)


def test_names():
    hooks = ["blocks.0.hook_resid_pre", "blocks.3.hook_resid_pre", "blocks.3.hook_resid_mid", "blocks.3.attn.hook_z"]
    assert [site_of_hook(hook, False) for hook in hooks] == ["input", "r2", "mid3", "z3"]
    names = ["resid_5/3036", "embed/7", " M3.F12@after subject", "a0.error", "r1.n4@2"]
    assert [str(Node.parse(name)) for name in names] == [
        "r5.f3036",
        "input.f7",
        "m3.f12@after subject",
        "a0.error",
        "r1.n4@2",
    ]


def test_a_few_huge_tokens_do_not_count_towards_explained_variance():
    module, made = tiny.module("llama"), saes.random_saes(["input"])
    rare = tiny.tokenizer().encode(" gave", add_special_tokens=False)[0]
    module.get_input_embeddings().weight.data[rare] *= 1000
    ids = tiny.tokenizer().encode(TEXT, add_special_tokens=False)
    assert rare in ids
    x = module.get_input_embeddings().weight.data[[token for token in ids if token != rare]]
    explained = 1 - (x - made["input"](x)).square().sum() / (x - x.mean(0)).square().sum()
    features = cp.attach_saes(cp.load(module, tokenizer=tiny.tokenizer()), made, [TEXT], check=False)
    assert features.fit["input"].explained_variance == pytest.approx(explained.item(), rel=1e-3)


def test_without_sae_lens_the_pip_command_is_named(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "sae_lens", None)
    for call in (lambda: cp.train_saes(tiny.model(), tmp_path), lambda: cp.attach_saes(tiny.model(), tmp_path, ["a"])):
        with pytest.raises(cp.InputError, match=r'needs sae-lens.*pip install ".\[saes\]"'):
            call()


@pytest.mark.parametrize("family", ["gemma2", "granite", "llama"])
@pytest.mark.parametrize(("hook", "path"), [("mlp.hook_out", "mlp"), ("attn.hook_out", "self_attn.o_proj")])
def test_an_sae_of_a_sublayers_own_output_sits_before_its_norm_or_multiplier(family, hook, path):
    model, sae = tiny.model(family), saes.random_sae("m1", metadata={"hook_name": f"blocks.1.{hook}"})
    features, seen = attach(model, sae), []
    (site,) = features.saes
    assert site == hook[0] + "o" * (family != "llama") + "1"
    found = features.activations(TEXT)[site]
    feature = int(found[-1].argmax())
    edited = features.logits(TEXT, [f"{site}.f{feature}"])

    def remove(_, __, output):
        seen.append(sae.encode(output[0]))
        strength = seen[0][:, feature, None] * (torch.arange(len(seen[0])) > 0)[:, None]
        return output - strength * sae.W_dec[feature]

    with model.module.model.layers[1].get_submodule(path).register_forward_hook(remove), torch.no_grad():
        expected = model.module(torch.tensor([slow.ids(model, TEXT)])).logits[0]
    assert_close((found, edited), (seen[0], expected), atol=1e-4, rtol=1e-4)
    assert features.describe(features.rank(tiny.task(2), "attribution").top(3), [TEXT]).cards


@pytest.mark.parametrize(
    ("release", "layers", "expected"),
    [
        ("gemma-scope-2b-pt-res-canonical", {0, 12}, [f"layer_{n}/width_16k/canonical" for n in (0, 12)]),
        ("gemma-scope-2-4b-pt-res", {9}, ["layer_9_width_16k_l0_medium"]),
        ("qwen-scope-3-1.7b-base-w32k-l50", {1, 20}, ["layer1", "layer20"]),
        ("llama_scope_lxr_32x", {3}, ["l3r_32x"]),
        ("gpt2-small-res-jb", {11}, ["blocks.11.hook_resid_pre", "blocks.11.hook_resid_post"]),
        ("gemma-scope-2b-pt-res", {9}, "several SAEs for one place.*layer_9/width_16k/average_l0_21"),
        ("gemma-scope-2-4b-pt-res", {8}, "no SAE for layer 8"),
    ],
)
def test_layers_choose_from_a_release_before_any_download(release, layers, expected):
    directory = pytest.importorskip("sae_lens.loading.pretrained_saes_directory").get_pretrained_saes_directory()
    ids = list(directory[release].saes_map)
    if isinstance(expected, list):
        assert sorted(choose_ids(release, ids, layers)) == sorted(expected)
    else:
        with pytest.raises(cp.InputError, match=expected):
            choose_ids(release, ids, layers)
