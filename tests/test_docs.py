"""The manual's own files and links."""

import re
from pathlib import Path

import pytest

import circuit_plugin as cp

ROOT = Path(__file__).parents[1]


def block(page, language):
    return re.search(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)[1]


def test_the_template_example_generates_pairs(tmp_path):
    (tmp_path / "giving.toml").write_text(block("docs/tasks.md", "toml"))
    assert len(cp.load_task(tmp_path / "giving.toml")) == 512


def test_the_audit_examples_are_read(tmp_path):
    (tmp_path / "training/checkpoint-1").mkdir(parents=True)
    (tmp_path / "audits.toml").write_text(block("docs/audits.md", "toml"))
    assert list(cp.Audit.read(tmp_path / "audits.toml").methods) == ["learned", "acdc"]
    assert list(cp.Audit.read(ROOT / "examples/demo.toml").tasks) == ["ioi"]


@pytest.mark.parametrize("page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda page: page.name)
def test_links_lead_to_files(page):
    targets = re.findall(r"\]\((?!http)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
