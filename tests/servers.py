"""Small servers on loopback: a stand-in for the Hugging Face hub, and a webhook's receiver."""

import hashlib
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit


@contextmanager
def serving(answer):
    """`answer(path, body)` gives a status, a body and headers. Yields the server's URL."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            status, content, headers = answer(unquote(urlsplit(self.path).path), body)
            self.send_response(status)
            for name, value in {"Content-Length": len(content), **headers}.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(b"" if self.command == "HEAD" else content)

        do_HEAD = do_POST = do_GET

        def log_message(self, *_):
            pass

    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    try:
        yield f"http://127.0.0.1:{server.server_port}"
    finally:
        server.shutdown()
        server.server_close()


class Hub:
    """One repository. Each of its `branches` is a folder of files."""

    def __init__(self):
        self.name, self.branches = "team/model", {}
        self.commits = {}
        self.requests = []
        self.refusal = None
        """A status to answer everything with."""
        self.held = None
        """An event to wait for before each answer."""

    def push(self, branch, folder):
        files = {x.relative_to(folder).as_posix(): x.read_bytes() for x in sorted(folder.rglob("*")) if x.is_file()}
        commit = hashlib.sha1(repr((branch, files)).encode()).hexdigest()
        self.branches[branch], self.commits[commit] = commit, files

    def __call__(self, path, _):
        def reply(value):
            return 200, json.dumps(value).encode(), {"Content-Type": "application/json"}

        self.requests.append(path)
        if self.held:
            self.held.wait(30)
        if self.refusal:
            return self.refusal, b"", {}
        if path == f"/api/models/{self.name}/refs":
            refs = [{"name": b, "ref": f"refs/heads/{b}", "targetCommit": c} for b, c in self.branches.items()]
            return reply({"branches": refs, "tags": [], "converts": []})
        if self.name not in path:
            return 404, b"", {"X-Error-Code": "RepoNotFound"}
        action, revision, name = [*path.partition(self.name)[2].split("/", 3)[1:], "", "", ""][:3]
        commit = self.branches.get(revision or "main", revision)
        if commit not in self.commits:
            return 404, b"", {"X-Error-Code": "RevisionNotFound"}
        files = self.commits[commit]
        blobs = {name: hashlib.sha1(content).hexdigest() for name, content in files.items()}
        if action in ("", "revision"):
            siblings = [{"rfilename": name, "blobId": blob} for name, blob in blobs.items()]
            return reply({"id": self.name, "sha": commit, "siblings": siblings})
        if action == "tree" and not name:
            return reply([{"type": "file", "path": n, "size": len(files[n]), "oid": blobs[n]} for n in files])
        if name not in files:
            return 404, b"", {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit}
        return 200, files[name], {"X-Repo-Commit": commit, "ETag": f'"{blobs[name]}"'}
