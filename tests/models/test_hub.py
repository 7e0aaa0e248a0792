"""Models from the Hub, through a local server that answers as its mirrors do."""

import hashlib
import http.server
import json
import os
import subprocess
import sys
import threading

import pytest
from tiny_gguf import write_tiny_gguf
from tiny_gpt2 import write_tiny_gpt2

TEMPLATE = "{% for x in messages %}<{{ x.content }}>{% endfor %}"


class Mirror(http.server.BaseHTTPRequestHandler):
    def do_HEAD(self, has_body=False):
        server, path = self.server, self.path.partition("?")[0]
        if path.startswith("/api/"):
            return self.list_files(path.partition("/revision/")[2] or "main")
        revision, name = path.split("/", 5)[4:]
        server.asked.append(name)
        data = server.revisions.get(revision, {}).get(name)
        span = has_body and server.has_ranges and self.headers["Range"]
        status = 404 if data is None else 206 if span else 200
        self.send_response(server.failures.get(name) or status)
        if data is not None:
            self.send_header("ETag", hashlib.sha1(data).hexdigest())
            self.send_header("X-Repo-Commit", server.commits.get(revision, revision.ljust(40, "0")))
        if span:
            first, last = map(int, span.removeprefix("bytes=").split("-"))
            self.send_header("Content-Range", f"bytes {first}-{last}/{len(data)}")
            data = data[first : last + 1]
        elif has_body:
            server.downloaded.append(name)
        self.send_header("Content-Length", str(len(data or b"")))
        self.end_headers()
        self.wfile.write(data if data and has_body else b"")

    def list_files(self, revision):
        names = self.server.revisions.get(revision)
        files = {"id": "some/tiny", "siblings": [{"rfilename": x} for x in names or ()]}
        self.send_response(200 if names else 404)
        self.end_headers()
        self.wfile.write(json.dumps(files).encode())

    def do_GET(self):
        self.do_HEAD(has_body=True)

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, tmp_path_factory):
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Mirror)
    server.revisions = {
        "main": {x.name: x.read_bytes() for x in write_tiny_gpt2(tmp_path).iterdir()}
    }
    server.asked, server.failures, server.commits = [], {}, {}
    server.downloaded, server.has_ranges = [], True
    settings = {
        "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
        "HF_HUB_CACHE": str(tmp_path_factory.mktemp("hub")),
        "HF_HUB_DISABLE_XET": "1",
        "HF_HUB_ETAG_TIMEOUT": "10",  # its default, whatever the environment says
        "HF_HUB_OFFLINE": "0",
        "NO_PROXY": "127.0.0.1",
    }

    def run(*arguments, **more):
        command, env = [sys.executable, *arguments], os.environ | settings | more
        return subprocess.run(command, env=env, capture_output=True, text=True, timeout=100)

    def generate(*options, model="some/tiny", **more):
        usual = "--max-tokens", "3", "--temperature", "0", "--device", "reference"
        return run("-m", "snuggrad", "generate", "hi", "--model", model, *usual, *options, **more)

    server.run, server.generate = run, generate
    threading.Thread(target=server.serve_forever, daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


def test_a_plain_404_means_absent_and_is_remembered(hub):
    first = hub.generate()
    assert first.returncode == 0 and first.stdout.startswith("hi"), first.stderr
    assert "chat_template.jinja" in hub.asked
    hub.asked.clear()
    assert hub.generate().stdout == first.stdout == hub.generate(HF_HUB_OFFLINE="1").stdout
    assert not hub.asked


@pytest.mark.parametrize("name", ["chat_template.jinja", "tokenizer_config.json"])
def test_another_error_is_no_absence(hub, name):
    hub.failures[name] = 403
    result = hub.generate()
    assert result.returncode == 1 and f"{name} could not be downloaded" in result.stderr


@pytest.mark.long
def test_a_template_that_cannot_be_asked_for_is_not_dropped_from_a_cached_model(hub, tmp_path):
    assert hub.generate().returncode == 0
    for mark in tmp_path.parent.glob("hub*/**/.no_exist/*/chat_template.jinja"):
        mark.unlink()
    hub.failures["chat_template.jinja"] = 403
    assert "--no-chat" in hub.generate().stderr
    assert hub.generate("--no-chat").stdout.startswith("hi")


@pytest.mark.long
def test_a_revision_has_its_own_files(hub):
    settings = json.dumps({"chat_template": TEMPLATE}).encode()
    hub.revisions["chat"] = hub.revisions["main"] | {"tokenizer_config.json": settings}
    assert hub.generate("--revision", "chat", "--chat").returncode == 0
    assert "has no chat template" in hub.generate("--chat").stderr
    assert "Unknown model 'some/tiny at v9'" in hub.generate("--revision", "v9").stderr


@pytest.mark.long
def test_all_files_are_of_one_commit_though_the_branch_moves(hub):
    first, hub.commits["main"] = "a" * 40, "a" * 40
    hub.failures["model.safetensors"] = 403
    assert "could not be downloaded" in hub.generate().stderr
    hub.failures.clear()
    hub.revisions[first], hub.commits["main"] = dict(hub.revisions["main"]), "b" * 40
    hub.revisions["main"]["model.safetensors"] = b"of another commit"
    assert hub.generate().stdout.startswith("hi")


@pytest.mark.long
def test_a_gguf_file_is_known_by_its_header_and_downloaded_once(hub, tmp_path):
    write_tiny_gguf(tmp_path / "x-Q4_0.gguf", kind="Q4_0", split_max_tensors=6)
    parts = {f"small/{x.name}": x.read_bytes() for x in sorted(tmp_path.glob("*.gguf"))}
    whole = write_tiny_gguf(tmp_path / "x.gguf").read_bytes()
    hub.revisions["main"] = parts | {"x-Q8_0.gguf": whole}

    def python(code):
        return hub.run("-c", f"import snuggrad as sg; {code}").stderr

    blank = "sg.models.blank('some/tiny/x-Q8_0.gguf', device='meta'); sg.models.blank('some/tiny')"
    assert "models: small/x-Q4_0-00001-of-00002.gguf, x-Q8_0.gguf." in python(blank)
    assert not hub.downloaded
    load = "sg.models.load('some/tiny:q4_0', device='reference')"
    assert not python(load) and hub.downloaded == list(parts)
    hub.asked.clear()
    hub.has_ranges = False
    assert not python(f"{load}; {load.replace('q4', 'q8')}")
    assert set(hub.asked) == {"x-Q8_0.gguf"}
