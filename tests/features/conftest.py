"""A model whose words have planted meanings, with an SAE whose features are those meanings."""

import random

import pytest
import torch

import circuit_plugin as cp

import saes
import tiny

# Each word lies along one direction. Gender is marked far more loudly than work.
MEANINGS = {" Mary": (0, 6), " Anna": (0, 6), " John": (1, 6), " Tom": (1, 6), " park": (2, 1), " year": (3, 1)}


@pytest.fixture(scope="session")
def worded(tmp_path_factory):
    """A folder with `model` and `saes`."""
    folder, tokenizer, module = tmp_path_factory.mktemp("worded"), tiny.tokenizer(), tiny.module("gpt2")
    sae = saes.random_sae("r0", architecture="standard", size=48)
    with torch.no_grad():
        for name, weight in module.named_parameters():
            weight *= 1 if "ln_" in name else 0.02
        for word, (direction, size) in MEANINGS.items():
            module.transformer.wte.weight[tokenizer(word).input_ids[0], direction] += size
        sae.W_dec.copy_(torch.cat([torch.eye(24), -torch.eye(24)]))
        sae.W_enc.copy_(sae.W_dec.T)
        sae.b_enc.zero_(), sae.b_dec.zero_()
    module.save_pretrained(folder / "model")
    tokenizer.save_pretrained(folder / "model")
    sae.save_model(folder / "saes")
    return folder


@pytest.fixture(scope="session")
def features(worded):
    return cp.attach_saes(cp.load(worded / "model"), worded / "saes", [" Mary John park year and"])


@pytest.fixture(scope="session")
def biographies():
    """Training texts in which gender and work coincide, then test texts and others in which they do not."""
    rng, seen = random.Random(0), set()

    def rows(count, mixed):
        found = []
        while len(found) < count:
            work = len(found) % 2
            gender = len(found) // 2 % 2 if mixed else work
            fillers = rng.choices([" and", " met", " then", " it", " to", " so"], k=rng.randrange(2, 6))
            words = [rng.choice(list(MEANINGS)[2 * gender :][:2]), [" park", " year"][work], *fillers]
            if (text := "".join(rng.sample(words, len(words)))) not in seen:
                seen.add(text)
                found.append({"text": text, "label": ["ranger", "historian"][work], "spurious": "fm"[gender]})
        return found

    return rows(60, False), rows(60, True), rows(60, True)
