"""auto-circuit beside this project, in the same run. It gets an environment of its own, in .peer."""

import json
import subprocess
import sys
from pathlib import Path

import circuit_plugin as cp
from circuit_plugin.runner.experiment import Experiment

from .measure import GPT2, Figures, reference_pairs
from .speed import mask_step, speed

HOME = (Path(__file__).parents[1] / ".peer").resolve()
PYTHON = HOME / "bin/python"
NEEDS = ["torch==2.13.0", "transformer-lens==2.16.1", "transformers<4.58", "pyarrow<21", "plotly", "ordered-set"]
BROADCAST = "unhooked_result = (z * w).sum(-2)"
PRODUCT = 'unhooked_result = torch.einsum("bphd,hdm->bphm", z[..., 0], self.W_O)'
SAME_WORK = {"eap": "eap_F", "circuit": "further_circuit_F", "mask_step": "step_on_kept_pairs_F"}


def _install() -> None:
    if not (HOME / "installed").exists():
        subprocess.run([sys.executable, "-m", "venv", HOME], check=True)
        for packages in ([*NEEDS, "blobfile"], ["--no-deps", "auto-circuit==1.0.1"]):
            subprocess.run([PYTHON, "-m", "pip", "install", "--quiet", *packages], check=True, stdout=sys.stderr)
        # To be fair to it: on a CPU, this line of TransformerLens is several times slower than the equal product.
        (attention,) = HOME.glob("lib/*/site-packages/transformer_lens/components/abstract_attention.py")
        attention.write_text(attention.read_text().replace(BROADCAST, PRODUCT))
        (HOME / "installed").touch()


def auto_circuit() -> Figures:
    """GPT-2 on the reference pairs: `speed` and `mask-step`, and the same work in auto-circuit."""
    _install()
    model = cp.load(GPT2)
    examples = Experiment(model, reference_pairs()[0]).examples
    script = Path(__file__).with_name("peer_script.py")
    ran = subprocess.run(
        [PYTHON, "-P", script], input=json.dumps(examples), stdout=subprocess.PIPE, text=True, check=True
    )
    theirs, ours = json.loads(ran.stdout.splitlines()[-1]), speed() | mask_step()
    figures = dict(ours)
    for work, key in SAME_WORK.items():
        there = theirs[work] / ours["F_seconds"]
        figures[work] = {"auto_circuit_F": there, "F": ours[key], "times_faster": there / ours[key]}
    return figures
