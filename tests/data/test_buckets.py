"""gs:// sources, through the real gcsfs and a loopback server that lists objects as Cloud Storage does."""

import http.server
import json
import threading
import urllib.parse

import pytest
from etils import epath

from lmscale import files
from lmscale.data import sources
from lmscale.errors import UserError

CHANGED, CHANGED_SECONDS = "2026-01-01T00:00:00.500Z", 1767225600
# Those that end in a slash are the marks that Google's console leaves for folders.
NAMES = (
    *("web/", "web/README.md", "web/.cache/a.txt", "web/test.txt", "web/train/"),
    *(f"web/train/{number:02}.txt" for number in range(30)),
    *("web/train/deep/a.jsonl", "web2/a.txt", "empty/"),
)


def answer(path, query):
    objects = {name: {"bucket": "lab", "name": name, "size": "7", "updated": CHANGED} for name in NAMES}
    objects |= {name: objects[name] | {"size": "0"} for name in NAMES if name.endswith("/")}
    if path != "/storage/v1/b/lab/o":
        return objects.get(path.removeprefix("/storage/v1/b/lab/o/"))
    prefix = query.get("prefix", "")
    rests = [name.removeprefix(prefix) for name in NAMES if name.startswith(prefix)]
    below = [rest for rest in rests if query.get("delimiter") and "/" in rest]
    return {
        "kind": "storage#objects",
        "items": [objects[prefix + rest] for rest in rests if rest not in below],
        "prefixes": sorted({f"{prefix}{rest.partition('/')[0]}/" for rest in below}),
    }


@pytest.fixture
def requests(monkeypatch):
    monkeypatch.setenv("GCSFS_NO_TELEMETRY", "1")  # or it would look for Google's metadata server
    gcsfs = pytest.importorskip("gcsfs", reason="needs the gcs extra")
    asked = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            path, _, query = self.path.partition("?")
            page = answer(urllib.parse.unquote(path), dict(urllib.parse.parse_qsl(query)))
            self.send_response(200 if page else 404)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps(page or {}).encode())

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        # The plain class, with no credentials: it speaks to this address and no other.
        bucket = gcsfs.core.GCSFileSystem(
            token="anon", endpoint_url=f"http://127.0.0.1:{server.server_port}", use_listings_cache=False
        )
        monkeypatch.setattr("fsspec.filesystem", lambda *_, **__: bucket)
        yield asked
        server.shutdown()


def names(source):
    return [str(path).removeprefix("gs://lab/") for path in sources.locate(f"gs://lab/{source}", None).paths]


def test_a_bucket_is_read_as_a_folder_is_and_in_a_few_requests(requests):
    train = [name for name in NAMES if name.startswith("web/train/") and not name.endswith("/")]
    assert names("web") == train
    assert len(requests) < 10
    assert names("web/") == names("web/tra*") == train
    assert names("web/train/0*.txt") == train[:10]
    assert names("web/**/*.jsonl") == train[-1:]
    for source, message in {"empty": "holds no data files", "we": "matches no file"}.items():
        with pytest.raises(UserError, match=message):
            names(source)


def test_a_file_is_known_by_its_address_size_and_time(requests):
    source = sources.locate("gs://lab/web2/a.txt", None)
    assert source.paths == (epath.Path("gs://lab/web2/a.txt"),)
    assert source.identity == [([".txt"], files.fingerprint(["gs://lab/web2/a.txt", 7, CHANGED_SECONDS]))]
