"""Tokens a second of many streams through the server, over those of one stream.

The model has random weights and no tokenizer, so prompts and replies are token ids, and nothing is
downloaded. The clients run in another process, over the loopback. A time runs from the first
request to the last token, so it includes prefill. No two prompts share a prefix.

    python benchmarks/serving.py --shape 8b --device cuda
"""

import argparse
import http.client
import json
import multiprocessing
import sys
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from urllib.parse import urlsplit

import numpy as np
from costs import LLAMA_1B, LLAMA_8B, SMOL, llama
from harness import Report, in_turns

import snuggrad as sg
from snuggrad.core.dtypes import as_dtype
from snuggrad.models.generation.engine import Engine
from snuggrad.models.sampling import Sampling
from snuggrad.server.listener import Server
from snuggrad.server.options import ServerOptions

SHAPES = {"tiny": llama(64, 128, 2, 2, 1, 2048), "135m": SMOL, "1b": LLAMA_1B, "8b": LLAMA_8B}


def stream(url, prompt, tokens, sampling):
    """The number of tokens that arrive."""
    connection = http.client.HTTPConnection(urlsplit(url).netloc)
    body = {"prompt": prompt, "max_tokens": tokens, "stream": True} | sampling
    connection.request("POST", "/v1/completions", json.dumps(body))
    count = 0
    for line in filter(bytes.strip, connection.getresponse()):
        if not line.startswith(b"data: [DONE]"):
            if "error" in (chunk := json.loads(line.removeprefix(b"data: "))):
                raise RuntimeError(chunk["error"]["message"])
            count += len(chunk["choices"][0]["token_ids"])
    connection.close()
    return count


def through_server(url, prompts, tokens, sampling):
    """Like `engine_alone`, it gives the number of tokens and the seconds."""
    with ThreadPoolExecutor(len(prompts)) as threads:
        start = time.perf_counter()
        count = sum(threads.map(lambda prompt: stream(url, prompt, tokens, sampling), prompts))
        return count, time.perf_counter() - start


def engine_alone(engine, prompts, tokens, sampling):
    start = time.perf_counter()
    requests = [engine.submit(prompt, tokens, Sampling(**sampling)) for prompt in prompts]
    while not engine.is_idle:
        engine.step()
    return sum(len(request.tokens) for request in requests), time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, default="135m")
    parser.add_argument("--device")
    parser.add_argument("--dtype", default="bfloat16")
    parser.add_argument("--quantize")
    parser.add_argument("--streams", type=int, default=32)
    parser.add_argument("--prompt", type=int, default=32, help="tokens of each prompt")
    parser.add_argument("--tokens", type=int, default=256, help="of each reply")
    parser.add_argument("--temperature", type=float, default=0)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--tune", type=float, default=0, help="seconds of search")
    options = parser.parse_args()
    config, dtype = SHAPES[options.shape], as_dtype(options.dtype)
    model = sg.models.blank(config, dtype, options.quantize, device=options.device)
    for weight in (*model.parameters(), *model.buffers()):
        sg.realize(weight)
    engine = Engine(model, options.streams, tune=options.tune)
    engine.reserve()
    random, sampling = np.random.default_rng(0), {"temperature": options.temperature}

    def rates(run):
        """Of one stream and of all."""

        def rate(streams):
            prompts = random.integers(0, model.vocabulary, (streams, options.prompt)).tolist()
            count, seconds = run(prompts, options.tokens, sampling)
            if count != streams * options.tokens:
                sys.exit(f"{count} tokens arrived, of {streams * options.tokens}")
            return count / seconds

        return in_turns([lambda: rate(1), lambda: rate(options.streams)], options.rounds)

    measured = {"the engine alone": rates(lambda *job: engine_alone(engine, *job))}
    clients = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
    with clients, Server(engine, ServerOptions(options.shape, port=0)) as server:
        measured["through the server"] = rates(
            lambda *job: clients.submit(through_server, server.url, *job).result()
        )
    report = Report(f"{options.shape}, {options.quantize or dtype}, on {model.device}")
    for way, (one, many) in measured.items():
        work = f"{options.streams} streams, {way}"
        report.add(work, f"{many:.0f} tokens/s", f"{one:.1f} (one stream)", many / one)
    report.print()


if __name__ == "__main__":
    main()
