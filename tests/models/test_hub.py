"""Models from the Hub, through a local server that answers as its mirrors do."""

import hashlib
import http.server
import json
import os
import subprocess
import sys
import threading

import pytest
from tiny_gpt2 import write_tiny_gpt2

TEMPLATE = "{% for x in messages %}<{{ x.content }}>{% endfor %}"


class Mirror(http.server.BaseHTTPRequestHandler):
    def do_HEAD(self, has_body=False):
        server, (revision, name) = self.server, self.path.split("/")[-2:]
        server.asked.append(name)
        data = server.revisions.get(revision, {}).get(name)
        self.send_response(server.failures.get(name) or (404 if data is None else 200))
        if data is not None:
            self.send_header("ETag", hashlib.sha1(data).hexdigest())
            self.send_header("X-Repo-Commit", server.commits.get(revision, revision.ljust(40, "0")))
        self.send_header("Content-Length", str(len(data or b"")))
        self.end_headers()
        self.wfile.write(data if data and has_body else b"")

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
    settings = {
        "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
        "HF_HUB_CACHE": str(tmp_path_factory.mktemp("hub")),
        "HF_HUB_DISABLE_XET": "1",
        "HF_HUB_ETAG_TIMEOUT": "10",  # its default, whatever the environment says
        "HF_HUB_OFFLINE": "0",
        "NO_PROXY": "127.0.0.1",
    }

    def generate(*options, **more):
        command = [sys.executable, "-m", "snuggrad", "generate", "hi", "--model", "some/tiny"]
        command += ["--max-tokens", "3", "--temperature", "0", "--device", "reference", *options]
        env = os.environ | settings | more
        return subprocess.run(command, env=env, capture_output=True, text=True, timeout=100)

    server.generate = generate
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
