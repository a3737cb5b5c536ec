"""An audit equals the script, and redoes only what a change reaches."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import circuit_plugin as cp
from circuit_plugin.engine.record import Recording
from circuit_plugin.versions import VERSIONS

import planted
import tiny

ONE = ["training/step-2"]
COLD = {"Recording activations": 2, "Attributing": 1, "Evaluating": 1}


def script(method, step, **task_options):
    model = cp.load(f"training/step-{step}")
    train, test = cp.load_task("pairs.csv", **task_options).split()
    return cp.evaluate(model, test, cp.discover(model, train, method).top(6))


@pytest.mark.parametrize("activations", [True, False])
def test_results_equal_the_script(project, activations):
    project.write(methods='["eap", {name = "eap-ig", steps = 5}]', edges=6, activations=activations)
    project.run()
    expected = [script(method, step) for step in (2, 10) for method in ("eap", "eap-ig")]
    assert [result["checkpoint"] for result in project.results] == ["training_step-2"] * 2 + ["training_step-10"] * 2
    for key in ("metric", "kl", "faithfulness"):
        assert [x[key] for x in project.results] == pytest.approx([getattr(x, key) for x in expected], abs=1e-4)
    assert cp.Circuit.load("runs/training_step-10/pairs/eap-ig/circuit.json") == expected[-1].circuit
    assert Path("runs/_store/activations").exists() == activations


def test_an_audit_of_a_table_with_unequal_pairs_equals_the_script(project):
    entries = [" ".join([name, *tiny.WORDS[: number % 3]]) for number, name in enumerate(tiny.NAMES)]
    Path("facts.csv").write_text("who,answer\n" + "\n".join(f"{x},{x.split()[0]}" for x in entries))
    project.write(checkpoints=ONE, tasks='[{source = "facts.csv", template = "so {who} met"}]', edges=6)
    model, (train, test) = cp.load(ONE[0]), cp.load_task("facts.csv", template="so {who} met").split()
    expected = cp.evaluate(model, test, cp.discover(model, train, "eap").top(6))
    found = project.run()["step-2"]
    assert expected.unequal_pairs and (found["metric"], found["kl"]) == pytest.approx(
        (expected.metric, expected.kl), abs=1e-4
    )


@pytest.mark.parametrize("ablation", ["corrupted", "mean"])
def test_discovery_and_evaluation_read_the_cache_instead_of_running_the_prompts(project, monkeypatch, ablation):
    expected = script("eap", 2, ablation=ablation)
    project.write(checkpoints=ONE, tasks=f'[{{source = "pairs.csv", ablation = "{ablation}"}}]', edges=6)
    record = Recording.record

    def only_for_attribution(walk, embedded=None):
        assert walk.prefixes is not None and embedded is not None  # It still runs the clean prompts.
        return record(walk, embedded)

    monkeypatch.setattr("circuit_plugin.runner.worker.record", None)
    monkeypatch.setattr("circuit_plugin.runner.means.sum_by_position", None)
    monkeypatch.setattr(
        "circuit_plugin.engine.attribute.Recording", type("Only", (Recording,), {"record": only_for_attribution})
    )
    assert project.run()["step-2"]["metric"] == pytest.approx(expected.metric, abs=1e-4)


def test_learned_masks_equal_the_scripts_exactly_and_need_no_training_cache(project):
    project.write(checkpoints=ONE, methods='[{name = "learned", effort = 0.2}]', edges=6)
    project.run()
    train, _ = cp.load_task("pairs.csv").split()
    expected = cp.discover(cp.load("training/step-2"), train, edges=6, effort=0.2)
    assert dict(cp.Ranking.load("runs/training_step-2/pairs/learned/ranking.parquet")) == dict(expected)
    assert len(list(Path("runs/_store/activations").iterdir())) == 1


def test_a_second_audit_loads_no_model_and_does_not_import_torch(project):
    first = project.run()
    assert project.counts["loads"] == 2
    assert project.run() == first and not project.counts and "0 of 2" in project.err
    program = "import sys, pipelines.cli\ntry: pipelines.cli.main()\nfinally: print('torch' in sys.modules)"
    again = subprocess.run([sys.executable, "-c", program, "audit", "audit.toml"], capture_output=True, text=True)
    assert again.returncode == 0 and again.stdout.endswith("False\n")


@pytest.mark.parametrize(
    ("change", "work"),
    [
        ({"edges": 8}, {"Evaluating": 1}),
        ({"methods": ["eap", "eap-ig"]}, {"Attributing": 1, "Evaluating": 1}),
        ({"methods": '[{name = "eap", batch_size = 3}]'}, {}),
        ({"methods": '[{name = "eap", granularity = "head"}]'}, {"Attributing": 1, "Evaluating": 1}),
        ({"tasks": '[{source = "pairs.csv", metric = "prob_diff"}]'}, {"Attributing": 1, "Evaluating": 1}),
        ({"tasks": ["pairs.csv", "other.csv"]}, COLD),
        ({"seed": 1}, COLD),
        ({"dtype": "bfloat16"}, COLD),
        ({"more": "[checks]\nmin_behaviour = 0.5"}, {}),
        # The new checkpoint is also measured with the baseline's circuit.
        ({"checkpoints": [*ONE, "training/step-10"]}, COLD | {"Evaluating": 2}),
    ],
)
def test_a_change_redoes_only_what_depends_on_it(project, change, work):
    planted.write_pairs(Path("other.csv"), seed=1)
    project.write(checkpoints=ONE)
    project.run()
    assert project.work == COLD
    project.write(**{"checkpoints": ONE} | change)
    project.run()
    assert project.work == work and bool(project.counts["forward passes"]) == bool(work)


@pytest.mark.parametrize(
    ("step", "work"),
    [
        ("ranking", {"Attributing": 1, "Evaluating": 1}),
        ("mean ablation", {"Attributing": 1, "Evaluating": 1}),
        ("circuit", {"Evaluating": 1}),
        ("evaluation", {"Evaluating": 1}),
        ("drift", {}),
    ],
)
def test_a_new_version_of_a_step_redoes_it_and_those_after_it(project, monkeypatch, step, work):
    project.write(checkpoints=ONE)
    project.run()
    monkeypatch.setitem(VERSIONS, step, VERSIONS[step] + 1)
    project.run()
    assert project.work == work and "1 of 1" in project.err


def test_the_oldest_caches_give_way_to_the_limit_and_one_that_cannot_fit_is_not_made(project, circuits):
    each = json.loads(circuits("audit audit.toml --dry-run --json")[1])["cache_bytes"] / 2e9
    project.write(cache_gigabytes=1.5 * each)
    project.run()
    assert [x.cache("test").is_whole() for x in cp.Audit.read("audit.toml").partitions()] == [False, True]
    project.write(cache_gigabytes=0.9 * each, seed=1)
    project.run()
    assert "Recording activations" not in project.work


def test_edited_pairs_are_noticed_and_a_file_saved_another_way_is_not(project):
    project.write(checkpoints=ONE)
    project.run()
    text = Path("pairs.csv").read_text()
    Path("pairs.csv").write_text(text.replace(",", ";"), encoding="utf-8-sig")
    project.run()
    assert not project.counts
    planted.write_pairs(Path("pairs.csv"), seed=3)
    project.run()
    assert project.work == COLD


def test_a_changed_tokenizer_is_noticed(project):
    project.write(checkpoints=ONE)
    before = project.run()["step-2"]["provenance"]["model"]["tokenizer"]
    tokenizer = planted.model(0).tokenizer
    tokenizer.add_tokens(["<new>"])
    tokenizer.save_pretrained("training/step-2")
    assert project.run()["step-2"]["provenance"]["model"]["tokenizer"] != before
    assert project.work == {"Attributing": 1, "Evaluating": 2}  # Also with the circuit of its earlier self.


def test_renaming_reuses_and_overwriting_redoes_even_with_the_old_size_and_time(project):
    project.write(checkpoints=["training/*"])
    before = project.run()
    Path("training/step-10").rename("training/z-latest")
    assert project.run()["z-latest"]["kl"] == before["step-10"]["kl"] and not project.counts
    assert pq.read_table("runs/history.parquet")["state"].to_pylist() == ["current", "gone", "current"]

    weights = Path("training/z-latest/model.safetensors")
    stamp = weights.stat()
    weights.write_bytes((project.saved / "lost/model.safetensors").read_bytes())
    os.utime(weights, ns=(stamp.st_atime_ns, stamp.st_mtime_ns))
    assert project.statuses(1)["z-latest"] == "behaviour lost" and project.counts["loads"] == 1


def test_weights_that_change_during_a_step_give_no_result(project, monkeypatch):
    project.write(checkpoints=ONE)
    chosen = cp.Ranking.chosen

    def overwrite(ranking, edges):
        Path("training/step-2/model.safetensors").write_bytes(b"A copy has just begun.")
        return chosen(ranking, edges)

    monkeypatch.setattr(cp.Ranking, "chosen", overwrite)
    assert not project.run(2) and "changed while" in project.failures[0]["reason"]
    assert not list(Path("runs/_store").glob("evaluation/*"))


def truncate(path):
    path.write_bytes(path.read_bytes()[:-100])


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 3] ^= 1
    path.write_bytes(content)


def rewrite_validly(path):
    table = pq.read_table(path)
    table = table.set_column(2, "a0", pa.array(table["a0"].to_pylist()[::-1], pa.large_binary()))
    pq.write_table(table, path, row_group_size=1, compression="none", use_dictionary=False, write_statistics=False)


@pytest.mark.parametrize("damage", [truncate, flip_a_bit, rewrite_validly, Path.unlink])
def test_a_damaged_cache_is_rebuilt_and_never_used(project, damage):
    project.write(checkpoints=ONE)
    project.run()
    shards = {path: path.read_bytes() for path in Path("runs/_store/activations").rglob("*.parquet")}
    for path in shards:
        damage(path)
    project.write(checkpoints=ONE, methods=["eap-ig"], edges=6)
    assert project.run()["step-2"]["metric"] == pytest.approx(script("eap-ig", 2).metric, abs=1e-4)
    assert {path: path.read_bytes() for path in shards} == shards


def test_any_damaged_file_is_made_again(project):
    expected = project.run()
    files = [path for path in Path("runs").rglob("*") if path.is_file() and path.stat().st_size]
    kinds = {
        (*path.parts[1:3], path.suffix, "_store" in path.parts or path.name): path
        for path in files
        if "contents" not in path.parts
    }
    assert len(kinds) > 12
    for path in kinds.values():
        truncate(path)
        found = project.run()
        for name in expected:
            assert found[name] | {"first_audited": 0} == expected[name] | {"first_audited": 0}, path
    assert pq.read_table("runs/history.parquet").num_rows == 2
    assert json.loads(Path("runs/training_step-2/pairs/eap/drift.json").read_text())["status"] == "baseline"


def test_prune_deletes_caches_alone_and_they_return_only_when_needed(project, circuits):
    code, out, err = circuits("audit audit.toml --dry-run --json")
    planned = json.loads(out)["cache_bytes"]
    assert code == 0 and "activations will take" in err and not project.counts
    expected = project.run()

    def files(kind):
        # Any command notes the digests of weights that have lain still for a while, under "contents".
        paths = [path for path in Path("runs").rglob("*.*") if "contents" not in path.parts]
        return {path: path.stat().st_size for path in paths if ("activations" in path.parts) == kind}

    results, written = files(False), sum(files(True).values())
    assert planned < written < 1.4 * planned
    assert circuits("prune audit.toml --dry-run")[1].startswith("Would free") and sum(files(True).values()) == written
    assert circuits("prune audit.toml --keep 1")[0] == 0
    audit = cp.Audit.read("audit.toml")
    assert [each.cache("test").is_whole() for each in audit.partitions()] == [False, True]
    assert circuits("prune audit.toml")[0] == 0 and not files(True) and files(False) == results
    assert project.run() == expected and not project.counts
    project.write(edges=5)
    project.run()
    assert project.work["Recording activations"] == 2  # The test pairs of each checkpoint.


def test_an_audit_needs_no_dagster_and_its_output_may_be_a_url(project, tmp_path):
    expected = project.run()
    project.write(output=f"memory://{tmp_path.name}/runs")
    audit = cp.Audit.read("audit.toml")
    findings = [finding for each in audit.partitions() for finding in each.drift()]
    assert [finding.kl for finding in findings] == [result["kl"] for result in expected.values()]
    assert audit.history().table()["status"].to_pylist() == ["baseline", "stable"]
    assert len(cp.Circuit.load(f"memory://{tmp_path.name}/runs/training_step-2/pairs/eap/circuit.json")) == 4
    assert len(audit.partitions()[0].cache("test").open()) > 12
