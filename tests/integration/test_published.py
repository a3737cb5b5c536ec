"""SAEs and transcoders by hub name, from a stand-in that serves small weights in the published layouts."""

import json

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from safetensors.torch import save_file

import circuit_plugin as cp

import slow_graph
import tiny

pytestmark = pytest.mark.integration

PROMPT = "When Mary and John met"


def graph_of(model, transcoders):
    return cp.attribution_graph(model, PROMPT, transcoders=transcoders, check=False, tests=0)


def assert_same(graph, expected):
    assert graph.nodes == expected.nodes and (graph.kinds == "feature").any()
    assert_allclose(graph.adjacency.toarray(), expected.adjacency.toarray(), atol=1e-5)


@pytest.mark.parametrize("kind", ["skip", "cross"])
def test_circuit_tracers_repositories(hub, tmp_path, kind):
    model, folder = tiny.model("llama"), tmp_path / "repository/width_12"
    folder.parent.mkdir()
    slow_graph.write_transcoders(folder, model, kind)
    (folder / "features.bin").write_text("Large, and not needed.")
    hub.push("v1", folder.parent)
    assert_same(graph_of(model, "team/model/width_12@v1"), graph_of(model, folder))
    assert not any("features.bin" in request for request in hub.requests)
    with pytest.raises(cp.InputError, match="team/other"):
        graph_of(model, "team/other")


def test_a_config_that_points_at_gemma_scopes_files(hub, tmp_path):
    model, folder, paths = tiny.model("gemma2"), tmp_path / "plain", []
    for layer, own in enumerate(slow_graph.write_transcoders(folder, model, "jump")):
        (path := tmp_path / f"scope/layer_{layer}/width_16k/average_l0_76/params.npz").parent.mkdir(parents=True)
        own |= {"W_enc": own["W_enc"].T, "threshold": own.pop("activation_function.threshold")}
        np.savez(path, **own)
        paths.append(f"hf://team/model/{path.relative_to(tmp_path / 'scope')}")
    (tmp_path / "scope/config.yaml").write_text(f"{(folder / 'config.yaml').read_text()}transcoders: {paths}")
    hub.push("main", tmp_path / "scope")
    assert_same(graph_of(model, "team/model"), graph_of(model, folder))


def test_a_release_of_transcoders_with_its_links(hub, tmp_path):
    model, folder = cp.load(tiny.module("qwen3", num_hidden_layers=28), tokenizer=tiny.tokenizer()), tmp_path / "set"
    slow_graph.write_transcoders(folder, model)
    sizes = {"d_model": model.module.config.hidden_size, "d_feature": 12, "batch_size": 8}
    (folder / "wandb-config.yaml").write_text(json.dumps({name: {"value": size} for name, size in sizes.items()}))
    (folder / "config.yaml").write_text((folder / "config.yaml").read_text() + "model_name: Qwen/Qwen3-0.6B")
    hub.name = "mwhanna/qwen3-0.6b-transcoders-lowl0"
    hub.push("main", folder)
    assert_same(graph := graph_of(model, "mwhanna-qwen3-0.6b-transcoders-lowl0"), graph_of(model, folder))
    name, card = next(iter(graph.describe().details["cards"].items()))
    layer, feature = name[1:].split(".f")
    assert card["link"] == f"https://www.neuronpedia.org/qwen3-0.6b/{layer}-transcoder-hp-lowl0/{feature}"


def test_sae_lens_skip_transcoders_predict_what_they_do_themselves():
    from sae_lens import JumpReLUSkipTranscoder, JumpReLUSkipTranscoderConfig
    from sae_lens.saes.sae import SAEMetadata

    model, made, shares = tiny.model("llama"), [], []
    ids = torch.tensor([[0, *model.tokenizer(PROMPT).input_ids]])
    torch.manual_seed(0)
    for layer, block in enumerate(model.module.model.layers):
        hooks = SAEMetadata(hook_name=f"blocks.{layer}.mlp.hook_in", hook_name_out=f"blocks.{layer}.hook_mlp_out")
        width = model.module.config.hidden_size
        config = JumpReLUSkipTranscoderConfig(
            d_in=width, d_out=width, d_sae=9, apply_b_dec_to_input=False, metadata=hooks
        )
        made.append(own := JumpReLUSkipTranscoder(config).requires_grad_(False))
        own.load_state_dict({name: torch.randn_like(x) / 5 for name, x in own.state_dict().items()})
        seen = []
        with block.mlp.register_forward_hook(lambda _, x, y, seen=seen: seen.extend([x[0][0, 1:], y[0, 1:]])):
            model.module(ids)
        shares.append(((seen[-1] - own(seen[-2])).square().sum() / seen[-1].square().sum()).item())
    assert graph_of(model, made).details["error_shares"] == pytest.approx(shares, rel=1e-4)


def test_a_release_of_saes_with_its_links(hub, tmp_path):
    model, site = tiny.model("gpt2"), "blocks.1.hook_resid_pre"
    width, generator = model.module.config.hidden_size, torch.Generator().manual_seed(0)
    (folder := tmp_path / "release" / site).mkdir(parents=True)
    config = {"model_name": "gpt2-small", "hook_point": site, "hook_point_layer": 1, "hook_point_head_index": None}
    config |= {"d_in": width, "d_sae": 16, "dtype": "torch.float32", "context_size": 128, "dataset_path": "openwebtext"}
    (folder / "cfg.json").write_text(json.dumps(config))
    shapes = {"W_enc": (width, 16), "W_dec": (16, width), "b_enc": (16,), "b_dec": (width,)}
    weights = {name: torch.randn(shape, generator=generator) for name, shape in shapes.items()}
    save_file(weights, folder / "sae_weights.safetensors")
    hub.name = "jbloom/GPT2-Small-SAEs-Reformatted"
    hub.push("main", folder.parent)

    features = cp.attach_saes(model, "gpt2-small-res-jb", tiny.task(), ids=[site], check=False)
    ids = torch.tensor([[0, *model.tokenizer(PROMPT).input_ids]])
    x = model.module(ids, output_hidden_states=True).hidden_states[1][0].detach()
    expected = ((x - x.mean(1, keepdim=True) - weights["b_dec"]) @ weights["W_enc"] + weights["b_enc"]).relu()
    assert_allclose(features.activations(PROMPT)["r0"][1:], expected[1:], atol=1e-4)
    name, card = next(iter(features.describe(features.rank(tiny.task()).top(5), tiny.task()).cards.items()))
    assert card.link == f"https://www.neuronpedia.org/gpt2-small/1-res-jb/{name.removeprefix('r0.f')}"
