"""Bias a probe on purpose, then debias it with SHIFT (Marks et al., 2024). Run it again once the review is filled in.

python examples/shift.py MODEL TEXTS [FOLDER]        # TEXTS has `text`, `label` and `spurious`, in every combination
"""

import sys
from pathlib import Path

import circuit_plugin as cp


def main(name, source, folder="runs/shift"):
    model, saes, review = cp.load(name), Path(folder, "saes"), Path(folder, "review.csv")
    known, test = cp.load_labelled(source).split()
    # Each label is seen with one spurious label only, so the probe cannot tell which of the two it should learn.
    biased = known.ambiguous(dict(zip(sorted(set(known.labels)), sorted(set(known.spurious)), strict=True)))
    if not saes.exists():
        cp.train_saes(model, saes, known, layers=[model.graph.n_layers // 2], kinds=["r"])

    job = cp.Shift(cp.attach_saes(model, saes, known), biased)
    selection = job.reviewed(review)
    if selection is None:
        print(f"In {review}, mark the features of the spurious label as `remove`. Then run this again.")
        return

    debiased = job.apply(selection, test.balanced(), balanced=known)
    for probe, accuracy in debiased.report["accuracy"].items():
        print(f"{probe:<30} intended {accuracy['intended']:.0%}, worst group {accuracy['worst_group']:.0%}")
    debiased.save(f"{folder}/probe.safetensors")


if __name__ == "__main__":
    main(*sys.argv[1:])
