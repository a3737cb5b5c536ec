"""Try every causal model of transformers at a tiny size: `python tests/every_family.py [MODEL_TYPE ...]`.

Each must be right, against plain runs, the slow patcher and its gradient, or else be refused.
"""

import signal
import sys
import warnings
from collections import Counter

import numpy as np
import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import circuit_plugin as cp

import slow
import tiny

SIZES = {
    32: "hidden_size n_embd d_model emb_dim embedding_size word_embed_proj_dim embedding_dim lru_width",
    48: "intermediate_size ffn_dim n_inner decoder_ffn_dim encoder_ffn_dim ffn_hidden_size intermediate_size_mlp dff "
    "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size expert_ffn_hidden_size d_inner",
    4: "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers num_attention_heads n_head n_heads "
    "num_heads attention_heads decoder_attention_heads encoder_attention_heads num_key_value_heads num_experts "
    "num_local_experts n_routed_experts moe_num_experts rotary_dim qk_rope_head_dim qk_nope_head_dim "
    "linear_num_key_heads linear_num_value_heads",
    8: "head_dim v_head_dim kv_lora_rank q_lora_rank kv_channels linear_key_head_dim linear_value_head_dim "
    "hidden_size_per_layer_input global_head_dim",
    2: "num_experts_per_tok moe_k moe_topk",
    1: "n_group topk_group first_k_dense_replace",
    tiny.VOCABULARY: "vocab_size vocab_size_per_layer_input",
}
TINY = {name: size for size, names in SIZES.items() for name in names.split()}
MOST_WEIGHTS, SECONDS = 30e6, 40
_MAMBA = {"mamba_n_heads": 4, "mamba_d_head": 16, "mamba_d_state": 4, "mamba_chunk_size": 4}
OWN = {
    "bamba": _MAMBA,
    "granitemoehybrid": _MAMBA,
    "bailing_hybrid": {"num_group": 1, "n_group": 1},
    "dbrx": {
        "attn_config": {"rope_theta": 1e4, "kv_n_heads": 4, "clip_qkv": 8.0},
        "ffn_config": {"ffn_hidden_size": 32},
    },
    "dots1": {"n_shared_experts": 1},
    "dots3_note_text": {"shared_experts_intermediate_size": 48},
    "gemma3n_text": {"num_kv_shared_layers": 0},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "kimi_linear": {"num_experts_per_token": 2},
    "kolibri1_1": {"head_dim": 16},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "mamba2": {"head_dim": 16, "n_groups": 1},
    "mimo_v2_flash": {"num_key_value_heads": 2},
    "plbart": {"decoder_attention_heads": 4},
    "qwen4_exp_text": {"index_n_heads": 2, "index_kv_heads": 1, "index_head_dim": 8},
    "reformer": {"axial_pos_embds": False},
    "whisper": {"decoder_attention_heads": 4},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"num_hidden_layers": 8, "mamba_dt_rank": 4, "attn_layer_period": 2, "attn_layer_offset": 1},
    "zamba2": {"layers_block_type": ["mamba", "hybrid"] * 2},
    "zaya": {"num_experts_per_tok": 1},
}
"""Settings that these kinds need beside the sizes."""


def shrunk(config):
    fields = config.to_dict()
    settings = {name: TINY[name] for name, value in fields.items() if name in TINY and not isinstance(value, list)}
    settings |= {name: 1 for name in ("pad_token_id", "bos_token_id", "eos_token_id") if name in fields}
    settings |= {name: shrunk(part) for name in config.sub_configs if (part := getattr(config, name, None))}
    if "qk_rope_head_dim" in settings:  # Such a config works its head_dim out itself.
        settings.pop("head_dim", None)
    return settings | ({"is_decoder": True} if "is_decoder" in fields else {}) | OWN.get(config.model_type, {})


def built(kind):
    """None if these sizes do not make a model of that kind that runs."""
    try:
        text = transformers.AutoConfig.for_model(kind).get_text_config(decoder=True)
        kind = text.model_type if text.model_type in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES else kind
        config = transformers.AutoConfig.for_model(kind, **shrunk(text))
        with torch.device("meta"):
            if transformers.AutoModelForCausalLM.from_config(config).num_parameters() > MOST_WEIGHTS:
                return None
        module = tiny.randomised(transformers.AutoModelForCausalLM.from_config(config, experts_implementation="eager"))
        return module if module(torch.tensor([[0, 5, 6]]), use_cache=False).logits.isfinite().all() else None
    except Exception:
        return None


def outcome(kind):
    if (module := built(kind)) is None:
        return "not built", ""
    try:
        model = cp.load(module, tokenizer=tiny.tokenizer())
    except cp.InputError as error:
        return "refused", str(error).partition("is refused: ")[2][:110] or str(error)[:110]
    task, circuit = cp.load_task(tiny.rows(2) + tiny.unequal_rows(1)), tiny.random_circuit(model.graph, 0.6, 0)
    result, ranking = cp.evaluate(model, task, circuit), cp.discover(model, task, "eap")
    ends = [
        [slow.logit_diff(model, x, slow.plain_logits(model, getattr(x, side))) for x in task]
        for side in ("clean", "corrupted")
    ]
    expected = [*ends, slow.measure_circuit(model, task, circuit.edges)[0]]
    error = np.abs(np.array([result.pair_model_metric, result.pair_empty_metric, result.pair_metric]) - expected).max()
    best = next(iter(ranking))
    slope = abs(slow.gradient(model, task, best) / ranking[best] - 1)
    right = error < 1e-3 * np.abs(expected).max() and slope < 2e-3
    return "right" if right else "WRONG", f"inputs by {model.graph.attention_inputs}; errors {error:.0e}, {slope:.0e}"


def give_up(*_):
    raise TimeoutError


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    signal.signal(signal.SIGALRM, give_up)
    counts = Counter()
    for kind in sys.argv[1:] or MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        signal.alarm(SECONDS)
        try:
            verdict, details = outcome(kind)
        except Exception as error:
            verdict, details = "CRASHED", repr(error)[:140]
        counts[verdict] += 1
        print(f"{kind}: {verdict} {details}", flush=True)
    print(dict(counts))
    sys.exit(bool(counts["WRONG"] or counts["CRASHED"]))
