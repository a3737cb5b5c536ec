import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from playwright.sync_api import sync_playwright

import planted
from processes import Processes, free_port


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


@pytest.fixture(scope="session")
def installed(tmp_path_factory):
    """A folder with the package from its wheel."""
    folder, pip = tmp_path_factory.mktemp("wheel"), [sys.executable, "-m", "pip", "--quiet"]
    subprocess.run([*pip, "wheel", "--no-deps", "--wheel-dir", folder, Path(__file__).parents[2]], check=True)
    subprocess.run(
        [*pip, "install", "--no-deps", "--target", folder / "site-packages", *folder.glob("*.whl")], check=True
    )
    return folder / "site-packages"
