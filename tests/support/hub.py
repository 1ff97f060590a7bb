"""A Hugging Face hub on loopback, with branches that move and requests that can be refused."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

from tests.support.ports import free_port

_API = re.compile(r"/api/models/([^/]+/[^/]+)(?:/(revision|tree)/([^/]+))?")
_FILE = re.compile(r"/([^/]+/[^/]+)/(resolve)/([^/]+)/(.+)")


class MockHub(ThreadingHTTPServer):
    def __init__(self):
        # Tests still call its port after it has stopped, so no other server may get that.
        super().__init__(("127.0.0.1", free_port()), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.commits, self.branches = {}, {}
        self.requests = []  # Each is its method, its kind and its file or revision.
        self.busy_once = set()  # The methods and kinds that get one 429.

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()
        return self

    def __exit__(self, *_):
        self.stop()

    def stop(self):
        self.shutdown()
        self.server_close()

    def publish(self, folder, repo="org/name", branch="main"):
        """Returns the new commit."""
        paths = (path for path in folder.rglob("*") if path.is_file())
        commit = _digest(str(len(self.commits)).encode())
        self.commits[commit] = {p.relative_to(folder).as_posix(): p.read_bytes() for p in paths}
        self.branches.setdefault(repo, {})[branch] = commit
        return commit

    def asked(self, kind, method="GET"):
        return [what for *request, what in self.requests if request == [method, kind]]

    def answer(self, method, path):
        if not (match := _API.fullmatch(path) or _FILE.fullmatch(path)):
            return 404, {}, b""
        repo, kind, revision, name, *_ = (unquote(part or "") for part in (*match.groups(), ""))
        kind, revision = kind or "revision", revision or "main"
        self.requests.append((method, kind, name or revision))
        if (method, kind) in self.busy_once:
            self.busy_once.remove((method, kind))
            return 429, {}, b""
        if repo not in self.branches:
            return 404, {"X-Error-Code": "RepoNotFound"}, b""
        commit = self.branches[repo].get(revision, revision)
        if commit not in self.commits:
            return 404, {"X-Error-Code": "RevisionNotFound"}, b""
        files = self.commits[commit]
        if kind == "revision":
            return 200, {}, json.dumps({"id": repo, "sha": commit}).encode()
        if kind == "tree":
            tree = [
                {"type": "file", "path": name, "size": len(content), "oid": _digest(content)}
                for name, content in files.items()
            ]
            return 200, {}, json.dumps(tree).encode()
        if name not in files:
            return 404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit}, b""
        return 200, {"X-Repo-Commit": commit, "ETag": _digest(files[name])}, files[name]


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        status, headers, body = self.server.answer(self.command, urlsplit(self.path).path)
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


def _digest(content):
    return hashlib.sha1(content).hexdigest()
