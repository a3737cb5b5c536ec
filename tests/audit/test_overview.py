"""The overview and the reports say what the audit found. tests/integration/test_audit_pages.py shows them a browser."""

from pathlib import Path

import numpy as np
import pyarrow.parquet as pq

import circuit_plugin as cp
from circuit_plugin.audit.overview import edge_heat
from circuit_plugin.audit.reports import write_overview


def test_the_heat_map_tells_apart_the_edges_of_learned(project):
    project.write(checkpoints=["training/step-2"], methods='[{name = "learned", effort = 0.05}]', edges=8)
    project.run()
    (image,) = edge_heat(cp.Audit.read("audit.toml").history().findings, signed=False).axes[0].images
    colours = image.to_rgba(image.get_array())[:, 0]
    assert len(np.unique(colours, axis=0)) == len(colours) >= 4 and np.ptp(colours, axis=0).max() > 0.7


def test_the_overview_is_green_only_when_every_checkpoint_has_a_verdict(project):
    def overview():
        return write_overview(cp.Audit.read("audit.toml")).read_text()

    assert "Not audited: training_step-2, training_step-10" in overview()
    project.run()
    assert "No check fails" in overview()
    project.put("lost", "step-10")
    assert "Not audited: training_step-10" in (page := overview()) and "badge good" not in page
    project.write(checkpoints=["training/step-2"])
    project.run()
    assert "No checkpoint has been checked" in overview()


def test_a_report_says_that_its_checkpoint_failed(project):
    project.put("moved", "step-10")
    project.write(reports=True)
    project.run(1)
    body = Path("runs/training_step-10/pairs/eap/report.html").read_text().partition("<body>")[2]
    assert "training_step-10 failed its audit: different circuit" in body and 'href="../../../index.html"' in body
    project.run(1)
    assert "0 of 2" in project.err


def test_an_audit_says_which_role_moved_to_which_head(project):
    project.put("seed-0", "step-2")
    project.put("moved", "step-10")
    project.put("noisy", "step-20")
    project.write(reports=True)
    found, moved = project.run(1), "role moved from a1.h2 to a1.h3."
    assert moved in " ".join(found["step-10"]["role_changes"]) and not found["step-20"]["role_changes"]
    for page in ("index.html", "training_step-10/pairs/eap/report.html"):
        assert moved in Path("runs", page).read_text()
    roles = pq.read_table("runs/history.parquet")["roles"].to_pylist(maps_as_pydicts="strict")
    assert [any("a1.h3" in nodes for nodes in each.values()) for each in roles] == [False, True, False]
