"""Attention on a paged KV cache: `python benchmarks/paged_attention.py [--ggml FOLDER]`.

It has SmolLM2-135M's shape, and shuffled pages. The peers are a contiguous cache and, given the
folder of llama.cpp's shared libraries, its flash attention on its default float16 cache.
"""

import argparse
import ctypes
import functools
import pathlib
import time

import numpy as np
from harness import Report, check, in_turns

import snuggrad as sg
from snuggrad.nn import functional as F
from snuggrad.runtime.registry import get_device

HEADS, KEY_HEADS, FEATURES, PAGE, LAYERS = 9, 3, 64, 16, 30
WORK = [(1, 128), (1, 512), (1, 2000), (32, 2000), (512, 512), (512, 2000)]  # queries and keys


def attend(query, keys, values, own):
    seen = sg.arange(keys.shape[2]) <= own
    pair = (x.astype(query.dtype) for x in (keys, values))
    return F.scaled_dot_product_attention(query, *pair, seen, enable_gqa=True)


def paged(query, own, pool, table):
    def read(layer, kind):
        pages = pool[:, layer, kind][table].swapaxes(1, 2)
        return pages.reshape(1, KEY_HEADS, table.shape[1] * PAGE, FEATURES)

    return [attend(query, read(n, 0), read(n, 1), own) for n in range(pool.shape[1])]


def contiguous(query, own, cache):
    return [attend(query, cache[n, 0][None], cache[n, 1][None], own) for n in range(len(cache))]


class Ggml:
    """The same layers as one graph of ggml."""

    class Options(ctypes.Structure):
        _fields_ = [("size", ctypes.c_size_t), ("at", ctypes.c_void_p), ("lazy", ctypes.c_bool)]

    def __init__(self, folder, threads, query, own, cache):
        self.library, self.threads = ctypes.CDLL(str(next(folder.glob("libggml-cpu.*")))), threads
        self.library.ggml_cpu_init()
        self.context = self.call("init", self.Options(1 << 30, None, False))
        self.graph = self.call("new_graph", self.context)
        seen = np.arange(cache.shape[3]) <= own[0, 0]
        mask = self.tensor(np.where(seen, 0, -np.inf).astype(np.float16)[None])
        given, numbers = self.tensor(query[0]), [*map(ctypes.c_float, (FEATURES**-0.5, 0, 0))]
        for pair in cache.astype(np.float16):
            operands = given, *map(self.tensor, pair), mask
            self.result = self.call("flash_attn_ext", self.context, *operands, *numbers)
            self.call("build_forward_expand", self.graph, self.result)
        self.shape = query.shape[2], HEADS, FEATURES

    def call(self, name, *arguments):
        function = getattr(self.library, f"ggml_{name}")
        function.restype = ctypes.c_void_p
        return ctypes.c_void_p(function(*arguments))

    def tensor(self, array):
        kind, sizes = int(array.dtype == np.float16), map(ctypes.c_int64, array.shape[::-1])
        tensor = self.call("new_tensor_3d", self.context, kind, *sizes)
        ctypes.memmove(self.call("get_data", tensor), array.tobytes(), array.nbytes)
        return tensor

    def run(self):
        self.call("graph_compute_with_ctx", self.context, self.graph, self.threads)

    def last_layer(self):
        data = ctypes.cast(self.call("get_data", self.result), ctypes.POINTER(ctypes.c_float))
        return np.ctypeslib.as_array(data, self.shape).swapaxes(0, 1).copy()


def least_seconds(function, clock):
    def once():
        start = clock()
        function()
        sg.synchronize()
        return clock() - start

    time.sleep(0.03)  # lets the other side's threads stop spinning
    return min(once() for _ in range(3))


def compare(queries, keys, options, report):
    random, pages, layers = np.random.default_rng(0), keys // PAGE, LAYERS if queries < 64 else 2
    query = random.standard_normal((1, HEADS, queries, FEATURES), np.float32)
    cache = random.standard_normal((layers, 2, KEY_HEADS, keys, FEATURES), np.float32)
    own, table = np.arange(keys - queries, keys).reshape(1, 1, -1, 1), random.permutation(pages)
    pool = np.moveaxis(cache.reshape(*cache.shape[:3], pages, PAGE, FEATURES), 3, 0)
    pool, dtype = pool[np.argsort(table)], getattr(sg, options.cache)
    shared = sg.asarray(query), sg.asarray(own)
    ours = functools.partial(
        sg.jit(paged), *shared, sg.asarray(pool, dtype=dtype), sg.asarray(table[None])
    )
    plain = functools.partial(sg.jit(contiguous), *shared, sg.asarray(cache, dtype=dtype))
    name, result = f"{queries} x {keys}, {layers} layers", ours()[-1].numpy()[0]
    check(name, result, plain()[-1].numpy()[0], 1e-5)
    peers = {"contiguous": plain}
    if options.ggml:
        ggml = Ggml(options.ggml, options.threads, query, own, cache)
        ggml.run()
        check(name, result, ggml.last_layer(), 5e-2)  # it sums in float16
        peers["llama.cpp"] = ggml.run
    clock = time.process_time if options.cpu_time else time.perf_counter
    timers = [functools.partial(least_seconds, x, clock) for x in (ours, *peers.values())]
    first, *others = in_turns(timers, 7)
    for peer, seconds in zip(peers, others, strict=True):
        report.add_times(name, first, seconds, peer)
    if options.ggml:
        ggml.call("free", ggml.context)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--cache", default="float32", help="the dtype of our caches")
    parser.add_argument("--ggml", type=pathlib.Path, help="the folder with libggml-cpu")
    parser.add_argument("--cpu-time", action="store_true", help="for one thread on a busy machine")
    options = parser.parse_args()
    sg.set_defaults(device=options.device)
    options.threads = get_device("cpu").target.cores
    report = Report(f"Paged attention on {options.device}, with a {options.cache} cache")
    for queries, keys in WORK:
        compare(queries, keys, options, report)
    report.print()


if __name__ == "__main__":
    main()
