"""Random sae-lens SAEs for tiny models, and slow runs of a GPT-2 with plain hooks at the sites."""

from contextlib import contextmanager

import pytest
import torch

from circuit_plugin.features.bases.names import hook_of_site

CLASSES = {"standard": "StandardSAE", "gated": "GatedSAE", "topk": "TopKSAE", "jumprelu": "JumpReLUSAE"}


def random_sae(site, width=24, architecture="topk", seed=0, size=32, metadata=None, **settings):
    sae_lens = pytest.importorskip("sae_lens")
    name = CLASSES[architecture]
    settings = {"k": 6, **settings} if architecture == "topk" else settings
    details = sae_lens.saes.sae.SAEMetadata(**{"hook_name": hook_of_site(site), **(metadata or {})})
    sae = getattr(sae_lens, name)(getattr(sae_lens, f"{name}Config")(width, size, metadata=details, **settings))
    generator = torch.Generator().manual_seed(seed)
    for weight in sae.parameters():
        weight.data = 0.25 * torch.randn(weight.shape, generator=generator)
    return sae.requires_grad_(False)


def random_saes(sites, width=24, **options):
    return {site: random_sae(site, width, seed=seed, **options) for seed, site in enumerate(sites)}


@contextmanager
def hooked(model, sites, edit):
    """`edit(site, value)` gives the value that goes on."""
    blocks, handles = model.module.transformer.h, []
    for site in sites:
        block = blocks[0 if site == "input" else int(site[1:])]
        if site[0] in "iz":
            module = block if site == "input" else block.attn.c_proj
            handles.append(
                module.register_forward_pre_hook(lambda _, x, site=site: (edit(site, x[0][0])[None], *x[1:]))
            )
        else:

            def after(_, __, x, site=site):
                return (edit(site, x[0][0])[None], *x[1:]) if isinstance(x, tuple) else edit(site, x[0])[None]

            handles.append({"a": block.attn, "m": block.mlp, "r": block}[site[0]].register_forward_hook(after))
    try:
        yield
    finally:
        for handle in handles:
            handle.remove()


def run(model, text, sites=(), edit=lambda site, x: x):
    """The logits at each position, and what arrived at each site."""
    ids, arrived = [model.tokenizer.bos_token_id, *model.tokenizer(text).input_ids], {}
    with hooked(model, sites, lambda site, x: edit(site, arrived.setdefault(site, x))):
        return model.module(torch.tensor([ids])).logits[0], arrived


def logit_diff(model, pair, logits):
    right, wrong = (model.tokenizer(answers[0]).input_ids[0] for answers in (pair.answer, pair.wrong_answer))
    return logits[-1, right] - logits[-1, wrong]
