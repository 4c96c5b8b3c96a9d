"""A loopback server that answers the hub's listing and download routes, for the real huggingface_hub client."""

import contextlib
import hashlib
import http.server
import json
import re
import threading
import time
from collections import Counter

import pytest
from huggingface_hub import constants, file_download
from huggingface_hub.utils import _http

from maxqwen.storage.hub import ranges

ROUTE = re.compile(
    r"/api/(?:model|dataset)s/(?P<listed>[^/]+/[^/]+)/revision/(?P<at>[^/?]+).*"
    r"|/(?:datasets/)?(?P<repo>[^/]+/[^/]+)/resolve/(?P<commit>[^/]+)/(?P<file>[^?]+).*"
)


class Hub(http.server.ThreadingHTTPServer):
    request_queue_size = 256

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.commits = {}  # (repo, revision) -> (commit, files)
        self.requests = []
        self.downloads = []
        self.failure = None  # (status, error code) for every request
        self.gated = False
        self.ignores_ranges = False
        self.cuts_off = 0  # this many downloads stop halfway
        self.sent = Counter()  # bytes, by file
        self.signature = None  # If set, weights come from a store of another name, by an address that ends in it.
        self.counting = threading.Lock()
        self.tokens = set()  # (host name, Authorization header)

    @property
    def endpoint(self):
        return f"http://127.0.0.1:{self.server_port}"

    def publish(self, repo, files):
        commit = hashlib.sha1(repr(files).encode()).hexdigest()
        self.commits[repo, "main"] = commit, files
        self.commits[repo, commit] = commit, files
        return commit

    def go_down(self):
        self.shutdown()
        self.server_close()


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server
        route = ROUTE.fullmatch(self.path)
        hub.requests.append(self.path)
        hub.tokens.add((host := self.headers["Host"].partition(":")[0], self.headers["Authorization"]))
        if hub.failure or route is None:
            return self.refuse(*(hub.failure or (404, "")))
        repo = route["listed"] or route["repo"]
        revision = route["at"] or route["commit"]
        if (repo, revision) not in hub.commits:
            return self.refuse(*((404, "RevisionNotFound") if (repo, "main") in hub.commits else (401, "RepoNotFound")))
        commit, files = hub.commits[repo, revision]
        if route["listed"]:
            listing = {"id": repo, "sha": commit, "siblings": [{"rfilename": name} for name in files]}
            return self.reply(200, json.dumps(listing).encode(), {})
        if hub.gated:  # The hub lists a gated repository, and refuses its files.
            return self.refuse(403, "GatedRepo")
        if route["file"] not in files:
            return self.refuse(404, "EntryNotFound")
        content = files[route["file"]]
        headers = {"X-Repo-Commit": commit, "ETag": hashlib.sha1(content).hexdigest()}
        if host == "localhost" and not self.path.endswith(f"?{hub.signature}"):
            return self.refuse(403, "")
        if host != "localhost" and hub.signature and route["file"].endswith(".safetensors"):
            address = f"http://localhost:{hub.server_port}{self.path}?{hub.signature}"
            return self.reply(302, b"", headers | {"Location": address, "X-Linked-Size": len(content)})
        return self.send_file(route["file"], content, headers)

    do_HEAD = do_GET

    def send_file(self, name, content, headers):
        hub = self.server
        status = 200
        if (span := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers["Range"] or "")) and not hub.ignores_ranges:
            first = int(span[1])
            last = int(span[2] or len(content) - 1)
            headers["Content-Range"] = f"bytes {first}-{last}/{len(content)}"
            status = 206
            content = content[first : last + 1]
        sent = len(content)
        if self.command == "GET":
            with hub.counting:
                if hub.cuts_off:
                    hub.cuts_off = hub.cuts_off - 1
                    sent = sent // 2
                hub.downloads.append(name)
                hub.sent[name] += sent
        self.reply(status, content, headers, sent)

    def refuse(self, status, code):
        self.reply(status, b"", {"X-Error-Code": code})

    def reply(self, status, body, headers, sent=None):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            with contextlib.suppress(ConnectionError):
                self.wfile.write(body[:sent])

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def serving():
    server = Hub()
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    try:
        yield server
    finally:
        server.go_down()


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """The stand-in, with an empty cache, no token and an empty working directory."""
    with serving() as server:
        _point_client_at(server.endpoint, tmp_path, monkeypatch)
        yield server
    _http.close_session()


def _point_client_at(endpoint, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_ENDPOINT", endpoint)
    monkeypatch.setenv("NO_PROXY", "127.0.0.1,localhost")
    monkeypatch.setenv("no_proxy", "127.0.0.1,localhost")
    # The client reads its environment once, at import.
    for name, value in {
        "ENDPOINT": endpoint,
        "HUGGINGFACE_CO_URL_TEMPLATE": endpoint + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": str(tmp_path / "cache"),
        "HF_ASSETS_CACHE": str(tmp_path / "assets"),
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
    }.items():
        monkeypatch.setattr(constants, name, value)
    for module in (_http, file_download, ranges):  # The client waits between its retries.
        monkeypatch.setattr(module, "time", Impatient())
    (tmp_path / "cwd").mkdir()
    monkeypatch.chdir(tmp_path / "cwd")
    _http.close_session()


class Impatient:
    def __getattr__(self, name):
        return (lambda _: None) if name == "sleep" else getattr(time, name)
