"""The pages, in headless Chromium with no network."""

import csv
import json
from pathlib import Path

import pytest
from playwright.sync_api import expect

import circuit_plugin as cp
from circuit_plugin.evaluation.verdict import figure
from circuit_plugin.features.circuits.circuit import Card
from circuit_plugin.features.debiasing.review import read_review, write_review
from circuit_plugin.features.jobs import circuit_job
from circuit_plugin.report.pages import write_feature_report, write_review_page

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
    for typed in ("a9.h9", "9.9", "L9H9", "Movers"):
        page.locator("#search").fill(typed)
        assert page.locator('.node.found[data-name="a9.h9"]').count() == 1 and 0 < rows.count() < lines.count()
    with page.expect_download() as download:
        page.locator('[data-saves="edges"]').click()
    assert len(download.value.path().read_text().splitlines()) == 1 + rows.count()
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


def test_marks_outlast_a_reload_going_back_and_a_second_round(opened, tmp_path):
    review, names = tmp_path / "review.csv", ["m0.f1", "m0.f2", "m0.f3"]
    write_review(review, dict.fromkeys(names, 0.5), dict.fromkeys(names, Card()), {"m0": "abc"})
    page = opened(path := write_review_page(review))
    page.get_by_label("remove").nth(0).check()
    page.get_by_placeholder("Reason").nth(0).fill("gender")
    (tmp_path / "other.html").write_text("<p>Elsewhere")
    for leave in (page.reload, lambda: opened(tmp_path / "other.html").go_back()):
        leave()
        expect(page.locator("#count")).to_have_text("1 to remove, 0 to keep, 2 unmarked")
        expect(page.get_by_placeholder("Reason").nth(0)).to_have_value("gender")

    def download():
        with page.expect_download() as file:
            page.get_by_role("button").click()
        file.value.save_as(review)
        return read_review(review, {"m0": "abc"})

    download()
    opened(path).get_by_label("keep").nth(1).check()
    assert download() == {"m0.f1": "remove", "m0.f2": "keep"}
    review.write_text(review.read_text().replace('"remove"', '"keep"'))  # What is typed into the file wins.
    expect(opened(write_review_page(review)).locator("#count")).to_have_text("0 to remove, 2 to keep, 1 unmarked")


def test_passages_keep_their_brackets_bars_and_line_breaks(opened, tmp_path):
    parts = [
        {"before": "- see [[Paris]] | a\\", "token": "]]", "after": " x | y\nz"},
        {"before": "", "token": "[", "after": "|"},
    ]
    write_review(tmp_path / "review.csv", {"m0.f1": 0.5}, {"m0.f1": Card(None, [], parts)}, {"m0": "abc"})
    page = opened(write_review_page(tmp_path / "review.csv"))
    assert page.locator(".passage").all_text_contents() == ["- see [[Paris]] | a\\]] x | y⏎z", "[|"]
    assert page.locator("mark").all_text_contents() == ["]]", "["]


def test_other_scripts_emoji_and_line_breaks_are_shown_whole(opened, tmp_path):
    model, ending = planted.model(0), " 東京🙂\nso"
    rows = [vars(x) | {"clean": x.clean + ending, "corrupted": x.corrupted + ending} for x in planted.task(6, 0)]
    task = cp.load_task(
        [{name: row[name] for name in ("clean", "corrupted", "answer", "wrong_answer")} for row in rows]
    )
    page = opened(cp.study(model, task, cp.discover(model, task, "eap"), circuit=4).save(tmp_path))
    assert "東京🙂⏎so" in page.inner_text("#panel") and "🙂\nso" in page.locator("td.prompt").first.inner_text()
    page.locator('.node[data-name="a0.h1"]').click()
    assert {"東", "京", "🙂", "⏎"} <= set(page.locator("#panel .key").all_text_contents())
    shares = page.locator("#panel .pattern tr").nth(-2).locator("td").evaluate_all("x => x.map(y => parseInt(y.title))")
    assert sum(shares) == pytest.approx(100, abs=6) and "\ufffd" not in page.content()

    features = cp.attach_saes(model, saes.random_sae("m0", 80), task, check=False)
    circuit, evaluation = circuit_job(features, task, task, nodes=12, method="attribution", texts=["東京🙂"])
    write_feature_report(circuit, evaluation, tmp_path)
    page = opened(tmp_path / "report.html")
    marked = {passage["token"] for card in circuit.cards.values() for passage in card.passages}
    assert marked and marked <= set("東京🙂") and "\ufffd" not in page.content()
    shown = [row.split("\t")[:2] for row in page.locator("#nodes tr").all_inner_texts()[1:]]
    assert {name: float(x.replace("−", "-")) for name, x in shown} == pytest.approx(circuit.effects, rel=0.01)
    assert "As many MLP neurons" in page.inner_text("header")
    page.locator(".node.feature").first.click()
    expect(page.locator("#panel")).to_contain_text("Its effect on the metric is")


def test_a_graphs_groups_are_edited_kept_and_saved(opened, tmp_path):
    graph = cp.attribution_graph(planted.model(0), f" Mary {HOSTILE}"[:30], max_nodes=60).describe()
    first, second = graph.strongest(2)
    page = opened(path := cp.export(graph.with_groups({HOSTILE: [first]}), tmp_path / "graph.html"))
    page.locator("#size").fill("0")
    fewest = page.locator(".node:visible").count()
    page.locator("#size").press("End")
    assert page.locator(".node:visible").count() > fewest
    page.locator(f'.node[data-name="{second}"]').click()
    expect(page.locator("#panel")).to_contain_text(second)
    page.get_by_role("button", name=f"Add {second}").click()
    with opened(path).expect_download() as download:
        page.get_by_role("button", name="Save groups.json").click()
    assert graph.with_groups(download.value.path()).groups == {HOSTILE: [first, second]}
