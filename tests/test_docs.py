"""The manual's code, run as it is written on the tiny models of `manual`, and its examples and links."""

import re
import runpy
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import huggingface_hub.constants
import pytest

import circuit_plugin as cp
from circuit_plugin.methods.recipe import Recipe
from pipelines.cli import main

import manual

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
NOT_RUN = {
    "^make ": "it installs the project",
    "^pip install ": "it installs the project",
    "^(torchrun|accelerate) ": "it starts processes, as engine/test_processes.py does",
    "^circuits (ui|worker) ": "it starts a server",
    r"m0\.n1175": "it names a neuron of the real GPT-2, on which test_gpt2.py runs it",
    r"cp\.load\(.*remote=": "it needs an NDIF server",
}
"""A command or a Python block is run unless it matches one of these."""
SMALLEST_AUDIT = (
    'checkpoints = ["training/checkpoint-500"]\ntasks = ["pairs.csv"]\nmethods = ["eap"]\nreports = false\n'
)
EXAMPLES = {
    "own_pairs": (["lora", "pairs.csv"], "edges carry the behaviour"),
    "fine_tuned": ([manual.BASE, "lora", "pairs.csv"], "overlap by 1.00"),
    "own_trace": ([manual.BASE, "pairs.csv"], "without a1.h2"),
    "feature_circuit": ([manual.BASE, "pairs.csv"], "faithfulness="),
    "shift": ([manual.BASE, "texts.csv"], "ablated and retrained"),
    "induction": (["runs", "1"], "not learned yet"),
}
"""Each script's arguments, and something that it must print."""


def steps(page):
    """Each fenced block, or each command of a shell block, as its language and its text."""
    for language, text in re.findall(r"^ *```(\w*)\n(.*?)^ *```", page.read_text(), re.DOTALL | re.MULTILINE):
        for part in text.replace("\\\n", "").splitlines() if language == "sh" else [text]:
            yield language, part


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    manual.write_files(folder := tmp_path_factory.mktemp("manual"))
    return folder


@pytest.fixture
def folder(files, tmp_path, monkeypatch):
    """The reader's folder. Only amounts of work differ from what the reader gets."""
    shutil.copytree(files, tmp_path, dirs_exist_ok=True)
    (tmp_path / "audits.toml").write_text(SMALLEST_AUDIT)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr("circuit_plugin.tasks.loading.DEFAULT_SIZE", 4)
    monkeypatch.setattr("circuit_plugin.methods.learned.RECIPE", Recipe(steps=1))
    train_saes, little = cp.train_saes, {"features": 64, "steps": 40, "sampled_tokens": 0}
    monkeypatch.setattr(cp, "train_saes", lambda *given, **options: train_saes(*given, **options | little))
    return tmp_path


@pytest.fixture
def command(monkeypatch):
    """Runs `circuits ...` in this process, and gives its exit code."""

    def run(words):
        assert Path(words[0]).name == "circuits", f"Cannot run {words}. Add it to NOT_RUN."
        monkeypatch.setattr(sys, "argv", list(map(str, words)))
        with pytest.raises(SystemExit) as ended:
            main()
        return ended.value.code or 0

    return run


@pytest.mark.parametrize("page", [page for page in PAGES if any(steps(page))], ids=lambda page: page.name)
def test_the_code_of_a_page_runs(page, folder, command):
    names = {} if page.name in ("README.md", "walkthrough.md") else manual.names()
    if page.name == "walkthrough.md":  # It makes this folder itself.
        shutil.rmtree("tuned")
    for number, (language, text) in enumerate(steps(page)):
        if any(re.search(pattern, text) for pattern in NOT_RUN):
            continue
        if language == "sh":
            assert command(shlex.split(text, comments=True)) == 0, text
        elif language == "python":
            # nnsight reads a trace's source from its file.
            (script := folder / f"block_{number}.py").write_text(text)
            exec(compile(text, script, "exec"), names)
            manual.fill_in_reviews(folder)
        elif language == "toml":
            # A whole file starts with its name. Anything else is a part of an audit file.
            named = re.match(r"# (\S+\.toml)\n", text)
            path = folder / (named[1] if named else "part.toml")
            path.write_text(text if named else SMALLEST_AUDIT + text)
            if "checkpoints =" in path.read_text():
                cp.Audit.read(path)
        else:
            assert language == "csv", f"Cannot run a block in {language!r}."
            (folder / "shown.csv").write_text(text)
            as_table = {"template": "{country}:", "answer": "{capital}"} if text.startswith("country") else {}
            assert cp.load_task("shown.csv", **as_table).metric == "logit_diff"


def test_nothing_is_excepted_in_vain():
    texts = [text for page in PAGES for _, text in steps(page)]
    assert [pattern for pattern in NOT_RUN if not any(re.search(pattern, text) for text in texts)] == []


@pytest.mark.parametrize("script", sorted(ROOT.glob("examples/*.py")), ids=lambda script: script.stem)
def test_an_example_runs(script, folder, command, monkeypatch, capsys):
    arguments, expected = EXAMPLES[script.stem]
    if script.stem == "induction":  # Another process would spend its time on imports.
        pytest.importorskip("dagster")  # Its import runs programs.
        monkeypatch.setattr(subprocess, "run", lambda words, check: subprocess.CompletedProcess(words, command(words)))
    for _ in range(2 if script.stem == "shift" else 1):
        monkeypatch.setattr(sys, "argv", [str(script), *arguments])
        runpy.run_path(str(script), run_name="__main__")
        manual.fill_in_reviews(folder)
    assert expected in capsys.readouterr().out


def test_the_demo_is_read():
    assert list(cp.Audit.read(ROOT / "examples/demo.toml").tasks) == ["ioi"]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files_and_headings(page):
    for target, heading in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if heading:
            titles = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert heading in [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]
