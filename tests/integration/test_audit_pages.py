"""An audit's overview and reports, in headless Chromium."""

import csv
import shutil
from pathlib import Path

import pytest
from playwright.sync_api import expect

import planted
import saes
import tiny

pytestmark = pytest.mark.integration

AUDIT = 'checkpoints = ["training/step-*"]\ntasks = ["pairs.csv"]\nmethods = ["eap"]\nedges = 4\n'
GREEN, RED = "rgb(27, 127, 75)", "rgb(179, 38, 30)"


def open_overview(page):
    page.goto(Path("runs/index.html").resolve().as_uri())


def test_each_report_has_its_own_name_its_verdict_and_the_way_back(page, circuits, saved):
    shutil.copytree(saved / "moved", "training/step-10", dirs_exist_ok=True)
    shutil.copytree("training/step-2", "training/step-3")
    Path("audit.toml").write_text(AUDIT)
    assert circuits("audit audit.toml")[0] == 1
    open_overview(page)
    expect(page.locator("h1")).to_have_text("Checks fail on training_step-10")
    expect(page.get_by_role("row").nth(1)).to_contain_text("Not judged: behaviour, faithfulness, circuit")

    page.get_by_role("link", name="training_step-10").click()
    banner = page.locator("aside.audit")
    expect(banner).to_contain_text("training_step-10 failed its audit: different circuit")
    expect(banner).to_contain_text("The circuit of training_step-2 has faithfulness")
    expect(banner).to_have_css("background-color", RED)
    expect(page.locator("header")).not_to_have_css("border-left-color", GREEN)

    page.get_by_role("link", name="Overview of the audit").click()
    page.get_by_role("link", name="training_step-3").click()
    expect(page.locator("header .context")).to_contain_text("training/step-3")
    assert "step-2" not in page.inner_text("#methods") and str(Path.cwd()) not in page.content()

    shutil.rmtree("training/step-10")
    model = planted.model(0)
    model.module.lm_head.weight.data.fill_(float("nan"))
    planted.save(model, "training/step-3")
    assert circuits("audit audit.toml")[0] == 2
    page.reload()
    expect(banner).to_contain_text("training_step-3 is not audited")
    open_overview(page)
    expect(page.locator("h1")).to_have_text("Not audited: training_step-3")
    expect(page.locator("header")).to_contain_text("diverged")


def test_the_overview_leads_to_the_feature_circuit_and_the_review(page, circuits):
    saes.random_sae("m0", 80, size=8).save_model("saes")
    for name, words in {"train.csv": tiny.WORDS[:4], "test.csv": tiny.WORDS[4:8]}.items():
        with Path(name).open("w", newline="") as file:
            csv.writer(file).writerows(
                [["text", "label"], *([f" {x} {y}", x] for x in ("Mary", "John") for y in words)]
            )
    tables = '[saes]\nsource = "saes"\ncheck = false\n[feature_circuit]\nnodes = 4\nmethod = "attribution"\n'
    tables += '[shift]\ntrain = "train.csv"\ntest = "test.csv"'
    Path("audit.toml").write_text(AUDIT.replace("step-*", "step-2") + tables)
    code, _, err = circuits("audit audit.toml")
    assert code == 0, err
    open_overview(page)
    page.get_by_role("link", name="Feature circuit").click()
    expect(page.locator(".node.feature").first).to_be_visible()
    expect(page.locator("aside.audit")).to_contain_text("training_step-2 in its audit: baseline")
    page.get_by_role("link", name="Overview of the audit").click()
    page.get_by_role("link", name="Review of the probe").click()
    expect(page.get_by_label("remove").first).to_be_visible()
