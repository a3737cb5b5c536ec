"""What an audit says of a checkpoint."""

import json
import shutil
from pathlib import Path

import pyarrow.parquet as pq
import pytest

import circuit_plugin as cp
from circuit_plugin.audit.sources.checkpoints import step_of

import planted
import servers
import tiny


def lineup(project, *kinds):
    shutil.rmtree("training")
    for step, kind in enumerate(kinds, 1):
        project.put(kind, f"step-{step}")


def history(*columns):
    return [tuple(row.values()) for row in pq.read_table("runs/history.parquet", columns=list(columns)).to_pylist()]


def test_noise_passes_and_a_lost_or_moved_behaviour_fails(project, circuits):
    lineup(project, "seed-0", "noisy", "lost", "moved")
    found = project.run(1)
    assert [(x["status"], x["failed"], x["warned"]) for x in found.values()] == [
        ("baseline", [], []),
        ("stable", [], []),
        ("behaviour lost", ["behaviour"], []),
        ("different circuit", ["faithfulness"], ["circuit"]),
    ]
    moved = found["step-4"]
    assert moved["behaviour"] == pytest.approx(1, abs=1e-4) and abs(moved["baseline_faithfulness"]) < 0.05
    assert (moved["overlap"], moved["resampled_overlap"]) == (2 / 6, 1)
    code, out, _ = circuits("audit audit.toml")
    assert code == 1 and "FAILED training_step-3" in out and "2 checks failed" in out


def test_limits_come_from_the_file(project):
    lineup(project, "seed-0", "weak", "moved")
    assert project.statuses(1)["step-2"] == "behaviour lost"
    project.write("[checks]\nmin_behaviour = 0.1\nmax_faithfulness_loss = 2")
    assert list(project.statuses().values()) == ["baseline", "stable", "edges changed"]
    project.write("[checks]\nmin_behaviour = 0.1\nmax_faithfulness_loss = 2\nmax_change = 0.3")
    assert project.run(1)["step-3"]["failed"] == ["circuit"]


def test_the_baseline_follows_a_behaviour_as_it_forms(project):
    lineup(project, "lost", "weak", "seed-0", "noisy")
    found = project.run()
    assert [x["status"] for x in found.values()] == ["not learned yet", "baseline", "new baseline", "stable"]
    assert found["step-1"]["faithfulness"] is None and found["step-4"]["baseline"] == "training_step-3"
    assert "NaN" not in Path("runs/training_step-1/pairs/eap/drift.json").read_text()


def test_a_named_baseline_judges_all_but_earlier_steps_of_its_own_series(project):
    lineup(project, "lost", "weak", "seed-0")
    project.put("lost", "ablated")
    project.write('[checks]\nbaseline = "step-3"', checkpoints=["training/*"])
    assert list(project.statuses(1).values()) == ["not learned yet", "before baseline", "baseline", "behaviour lost"]


def test_a_deleted_or_overwritten_baseline_still_counts(project):
    shutil.rmtree("training")
    project.write(checkpoints=["training/latest"])
    project.put("seed-0", "latest")
    assert project.statuses() == {"latest": "baseline"}
    project.put("moved", "latest")
    assert project.statuses(1) == {"latest": "different circuit"}
    assert history("state", "status") == [("gone", "baseline"), ("current", "different circuit")]
    project.put("seed-0", "latest")
    assert project.statuses() == {"latest": "baseline"} and not project.counts


@pytest.mark.parametrize(
    "change",
    [
        {"edges": 5},
        {"methods": ["eap-ig"]},
        {"checkpoints": ["./training/latest/"]},
        {"more": '[checks]\nbaseline = "latest"'},
    ],
)
def test_a_loss_still_shows_after_the_audit_file_changes_until_the_baseline_is_forgotten(project, circuits, change):
    project.write(checkpoints=["training/latest"])
    project.put("seed-0", "latest")
    project.run()
    project.put("lost", "latest")
    project.write(**{"checkpoints": ["training/latest"]} | change)
    assert project.statuses(1) == {"latest": "behaviour lost"}
    assert "Forgot 1 finding." in circuits("forget audit.toml")[1]
    assert project.statuses() == {"latest": "not learned yet"}


def test_a_roll_back_is_judged_against_what_came_between(project):
    project.write(checkpoints=["training/latest"])
    for kind, code, status in [("weak", 0, "baseline"), ("seed-0", 0, "new baseline"), ("weak", 1, "behaviour lost")]:
        project.put(kind, "latest")
        assert project.statuses(code) == {"latest": status}


def test_latest_comes_after_the_steps_and_a_copy_does_not_replace_a_deleted_baseline(project):
    lineup(project, "seed-0", "lost")
    project.put("seed-0", "best")
    project.write(checkpoints=["training/*"])
    assert project.statuses(1) == {"step-1": "baseline", "step-2": "behaviour lost", "best": "stable"}
    shutil.rmtree("training/step-1")
    assert project.statuses(1) == {"step-2": "behaviour lost", "best": "stable"}


def test_a_larger_gap_with_a_worse_metric_is_no_new_baseline(project):
    lineup(project, "seed-0")
    model = planted.model(0)
    model.module.lm_head.weight.data *= 1.5
    model.module.lm_head.weight.data[5, 64:] = 5 * model.module.transformer.wpe.weight.data[0, 64:].sign()
    planted.save(model, "training/step-2")
    project.write(tasks='[{source = "pairs.csv", metric = "log_prob"}]')
    before, after = project.run(1).values()
    assert after["gap"] > 1.25 * before["gap"] and after["status"] == "behaviour lost"


def test_an_alert_waits_for_earlier_checkpoints_and_one_that_diverged_is_told_of(project):
    lineup(project, "seed-0", "moved", "moved")
    model, calls = planted.model(0), []
    model.module.lm_head.weight.data.fill_(float("nan"))
    planted.save(model, "training/step-4")
    with servers.serving(lambda _, body: (calls.append(json.loads(body)), (200, b"", {}))[1]) as url:
        project.write(f'[checks]\nwebhook = "{url}"')
        audit = cp.Audit.read("audit.toml")
        for step in (1, 3):
            (finding,) = audit.partition(f"training_step-{step}", "pairs").drift()
        assert finding.failed and not calls
        project.run(2)
    assert [(x["checkpoint"][-1], x["status"]) for x in calls] == [("2", "different circuit"), ("4", "not audited")]
    assert "diverged" in calls[1]["text"]


def test_a_late_checkpoint_updates_its_neighbours(project):
    lineup(project, "seed-0", "noisy", "moved")
    Path("training/step-1").rename("first")
    Path("training/step-2").rename("second")
    assert project.statuses() == {"step-3": "baseline"}
    Path("first").rename("training/step-1")
    assert project.statuses(1) == {"step-1": "baseline", "step-3": "different circuit"}
    project.put("moved", "step-2")
    project.run(1)
    assert history("step", "previous_overlap") == [(1, None), (2, 2 / 6), (3, 1)]


def test_false_labels_are_flagged_and_the_rest_is_finished(project):
    shutil.rmtree("training")
    model = planted.model(0)
    planted.save(model, "training/step-1", max_shard_size="200KB")
    shutil.copytree("training/step-1", "training/step-3")
    shutil.copytree("training/step-1", "training/step-2", ignore=shutil.ignore_patterns("model*"))
    model.module.transformer.h[1].mlp.c_fc.weight.data *= 1.01
    planted.save(model, "training/step-4", max_shard_size="200KB")
    found = project.run(2)
    assert [failure["checkpoint"] for failure in project.failures] == ["training_step-2"]
    assert "has no weights" in project.failures[0]["reason"] and "Traceback" not in project.err
    assert "the same weights as training_step-1" in found["step-3"]["notes"]["distinct_weights"]
    assert "a shard of its weights in common" in found["step-4"]["notes"]["distinct_weights"]
    assert [x["warned"] for x in found.values()] == [[], ["distinct_weights"], ["distinct_weights"]]


@pytest.mark.parametrize("checks", ["", '[checks]\nbaseline = "training/step-2"'])
def test_a_broken_or_missing_checkpoint_fails_alone_unless_it_is_the_named_baseline(project, circuits, checks):
    Path("training/step-2/model.safetensors").write_bytes(b"half")
    project.write(checks, checkpoints=["training/step-*", "training/final"])
    assert project.statuses(2) == ({} if checks else {"step-10": "baseline"})
    code, out, _ = circuits("audit audit.toml")
    assert code == 2 and "NOT AUDITED training_step-2" in out and "No checkpoint folder matches 'training/final'" in out


def test_another_architecture_or_tokenizer_is_not_compared(project):
    planted.save(cp.load(tiny.module("gpt2", n_layer=3), tokenizer=tiny.tokenizer()), "training/step-11")
    project.put("seed-0", "step-12")
    tiny.tokenizer("pieces").save_pretrained("training/step-12")
    assert list(project.run(2)) == ["step-2", "step-10"]
    assert ["architecture" in x["reason"] for x in project.failures] == [True, False]
    assert "another tokenizer" in project.failures[1]["reason"]


def test_no_code_or_pickle_of_a_checkpoint_is_run(project):
    folder = Path("training/step-10")
    config = json.loads((folder / "config.json").read_text())
    classes = dict.fromkeys(("AutoConfig", "AutoModelForCausalLM", "AutoTokenizer"), "custom.Thing")
    (folder / "config.json").write_text(json.dumps(config | {"model_type": "custom", "auto_map": classes}))
    (folder / "custom.py").write_text("open('ran', 'w')")
    shutil.copytree("training/step-2", "training/step-11", ignore=shutil.ignore_patterns("*.safetensors"))
    Path("training/step-11/pytorch_model.bin").write_bytes(b"cbuiltins\nopen\n(Vran\nVw\ntR.")
    assert list(project.run(2)) == ["step-2"] and len(project.failures) == 2 and not Path("ran").exists()


def test_a_failed_check_calls_the_webhook_until_it_is_taken_and_then_no_more(project, monkeypatch, caplog):
    project.put("lost", "step-11")
    replies, calls = [500, 200], []

    def receive(path, body):
        calls.append((path, json.loads(body)))
        return replies.pop(0), b"", {}

    with servers.serving(receive) as url:
        monkeypatch.setenv("HOOK", f"{url}/s3cret")
        project.write('[checks]\nwebhook = "$HOOK"')
        for _ in range(3):
            project.run(1)
    assert [path for path, _ in calls] == ["/s3cret"] * 2 and "HTTP 500" in caplog.text
    assert "training_step-11, pairs, eap: behaviour lost" in calls[1][1]["text"]
    stored = b"".join(path.read_bytes() for path in Path("runs").rglob("*") if path.is_file())
    assert b"s3cret" not in stored and "s3cret" not in caplog.text


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"edgse": 6}, "Did you mean 'edges'"),
        ({"edges": "many"}, "`edges`"),
        ({"more": "[checks]\nmin_behavior = 0.5"}, "Did you mean 'min_behaviour'"),
        ({"more": "[checks]\nmin_behaviour = 70"}, "`checks.min_behaviour`"),
        ({"more": "[checks]\nseed = 1"}, "Move it above"),
        ({"more": '[checks]\nbaseline = "training/step-3"'}, "Did you mean 'training/step-2'"),
        ({"more": '[checks]\nwebhook = "$NOT_SET"'}, "NOT_SET, which is not set"),
        ({"more": "edges ="}, "as TOML"),
        ({"checkpoints": ["training/stop-*"]}, "No checkpoint folder matches"),
        ({"methods": '[{name = "eap-ig", stpes = 5}]'}, "Did you mean 'steps'"),
        ({"methods": '[{name = "eap", unrelated = ["ioi"]}]'}, "Unknown option of eap 'unrelated'"),
        ({"tasks": ["pears.csv"]}, "no task file"),
        ({"schedule": "daily"}, "cron"),
        ({"schedule": "0 3 * * *", "timezone": "Mars"}, "timezone"),
        ({"output": "nosuch://runs"}, "nosuch://"),
    ],
)
def test_mistakes_in_an_audit_file_are_named_before_any_work(project, circuits, change, message):
    project.write(**change)
    code, _, err = circuits("audit audit.toml")
    assert code == 2 and message in err and not Path("runs").exists()


@pytest.mark.parametrize(
    ("label", "step"),
    [
        ("gpt2-step-100", 100),
        ("org/m@step1000-tokens4B", 1000),
        ("run7/0042", 42),
        ("org/pythia-70m", None),
        ("gpt2", None),
    ],
)
def test_a_checkpoints_step(label, step):
    assert step_of(label) == step


def test_spacing_keeps_the_first_step_of_each_doubling(project):
    for step in (0, 1, 3, 4, 7, 8, 16, 31, 32):
        Path(f"training/step-{step}").mkdir()
    project.write(spacing=2)
    steps = [name.rpartition("-")[2] for name in cp.Audit.read("audit.toml").checkpoints]
    assert steps == ["0", "1", "2", "4", "8", "16", "32"]
