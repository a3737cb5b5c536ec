"""Fit one top-k SAE or transcoder to stored activations, with sae-lens's trainer."""

from __future__ import annotations

import io
from collections.abc import Iterator
from contextlib import redirect_stderr
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from ...engine.cpu import has_bfloat16
from .names import hook_of_site

if TYPE_CHECKING:
    from ...plugin.model import Model

TOKENS_PER_STEP, LEARNING_RATE, SAMPLE_TOKENS = 512, 3e-3, 8192


def fit_sae(stored: np.ndarray, model: Model, site: str, features: int, k: int, steps: int, seed: int) -> Any:
    from sae_lens import TopKTrainingSAE
    from sae_lens.saes.sae import SAEMetadata

    rng = np.random.default_rng(seed)
    mean, scale = _moments(torch.from_numpy(stored[rng.integers(len(stored), size=SAMPLE_TOKENS)]))
    shape = {"d_in": stored.shape[1], "d_sae": features, "k": k}
    shape["metadata"] = SAEMetadata(model_name=model.name, hook_name=hook_of_site(site))
    sae = _trained(TopKTrainingSAE, shape, mean * scale, (x * scale for x in _batches(stored, rng)), model, steps, seed)
    sae.fold_activation_norm_scaling_factor(scale)
    return sae


def fit_transcoder(stored: np.ndarray, model: Model, site: str, features: int, k: int, steps: int, seed: int) -> Any:
    """`stored` has each token's input and then its output. sae-lens trains only SAEs, so this one is re-aimed."""
    from sae_lens import TopKTrainingSAE, TopKTranscoder, TopKTranscoderConfig
    from sae_lens.saes.sae import SAEMetadata, TrainStepOutput

    class Aimed(TopKTrainingSAE):
        def training_forward_pass(self, step_input: Any) -> Any:
            x, y = step_input.sae_in.chunk(2, -1)
            activations, before = self.encode_with_hidden_pre(x)
            loss = ((predicted := self.decode(activations)) - y).square().sum(-1).mean()
            return TrainStepOutput(y, predicted, activations, before, loss, {"mse_loss": loss})

    rng, width = np.random.default_rng(seed), stored.shape[1] // 2
    sample = torch.from_numpy(stored[rng.integers(len(stored), size=SAMPLE_TOKENS)])
    (x_mean, x_scale), (y_mean, y_scale) = map(_moments, sample.chunk(2, -1))
    means, scales = torch.cat([x_mean, y_mean]), torch.tensor([x_scale, y_scale]).repeat_interleave(width)
    shape = {"d_in": width, "d_sae": features, "k": k, "apply_b_dec_to_input": False}
    sae = _trained(
        Aimed, shape, 0 * y_mean, ((x - means) * scales for x in _batches(stored, rng)), model, steps, seed
    ).cpu()
    hooks = {"hook_name": f"blocks.{site[1:]}.mlp.hook_in", "hook_name_out": hook_of_site(site)}
    transcoder = TopKTranscoder(
        TopKTranscoderConfig(**shape, d_out=width, metadata=SAEMetadata(model_name=model.name, **hooks))
    )
    encoder = sae.W_enc.data * x_scale
    weights = {"W_enc": encoder, "b_enc": sae.b_enc.data - x_mean @ encoder}
    transcoder.load_state_dict(
        weights | {"W_dec": sae.W_dec.data / y_scale, "b_dec": sae.b_dec.data / y_scale + y_mean}
    )
    return transcoder


def _moments(sample: Tensor) -> tuple[Tensor, float]:
    """The mean, and the factor that makes the variance 1 for each dimension. One learning rate then suits all."""
    return sample.mean(0), 1 / float((sample - sample.mean(0)).square().mean().sqrt().clamp(min=1e-12))


def _batches(stored: np.ndarray, rng: np.random.Generator) -> Iterator[Tensor]:
    while True:
        yield torch.from_numpy(stored[rng.integers(len(stored), size=TOKENS_PER_STEP)])


def _trained(
    kind: Any, shape: dict[str, Any], bias: Tensor, batches: Iterator[Tensor], model: Model, steps: int, seed: int
) -> Any:
    from sae_lens import TopKTrainingSAEConfig
    from sae_lens.config import SAETrainerConfig
    from sae_lens.training.sae_trainer import SAETrainer

    device = torch.device("cpu") if model.remote else model.module.device
    narrow = has_bfloat16(device) or (device.type == "cuda" and torch.cuda.is_bf16_supported())
    schedule = {"lr": LEARNING_RATE, "lr_end": LEARNING_RATE, "lr_decay_steps": steps // 5, "device": str(device)}
    # sae-lens draws from torch's global generator, and its progress bar cannot be turned off.
    with torch.random.fork_rng([]), torch.enable_grad(), redirect_stderr(io.StringIO()):
        torch.manual_seed(seed)
        sae = kind(
            TopKTrainingSAEConfig(
                **shape, device=str(device), aux_loss_coefficient=0, rescale_acts_by_decoder_norm=False
            )
        )
        sae.b_dec.data = bias.to(device)
        config = SAETrainerConfig(steps * TOKENS_PER_STEP, TOKENS_PER_STEP, **schedule, autocast=narrow)
        SAETrainer(config, sae, (x.to(device) for x in batches)).fit()
    return sae
