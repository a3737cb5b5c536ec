"""Train a two-layer model on text that repeats itself, audit its checkpoints, and watch induction heads form.

python examples/induction.py [FOLDER] [STEPS]        # about a minute on a laptop
"""

import csv
import random
import subprocess
import sys
from pathlib import Path

import pyarrow.parquet as pq
import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast
from transformers.utils import logging

WORDS = [consonant + vowel for consonant in "bdfgklmnprst" for vowel in "aeiu"]
PHRASES, CHECKPOINTS = 14, 10
AUDIT = """\
output = "audit"
checkpoints = ["checkpoints/step-*"]
tasks = ["induction.csv"]
methods = ["eap-ig"]
edges = 12
"""


def text(rng):
    """Token ids: a few phrases of two words, repeated in random order, so that only the word before is any help."""
    words = rng.sample(range(1, len(WORDS) + 1), 2 * rng.randint(3, 7))
    phrases = rng.choices(list(zip(words[::2], words[1::2], strict=True)), k=PHRASES)
    return [0, *(word for phrase in phrases for word in phrase)]


def train(folder, steps):
    core = Tokenizer(models.WordLevel({word: index for index, word in enumerate(["<s>", *WORDS])}, "<s>"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>", eos_token="<s>")
    torch.manual_seed(0)
    shape = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=len(tokenizer), bos_token_id=0, eos_token_id=0, **shape))
    optimizer, rng = torch.optim.AdamW(model.parameters(), 2e-3), random.Random(0)
    for step in range(1, steps + 1):
        ids = torch.tensor([text(rng) for _ in range(64)])
        labels = ids.clone()
        labels[:, 1::2] = -100  # Which phrase comes next is left to chance.
        loss = model(ids, labels=labels).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if step % max(1, steps // CHECKPOINTS) == 0:
            print(f"step {step}: loss {loss.item():.2f}", flush=True)
            model.save_pretrained(folder / f"step-{step}")
            tokenizer.save_pretrained(folder / f"step-{step}")


def write_task(path):
    """`A B … C D … A` goes on with B. With A and C swapped it goes on with D, so the model must find the first A."""
    rng = random.Random(1)
    with path.open("w", newline="") as file:
        rows = csv.writer(file)
        rows.writerow(["clean", "corrupted", "answer", "wrong_answer"])
        for _ in range(256):
            clean, (first, second) = rng.sample(WORDS, 12), rng.sample(range(0, 11, 2), 2)
            corrupted = clean.copy()
            corrupted[first], corrupted[second] = clean[second], clean[first]
            prompts = [" ".join([*words, clean[first]]) for words in (clean, corrupted)]
            rows.writerow([*prompts, clean[first + 1], clean[second + 1]])


def main(folder="runs/induction", steps=500):
    folder = Path(folder)
    logging.disable_progress_bar()
    train(folder / "checkpoints", int(steps))
    write_task(folder / "induction.csv")
    (folder / "audit.toml").write_text(AUDIT)
    audit = subprocess.run([Path(sys.executable).with_name("circuits"), "audit", folder / "audit.toml"], check=False)
    if audit.returncode > 1:
        raise SystemExit(audit.returncode)

    print("\nThe strongest edges from a head of layer 0 into a key of layer 1, which is how induction heads look back:")
    for row in pq.read_table(folder / "audit/history.parquet").to_pylist():
        edges = zip(row["edges"], row["scores"], strict=True)
        keys = [f"{edge} {score:+.2f}" for edge, score in edges if edge.startswith("a0.") and edge.endswith("<k>")]
        print(f"step {row['step']:>5}  {row['status']:<17} {'   '.join(keys[:3]) if row['learned'] else ''}")


if __name__ == "__main__":
    main(*sys.argv[1:])
