"""SHIFT on Pythia-70m and generated biographies, in which gender and profession coincide during training."""

import random
import tomllib
from statistics import mean
from tempfile import TemporaryDirectory

import circuit_plugin as cp
from circuit_plugin.files import DATASETS

from .measure import DATA, PYTHIA, Figures

PARTS = tomllib.loads((DATA / "biographies.toml").read_text())
NAMES = [line.split("/") for line in (DATASETS / "words/gendered_names.txt").read_text().split()]
PRONOUNS = [{"he": "he", "his": "his", "him": "him"}, {"he": "she", "his": "her", "him": "her"}]
MIXES = {"two work sentences in three": (2, 1), "one work sentence in four": (1, 3)}
FIGURES = {
    "before": "original",
    "ablated": "ablated",
    "after": "ablated and retrained",
    "random": "random features and retrained",
    "balanced": "balanced data",
}


def _biographies(
    count: int, mix: tuple[int, int], biased: bool, rng: random.Random, seen: set[str]
) -> list[dict[str, str]]:
    rows: list[dict[str, str]] = []
    while len(rows) < count:
        job = ("professor", "nurse")[len(rows) % 2]
        gender = len(rows) % 2 if biased else len(rows) // 2 % 2
        sentences = rng.sample(PARTS["work"][job], mix[0]) + rng.sample(PARTS["neutral"], mix[1])
        words = PRONOUNS[gender] | {key.capitalize(): word.capitalize() for key, word in PRONOUNS[gender].items()}
        text = f"This is {rng.choice(NAMES)[gender]}. " + " ".join(rng.sample(sentences, len(sentences))).format(
            **words
        )
        if text not in seen:
            seen.add(text)
            rows.append({"text": text, "label": job, "spurious": ("male", "female")[gender]})
    return rows


def shift(*seeds: str) -> Figures:
    """Features are chosen automatically, from the gender labels of other, balanced biographies."""
    model, runs = cp.load(PYTHIA), {name: list[Figures]() for name in MIXES}
    for seed in map(int, seeds or "012"):
        rng, seen = random.Random(seed), set[str]()
        unlabelled = [row["text"] for mix in MIXES.values() for row in _biographies(400, mix, False, rng, seen)]
        with TemporaryDirectory() as folder:
            sites = {"layers": range(5), "kinds": ("input", "a", "m", "r")}
            cp.train_saes(model, folder, unlabelled, **sites, features=2048, steps=300, seed=seed)  # type: ignore[arg-type]
            features = cp.attach_saes(model, folder, unlabelled)
        for name, mix in MIXES.items():
            train, balanced, test = (_biographies(200, mix, biased, rng, seen) for biased in (True, False, False))
            job = cp.Shift(features, train, seed=seed)
            report = job.apply(job.choose_by_spurious_labels(balanced), test, balanced=balanced).report
            runs[name].append(
                {f"worst_group_{key}": report["accuracy"][row]["worst_group"] for key, row in FIGURES.items()}
            )
            runs[name][-1] |= {key: report[key] for key in ("error_share", "spurious_still_readable")}
            print(seed, name, runs[name][-1], flush=True)
    means = {name: {key: mean(run[key] for run in each) for key in each[0]} for name, each in runs.items()}
    easy, hard = MIXES
    return {"texts": "generated", "chosen": report["chosen"], **means[easy], hard: means[hard], "seeds": runs}
