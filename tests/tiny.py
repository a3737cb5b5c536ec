"""Tiny random models of every family, and small tokenizers, made without any download."""

import random
from functools import cache

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

import circuit_plugin as cp

NAMES = ["Mary", "John", "Tom", "Anna", "Paul", "Kate", "Mark", "Lucy", "Sam", "Jane"]
WORDS = ["and", "met", "then", "gave", "it", "to", "the", "at", "park", "so", "When", "year", "from", "a"]
VOCABULARY = 448


def tokenizer(style="bytes", bos="has"):
    """`style` is "bytes" (as GPT-2) or "pieces" (as SentencePiece). `bos` is "has", "adds" or "none"."""
    core = Tokenizer(models.BPE())
    if style == "bytes":
        core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
        alphabet = pre_tokenizers.ByteLevel.alphabet()
    else:
        core.pre_tokenizer = pre_tokenizers.Sequence(
            [pre_tokenizers.Metaspace(prepend_scheme="first"), pre_tokenizers.Digits(True)]
        )
        core.decoder = decoders.Metaspace(prepend_scheme="first")
        alphabet = [chr(code) for code in range(33, 127)] + ["\n"]
    corpus = [" " + " ".join(NAMES + WORDS), "When", "a", *(f"{number:02}" for number in range(100))]
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY - 8, special_tokens=["<s>", "</s>"], initial_alphabet=alphabet, show_progress=False
    )
    core.train_from_iterator(corpus + corpus[:3] * 20, trainer)
    if bos == "adds":
        core.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    special = {"eos_token": "</s>"} | ({} if bos == "none" else {"bos_token": "<s>"})
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, **special)


_BASE = {"hidden_size": 24, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 40}
_GROUPED = {**_BASE, "num_key_value_heads": 2, "head_dim": 8}
_EXPERTS = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
_FALCON = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
_LATENT = {"num_key_value_heads": 4, "kv_lora_rank": 8, "q_lora_rank": 12, "qk_rope_head_dim": 4, "qk_nope_head_dim": 6}
_LATENT |= {"v_head_dim": 5, "n_group": 1, "topk_group": 1, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
_LINEAR = {"linear_num_key_heads": 4, "linear_num_value_heads": 8, "linear_key_head_dim": 4, "linear_value_head_dim": 6}
_GEMMA4 = {**_GROUPED, "global_head_dim": 16, "sliding_window": 3}
_SMALL = {"n_embd": 24, "n_layer": 2, "n_head": 4}

FAMILIES = {
    "gpt2": ("gpt2", _SMALL),
    "gptj": ("gptj", {**_SMALL, "rotary_dim": 4}),
    "neox-parallel": ("gpt_neox", {**_BASE, "hidden_size": 32, "use_parallel_residual": True}),
    "neox-sequential": ("gpt_neox", {**_BASE, "hidden_size": 32, "use_parallel_residual": False}),
    "opt": ("opt", {**_BASE, "ffn_dim": 40, "word_embed_proj_dim": 24}),
    "llama": ("llama", {**_GROUPED, "attention_bias": True, "mlp_bias": True}),
    "mistral": ("mistral", {**_GROUPED, "sliding_window": 3}),
    "qwen2": ("qwen2", _GROUPED),
    "qwen3": ("qwen3", _GROUPED),
    "phi": ("phi", {**_BASE, "hidden_size": 32}),
    "phi3": ("phi3", {**_BASE, "num_key_value_heads": 2}),
    "gemma": ("gemma", {**_GROUPED, "num_key_value_heads": 1}),
    "gemma2": ("gemma2", {**_GROUPED, "sliding_window": 3, "final_logit_softcapping": 2.0}),
    "gemma3": ("gemma3_text", {**_GROUPED, "sliding_window": 3}),
    "gemma4-small": (
        "gemma4_text",
        {**_GEMMA4, "num_hidden_layers": 3, "layer_types": ["sliding_attention", "full_attention", "full_attention"]}
        | {"num_kv_shared_layers": 1, "hidden_size_per_layer_input": 6, "vocab_size_per_layer_input": VOCABULARY},
    ),
    "gemma4-experts": (
        "gemma4_text",
        {**_GEMMA4, "layer_types": ["sliding_attention", "full_attention"], "hidden_size_per_layer_input": 0}
        | {"enable_moe_block": True, "num_experts": 3, "top_k_experts": 2, "moe_intermediate_size": 16}
        | {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "final_logit_softcapping": 5.0},
    ),
    "exaone4": ("exaone4", {**_GROUPED, "sliding_window": 3, "sliding_window_pattern": 2}),
    "olmo2": ("olmo2", {**_BASE, "num_key_value_heads": 2}),
    "olmo3": ("olmo3", {**_BASE, "num_key_value_heads": 2, "sliding_window": 3}),
    "olmoe": ("olmoe", {**_BASE, "num_experts": 3, "num_experts_per_tok": 2}),
    "gpt-neo": (
        "gpt_neo",
        {
            "hidden_size": 24,
            "num_layers": 2,
            "num_heads": 4,
            "attention_types": [[["global", "local"], 1]],
            "window_size": 3,
        },
    ),
    "falcon-7b": ("falcon", _FALCON),
    "falcon-40b": ("falcon", {**_FALCON, "new_decoder_architecture": True, "num_kv_heads": 2}),
    "falcon-rw": ("falcon", {**_FALCON, "multi_query": False, "parallel_attn": False, "alibi": True, "bias": True}),
    "bloom": ("bloom", {"hidden_size": 24, "n_layer": 2, "n_head": 4}),
    "cohere": (
        "cohere",
        {**_BASE, "hidden_size": 32, "num_key_value_heads": 2, "use_qk_norm": True, "logit_scale": 0.5},
    ),
    "glm4": ("glm4", _GROUPED),
    "gpt-oss": ("gpt_oss", {**_GROUPED, "num_local_experts": 3, "num_experts_per_tok": 2, "sliding_window": 3}),
    "llama4": (
        "llama4_text",
        {
            **_GROUPED,
            "num_local_experts": 3,
            "intermediate_size_mlp": 40,
            "interleave_moe_layer_step": 2,
            "no_rope_layer_interval": 2,
        },
    ),
    "deepseek-v3": ("deepseek_v3", {**_BASE, **_LATENT, "n_routed_experts": 4, "first_k_dense_replace": 1}),
    "qwen3.5": ("qwen3_5_text", {**_GROUPED, **_LINEAR, "layer_types": ["linear_attention", "full_attention"]}),
    "granite": (
        "granite",
        {**_GROUPED, "residual_multiplier": 0.22, "embedding_multiplier": 3.0, "logits_scaling": 2.0},
    ),
    "mixtral": ("mixtral", {**_GROUPED, "num_local_experts": 3}),
    "qwen2-moe": ("qwen2_moe", {**_GROUPED, **_EXPERTS, "shared_expert_intermediate_size": 16}),
    "qwen3-moe": ("qwen3_moe", {**_GROUPED, **_EXPERTS}),
    "granite-moe": ("granitemoe", {**_GROUPED, "num_local_experts": 3, "residual_multiplier": 0.5}),
}


def build(model_type, settings, dtype=torch.float32, seed=0):
    ids = {"vocab_size": VOCABULARY, "bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 1}
    config = transformers.AutoConfig.for_model(model_type, **{**ids, **settings})
    # The default kernel for experts has no float64.
    model = transformers.AutoModelForCausalLM.from_config(config, experts_implementation="eager")
    return randomised(model, dtype, seed)


def randomised(model, dtype=torch.float32, seed=0):
    """Weights large enough for every edge to matter, with gains away from 1 and biases away from 0."""
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for weight in model.parameters():
            noise = torch.randn(weight.shape, generator=generator)
            weight.copy_(0.25 * noise + (weight if weight.dim() == 1 else 0))
        for name, factor in model.named_buffers():
            if name.endswith("layer_scalar"):
                factor.uniform_(0.05, 0.9, generator=generator)
    return model.to(dtype).eval()


def module(family, dtype=torch.float32, seed=0, **changes):
    model_type, settings = FAMILIES[family]
    return build(model_type, {**settings, **changes}, dtype, seed)


@cache
def model(family="gpt2", dtype=torch.float32):
    """Shared between tests, which must leave it as it is."""
    return cp.load(module(family, dtype), tokenizer=tokenizer())


def rows(count=7, seed=0, mixed=True):
    """IOI-like pairs. If `mixed`, they vary in length, and in how long a prefix they share."""
    rng = random.Random(seed)
    result = []
    for _ in range(count):
        a, b, c, d = rng.sample(NAMES, 4)
        before, between = ("".join(f" {word}" for word in rng.choices(WORDS, k=rng.randrange(3) * mixed)) for _ in "12")
        shape = f"When{before} {{}} and {{}} met{between} {{}} gave to".format
        row = {"clean": shape(a, b, b), "corrupted": shape(c, b, d), "answer": f" {a}", "wrong_answer": f" {b}"}
        result.append({**row, "span:IO": a})
    return result


def task(count=7, seed=0, mixed=True, **options):
    return cp.load_task(rows(count, seed, mixed), **options)


def unequal_rows(count=7, seed=0):
    """Pairs whose prompts differ by a few random edits, at any position, and so in length."""
    rng, words, result = random.Random(seed), NAMES + WORDS, []
    while len(result) < count:
        clean = rng.choices(words, k=rng.randint(1, 8))
        corrupted = clean.copy()
        for _ in range(rng.randint(1, 3)):
            start = rng.randint(0, len(corrupted))
            corrupted[start : start + rng.randint(0, 2)] = rng.choices(words, k=rng.randint(0, 3))
        if corrupted and len(corrupted) != len(clean):
            texts = ["".join(f" {word}" for word in side) for side in (clean, corrupted)]
            right, wrong = rng.sample(NAMES, 2)
            result.append(
                {"clean": texts[0], "corrupted": texts[1], "answer": f" {right}", "wrong_answer": f" {wrong}"}
            )
    return result


def random_circuit(graph, share, seed):
    import numpy as np

    return cp.Circuit(graph, np.flatnonzero(np.random.default_rng(seed).random(len(graph)) < share))
