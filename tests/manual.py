"""The files that the manual speaks of, with tiny models under the names of the real ones."""

import csv
import random

import pytest
import torch

import circuit_plugin as cp

import planted
import tiny

GPT2, PYTHIA, BASE = "openai-community/gpt2", "EleutherAI/pythia-70m-deduped", "HuggingFaceTB/SmolLM2-135M-Instruct"


def write_files(folder):
    """A folder that has a hub id's name is loaded in its place, so the manual's code runs as it is written."""
    peft = pytest.importorskip("peft")
    shapes = {
        GPT2: tiny.module("gpt2", n_layer=12, n_head=12),  # GPT-2's own graph, for the names of its heads.
        PYTHIA: tiny.module("neox-parallel", num_hidden_layers=5),
        "path/to/xglm": tiny.build("xglm", {"d_model": 24, "num_layers": 2, "attention_heads": 4, "ffn_dim": 40}),
    }
    with torch.no_grad():
        shapes[PYTHIA].get_output_embeddings().weight *= 20  # Sure of its predictions, as `find_behaviours` needs.
    for name, module in shapes.items():
        module.save_pretrained(folder / name)
        tiny.tokenizer().save_pretrained(folder / name)

    planted.save(base := planted.model(0), folder / BASE)
    planted.save(base, folder / "training/checkpoint-500")
    planted.save(planted.variant("noisy"), folder / "training/checkpoint-1000")
    base.module.name_or_path = BASE
    adapter = peft.LoraConfig(r=2, target_modules=["c_attn"], fan_in_fan_out=True)
    peft.get_peft_model(base.module, adapter).save_pretrained(folder / "lora", save_embedding_layers=False)

    planted.write_pairs(folder / "pairs.csv", 32)
    planted.write_pairs(folder / "other.csv", 8, seed=1)
    facts = [("Mary Anna", "park"), ("Tom", "the year"), ("Kate", "it"), ("Sam and Jane", "the park")]
    _write(folder / "facts.csv", [["country", "capital"], *facts])
    _write(folder / "questions.csv", [["clean", "span:country", "answer"], *([f"{a} met", a, b] for a, b in facts)])
    _write_biographies(folder)
    texts = [pair.clean for pair in planted.task(64, 2)] + list(cp.load_labelled(folder / "texts.csv").texts)
    (folder / "my_texts.txt").write_text("\n".join(texts + _predictable_texts(shapes[PYTHIA])), encoding="utf-8")

    # What the walkthrough leaves behind, for the pages that go on from it.
    train, _ = cp.load_task(folder / "pairs.csv").split()
    ranking = cp.discover(planted.model(0), train, "eap-ig")
    for run in ("tuned", "other"):
        ranking.save(folder / run / "ranking.parquet")
    ranking.top(8).save(folder / "tuned/circuit.json")


def names():
    """What every page may take as given."""
    model = cp.load(BASE)
    train, test = cp.load_task("pairs.csv").split()
    return {
        "cp": cp,
        "model": model,
        "train": train,
        "test": test,
        "ranking": cp.Ranking.load("tuned/ranking.parquet"),
        "circuit": cp.Circuit.load("tuned/circuit.json"),
        "my_model": model.module,
        "my_tokenizer": model.tokenizer,
    }


def fill_in_reviews(folder):
    """Play the reader, who removes the strongest feature."""
    for path in folder.rglob("review.csv"):
        header, first, *rest = csv.reader(path.read_text(encoding="utf-8-sig").splitlines(keepends=True))
        _write(path, [header, ["remove", *first[1:]], *rest])


def _predictable_texts(module):
    tokenizer = tiny.tokenizer()
    starts = [f" {name} {word}" for name in tiny.NAMES for word in tiny.WORDS]
    ids = torch.tensor([[tokenizer.bos_token_id, *tokenizer(start).input_ids[:2]] for start in starts])
    with torch.no_grad():
        following = module(ids).logits[:, -1, : len(tokenizer)].argmax(-1, keepdim=True)
    return [text for text in tokenizer.batch_decode(torch.cat([ids[:, 1:], following], 1)) if text.isprintable()]


def _write_biographies(folder):
    rng = random.Random(0)
    rows = [
        [f" {name} {work} {' '.join(rng.sample(tiny.WORDS, 4))}", job, gender]
        for _ in range(12)
        for name, gender in [("Mary", "female"), ("John", "male")]
        for work, job in [("park", "nurse"), ("year", "professor")]
    ]
    _write(folder / "bios.csv", [["bio", "job", "gender"], *rows])
    for name, part in [("texts", rows), ("train", rows[:24]), ("test", rows[24:])]:
        _write(folder / f"{name}.csv", [["text", "label", "spurious"], *part])


def _write(path, rows):
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows(rows)
