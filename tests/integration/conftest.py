"""NDIF's own server code on loopback, without Ray. `make test-integration` installs it in .ndif."""

import os
import signal
import socket
import subprocess
import time
from pathlib import Path

import pytest

import tiny

SERVER = Path(__file__).parents[2] / ".ndif" / "bin"


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def wait_for(text, log, process):
    deadline = time.monotonic() + 180
    while text not in log.read_text():
        assert process.poll() is None and time.monotonic() < deadline, log.read_text()
        time.sleep(0.2)


@pytest.fixture(scope="module", params=["gpt2", "llama"])
def ndif(request, tmp_path_factory):
    """The URL of a server, and the folder of the tiny model that it hosts."""
    home = tmp_path_factory.mktemp("ndif")
    folder = home / "model"
    tiny.module(request.param).save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    api, redis = free_port(), free_port()
    url = f"http://127.0.0.1:{api}"
    environment = {
        **os.environ,
        "NDIF_HOST": url,
        "NDIF_REDIS_URL": f"redis://127.0.0.1:{redis}",
        "NDIF_OBJECT_STORE_URL": f"http://127.0.0.1:{free_port()}",
        "HF_HUB_OFFLINE": "1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "NO_PROXY": "127.0.0.1,localhost",
    }
    python, worker = SERVER / "python", Path(__file__).with_name("ndif_cpu_worker.py")
    commands = {
        "Ready to accept": [SERVER / "redis-server", "--bind", "127.0.0.1", "--port", redis, "--save", ""],
        "Uvicorn running": [python, "-m", "uvicorn", "ndif.services.api.app:app", "--host", "127.0.0.1", "--port", api],
        "READY": [python, worker, folder],
    }
    processes = []
    try:
        for ready, command in commands.items():
            log = home / f"{len(processes)}.log"
            with log.open("w") as output:
                options = {"cwd": home, "env": environment, "stdout": output, "stderr": output}
                processes.append(subprocess.Popen(list(map(str, command)), start_new_session=True, **options))
            wait_for(ready, log, processes[-1])
        yield url, str(folder)
    finally:
        for process in processes:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
