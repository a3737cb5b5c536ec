"""The pages, in headless Chromium with no network."""

import csv
import json
from pathlib import Path

import pytest
from playwright.sync_api import expect

import circuit_plugin as cp
from circuit_plugin.features.circuit import Card
from circuit_plugin.features.jobs import circuit_job
from circuit_plugin.features.review import read_review, write_review
from circuit_plugin.report.pages import write_feature_report, write_review_page
from circuit_plugin.report.words import figure

import planted
import saes

pytestmark = pytest.mark.integration

HOSTILE = "</script><img src=x onerror=alert(1)>{{x}}=1+1"


@pytest.fixture
def opened(page):
    """Opens a file. The test fails if the page logs an error, opens a dialog or asks for anything."""
    faults = []
    page.on("console", lambda message: message.type == "error" and faults.append(message.text))
    for event in ("pageerror", "dialog"):
        page.on(event, faults.append)
    page.on(
        "request", lambda request: request.url.startswith(("file:", "data:", "blob:")) or faults.append(request.url)
    )
    yield lambda path: (page.goto(Path(path).resolve().as_uri()), page)[1]
    assert not faults


def test_the_slider_search_click_zoom_and_table_work_on_gpt2(opened, tmp_path):
    model, (train, test) = cp.load("openai-community/gpt2"), cp.load_task("ioi", size=32).split()
    found = cp.study(model, test, cp.discover(model, train, "eap-ig"), circuit=1000)
    page = opened(path := found.save(tmp_path))
    lines, rows, curve = page.locator("#drawing path"), page.locator("#edges tbody tr"), found.data["curve"]
    assert path.stat().st_size <= 6e6 and lines.count() == rows.count() == found.data["result"]["edges"]
    writers = page.locator("#panel table").first
    assert all(name in writers.inner_text() for name in ("a9.h9", "a9.h6", "a10.h0", "looks at"))

    page.locator("#size").fill("2")
    expect(page.locator("#measured")).to_contain_text(
        f"{curve[2]['edges']} edges: faithfulness {figure(curve[2]['faithfulness'])}"
    )
    assert lines.count() == curve[2]["edges"]
    page.locator("#search").fill("a9.h9")
    assert page.locator(".node.found").all_text_contents()[0].startswith("a9.h9") and 0 < rows.count() < 60
    page.locator("#search").fill("")
    page.locator('.node[data-name="a9.h9"]').click()
    expect(page.locator("#panel")).to_contain_text("Writes to")
    assert page.locator("#panel .pattern td").count() > 100 and all("a9.h9" in x for x in rows.all_inner_texts())
    page.get_by_role("button", name="Score").click()
    scores = [float(text.split("\t")[-1]) for text in rows.all_inner_texts()]
    assert scores == sorted(scores, reverse=True) and len(scores) > 3
    before = page.locator("#drawing").get_attribute("viewBox")
    page.get_by_label("Zoom in").click()
    assert page.locator("#drawing").get_attribute("viewBox") != before


def test_prompts_and_labels_stay_text(opened, tmp_path):
    model = planted.model(0)
    rows = [
        {
            "clean": f"{x.clean} {HOSTILE}",
            "corrupted": f"{x.corrupted} {HOSTILE}",
            "answer": x.answer,
            "wrong_answer": x.wrong_answer,
        }
        for x in planted.task(6, 0)
    ]
    task = cp.load_task(rows)
    page = opened(cp.study(model, task, cp.discover(model, task, "eap"), circuit=4).save(tmp_path))
    assert HOSTILE in page.inner_text("main") and page.locator("img").count() == 0

    features = cp.attach_saes(model, saes.random_sae("m0", 80), task, check=False)
    labels = {f"m0.f{index}": HOSTILE for index in range(32)}
    write_feature_report(
        *circuit_job(features, task, task, nodes=8, method="attribution", annotations=labels), tmp_path
    )
    page = opened(tmp_path / "report.html")
    page.locator(".node.feature").first.click()
    assert (
        HOSTILE in page.inner_text("#panel") and page.locator("#panel mark").count() and not page.locator("img").count()
    )
    assert "nodes alone" in page.inner_text("header")


def test_the_review_page_gives_back_a_file_with_the_decisions(opened, tmp_path):
    card = Card(HOSTILE, ['"a"'], [{"before": HOSTILE, "token": " she", "after": ', "x"'}])
    write_review(tmp_path / "review.csv", {"m0.f1": 0.5, "m0.f2": -0.2}, {"m0.f1": card, "m0.f2": card}, {"m0": "abc"})
    page = opened(write_review_page(tmp_path / "review.csv"))
    page.get_by_label("remove").nth(1).check()
    page.get_by_placeholder("Reason").nth(1).fill("=1+1")
    with page.expect_download() as download:
        page.get_by_role("button").click()
    download.value.save_as(tmp_path / "new.csv")
    assert read_review(tmp_path / "new.csv", {"m0": "abc"}) == {"m0.f2": "remove"}
    _, row = csv.DictReader((tmp_path / "new.csv").read_text(encoding="utf-8-sig").splitlines())
    assert (row["reason"], row["label"]) == ("'=1+1", HOSTILE)


def test_the_overview_leads_to_each_report(opened, circuits):
    keys = {"checkpoints": ["training/*"], "tasks": ["pairs.csv"], "methods": ["eap"], "edges": 4}
    Path("audit.toml").write_text("".join(f"{key} = {json.dumps(value)}\n" for key, value in keys.items()))
    assert circuits("audit audit.toml")[0] == 0
    page = opened("runs/index.html")
    page.get_by_role("link", name="training_step-10").click()
    expect(page.locator("h1")).to_contain_text("carry the behaviour")
