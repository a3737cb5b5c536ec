"""Programs that integration tests start on loopback, and stop with all their children."""

import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

SERVERS = Path(__file__).parents[1] / ".ndif" / "bin"
"""`make test-integration` installs NDIF's server code and Redis here."""
CIRCUITS = Path(sys.executable).with_name("circuits")
ONLY_LOOPBACK = {"AWS_EC2_METADATA_DISABLED": "true", "NO_PROXY": "127.0.0.1,localhost", "OMP_NUM_THREADS": "1"}


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def wait_until(condition, explain=lambda: "", seconds=240):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, explain()
        time.sleep(0.2)
    return value


class Processes:
    """A context manager. Each program runs in `folder`, where its log is."""

    def __init__(self, folder, **environment):
        self.folder, self.environment, self.started = folder, {**os.environ, **ONLY_LOOPBACK, **environment}, []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self.started:
            self.kill(process)

    def start(self, *command, ready="", **environment):
        """Returns once the program has printed `ready`."""
        log = self.folder / f"process-{len(self.started)}.log"
        with log.open("w") as output:
            options = {"cwd": self.folder, "env": self.environment | environment, "stdout": output, "stderr": output}
            process = subprocess.Popen(list(map(str, command)), start_new_session=True, **options)
        process.log = log.read_text
        self.started.append(process)
        wait_until(lambda: ready in process.log() or process.poll() is not None, process.log)
        assert ready in process.log(), process.log()
        return process

    def run(self, *command):
        options = {"cwd": self.folder, "env": self.environment, "capture_output": True, "text": True, "timeout": 600}
        return subprocess.run(list(map(str, command)), **options)

    def kill(self, process):
        if process.returncode is None:
            os.killpg(process.pid, signal.SIGKILL)
            process.wait()

    def redis(self):
        port = free_port()
        self.start(
            SERVERS / "redis-server", "--bind", "127.0.0.1", "--port", port, "--save", "", ready="Ready to accept"
        )
        return f"redis://127.0.0.1:{port}"

    def s3(self):
        """A stand-in for S3. Programs that are started later use it."""
        port = free_port()
        self.start(sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", port, ready="Running on")
        url = f"http://127.0.0.1:{port}"
        self.environment |= {"AWS_ENDPOINT_URL": url, "AWS_ACCESS_KEY_ID": "test", "AWS_SECRET_ACCESS_KEY": "test"}
        return url


class Ndif:
    """NDIF's own API and model deployment for one model, without Ray."""

    def __init__(self, processes, model, dtype="float32"):
        self.processes, self.model, self.dtype = processes, str(model), dtype
        port = free_port()
        self.url = f"http://127.0.0.1:{port}"
        store = processes.s3()  # for results over 8 MB
        processes.environment |= {"NDIF_HOST": self.url, "NDIF_OBJECT_STORE_URL": store, "HF_HUB_OFFLINE": "1"}
        processes.environment["NDIF_REDIS_URL"] = processes.redis()
        api = ["-m", "uvicorn", "ndif.services.api.app:app", "--host", "127.0.0.1", "--port", port]
        api += ["--ws-ping-interval", 0.5]  # Deadlines have to hold although pings keep coming.
        self.api = processes.start(SERVERS / "python", *api, ready="Uvicorn running")
        self.start_worker()

    def start_worker(self):
        script = Path(__file__).parent / "integration" / "ndif_cpu_worker.py"
        self.worker = self.processes.start(SERVERS / "python", script, self.model, self.dtype, ready="READY")

    @contextmanager
    def sandboxed(self):
        (self.processes.folder / "sandbox").touch()
        try:
            yield
        finally:
            (self.processes.folder / "sandbox").unlink()
