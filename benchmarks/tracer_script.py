"""Run by `graphs.py` in circuit-tracer's environment. Prints its seconds and peak memory at its best batch size."""

import json
import resource
import sys
import time
from pathlib import Path

import torch

BATCH_SIZES = (16, 32, 64, 128)


def main(folder: str, prompt: str) -> dict[str, float]:
    from circuit_tracer import ReplacementModel, attribute
    from circuit_tracer.transcoder.single_layer_transcoder import load_transcoder_set
    from transformers import AutoModelForCausalLM, AutoTokenizer

    paths = {layer: str(Path(folder, f"layer_{layer}.safetensors")) for layer in range(12)}
    options = {"device": torch.device("cpu"), "dtype": torch.float32}
    transcoders = load_transcoder_set(
        paths, "gpt2", "mlp.hook_in", "hook_mlp_out", lazy_encoder=False, lazy_decoder=False, **options
    )
    name = "openai-community/gpt2"
    parts = {"hf_model": AutoModelForCausalLM.from_pretrained(name), "tokenizer": AutoTokenizer.from_pretrained(name)}
    model, runs = ReplacementModel.from_pretrained_and_transcoders("gpt2", transcoders, **parts, **options), []
    for size in BATCH_SIZES:
        start = time.perf_counter()
        features = len(attribute(prompt, model, batch_size=size).selected_features)
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
        runs.append({"seconds": time.perf_counter() - start, "batch_size": size, "GB": peak, "features": features})
        if len(runs) > 1 and runs[-1]["seconds"] > runs[-2]["seconds"]:
            break
    return min(runs, key=lambda run: run["seconds"])


if __name__ == "__main__":
    print(json.dumps(main(*sys.argv[1:])))
