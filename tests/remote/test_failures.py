"""What a user is told when a server refuses or fails. The stand-in answers in NDIF 0.1.2's words."""

import json
import threading
import traceback
from pathlib import Path

import httpx
import pytest
from nnsight.schema.response import ResponseModel
from websockets.sync.server import serve

import circuit_plugin as cp
from circuit_plugin.runner.ndif import client

import servers
from processes import free_port

KEY = "my-s3cret-key"


@pytest.fixture
def answering(monkeypatch, saved):
    """Gives a function that has each request answered with an HTTP status and then these statuses."""
    script, posts, posted = {}, [], threading.Semaphore(0)

    def subscribe(connection):
        connection.send(json.dumps({"session_id": "1"}))
        posted.acquire(timeout=5)
        for status, text in script["statuses"]:
            connection.send(ResponseModel(id="1", status=status, description=text).model_dump_json())
        list(connection)

    def post(path, body):
        posts.append(path)
        posted.release()
        return script["code"], json.dumps({"id": "1", "status": "RECEIVED", "detail": script["detail"]}).encode(), {}

    with serve(subscribe, "127.0.0.1", 0) as sockets, servers.serving(post) as http:
        threading.Thread(target=sockets.serve_forever, daemon=True).start()
        host = f"http://127.0.0.1:{sockets.socket.getsockname()[1]}"
        # Two small servers stand in for the one that speaks both protocols.
        send = httpx.Client.post
        monkeypatch.setattr(httpx.Client, "post", lambda self, url, **more: send(self, url.replace(host, http), **more))
        monkeypatch.setattr(client, "FIRST_PAUSE", 0.001)
        monkeypatch.setenv("NDIF_HOST", host)
        monkeypatch.setenv("NDIF_API_KEY", KEY)

        def answer(code=200, detail="", statuses=()):
            script.update(code=code, detail=detail, statuses=statuses)
            return posts

        yield answer


@pytest.mark.parametrize(
    ("script", "message", "requests"),
    [
        ({"code": 403, "detail": "Invalid API key."}, "refused the API key. Set NDIF_API_KEY", 1),
        ({"code": 400, "detail": f"Invalid API key format: '{KEY}'."}, "refused the API key.*'<key>'", 1),
        ({"code": 400, "detail": "Client nnsight version is too old."}, "HTTP 400.*too old", 1),
        ({"code": 503, "detail": "Service temporarily unavailable"}, "temporarily unavailable.*2 more tries failed", 3),
        ({"statuses": [("ERROR", "Could not deploy this model. It is gated.")]}, "not deployed.*It is gated", 1),
        ({"statuses": [("ERROR", "Replica was evicted. Please try again later.")]}, "dropped a request", 3),
        ({"statuses": [("ERROR", "torch.OutOfMemoryError: CUDA out of memory.")]}, "ran out of memory", 1),
        ({"statuses": [("RUNNING", "")]}, "fell silent", 3),
        ({"statuses": [("QUEUED", "")]}, "fell silent", 3),
    ],
)
def test_each_failure_is_named_and_never_shows_the_key(answering, saved, caplog, script, message, requests):
    posts = answering(**script)
    with pytest.raises(cp.InputError, match=message) as raised:
        cp.load(saved / "seed-0", remote=cp.Server(seconds=0.05, silence=0.05, queue=0.2, retries=2))
    assert len(posts) == requests and raised.value.__context__ is None
    assert KEY not in "".join(traceback.format_exception(raised.value)) + caplog.text + repr(cp.Server(key=KEY))


def test_a_missing_key_and_a_server_that_is_down(answering, saved, monkeypatch):
    answering(401, "Missing or invalid API key.")
    monkeypatch.delenv("NDIF_API_KEY")
    monkeypatch.setattr("nnsight.CONFIG.API.APIKEY", None)
    with pytest.raises(cp.InputError, match="needs an API key"):
        cp.load(saved / "seed-0", remote=True)
    with pytest.raises(cp.InputError, match="cannot be reached.*Check NDIF_HOST"):
        cp.load(saved / "seed-0", remote=cp.Server(f"http://127.0.0.1:{free_port()}", retries=1))


def test_an_audit_that_is_refused_keeps_the_key_out_of_its_output_and_out_of_dagster(answering, circuits):
    dg = pytest.importorskip("dagster")
    from pipelines.definitions import audit_definitions

    answering(400, f"Invalid API key format: '{KEY}'.")
    Path("audit.toml").write_text('checkpoints = ["training/step-2"]\ntasks = ["pairs.csv"]\nremote = true')
    code, out, err = circuits("audit audit.toml")
    assert code == 2 and "refused the API key" in out and KEY not in out + err
    with dg.instance_for_test() as instance:
        instance.add_dynamic_partitions("checkpoints", ["training_step-2"])
        job = audit_definitions("audit.toml").resolve_job_def("audit")
        run = job.execute_in_process(instance=instance, partition_key="training_step-2|pairs", raise_on_error=False)
        logged = repr(instance.all_logs(run.run_id))
    assert "refused the API key" in logged and KEY not in logged


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"remote": "ndif.example"}, "http://"),
        ({"remote": 1}, "Give True"),
        ({"remote": True, "dtype": "float32"}, "Leave out"),
    ],
)
def test_bad_options_are_refused_before_any_request(saved, options, message):
    with pytest.raises(cp.InputError, match=message):
        cp.load(saved / "seed-0", **options)


def test_remote_checkpoints_with_one_config_are_not_taken_for_each_other(circuits):
    for path in Path("training").rglob("*.safetensors"):
        path.unlink()
    Path("audit.toml").write_text('checkpoints = ["training/*"]\ntasks = ["pairs.csv"]\nremote = true')
    assert (
        len({partition.entry("ranking", "learned").key for partition in cp.Audit.read("audit.toml").partitions()}) == 2
    )
