"""The example notebook, in a real kernel, on a small model with GPT-2's graph."""

from pathlib import Path

import pytest

import tiny
from manual import GPT2


def test_the_notebook_runs_and_its_results_show_themselves(tmp_path):
    nbclient, nbformat = pytest.importorskip("nbclient"), pytest.importorskip("nbformat")
    tiny.module("gpt2", n_layer=12, n_head=12).save_pretrained(tmp_path / GPT2)
    tiny.tokenizer().save_pretrained(tmp_path / GPT2)
    notebook = nbformat.read(Path(__file__).parents[1] / "examples/explain.ipynb", 4)
    setting = "import circuit_plugin.progress, torch; circuit_plugin.progress.SECONDS_BETWEEN_UPDATES = 0"
    notebook.cells.insert(0, nbformat.v4.new_code_cell(f"{setting}; torch.set_num_threads(1)"))
    nbclient.NotebookClient(notebook, resources={"metadata": {"path": tmp_path}}).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    shown = [output.data for output in outputs if output.output_type == "execute_result"]
    assert ["text/html" in each for each in shown] == [True] * 4 + [False] + [True] * 4
    assert any(output.output_type == "display_data" for output in outputs)
    assert not [output.text for output in outputs if 'install "ipywidgets"' in output.get("text", "")]
