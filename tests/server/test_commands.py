"""`snuggrad chat` and `snuggrad serve`, on a tiny model."""

import http.client
import importlib.util
import io
import json
import signal
import socket
import subprocess
import sys
from urllib.parse import urlsplit

import pytest
from tiny_chat import CONTEXT, write_tiny_chat

import snuggrad as sg
from snuggrad.cli.chat import harmless
from snuggrad.cli.model_options import SamplingOptions
from snuggrad.models.generation.engine import Engine


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_tiny_chat(tmp_path_factory.mktemp("tiny"))


@pytest.fixture
def chat(command, folder, monkeypatch):
    def run(piped, *options):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(piped)))
        return command("chat", "--model", folder, "--temperature", 0, "--max-tokens", 6, *options)

    return run


def test_a_conversation(chat, folder):
    long, too_long = "é" * 40, "b" * (CONTEXT - 60)
    lines = f"\ufeff{long}", "", "again", "/retry", too_long, "/clear", "/retry", "/nope", "/quit"
    piped = "\r\n".join((*lines, "unread")).encode()
    status, output, notes = chat(piped, "--system", "Hi", "--json")
    first, second, retried, cleared = map(json.loads, output.splitlines())
    said = [("system", "Hi"), ("user", long), ("assistant", first["text"]), ("user", "again")]
    messages = [{"role": role, "content": text} for role, text in said]
    tokenizer = sg.models.load(folder).tokenizer
    assert first["prompt_tokens"] == len(tokenizer.encode_chat(messages[:2]))
    assert second["prompt_tokens"] == len(tokenizer.encode_chat(messages))
    assert (first["cached_tokens"], second["cached_tokens"] >= 64) == (0, True)
    assert (retried["prompt_tokens"], retried["text"]) == (second["prompt_tokens"], second["text"])
    assert cleared["prompt_tokens"] == len(f"s:Hi;u:{too_long};a:")
    assert all(x in notes for x in ("context is full", "cut at --max-tokens 6", "no command /nope"))
    assert "2 of the piped lines" in status
    status, output, notes = chat(b"\xff\n" + long.encode(), "--system", "Hi")
    assert output == harmless(first["text"]) + "\n" and "not valid UTF-8" in notes


def test_ctrl_c_stops_the_reply_and_not_the_chat(chat, monkeypatch):
    steps, step = [], Engine.step

    def interrupted(engine):
        steps.append(news := step(engine))
        if len(steps) == 2:
            signal.raise_signal(signal.SIGINT)
        return news

    monkeypatch.setattr(Engine, "step", interrupted)
    status, output, _ = chat(b"a\nb\n", "--json")
    replies = [
        (x["finish_reason"], len(x["token_ids"])) for x in map(json.loads, output.splitlines())
    ]
    assert not status and replies == [("interrupted", 2), ("length", 6)]
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_options_that_need_a_temperature(capsys):
    SamplingOptions(temperature=0).sampling()
    assert not capsys.readouterr().err
    greedy = SamplingOptions(temperature=0, top_p=0.5, seed=0)
    assert greedy.sampling().temperature == 0
    assert "--top-p and --seed can have no effect" in capsys.readouterr().err
    assert greedy.values()["top_p"] == 0.5  # for a server's requests that have a temperature
    with pytest.raises(sg.SnuggradError, match="--min-p can have no effect"):
        SamplingOptions(temperature=0, min_p=0.1).sampling()


def test_control_characters_are_spelled_out():
    assert harmless("é\t\x1b]52;c\x07\x9b2J\x08\r\n") == "é\t\\x1b]52;c\\x07\\x9b2J\\x08\n"


def test_bad_options_fail_before_the_weights_are_read(command, tmp_path, monkeypatch):
    pytest.importorskip("uvicorn")
    (write_tiny_chat(tmp_path) / "model.safetensors").write_bytes(b"damaged")
    serve = "serve", "--model", tmp_path, "--port"
    with socket.create_server(("127.0.0.1", 0)) as taken:
        message = command(*serve, port := taken.getsockname()[1])[0]
    assert f"Cannot listen on port {port}" in message and "\n" not in message
    assert "API key" in command(*serve, 0, "--api-key", "")[0]
    for arguments in ((*serve, 0), ("chat", "--model", tmp_path)):
        assert "never reads think" in command(*arguments, "--template-option", "think=false")[0]
        assert "NAME=VALUE" in command(*arguments, "--template-option", "think")[0]
    (tmp_path / "chat_template.jinja").unlink()
    assert "no chat template" in command("chat", "--model", tmp_path)[0]
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    assert "snuggrad[serve]" in command(*serve, 0)[0]


@pytest.mark.long
@pytest.mark.skipif(sys.platform == "win32", reason="Ctrl-C goes to a whole console there")
def test_serve_prints_its_plan_answers_and_stops_at_ctrl_c(folder, monkeypatch):
    pytest.importorskip("uvicorn")
    monkeypatch.setenv("SNUGGRAD_API_KEY", "secret")
    options = "--model", folder, "--port", "0", "--max-batch", "1", "--max-tokens", "3", "--json"
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-m", "snuggrad", "serve", *options], **pipes) as server:
        try:
            plan = json.loads(server.stdout.readline())
            assert {"memory", "context", "KV cache", "queue"} < set(plan)
            url = urlsplit(plan["url"])
            assert url.hostname == "127.0.0.1"
            connection, answers = http.client.HTTPConnection(url.netloc, timeout=60), []
            for key in ("wrong", "secret"):
                body, headers = '{"prompt": "a", "seed": 0}', {"Authorization": f"Bearer {key}"}
                connection.request("POST", "/v1/completions", body, headers)
                answers.append(json.load(connection.getresponse()))
            assert answers[0]["error"]["code"] == "invalid_api_key"
            assert answers[1]["usage"]["completion_tokens"] == 3
            server.send_signal(signal.SIGINT)
            assert server.communicate(timeout=60) == (b"", b"") and server.returncode == 0
        finally:
            server.kill()
