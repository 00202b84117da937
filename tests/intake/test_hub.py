import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from huggingface_hub import constants

from qatforge.errors import InputError, QatforgeError
from qatforge.intake.hub import fetch_model

COMMIT = "c0" * 20


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """A hub on loopback. `hub.answer` gives a path's status, error code and JSON."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.server.keys.add(self.headers["Authorization"])
            status, code, body = self.server.answer(self.path)
            self.send_response(status)
            self.send_header("X-Error-Code", code)
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

        def do_HEAD(self):
            self.send_response(200)
            for header in {"X-Repo-Commit": COMMIT, "ETag": "a", "Content-Length": 2}.items():
                self.send_header(*header)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        server.keys = set()
        url = f"http://127.0.0.1:{server.server_port}"
        files = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", files)
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        yield server
        server.shutdown()


def failure(name="owner/model"):
    with pytest.raises(QatforgeError) as caught:
        fetch_model(name)
    return caught.value


@pytest.mark.parametrize(
    ("status", "code", "kind", "message"),
    [
        (404, "RepoNotFound", InputError, "nor a model on the hub"),
        (404, "RevisionNotFound", InputError, "nor a model on the hub"),
        (403, "GatedRepo", InputError, "is gated"),
        (501, "", QatforgeError, "could not be reached"),
        (200, "", QatforgeError, "could not be reached"),  # something else answers in its place
    ],
)
def test_what_the_hub_refuses(hub, status, code, kind, message):
    hub.answer = lambda _: (status, code, {})
    error = failure()
    assert type(error) is kind
    assert message in str(error)


def test_a_public_fetch_sends_no_token(hub, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hush")
    hub.answer = lambda _: (404, "RepoNotFound", {})
    with pytest.raises(InputError, match="upload its folder"):
        fetch_model("owner/model", public_cache=tmp_path)
    assert hub.keys == {None}
    assert "set HF_TOKEN" in str(failure()) and "Bearer hush" in hub.keys


def test_the_address_that_git_clones_is_the_users_error(hub):
    assert isinstance(failure("owner/model.git"), InputError)


def test_a_cache_that_cannot_be_written_is_not_blamed_on_the_hub(hub, tmp_path):
    (tmp_path / "cache").touch()
    model = {"id": "owner/model", "sha": COMMIT, "siblings": [{"rfilename": "config.json"}]}
    tree = [{"type": "file", "path": "config.json", "size": 2, "oid": "c1" * 20}]
    hub.answer = lambda path: (200, "", tree if "/tree/" in path else model)
    assert "cannot be stored in the hub's cache: Not a directory" in str(failure())
