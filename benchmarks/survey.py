"""Every feature through every interface, on several models and inputs: time in F, peak memory, and growth.

Words after the name choose cases, as in `survey:eap:shift:cli:smollm2:long:1280`. Whatever is not named takes the
default of its kind. With no words, `PLAN` is run: the whole product of the kinds would take days.
"""

import os
import shutil
from functools import partial
from itertools import groupby, product
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from circuit_plugin.errors import choose

from .inputs import Inputs
from .jobs import EAP, JOBS
from .measure import GPT2, PYTHIA, SMOLLM, Figures, peak_gigabytes, timed
from .processes import CIRCUITS, command, in_new_process

MODELS = {"pythia": PYTHIA, "gpt2": GPT2, "smollm2": SMOLLM}
TOKENS = {"short": 12, "long": 100}
INTERFACES = ["python", "cli", "dagster"]
KINDS = [  # The words of each kind, and its default.
    (list(MODELS), ["pythia"]),
    (list(TOKENS), ["short"]),
    (["32", "128", "320", "1280"], ["32"]),
    (list(JOBS), list(JOBS)),
    (INTERFACES, INTERFACES),
]
SLOW = ["acdc", "eap-acdc", "feature-circuit"]
PLAN = [
    "",
    " ".join(["python 320", *SLOW]),
    " ".join(["python 128 1280", *(job for job in JOBS if job not in (*SLOW, "start-up"))]),
    "python gpt2 smollm2 pythia short long eap eap-ig evaluate cache start-up",
    "python gpt2 128 1280 eap eap-ig evaluate",
]


class Case(NamedTuple):
    model: str
    prompts: str
    pairs: int
    feature: str
    interface: str


def cases(words: list[str]) -> list[Case]:
    for word in words:
        choose("word", word, [each for known, _ in KINDS for each in known])
    chosen = product(*([word for word in known if word in words] or default for known, default in KINDS))
    return [Case(model, prompts, int(n), job, how) for model, prompts, n, job, how in chosen if getattr(JOBS[job], how)]


def survey(*words: str) -> Figures:
    planned = dict.fromkeys(case for each in ([list(words)] if words else map(str.split, PLAN)) for case in cases(each))
    found: dict[Case, Figures] = {}
    print("| Model | Prompts | Pairs | Feature | Interface | Seconds | F | Peak GB | Time and memory, over a tenth's |")
    for (model, prompts, pairs), some in groupby(sorted(planned, key=lambda case: case[:3]), lambda case: case[:3]):
        group = list(some)
        with TemporaryDirectory() as folder:
            inputs = Inputs(Path(folder), MODELS[model], TOKENS[prompts], pairs)
            forward = in_new_process(inputs.write, any(JOBS[case.feature].needs_saes for case in group))
            for case in group:
                seconds, peak = _measure(case, inputs)
                found[case] = figures = Figures(seconds=seconds, F=seconds / forward, peak_GB=peak)
                if tenth := found.get(case._replace(pairs=pairs // 10)):
                    figures["growth"] = [seconds / tenth["seconds"], peak / tenth["peak_GB"]]
                growth = ", ".join(f"{x:.2f}" for x in figures.get("growth", ()))
                cells = [*map(str, case), f"{seconds:.2f}", f"{seconds / forward:.1f}", f"{peak:.2f}", growth]
                print(f"| {' | '.join(cells)} |", flush=True)
    return {"/".join(map(str, case)): figures for case, figures in found.items()}


def _measure(case: Case, inputs: Inputs) -> tuple[float, float]:
    """Seconds and peak gigabytes. A call in Python is timed alone, and a command whole."""
    job, folder = JOBS[case.feature], inputs.folder
    shutil.rmtree(folder / "out", ignore_errors=True)
    start = f'output = "out"\ncheckpoints = ["{inputs.source}"]\ntasks = ["pairs.csv"]\n'
    (folder / "audit.toml").write_text(start + (job.dagster or EAP))
    if case.interface == "python":
        return in_new_process(_call, case.feature, inputs)
    words = str(job.cli).replace("MODEL", inputs.source).split() if case.interface == "cli" else ["audit", "audit.toml"]
    # A command's peak memory counts that of the process that starts it, which therefore has to be a small one.
    runs = [in_new_process(partial(command, folder=folder), CIRCUITS, *words) for _ in range(1 + job.repeated)]
    return runs[-1][:2]


def _call(feature: str, inputs: Inputs) -> tuple[float, float]:
    os.chdir(inputs.folder)
    prepare = JOBS[feature].python
    assert prepare is not None
    return timed(prepare(inputs))[0], peak_gigabytes()
