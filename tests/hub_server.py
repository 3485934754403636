"""A loopback server that answers as the Hugging Face hub does, with the real client pointed at it."""

import hashlib
import http.server
import json
import re
import threading
import types
import urllib.parse

import pytest
from huggingface_hub import constants, file_download

API = re.compile(r"/api/(?:models/)?(?P<repository>.+?)/(?P<what>revision|tree)/(?P<revision>.+)")
FILE = re.compile(r"/(?P<repository>.+?)/resolve/(?P<revision>\w+)/(?P<name>.+)")


class Hub:
    def __init__(self, monkeypatch):
        self._monkeypatch, self._commits, self._revisions = monkeypatch, {}, {}
        self.sent = []  # the names of the files that were downloaded
        self.cut = {}  # a file's name -> how many of its next downloads break off half-way
        self.gated = set()
        self.down = False

    def publish(self, repository, content, revision="main"):
        """`repository` is OWNER/NAME or datasets/OWNER/NAME, and `content` has each file's bytes."""
        commit = hashlib.sha1(repr(content).encode()).hexdigest()
        self._commits[commit] = dict(content)
        self._revisions.setdefault(repository, {}).update({revision: commit, commit: commit})

    def set_offline(self, offline):
        self._monkeypatch.setattr(constants, "HF_HUB_OFFLINE", offline)

    def answer(self, path):
        """The status, the headers, the body, and the name of the file if it is one."""
        asked = API.fullmatch(path) or FILE.fullmatch(path)
        if self.down or not asked:
            return 500, {}, b"", None
        if asked["repository"] not in self._revisions:
            return 401, {"X-Error-Code": "RepoNotFound"}, b"", None
        if not (commit := self._revisions[asked["repository"]].get(asked["revision"])):
            return 404, {"X-Error-Code": "RevisionNotFound"}, b"", None
        content, headers = self._commits[commit], {"X-Repo-Commit": commit}
        if asked.re is API:
            tree = [{"type": "file", "path": name, "size": len(x), "oid": ""} for name, x in content.items()]
            page = tree if asked["what"] == "tree" else {"id": asked["repository"], "sha": commit}
            return 200, headers, json.dumps(page).encode(), None
        if asked["repository"] in self.gated:
            return 401, {"X-Error-Code": "GatedRepo"}, b"", None
        if (body := content.get(asked["name"])) is None:
            return 404, headers | {"X-Error-Code": "EntryNotFound"}, b"", None
        return 200, headers | {"ETag": hashlib.sha1(body).hexdigest()}, body, asked["name"]


@pytest.fixture
def hub(tmp_path, monkeypatch):
    hub = Hub(monkeypatch)

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            status, headers, body, name = hub.answer(urllib.parse.unquote(self.path.partition("?")[0]))
            self.send_response(status)
            for header, value in (headers | {"Content-Length": str(len(body))}).items():
                self.send_header(header, value)
            self.end_headers()
            return body, name

        def do_GET(self):
            body, name = self.do_HEAD()
            hub.sent += [name] if name else []
            if hub.cut.get(name):
                hub.cut[name] -= 1
                body = body[: len(body) // 2]
            self.wfile.write(body)

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        address = f"http://127.0.0.1:{server.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, address)
        for name, value in {
            "ENDPOINT": address,
            "HUGGINGFACE_CO_URL_TEMPLATE": template,
            "HF_HUB_CACHE": str(tmp_path / "hub-cache"),
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
            "HF_HUB_OFFLINE": False,
        }.items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(file_download, "time", types.SimpleNamespace(sleep=lambda _: None))
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield hub
        server.shutdown()
