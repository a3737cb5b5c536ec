"""`circuits forget` and `prune --keep` take for gone only what is known to be."""

import errno
import os
import shutil
import sys
from pathlib import Path

import pytest

import circuit_plugin as cp


def findings():
    return {path.name: path.read_bytes() for path in Path("runs/_store/findings").iterdir()}


def caches():
    return set(Path("runs/_store/activations").rglob("*.parquet"))


def states():
    return [finding.state for finding in cp.Audit.read("audit.toml").history().findings]


def assert_nothing_is_dropped(circuits):
    before = findings(), caches()
    assert "Forgot 0 findings" in circuits("forget audit.toml")[1] and circuits("prune audit.toml --keep 2")[0] == 0
    assert (findings(), caches()) == before and all(before) and "gone" not in states()


def refuse_to_list(monkeypatch, folder):
    """As `chmod 0` does to all but root."""
    scandir = os.scandir

    def refusing(path="."):
        if not isinstance(path, int) and Path(path).absolute() == Path(folder).absolute():
            raise PermissionError(errno.EACCES, "Permission denied")
        return scandir(path)

    monkeypatch.setattr(os, "scandir", refusing)


def unmount(_):
    Path("training").rename("elsewhere")
    Path("training").mkdir()


def copy_back(_):
    shutil.copytree(Path("training").rename("elsewhere"), "training")


def link_to_an_absent_disk(_):
    shutil.rmtree("training/step-2")
    Path("training/step-2").symlink_to("../absent-disk/step-2")


MISHAPS = {
    "unmounted": unmount,
    "mount point removed": lambda _: Path("training").rename("elsewhere"),
    "chmod": lambda _: [path.chmod(0o400) for path in Path("training").glob("*/*")],
    "run unreadable": lambda patch: refuse_to_list(patch, "training"),
    "checkpoint unreadable": lambda patch: refuse_to_list(patch, "training/step-2"),
    "being copied over": lambda _: Path("training/step-2/model.safetensors").write_bytes(b"half"),
    "copied back": copy_back,
    "dangling link": link_to_an_absent_disk,
}


@pytest.mark.parametrize("mishap", MISHAPS)
def test_a_folder_that_cannot_be_seen_as_it_was_is_not_gone(project, circuits, monkeypatch, mishap):
    project.run()
    MISHAPS[mishap](monkeypatch)
    assert_nothing_is_dropped(circuits)


def test_a_checkpoint_that_spacing_passes_over_is_not_gone(project, circuits):
    project.run()
    project.write(spacing=100)
    assert_nothing_is_dropped(circuits)
    assert "Forgot 0 findings" in circuits("forget audit.toml --unknown")[1]
    assert project.statuses() == {"step-2": "baseline"}


def test_a_revision_is_gone_only_when_the_hub_says_so(project, circuits, hub):
    for step in (1, 2):
        hub.push(f"step{step}", project.saved / "seed-0")
    project.write(checkpoints=["team/model@step*"])
    project.run()
    for hub.refusal in (429, 503, 404):
        assert_nothing_is_dropped(circuits)
    hub.refusal = None
    del hub.branches["step1"]
    assert states() == ["gone", "current"] and "Forgot 1 finding." in circuits("forget audit.toml")[1]


def test_a_failure_on_a_disk_that_is_not_mounted_does_not_pass_in_silence(project, circuits):
    shutil.copytree(project.saved / "lost", "training_b/step-1")
    project.write(checkpoints=["training*/step-*"])
    project.run(1)
    shutil.rmtree("training_b/step-1")
    project.run(2)
    assert "training_b/step-1 cannot be reached" in project.failures[0]["reason"]
    assert "may still exist (--unknown forgets them too):\n  training_b_step-1" in circuits("forget audit.toml")[1]
    assert "Forgot 1 finding." in circuits("forget audit.toml --unknown")[1]
    assert len(project.run()) == 2


def test_forget_shows_what_it_will_drop_and_can_be_undone(project, circuits, monkeypatch):
    project.run()
    before = findings()
    shutil.rmtree("training/step-2")
    project.put("lost", "step-10")  # Only reading it shows that it was overwritten.
    listing = "To forget:\n  training_step-2, pairs, eap: baseline\n  training_step-10, pairs, eap: stable\n"
    assert circuits("forget audit.toml --dry-run")[1] == f"{listing}Would forget 2 findings.\n"
    with monkeypatch.context() as terminal:
        terminal.setattr(sys.stdin, "isatty", lambda: True)
        terminal.setattr("typer.confirm", lambda _: False)
        assert circuits("forget audit.toml")[1] == listing and findings() == before
    assert circuits("forget audit.toml")[1].startswith(f"{listing}Forgot 2 findings.") and not findings()
    assert "Brought back 2 findings" in circuits("forget audit.toml --undo")[1] and findings() == before
    assert project.statuses(1) == {"step-10": "behaviour lost"}
    code, _, err = circuits("forget audit.toml --undo")
    assert code == 2 and "nothing to undo" in err
