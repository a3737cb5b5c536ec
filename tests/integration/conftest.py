import shutil
from pathlib import Path

import pytest
from playwright.sync_api import sync_playwright

import planted
import tiny
from processes import SERVERS, Processes, free_port


@pytest.fixture
def processes(tmp_path, saved):
    """In a folder with pairs.csv and the checkpoint training/step-1."""
    planted.write_pairs(tmp_path / "pairs.csv")
    shutil.copytree(saved / "seed-0", tmp_path / "training/step-1")
    with Processes(tmp_path, HF_HOME=str(tmp_path / "hub"), HF_ENDPOINT=f"http://127.0.0.1:{free_port()}") as started:
        yield started


@pytest.fixture
def page():
    """A page of headless Chromium that can reach only files and loopback."""
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    assert chromium, "Install Chromium, and put it on the PATH."
    with sync_playwright() as playwright:
        closed = ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", "--disable-quic", "--disable-gpu"]
        browser = playwright.chromium.launch(executable_path=chromium, args=closed)
        yield browser.new_page(viewport={"width": 1400, "height": 900})
        browser.close()


@pytest.fixture(scope="module", params=["gpt2", "llama"])
def ndif(request, tmp_path_factory):
    """The URL of NDIF's own server code, without Ray, and the folder of the tiny model that it hosts."""
    home = tmp_path_factory.mktemp("ndif")
    folder = home / "model"
    tiny.module(request.param).save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    port, python = free_port(), SERVERS / "python"
    url = f"http://127.0.0.1:{port}"
    with Processes(
        home, NDIF_HOST=url, HF_HUB_OFFLINE="1", NDIF_OBJECT_STORE_URL=f"http://127.0.0.1:{free_port()}"
    ) as on:
        on.environment["NDIF_REDIS_URL"] = on.redis()
        api = ["-m", "uvicorn", "ndif.services.api.app:app", "--host", "127.0.0.1", "--port", port]
        on.start(python, *api, ready="Uvicorn running")
        on.start(python, Path(__file__).with_name("ndif_cpu_worker.py"), folder, ready="READY")
        yield url, str(folder)
