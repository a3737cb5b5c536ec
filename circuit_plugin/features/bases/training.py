"""Train top-k SAEs with sae-lens's trainer, for a model that has none published."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from ...engine.site_names import KINDS, layer_and_kind, residual_after
from ...engine.sites import ordinary_rows, read_sites, whole_batch
from ...errors import InputError, choose, listing, need_extra, whole_number
from ...files import PathLike, is_local, make_folder, refuse_without_room, write_bytes
from ...progress import progress
from ...runner.experiment import Experiment
from ..texts import load_texts, sample_passages, start_token
from .fit import refuse_absent, site_width
from .fitting import TOKENS_PER_STEP, fit_sae, fit_transcoder
from .saes import WEIGHTS

if TYPE_CHECKING:
    from ...plugin.model import Model
    from ...runner.worker import State, Worker

PASSAGE_TOKENS, SAMPLED_TOKENS, SAMPLES_AT_ONCE = 128, 32, 128
TRANSCODER = "transcoder"
CACHE_NAMES = ("cache", "past_key_values")
"""The versions of transformers that are supported differ in what they call it."""


def default_sites(
    model: Model, layers: Iterable[int] | None = None, kinds: Iterable[str] = ("a", "m", "r")
) -> list[str]:
    chosen = range(model.graph.n_layers) if layers is None else [whole_number("layer", x, 0) for x in layers]
    kinds = [choose("kind of site", kind, ("input", *KINDS)) for kind in kinds]
    sites = {"input" if kind == "input" else f"{kind}{layer}" for layer in chosen for kind in kinds}
    return sorted(sites, key=layer_and_kind)


def train_saes(
    model: Model,
    folder: PathLike,
    texts: Any = None,
    *,
    layers: Iterable[int] | None = None,
    kinds: Iterable[str] = ("a", "m", "r"),
    features: int = 1024,
    k: int = 16,
    steps: int = 1500,
    sampled_tokens: int | None = None,
    seed: int = 0,
) -> Path:
    """Train an SAE for each site, and save it in `folder` in sae-lens's format, for `attach_saes`.

    Args:
        texts: Your own passages, in any form that `load_texts` takes. Keep your test prompts out of them.
        layers, kinds: The sites. Kinds are "input", "z", "a", "mid", "m" and "r". The kind "transcoder" trains
            one for each layer's MLP instead, for `attribution_graph`.
        features, k: How many features each SAE has, and how many of them are active for a token.
        steps: Of 512 tokens each.
        sampled_tokens: How much text to sample from the model as well. The default is 40,000 without `texts`.
    """
    need_extra("saes", "sae_lens", "Training SAEs")
    if transcoders := TRANSCODER in (kinds := [kinds] if isinstance(kinds, str) else list(kinds)):
        if len(kinds) > 1:
            raise InputError("Transcoders need a folder of their own. Train them and SAEs in two calls.")
        kinds = ["m"]
    sites, out = default_sites(model, layers, kinds), make_folder(folder)
    for site in sites:
        refuse_absent(model, site)
    if not sites or whole_number("k", k) > whole_number("features", features):
        raise InputError("Give at least one layer and kind of site, and a k of at most `features`.")
    count = (
        (40_000 if texts is None else 0)
        if sampled_tokens is None
        else whole_number("sampled_tokens", sampled_tokens, 0)
    )
    if taken := [site for site in sites if (out / site / WEIGHTS).exists()]:
        raise InputError(
            f"{out} already has SAEs for {listing(taken)}, which results may refer to. Use another folder."
        )
    drawn = whole_number("steps", steps) * TOKENS_PER_STEP  # More tokens than training draws are not worth running.
    prompts = [] if texts is None else sample_passages(model, load_texts(texts), PASSAGE_TOKENS, drawn, seed)
    prompts += sample_prompts(model, min(count, drawn), whole_number("seed", seed, 0))
    if not prompts:
        raise InputError("There is nothing to train on. Give texts, or sampled_tokens above 0.")
    with TemporaryDirectory(dir=out if is_local(out) else None, prefix=".activations-") as scratch:
        stored = _cache(model, prompts, sites, transcoders, Path(scratch))
        with progress("Training SAEs", len(sites)) as advance:
            for site in sites:
                if transcoders:
                    fit_transcoder(stored.pop(site), model, site, features, k, steps, seed).save_model(
                        Path(scratch, site)
                    )
                else:
                    fit_sae(stored.pop(site), model, site, features, k, steps, seed).save_inference_model(
                        Path(scratch, site)
                    )
                for path in sorted(Path(scratch, site).iterdir()):  # The weights come last, and mark it as whole.
                    write_bytes(out / site / path.name, path.read_bytes())
                advance(1)
    return out


def sample_prompts(model: Model, tokens: int, seed: int) -> list[list[int]]:
    """About this many tokens of the model's own text, drawn at temperature 1."""
    if not tokens:
        return []
    if model.remote:
        raise InputError("Text cannot be sampled from a remote model. Give your own texts.")
    tokenizer, module, prompts = model.tokenizer, model.module, []
    first = start_token(model) or 0
    total, generator = -(-tokens // SAMPLED_TOKENS), torch.Generator().manual_seed(seed)
    with progress("Sampling text", total) as advance, model.engine(model.identity()["weights"]) as net, net.products:
        for start in range(0, total, SAMPLES_AT_ONCE):
            ids, past = (
                [torch.full((min(SAMPLES_AT_ONCE, total - start), 1), first, device=module.device)],
                dict[str, Any](),
            )
            for _ in range(SAMPLED_TOKENS):
                output = module(ids[-1], **past, use_cache=True)
                past = {name: x for name, x in output.items() if name in CACHE_NAMES}
                # Inverting the distribution takes one random number for each text, not one for each word.
                sums = output.logits[:, -1, : len(tokenizer)].float().softmax(-1).cumsum(-1)
                draws = torch.rand(len(sums), 1, generator=generator).to(sums) * sums[:, -1:]
                ids.append(torch.searchsorted(sums, draws).to(module.device))
            prompts += torch.cat(ids, 1).tolist()
            advance(len(ids[0]))
    return prompts


def _cache(
    model: Model, prompts: list[list[int]], sites: list[str], with_inputs: bool, folder: Path
) -> dict[str, np.ndarray]:
    """Each site's activations as [token, width], on disk: the model runs once, and SAEs train one by one.

    `with_inputs` puts what each MLP reads, after its norm, before what it adds.
    """
    bos = start_token(model)
    count, widths = (
        sum(len(ids) - (ids[0] == bos) for ids in prompts),
        [site_width(model, site) * (1 + with_inputs) for site in sites],
    )
    refuse_without_room(folder, 4 * count * sum(widths), "Use fewer sites, tokens or steps.")
    stored = {
        site: np.memmap(folder / f"{site}.bin", np.float32, "w+", shape=(count, width))
        for site, width in zip(sites, widths, strict=True)
    }
    filled = 0

    def write(arrays: list[np.ndarray]) -> None:
        nonlocal filled
        for site, array in zip(sites, arrays, strict=True):
            stored[site][filled : filled + len(array)] = array
        filled += len(arrays[0])

    with Experiment.of_prompts(model, prompts) as experiment:
        arguments = {"sites": sites, "bos": bos, "with_inputs": with_inputs}
        experiment.run("Recording activations", _record, arguments, receive=write, gradients=False, ablates=False)
    return dict(stored)


def _record(worker: Worker, state: State, sites: list[str], bos: int | None, with_inputs: bool) -> Iterator[Any]:
    def work(examples: list[Any]) -> list[Any]:
        batch = whole_batch(worker.net, examples)
        layers = [worker.net.layers[int(site[1:])] for site in sites] if with_inputs else []
        streams = [residual_after(x.index - 1) if x.parallel else f"mid{x.index}" for x in layers]
        values = read_sites(worker.net, batch, sites + streams)
        for site, layer, stream in zip(sites, layers, streams, strict=False):
            normed = worker.net.in_trace(partial(layer.mlp.norm_before, layer.local(values[stream])))
            values[site] = torch.cat([normed.to(values[site]), values[site]], 1)
        worker.refuse_non_finite(batch, batch.by_pair(sum(x.sum(1) for x in values.values())).isfinite())  # type: ignore[arg-type]
        return [values[site][ordinary_rows(batch, bos)].float().cpu().numpy() for site in sites]

    for indices, arrays in worker.map(state, work):
        worker.advance(len(indices))
        yield arrays
