"""An audit that fails never turns green until the user accepts a new baseline."""

import json
import shutil
from pathlib import Path

import pytest

import circuit_plugin as cp
from circuit_plugin.versions import VERSIONS

NAMED = '[checks]\nbaseline = "training/step-2"'


def drop_a_row(_):
    header, _, *rows = Path("pairs.csv").read_text().splitlines(keepends=True)
    Path("pairs.csv").write_text("".join([header, *rows]))
    return {}


def rename_the_task(_):
    Path("pairs.csv").rename("renamed.csv")
    return {"tasks": ["renamed.csv"]}


def rename_and_edit_the_task(project):
    return drop_a_row(project) | rename_the_task(project)


def rename_the_run(_):
    Path("training").rename("archive")
    return {"checkpoints": ["archive/step-*"]}


def change_the_seed(_):
    return {"seed": 1}


def change_the_metric(_):
    return {"tasks": '[{source = "pairs.csv", metric = "prob_diff"}]'}


def fail_then_delete_the_baseline(project, kind="moved", **keys):
    project.put(kind, "step-10")
    project.write(**keys)
    assert project.run(1)["step-10"]["failed"]
    shutil.rmtree("training/step-2")


def assert_not_audited(project):
    assert not project.run(2) and "The baseline, training_step-2, can no longer be" in project.failures[0]["reason"]


@pytest.mark.parametrize("change", [drop_a_row, rename_and_edit_the_task, change_the_seed, change_the_metric])
def test_a_baseline_that_cannot_be_measured_stops_the_audit_until_it_is_forgotten(project, circuits, change):
    fail_then_delete_the_baseline(project)
    project.write(**change(project))
    assert_not_audited(project)
    code, out, _ = circuits("audit audit.toml")
    assert code == 2 and "NOT AUDITED training_step-10" in out and "No check failed" not in out
    circuits("forget audit.toml")
    assert project.statuses() == {"step-10": "baseline"}
    circuits("forget audit.toml --undo")
    assert_not_audited(project)


@pytest.mark.parametrize("change", [rename_the_task, rename_the_run])
def test_a_new_name_for_the_same_test_keeps_its_baseline(project, change):
    fail_then_delete_the_baseline(project)
    project.write(**change(project))
    for _ in range(2):
        assert list(project.statuses(1).values()) == ["different circuit"]


def test_an_edited_chat_template_is_another_test(project):
    def use_template(text):
        for folder in Path("training").iterdir():
            (folder / "chat_template.jinja").write_text(text + "{% for m in messages %}{{ m.content }}{% endfor %} to")

    project.put("moved", "step-10")
    use_template("")
    project.write(tasks='[{source = "pairs.csv", chat = true}]')
    assert project.statuses(1)["step-10"] == "different circuit"
    shutil.rmtree("training/step-2")
    use_template("When")
    assert_not_audited(project)


def test_a_named_baseline_that_is_gone_is_never_passed_over(project, circuits):
    fail_then_delete_the_baseline(project, more=NAMED)
    assert project.statuses(1) == {"step-10": "different circuit"}
    shutil.copy("pairs.csv", "added.csv")
    project.write(NAMED, tasks=["pairs.csv", "added.csv"])
    project.run(2)
    assert [x["task"] for x in project.failures] == ["added"] and "cannot be measured" in project.failures[0]["reason"]
    project.write(NAMED, **drop_a_row(project))
    assert_not_audited(project)
    assert circuits("forget audit.toml")[0] == 0
    code, _, err = circuits("audit audit.toml")
    assert code == 2 and "Unknown baseline 'training/step-2'" in err
    project.write('[checks]\nbaseline = "step-10"')
    assert project.statuses() == {"step-10": "baseline"}


def test_a_named_folder_that_was_overwritten_does_not_become_its_own_baseline(project):
    project.write(NAMED)
    project.run()
    project.put("moved", "step-2")
    drop_a_row(project)
    assert_not_audited(project)


def test_a_new_meaning_of_the_ablation_ends_a_gone_baseline_and_other_new_versions_do_not(project, monkeypatch):
    fail_then_delete_the_baseline(project)
    for step in ("ranking", "evaluation", "mean ablation"):
        monkeypatch.setitem(VERSIONS, step, VERSIONS[step] + 1)
    assert project.statuses(1) == {"step-10": "different circuit"}
    monkeypatch.setitem(VERSIONS, "corrupted ablation", VERSIONS["corrupted ablation"] + 1)
    assert_not_audited(project)


def test_a_limit_on_the_circuit_is_not_dropped_when_circuits_cannot_be_compared(project):
    limits = "[checks]\nmax_faithfulness_loss = 2\nmax_change = 0.3"
    fail_then_delete_the_baseline(project, more=limits)
    project.write(limits, edges=5)
    assert_not_audited(project)


def test_a_damaged_finding_on_a_gone_baseline_is_not_passed_over(project, circuits):
    fail_then_delete_the_baseline(project)
    for path in Path("runs/_store/findings").iterdir():
        if json.loads(path.read_bytes())["status"] == "baseline":
            path.write_bytes(b"{")
    assert not project.run(2) and "training_step-2, is damaged" in project.failures[0]["reason"]
    assert "damaged" in circuits("forget audit.toml")[1]
    assert project.statuses() == {"step-10": "baseline"}


def test_only_the_baseline_itself_has_to_be_measurable(project):
    """Neither one that it had replaced, nor a later checkpoint that is gone."""
    for kind, name in [("weak", "step-1"), ("noisy", "step-3"), ("moved", "step-10")]:
        project.put(kind, name)
    assert list(project.statuses(1).values()) == ["baseline", "new baseline", "stable", "different circuit"]
    for name in ("step-1", "step-3"):
        shutil.rmtree(f"training/{name}")
    for _ in range(2):
        drop_a_row(project)
        assert project.statuses(1) == {"step-2": "baseline", "step-10": "different circuit"}


def test_a_run_that_comes_before_its_baselines_audits_that_first(project):
    project.put("moved", "step-10")
    project.run(1)
    drop_a_row(project)
    (finding,) = cp.Audit.read("audit.toml").partition("training_step-10", "pairs").drift()
    assert (finding.status, finding.baseline) == ("different circuit", "training_step-2")
