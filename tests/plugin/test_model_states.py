"""Models as training leaves them give the plain model's numbers, and those that cannot are refused for their cause."""

from concurrent.futures import ThreadPoolExecutor

import accelerate
import pytest
import torch
from numpy.testing import assert_allclose

import circuit_plugin as cp

import slow
import tiny

SMALL = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 40}
EXPERTS = {"num_key_value_heads": 4, "num_experts": 3, "num_experts_per_tok": 2}


def load(module):
    return cp.load(module, tokenizer=tiny.tokenizer())


def figures(model):
    circuit = tiny.random_circuit(model.graph, 0.6, 0)
    return [*cp.discover(model, tiny.task(), "eap").scores, *cp.evaluate(model, tiny.task(), circuit).pair_metric]


def traced(model):
    baseline = model.baseline(tiny.task(3))
    with model.trace(baseline.clean):
        model.apply_circuit(tiny.random_circuit(model.graph, 0.6, 0), baseline)
        logits = model.output.logits.save()
    return logits.detach()


def under_a_trainers_autocast(module):
    try:
        return accelerate.Accelerator(cpu=True, mixed_precision="bf16").prepare(module)
    finally:
        accelerate.state.AcceleratorState._reset_state(True)


def compiled_in_place(module):
    module.compile(backend="eager")
    return module


def with_compiled_blocks(module):
    for block in module.model.layers:
        block.compile(backend="eager")
    return module


def asking_for(**settings):
    return lambda module: (module.config.update(settings), module)[1]


@pytest.mark.parametrize(
    ("family", "change"),
    [
        ("llama", under_a_trainers_autocast),
        ("gpt2", under_a_trainers_autocast),
        ("gemma2", under_a_trainers_autocast),
        ("llama", lambda module: torch.compile(module, backend="eager")),
        ("llama", compiled_in_place),
        ("llama", with_compiled_blocks),
        ("llama", torch.nn.DataParallel),
        ("mixtral", asking_for(output_router_logits=True)),
        ("qwen3-moe", asking_for(output_router_logits=True, output_hidden_states=True)),
        ("granite-moe", asking_for(output_router_logits=True)),
    ],
)
def test_a_wrapped_model_gives_the_plain_ones_numbers(family, change):
    assert_allclose(figures(load(change(tiny.module(family)))), figures(tiny.model(family)), atol=1e-5)
    assert not torch.is_autocast_enabled("cpu")


def test_a_trainers_autocast_does_not_reach_an_applied_circuit():
    assert_allclose(
        traced(load(under_a_trainers_autocast(tiny.module("llama")))), traced(tiny.model("llama")), atol=1e-5
    )


@pytest.mark.parametrize(
    ("family", "settings"),
    [("gpt2", {}), ("llama", {"attention_dropout": 0.1}), ("opt", {}), ("mixtral", {"router_jitter_noise": 0.1})],
)
def test_dropout_is_refused_in_a_trace_and_training_mode_without_it_is_not(family, settings):
    model = load(tiny.module(family, **settings).train())
    with pytest.raises(cp.InputError, match=r"training mode.*eval\(\)"):
        traced(model)
    with pytest.raises(cp.InputError, match="training mode"), model.trace("When Mary"):
        model.node("a0.h1").output = 0
    assert_allclose(traced(load(tiny.module("qwen2").train())), traced(tiny.model("qwen2")), atol=1e-6)


def test_clipped_queries_keys_and_values():
    model, task = load(tiny.build("olmo", {**SMALL, "clip_qkv": 0.8}, torch.float64)), tiny.task(2)
    ranking = cp.discover(model, task, "eap")
    for edge in (next(edge for edge in ranking if edge.endswith(end)) for end in ("<q>", "<k>", "<v>")):
        assert slow.derivative(model, task, {edge: 1.0}, 1e-3) == pytest.approx(ranking[edge], rel=0.02)


def test_embeddings_for_fewer_tokens_than_the_tokenizer_has(tmp_path):
    module = tiny.module("llama")
    module.resize_token_embeddings(tiny.VOCABULARY - 30)
    for part in (module, tiny.tokenizer()):
        part.save_pretrained(tmp_path)
    assert len(tiny.tokenizer()) > module.config.vocab_size
    found = cp.discover(cp.load(tmp_path), tiny.task(), "eap").scores
    assert_allclose(found, cp.discover(tiny.model("llama"), tiny.task(), "eap").scores, atol=1e-5)


def normed_across_heads(kind, layer):
    """A Llama in which one layer's q, k or v is scaled by its size over all heads."""
    module = tiny.module("llama")
    attention = module.model.layers[layer].self_attn
    projection = getattr(attention, f"{kind}_proj")
    setattr(attention, f"{kind}_proj", torch.nn.Sequential(projection, torch.nn.RMSNorm(projection.out_features)))
    paths = [f"self_attn.{each}_proj" for each in "qkv"]
    for block in module.model.layers:
        if block.self_attn is not attention:
            setattr(block.self_attn, f"{kind}_proj", torch.nn.Sequential(getattr(block.self_attn, f"{kind}_proj")))
    layout = cp.Architecture(qkv=tuple(path + ".0" * (f".{kind}_" in path) for path in paths))
    return cp.load(module, tokenizer=tiny.tokenizer(), architecture=layout)


@pytest.mark.parametrize(("kind", "layer"), [("q", 0), ("q", 1), ("k", 1), ("v", 0)])
def test_the_self_check_sees_a_norm_across_heads_in_any_layer(kind, layer):
    with pytest.raises(cp.InputError, match="reaches other heads"):
        normed_across_heads(kind, layer)


def in_eight_bits():
    class Int8Linear(torch.nn.Module):
        """As in LLM.int8(), the input is rounded too."""

        def __init__(self, plain):
            super().__init__()
            self.scale = plain.weight.abs().max().item() / 127
            self.weight = torch.nn.Parameter((plain.weight / self.scale).round().to(torch.int8), requires_grad=False)

        def forward(self, x):
            step = x.abs().amax(-1, keepdim=True).clamp(min=1e-9) / 127
            return (x / step).round() @ self.weight.T.float() * step * self.scale

    module = tiny.module("qwen3")
    for block in module.model.layers:
        for name in ("q_proj", "k_proj", "v_proj", "o_proj"):
            setattr(block.self_attn, name, Int8Linear(getattr(block.self_attn, name)))
    return module


def with_wrapped_blocks():
    module = tiny.module("llama")
    module.model.layers[1] = torch.compile(module.model.layers[1], backend="eager")
    return module


def with_rescaled_stream():
    module = tiny.module("gemma3")
    module.model.layers[0].register_buffer("layer_scalar", torch.ones(1))
    return module


@pytest.mark.parametrize(
    ("module", "cause"),
    [
        (in_eight_bits, r"it is quantised \(in model.layers.0.self_attn.q_proj\)"),
        (with_wrapped_blocks, "model.layers.1 is wrapped by torch.compile"),
        (lambda: tiny.module("opt", do_layer_norm_before=False), "normalises the residual stream itself"),
        (with_rescaled_stream, "rescales the residual stream"),
        (lambda: tiny.build("bert", SMALL | {"is_decoder": True}), "an encoder"),
        (lambda: tiny.build("mamba", {"hidden_size": 16, "num_hidden_layers": 1}), "no (attention )?heads"),
        (lambda: tiny.build("lfm2", SMALL | {"num_key_value_heads": 2, "full_attn_idxs": [1]}), "kind 'conv'"),
    ],
)
def test_a_refusal_names_its_real_cause(module, cause):
    with pytest.raises(cp.InputError, match=cause):
        load(module())


def test_the_digest_covers_the_buffers_that_a_checkpoint_holds():
    module = tiny.module("llama")
    module.model.layers[0].mlp.register_buffer("routing_bias", torch.zeros(3))
    model = load(module)
    before = model.identity()["weights"]
    module.model.layers[0].mlp.routing_bias += 1
    assert model.identity()["weights"] != before


def test_threads_take_turns_at_one_model():
    module = tiny.module("gpt2")
    model = load(module)
    jobs = [lambda: figures(model), lambda: traced(model), lambda: figures(load(module))] * 3
    expected = [job() for job in jobs[:3]] * 3
    with ThreadPoolExecutor(4) as threads:
        for found, alone in zip(threads.map(lambda job: job(), jobs), expected, strict=True):
            assert_allclose(found, alone, atol=1e-6)
