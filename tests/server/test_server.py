"""The server on the loopback, with a tiny model and the `openai` client. All share one engine."""

import contextlib
import gc
import http.client
import json
import random
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import numpy as np
import pytest
from helpers import only_free
from tiny_chat import CONTEXT, STOP_TOKEN, write_tiny_chat

import snuggrad as sg
from snuggrad.core.errors import DeviceError, InputError
from snuggrad.models.generation.engine import Engine
from snuggrad.models.generation.pool import page_bytes
from snuggrad.models.sampling import Sampling
from snuggrad.models.sampling.schema import Grammars

openai = pytest.importorskip("openai")
listener = pytest.importorskip("snuggrad.server.listener")

from snuggrad.server import guards, parameters  # noqa: E402
from snuggrad.server.options import ServerOptions  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client's word on completions

BATCH = 8
CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
HELLO = [{"role": "user", "content": "héllo"}]
ENDLESS = {"prompt": "a", "max_tokens": 1000, "logit_bias": {str(STOP_TOKEN): -100}}


@pytest.fixture(scope="module")
def planned(tmp_path_factory):
    """An engine whose budget holds a context and a half, so that requests compete for pages."""
    model = sg.models.load(write_tiny_chat(tmp_path_factory.mktemp("tiny")), device="cpu")
    gc.collect()
    sg.memory.release_cache("cpu")  # what earlier tests left would count against the budget
    with pytest.raises(sg.OutOfMemoryError) as refusal:
        Engine(model, BATCH, memory=1)
    budget = refusal.value.required_bytes + 10 * page_bytes(model)
    engine = Engine(model, BATCH, memory=budget)
    engine.reserve()
    return engine, budget


@pytest.fixture
def engine(planned):
    return planned[0]


class Site:
    def __init__(self, server, key):
        self.server, self.address = server, ("127.0.0.1", urlsplit(server.url).port)
        direct = openai.DefaultHttpxClient(trust_env=False)  # past any proxy
        url = f"{server.url}/v1"
        self.client = openai.OpenAI(base_url=url, api_key=key, max_retries=0, http_client=direct)

    def chat(self, messages=HELLO, **options):
        options = {"model": "tiny", "max_tokens": 12, "temperature": 0} | options
        return self.client.chat.completions.create(messages=messages, **options)

    def complete(self, prompt, **options):
        options = {"model": "tiny", "temperature": 0} | options
        return self.client.completions.create(prompt=prompt, **options)

    def begin(self, path, body=None, **headers):
        connection = http.client.HTTPConnection(*self.address, timeout=120)
        data = json.dumps(body).encode() if isinstance(body, dict) else body
        connection.request("GET" if body is None else "POST", path, data, headers)
        return connection

    def ask(self, path, body=None, **headers):
        with contextlib.closing(self.begin(path, body, **headers)) as connection:
            response = connection.getresponse()
            self.headers = response.headers
            return response.status, json.loads(response.read())

    def until(self, **wanted):
        deadline = time.monotonic() + 60
        while not wanted.items() <= (health := self.ask("/health")[1]).items():
            assert time.monotonic() < deadline, health
            time.sleep(0.005)

    def until_empty(self):
        self.until(held=0, running=0, waiting=0, used_pages=0)


@pytest.fixture
def start(engine):
    with contextlib.ExitStack() as stack:

        def started(**options):
            server = listener.Server(engine, ServerOptions("tiny", port=0, **options))
            site = Site(stack.enter_context(server), options.get("api_key", "none"))
            stack.enter_context(site.client)
            return site

        yield started
    assert engine.is_idle and not engine.pages.used


@pytest.fixture
def site(start):
    return start()


@pytest.fixture
def slow(engine, monkeypatch):
    """No reply ends by itself until the event is set: each sequence gets one token, then none."""
    released, step = threading.Event(), engine.step

    def held_step():
        has_room = len(engine.running) < BATCH and engine.waiting
        if released.is_set() or has_room or not all(x.tokens for x in engine.running):
            return step()
        time.sleep(0.002)
        return []

    monkeypatch.setattr(engine, "step", held_step)
    return released


def alone(engine, ids, max_tokens, is_chat=False, **sampling):
    """Only while no server drives the engine."""
    engine.pages.forget()
    request = engine.submit(ids, max_tokens, Sampling(**sampling), is_chat)
    while not request.is_done:
        engine.step()
    engine.pages.forget()
    return [x.id for x in request.tokens], "".join(x.text for x in request.tokens)


def test_a_chat_whole_and_streamed(engine, start):
    messages = [{"role": "user", "content": "héllo, " * 9}]
    prompt = engine.model.tokenizer.encode_chat(messages)
    ids, text = alone(engine, prompt, 12, is_chat=True)
    site = start()
    assert [x.id for x in site.client.models.list()] == ["tiny"]
    assert site.client.models.retrieve("tiny").max_model_len == CONTEXT
    whole = site.chat(messages)
    (choice,) = whole.choices
    assert (choice.message.role, choice.message.content) == ("assistant", text)
    assert (choice.finish_reason, whole.object) == ("length", "chat.completion")
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (len(prompt), len(ids))
    assert whole.usage.prompt_tokens_details.cached_tokens == 0
    *chunks, last = site.chat(messages, stream=True, stream_options={"include_usage": True})
    assert chunks[0].choices[0].delta.role == "assistant"
    assert "".join(x.choices[0].delta.content or "" for x in chunks) == text
    assert [x.choices[0].finish_reason for x in chunks] == [None] * (len(chunks) - 1) + ["length"]
    assert (last.choices, last.usage.total_tokens) == ([], whole.usage.total_tokens)
    assert last.usage.prompt_tokens_details.cached_tokens > len(prompt) // 2
    assert site.chat(logit_bias={STOP_TOKEN: 100}).choices[0].finish_reason == "stop"


def test_lists_of_prompts_and_several_choices(engine, start):
    prompts = ["one", "and the other"]
    ids = [engine.model.tokenizer.encode(prompt) for prompt in prompts]
    texts = [alone(engine, x, 16)[1] for x in ids]
    site = start()
    for given in (prompts, ids):
        reply = site.complete(given, n=2, echo=True)
        expected = [prompts[n // 2] + texts[n // 2] for n in range(4)]
        assert [(x.index, x.text) for x in reply.choices] == list(enumerate(expected))
        assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (16, 64)
    streamed = ["", ""]
    for chunk in site.complete(prompts, stream=True):
        streamed[chunk.choices[0].index] += chunk.choices[0].text
    assert streamed == texts
    assert site.complete(ids[0]).choices[0].text == texts[0]
    (nothing,) = site.complete("one", max_tokens=0, echo=True).choices
    assert (nothing.text, nothing.finish_reason) == ("one", "length")
    assert site.complete([5] * (CONTEXT - 2), max_tokens=10**30).usage.completion_tokens == 3


def test_sampling_options_reach_the_engine(engine, start):
    prompt = engine.model.tokenizer.encode("one")
    usual = {"temperature": 1.5, "seed": 7, "top_p": 0.9, "frequency_penalty": 1.5}
    usual["presence_penalty"] = -0.5
    extra = {"top_k": 30, "min_p": 0.01, "repetition_penalty": 1.3}
    expected = [alone(engine, prompt, 16, **usual | extra | {"seed": x})[1] for x in (7, 8)]
    site = start(sampling={"top_k": 30, "min_p": 0.5})
    reply = site.complete("one", n=2, **usual, extra_body=extra | {"top_k": None})
    assert [x.text for x in reply.choices] == expected and expected[0] != expected[1]
    (letter,) = engine.model.tokenizer.encode("x")
    assert site.complete("one", logit_bias={letter: 100}).choices[0].text == "x" * 16
    held = site.complete("one", max_tokens=3, logit_bias={letter: 100}, stop="xy", logprobs=0)
    assert held.choices[0].logprobs.text_offset == [0, 1, 2]
    (stopped,) = site.complete("one", logit_bias={letter: 100}, stop="xxx").choices
    assert (stopped.text, stopped.finish_reason) == ("", "stop")


def test_logprobs_are_the_models_and_their_bytes_spell_the_text(engine, start):
    prompt = engine.model.tokenizer.encode_chat(HELLO)
    ids, text = alone(engine, prompt, 12, is_chat=True)
    logits = engine.model(sg.asarray([prompt + ids[:-1]])).numpy()[0, len(prompt) - 1 :]
    expected = np.sort(logits - np.log(np.exp(logits).sum(-1, keepdims=True)))[:, :-4:-1]
    site = start()
    scored = site.chat(logprobs=True, top_logprobs=3).choices[0].logprobs.content
    assert np.allclose([[x.logprob for x in y.top_logprobs] for y in scored], expected, atol=1e-4)
    assert bytes(byte for x in scored for byte in x.bytes).decode(errors="replace") == text
    chunks = list(site.chat(logprobs=True, top_logprobs=3, stream=True))[1:]
    assert [x.token for y in chunks for x in y.choices[0].logprobs.content] == [
        x.token for x in scored
    ]
    older = site.complete(prompt, max_tokens=12, logprobs=3).choices[0].logprobs
    assert np.allclose(older.token_logprobs, expected[:, 0], atol=1e-4)
    assert [len(x) for x in older.top_logprobs] == [3] * 12 and older.text_offset[0] == 0


def test_what_ordinary_clients_send(site):
    expected = site.chat().choices[0].message.content
    defaults = {"n": 1, "top_p": 0.5, "seed": -1, "user": "me", "stop": [], "tools": [], "n ": None}
    defaults |= {"logit_bias": {}, "logprobs": False, "top_logprobs": 0, "store": False}
    defaults |= {"response_format": {"type": "text"}, "tool_choice": "auto", "top_k": -1}
    defaults |= {"parallel_tool_calls": True, "max_completion_tokens": 12.0, "stream": None}
    parts = [{"role": "user", "content": [{"type": "text", "text": "héllo"}], "name": None}]
    assert site.chat(parts, extra_body=defaults).choices[0].message.content == expected
    body = json.dumps({"messages": HELLO, "temperature": 0, "max_tokens": 12})
    for encoding in ("utf-8-sig", "utf-16"):  # as Windows saves a file for curl
        assert (
            site.ask(CHAT, body.encode(encoding))[1]["choices"][0]["message"]["content"] == expected
        )
    thinking = site.chat(extra_body={"chat_template_kwargs": {"enable_thinking": True}})
    assert thinking.usage.prompt_tokens == site.chat().usage.prompt_tokens + len("think ")
    echoed = site.chat().choices[0].message.model_dump()
    assert site.chat([{"role": "developer", "content": "x"}, *HELLO, echoed, *HELLO]).choices


def test_schemas_and_forced_tool_calls(site):
    schema = {"type": "object", "properties": {"unit": {"$ref": "#/$defs/unit"}}}
    schema |= {"$defs": {"unit": {"enum": ["C", "F"]}}}
    schema |= {"required": ["unit"], "additionalProperties": False}
    allowed = [{"unit": "C"}, {"unit": "F"}]
    wanted = {"type": "json_schema", "json_schema": {"name": "a", "schema": schema, "strict": True}}
    (choice,) = site.chat(response_format=wanted, max_tokens=99).choices
    assert json.loads(choice.message.content) in allowed and choice.finish_reason == "stop"
    assert site.chat(response_format={"type": "json_object"}).choices[0].message.content[0] == "{"
    tools = [{"type": "function", "function": {"name": x, "parameters": schema}} for x in "fg"]
    named = {"type": "function", "function": {"name": "g"}}
    (choice,) = site.chat(tools=tools, tool_choice=named, max_tokens=99).choices
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
    assert call.function.name == "g" and json.loads(call.function.arguments) in allowed
    options = {"tools": tools, "tool_choice": "required", "max_tokens": 99, "model": "tiny"}
    with site.client.chat.completions.stream(messages=HELLO, **options) as stream:
        (streamed,) = stream.get_final_completion().choices[0].message.tool_calls
    assert streamed.function.name in "fg" and json.loads(streamed.function.arguments) in allowed
    result = {"role": "tool", "tool_call_id": call.id, "content": "21"}
    lengths = [
        site.chat([*HELLO, choice.message, result], tools=tools, tool_choice=x).usage.prompt_tokens
        for x in ("none", "auto")
    ]
    shown = 'u:héllo;a:{"unit": "C"};t:21;a:'
    assert lengths == [len(shown.encode()), len(f"(f)(g){shown}".encode())]


def test_a_schema_is_compiled_once_and_not_on_the_engines_thread(site, monkeypatch):
    threads, compile_ = [], Grammars._compile

    def noting(self, text):
        threads.append(threading.current_thread().name)
        return compile_(self, text)

    monkeypatch.setattr(Grammars, "_compile", noting)
    allowed = ["north", "south", "east", "west"]
    wanted = {"type": "json_schema", "json_schema": {"name": "a", "schema": {"enum": allowed}}}
    choices = site.chat(response_format=wanted, n=BATCH + 2, temperature=99, seed=0).choices
    replies = {json.loads(choice.message.content) for choice in choices}
    assert len(replies) > 1 and replies <= set(allowed)
    assert len(threads) == 1 and threads[0].startswith("snuggrad-reader")


TOOL = {"type": "function", "function": {"name": "f"}}
BAD_CHATS = [
    ({"temprature": 1}, "temprature"),
    ({"temperature": "1"}, "temperature"),
    ({"temperature": -1}, "temperature"),
    ({"temperature": 10**400}, "temperature"),
    ({"top_p": 1.5}, "top_p"),
    ({"repetition_penalty": 0}, "repetition_penalty"),
    ({"max_tokens": True}, "max_tokens"),
    ({"max_tokens": 1, "max_completion_tokens": 2}, "max_completion_tokens"),
    ({"n": 0}, "n must"),
    ({"n": 10**9}, "n asks"),
    ({"seed": 1 << 64}, "seed"),
    ({"stop": [1]}, "stop"),
    ({"stop": ["a"] * 999}, "stop"),
    ({"logit_bias": {"256": 1}}, "logit_bias"),
    ({"logit_bias": {"1": 101}}, "logit_bias"),
    ({"top_logprobs": 2}, "top_logprobs"),
    ({"stream_options": {"usage": True}}, "stream_options.usage"),
    ({"store": True}, "store"),
    ({"reasoning_effort": "high"}, "reasoning_effort"),
    ({"\ud800": 1}, "\ud800"),
    ({"messages": []}, "messages"),
    ({"messages": "hello"}, "messages"),
    ({"messages": [["user", "hello"]]}, "messages[0]"),
    ({"messages": [{"role": "robot", "content": ""}]}, "messages[0].role"),
    ({"messages": [{"role": "user"}]}, "content"),
    ({"messages": [{"role": "user", "content": "\ud800"}]}, "UTF-8"),
    ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "image_url"),
    ({"messages": [{"role": "user", "content": "a" * CONTEXT}]}, f"holds {CONTEXT}"),
    ({"messages": [{"role": "user", "content": "a" * 99999}]}, "has over"),
    ({"chat_template_kwargs": {"tools": []}}, "chat_template_kwargs.tools"),
    ({"chat_template_kwargs": {"thinking": True}}, "never reads thinking"),
    ({"response_format": {"type": "xml"}}, "response_format.type"),
    (
        {"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": 1}}}},
        "schema",
    ),
    ({"response_format": {"type": "json_object"}, "tools": [TOOL]}, "response_format"),
    ({"tool_choice": "required"}, "tool_choice"),
    ({"tools": [TOOL], "tool_choice": TOOL | {"function": {"name": "g"}}}, "tool_choice"),
    ({"tools": [TOOL | {"function": {"name": "f", "strict": True}}]}, "strict"),
    ({"tools": [{"type": "web_search"}]}, "tools[0].type"),
]
BAD_TEXTS = [
    ({"prompt": None}, "prompt"),
    ({"prompt": []}, "0 tokens"),
    ({"prompt": [1, "a"]}, "prompt"),
    ({"prompt": "a" * 99999}, "has over"),
    ({"prompt": [256]}, "id 256"),
    ({"prompt": [1 << 70]}, "prompt"),
    ({"suffix": "a"}, "suffix"),
    ({"best_of": 3}, "best_of"),
    ({"echo": True, "logprobs": 1}, "echo"),
]
BAD_BODIES = [
    (b"", "JSON"),
    (b"{", "JSON"),
    (b"\xff\xff{}", "JSON"),
    (b"[]", "must be an object"),
    (b'{"temperature": NaN}', "finite"),
    (b'{"temperature": 1e999}', "finite"),
    (b'{"n": %s}' % (b"1" * 9999), "JSON"),
    (b"[" * 99 + b"]" * 99, "nested"),
    (b"[" * 99999, "nested"),
]
BAD = [(CHAT, {"messages": HELLO, "stream": True} | x, word) for x, word in BAD_CHATS]
BAD += [(TEXT, {"prompt": "a"} | x, word) for x, word in BAD_TEXTS]
BAD += [(CHAT, body, word) for body, word in BAD_BODIES]


def assert_refused(answer, status, word):
    assert answer[0] == status, (answer, word)
    assert set(answer[1]["error"]) == {"message", "type", "param", "code"}
    assert word in answer[1]["error"]["message"]


def test_each_bad_request_is_refused_by_name(site):
    for path, body, word in BAD:
        assert_refused(site.ask(path, body), 400, word)
    assert_refused(site.ask(CHAT), 405, "GET")
    assert_refused(site.ask("/chat/completions", {}), 404, CHAT)
    with pytest.raises(openai.NotFoundError, match="'tiny'"):
        site.chat(model="gpt-4")
    with socket.create_connection(site.address) as raw:
        raw.sendall(b"hello\r\n\r\n")
        (response := http.client.HTTPResponse(raw)).begin()
        assert_refused((response.status, json.load(response)), 400, "HTTP")
    site.until_empty()


def test_the_size_and_the_time_of_a_request_are_capped(start, monkeypatch):
    site, large = start(max_request=1000), b'{"prompt": "a"' + b" " * (1 << 20) + b"}"
    assert_refused(site.ask(TEXT, large), 413, "1,000 bytes")
    assert_refused(site.ask(TEXT, iter([large[:900], large[900:]])), 413, "1,000 bytes")
    assert site.ask(TEXT, iter([large[:900], b"}"]))[0] == 200
    monkeypatch.setattr(guards, "BODY_SECONDS", 0.05)
    monkeypatch.setattr(guards, "DRAIN_SECONDS", 0.05)
    assert_refused(site.ask(TEXT, b"{", **{"Content-Length": "9"}), 408, "did not arrive")


def test_the_api_key(start):
    site = start(api_key="secret")
    assert site.chat().choices and site.ask("/health")[0] == 200
    for wrong in ("", "Bearer", "Bearer secre", "Bearer secrets", "Basic secret", "Bearer sécret"):
        assert_refused(site.ask(TEXT, {"prompt": "a"}, Authorization=wrong), 401, "API key")
    assert site.ask("/v1/models")[0] == 401
    assert site.ask("/v1/models", Authorization="bearer secret", Host="gpu.example")[0] == 200


def test_web_pages_are_served_only_if_allowed(start):
    site, body = start(origins=("http://app.example",)), {"prompt": "a"}
    for origin in ("http://other.example", "null"):
        assert_refused(site.ask(TEXT, body, Origin=origin), 403, "--allow-origin")
        assert "access-control-allow-origin" not in site.headers
    assert site.ask(TEXT, body, Origin="http://app.example")[0] == 200
    assert site.headers["access-control-allow-origin"] == "http://app.example"
    for host in ("other.example", "localhost.other.example:80", "["):
        assert_refused(site.ask("/v1/models", Host=host), 403, "localhost")
    assert [site.ask("/v1/models", Host=x)[0] for x in ("localhost:1", "[::1]:1")] == [200, 200]


@pytest.mark.parametrize("stream", [False, True])
def test_a_full_queue_refuses_and_clients_that_leave_free_everything(slow, start, stream):
    site = start(queue=2)
    clients = [site.begin(TEXT, ENDLESS | {"stream": stream}) for _ in range(BATCH)]
    site.until(running=BATCH)
    clients += [site.begin(TEXT, ENDLESS | {"stream": stream}) for _ in range(2)]
    site.until(running=BATCH, waiting=2)
    assert_refused(site.ask(TEXT, ENDLESS), 429, "--queue")
    assert site.headers["retry-after"] == "1"
    clients.pop().close()
    site.until(running=BATCH, waiting=1)
    assert site.ask(TEXT, ENDLESS | {"n": 2})[0] == 429
    for client in clients:
        client.close()
    site.until_empty()


def test_a_reader_that_stalls_holds_no_pages_and_is_dropped(engine, site, monkeypatch):
    site.server._socket.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)
    monkeypatch.setattr(listener, "STALL_SECONDS", 0.3)
    body = json.dumps(ENDLESS | {"stream": True, "logprobs": 20, "n": 4, "max_tokens": 80})
    with socket.socket() as stalled:
        stalled.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        stalled.connect(site.address)
        head = f"POST {TEXT} HTTP/1.1\r\nhost: localhost\r\ncontent-length: {len(body)}\r\n\r\n"
        stalled.sendall((head + body).encode())
        received = stalled.recv(12)
        assert received == b"HTTP/1.1 200" and site.chat().choices
        site.until_empty()
        with contextlib.suppress(ConnectionError):
            while piece := stalled.recv(1 << 16):
                received += piece
    assert b"[DONE]" not in received
    with socket.create_connection(site.address, 60) as silent, contextlib.suppress(ConnectionError):
        assert not silent.recv(1)


def failing(error):
    def fail(*arguments):
        raise error

    return fail


def test_an_error_fails_its_own_request_only(engine, site, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(parameters, "read_tools", failing(KeyError("a bug")))
        assert_refused(site.ask(CHAT, {"messages": HELLO}), 500, "a bug")
    with monkeypatch.context() as patch:
        patch.setattr(engine.sampler, "choose", failing(InputError("a fault")))
        assert_refused(site.ask(CHAT, {"messages": HELLO, "n": 2}), 500, "a fault")
        with pytest.raises(openai.APIError, match="a fault"):
            list(site.chat(stream=True))
    assert site.chat().choices
    site.until_empty()


@pytest.mark.parametrize("error", [None, RuntimeError("broken"), DeviceError("broken")], ids=repr)
def test_the_end_of_the_engine_ends_each_request_clearly(engine, slow, monkeypatch, error):
    with listener.Server(engine, ServerOptions("tiny", port=0)) as server:
        site = Site(server, "none")
        whole, streamed = site.begin(TEXT, ENDLESS), site.chat(stream=True, max_tokens=99)
        site.until(running=2)
        if error:
            monkeypatch.setattr(engine.sampler, "choose", failing(error))
            slow.set()
            with pytest.raises(type(error), match="broken"):
                server.wait()
    status, word = (500, "engine failed: broken") if error else (503, "shutting down")
    response = whole.getresponse()
    assert_refused((response.status, json.load(response)), status, word)
    with site.client, pytest.raises(openai.APIError, match=word):
        list(streamed)
    assert engine.is_idle and not engine.pages.used


def test_200_concurrent_requests(planned, start):
    """Of mixed lengths, with shared prefixes. Some are cut off, and some are malformed."""
    (engine, budget), choose = planned, random.Random(0)
    common = choose.choices(range(256), k=70)
    runs = [
        (common[: choose.choice([0, 40, 70])] + choose.choices(range(256), k=length), count)
        for length in (1, 2, 15, 16, 17, 33, 64, 100, 150, 180)
        for count in (1, 4, 9, 20, 45)
    ]
    expected = [alone(engine, *run)[0] for run in runs]
    site, barrier, compiles = start(queue=150), threading.Barrier(200), sg.counters().compiles
    sg.memory.release_cache("cpu")
    room = budget - sg.memory.stats("cpu").used_bytes

    def client(number):
        (prompt, count), kind = runs[number % len(runs)], number % 7
        body = {"prompt": prompt, "max_tokens": count, "temperature": 0, "return_token_ids": True}
        barrier.wait()
        if kind == 0:
            path, body, word = BAD[number // 7 * 2 % len(BAD)]
            if (answer := site.ask(path, body))[0] != 429:
                assert_refused(answer, 400, word)
            return answer[0]
        if kind == 1:  # in the midst of its body, before the reply, or in the midst of that
            if number % 3 == 0:
                return site.begin(TEXT, b'{"prompt', **{"Content-Length": "99"}).close()
            with contextlib.closing(site.begin(TEXT, ENDLESS | {"stream": number % 3 == 2})) as cut:
                return cut.getresponse().close() if number % 3 == 2 else time.sleep(0.05)
        with contextlib.closing(site.begin(TEXT, body | {"stream": kind > 3})) as connection:
            text = (response := connection.getresponse()).read().decode()
        if response.status == 429:
            assert_refused((429, json.loads(text)), 429, "--queue")
            return 429
        parts = text.removesuffix("data: [DONE]\n\n").split("data: ")[1:] if kind > 3 else [text]
        ids = [x for part in parts for x in json.loads(part)["choices"][0]["token_ids"]]
        assert ids == expected[number % len(runs)]
        return 200

    with only_free(room, "cpu"), ThreadPoolExecutor(200) as pool:  # the limit of `serve --memory`
        outcomes = list(pool.map(client, range(200)))
        site.until_empty()
    assert outcomes.count(200) >= 100
    assert sg.counters().compiles == compiles
