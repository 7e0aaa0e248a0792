"""Whole C programs on an export: how they build, what they link to, and other processors."""

import platform
import re
import sys

import numpy as np
import pytest
from c_export import build, c_compiler, needs, on_posix, run
from helpers import assert_close, sample

import snuggrad as sg
from snuggrad import nn
from snuggrad.export.processors import NAMED, obstacle
from snuggrad.nn import functional as F

pytestmark = on_posix
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")
on_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="needs x86-64")
IDS = np.arange(37) * 7 % 50


def encoder():
    """It has a lookup, products on several threads, attention, 16-bit floats and libm's calls."""
    sg.random.seed(0)
    table, layer = nn.Embedding(50, 64), nn.Linear(64, 192)

    @sg.jit(dynamic={"ids": {0: sg.Dim("length", min=1, max=64)}})
    def encode(ids):
        q, k, v = (layer(table(ids))[None, :, n : n + 64] for n in (0, 64, 128))
        mixed = F.scaled_dot_product_attention(q, k, v)[0]
        return sg.atan(mixed) + sg.floor(table(ids)).astype(sg.float16)

    return encode


def result_of(folder, *command):
    IDS.tofile(folder / "ids")
    printed = run(*command, *(folder / x for x in ("weights.bin", "ids", "result")))
    return np.fromfile(folder / "result", np.float32).reshape(len(IDS), 64), printed


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    (encode := encoder()).export(folder := tmp_path_factory.mktemp("c") / "small", IDS)
    return folder, encode(IDS).numpy()


def test_the_example_builds_with_cmake(exported):
    folder, expected = exported
    run(needs("cmake"), "-S", folder, "-B", folder / "build")
    run("cmake", "--build", folder / "build")
    result, printed = result_of(folder, folder / "build" / "example")
    np.testing.assert_array_equal(result, expected)
    assert printed.stdout.startswith(f"out: {expected[0, 0]:.9g} ")


@on_linux
def test_it_links_only_to_the_c_libraries(exported):
    for path in (build(exported[0]), exported[0] / "libsg_small.so"):
        dynamic = run(needs("readelf"), "-d", path).stdout
        assert "TEXTREL" not in dynamic
        assert set(re.findall(r"NEEDED.*\[lib(\w+)", dynamic)) <= {"c", "m", "pthread"}


@on_linux
def test_nothing_is_allocated_after_the_threads_start(exported):
    main = """
    #include <stdatomic.h>
    #include <stdio.h>
    #include "sg_small.h"
    static atomic_int count;
    #define COUNTED(name, parameters, ...) \\
      void *__libc_##name parameters; \\
      void *name parameters { count++; return __libc_##name(__VA_ARGS__); }
    COUNTED(malloc, (size_t n), n)
    COUNTED(calloc, (size_t n, size_t m), n, m)
    COUNTED(realloc, (void *p, size_t n), p, n)
    COUNTED(memalign, (size_t n, size_t m), n, m)
    void *__real_mmap(void *, size_t, int, int, int, long);
    void *__wrap_mmap(void *a, size_t b, int c, int d, int e, long f) {
      count++;
      return __real_mmap(a, b, c, d, e, f);
    }
    static char arena[SG_SMALL_ARENA_BYTES];
    static int64_t ids[SG_SMALL_RUN_MAX_N_LENGTH];
    static float out[64 * 64];
    int main(int argc, char **argv) {
      sg_small *model;
      snuggrad_options options = {.weights_path = argv[argc - 1]};
      options.arena = arena, options.arena_bytes = sizeof arena;
      int failures = sg_small_create(&model, &options).code, before = count;
      for (int n = 0; n <= 65; n++) failures += !!sg_small_run(model, ids, out, n).code;
      ids[0] = 50;
      failures += !!sg_small_run(model, ids, out, 1).code;
      int during = count - before;
      sg_small_destroy(model);
      printf("%d %d %d", before > 0, during, failures);
    }"""
    if platform.libc_ver()[0] != "glibc":
        pytest.skip("needs glibc")
    program = build(exported[0], main, "-Wl,--wrap=mmap")
    assert run(program, exported[0] / "weights.bin").stdout == "1 0 3"


def test_a_forked_child_can_call_and_destroy(exported):
    main = """
    #define _POSIX_C_SOURCE 200809L
    #include <string.h>
    #include <sys/wait.h>
    #include <unistd.h>
    #include "sg_small.h"
    static int64_t ids[64];
    static float out[2][64 * 64];
    int main(int argc, char **argv) {
      sg_small *model;
      int status;
      sg_small_create(&model, &(snuggrad_options){.weights_path = argv[argc - 1]});
      sg_small_run(model, ids, out[0], 64);
      if (fork()) return wait(&status) < 0 || status;
      alarm(60);
      sg_small_run(model, ids, out[1], 64);
      sg_small_destroy(model);
      return !!memcmp(out[0], out[1], sizeof out[0]);
    }"""
    assert run(build(exported[0], main), exported[0] / "weights.bin").returncode == 0


def test_two_exports_in_one_program_of_cpp(tmp_path):
    main = """
    #include <cstdio>
    #include "timer/sg_timer.h"
    #include "status/sg_status.h"
    int main() {
      sg_timer *a; sg_status *b; snuggrad_options options{}; float x = 3, y, z;
      options.weights_path = "timer/weights.bin", sg_timer_create(&a, &options);
      std::printf("%d ", sg_status_create(&b, &options).code == SNUGGRAD_BAD_WEIGHTS && !b);
      options.weights_path = "status/weights.bin", sg_status_create(&b, &options);
      sg_timer_run(a, &x, &y), sg_status_run(b, &y, &z);
      std::printf("%g", z);
    }"""
    for name, factor in (("timer", 2), ("status", 5)):
        weight = sg.asarray(np.float32([factor]))
        sg.jit(lambda x: x * weight).export(tmp_path / name, sample(1))  # noqa: B023
        run(*c_compiler(), "-c", f"{name}/sg_{name}.c", cwd=tmp_path)
    objects = [*tmp_path.glob("**/*.o")]
    command = needs("c++"), "-Wall", "-Werror", *objects, "-xc++", "-", "-lm", "-pthread"
    run(*command, input=main, cwd=tmp_path)
    assert run(tmp_path / "a.out", cwd=tmp_path).stdout == "1 30"


def test_names_stay_text(tmp_path):
    names = ["*/ int", 'a"b\\', "a b", "a_b", "A-B", "é世\n#x", "??/", "", "t", "errno", "%n\0"]
    dims = [sg.Dim(x, min=1, max=9) for x in names]
    count = {names[0]: sg.zeros(1)}

    def function(batch):
        count[names[0]][...] = 1
        return {x: own + batch[names[0]][0] for x, own in batch.items()}

    dynamic = {"batch": {x: {0: dim} for x, dim in zip(names, dims, strict=True)}}
    batch, folder = {x: sample(2) for x in names}, tmp_path / '9 "*é $(x);'
    sg.jit(function, dynamic=dynamic).export(folder, batch)
    assert [*sg.load_exported(folder)(batch)] == names
    assert not re.search(r'["\\?%é]', (folder / "sg_9_e_x.h").read_text().replace('"C"', ""))
    assert run(build(folder), folder / "weights.bin").stdout.count(": 0 0\n") == len(names)


def test_a_function_without_kernels(tmp_path):
    sg.jit(lambda x: x).export(tmp_path, sample(2))
    assert run(build(tmp_path), tmp_path / "weights.bin").stdout == "out: 0 0\n"
    assert sg.load_exported(tmp_path)(np.ones(2, np.float32)).tolist() == [1, 1]


def test_a_compiler_that_fails_loses_nothing(tmp_path, monkeypatch):
    sg.jit(sg.exp).export(tmp_path, sample(2))
    monkeypatch.setenv("CC", "false")
    with pytest.warns(match="could not link"):
        sg.jit(sg.negative).export(tmp_path, sample(2))
    assert not [*tmp_path.glob("lib*")]  # which would be the last export's
    assert sg.load_exported(tmp_path)(np.ones(2, np.float32)).tolist() == [-1, -1]


@on_linux
@on_x86
@pytest.mark.parametrize("level", [x for x in NAMED if x.startswith("x86")])
def test_levels_of_x86(level, exported, tmp_path):
    encoder().export(tmp_path, IDS, target=level)
    if not (reason := obstacle(NAMED[level])):
        result, _ = result_of(tmp_path, build(tmp_path))
        assert_close(result, exported[1])
        return np.testing.assert_array_equal(sg.load_exported(tmp_path)(IDS).numpy(), result)
    with pytest.raises(sg.SnuggradError, match=reason):
        sg.load_exported(tmp_path)
    assert "lacks" in run(build(tmp_path), tmp_path / "weights.bin", check=False).stderr


@on_linux
@on_x86
def test_it_is_clean_under_valgrind(exported, tmp_path):
    command = needs("valgrind"), "-q", "--error-exitcode=9", "--leak-check=full"
    encoder().export(
        tmp_path, IDS, target="x86-64-v2" if obstacle(NAMED["x86-64-v3"]) else "x86-64-v3"
    )
    result, printed = result_of(tmp_path, *command, "--fair-sched=yes", build(tmp_path))
    assert not printed.stderr
    assert_close(result, exported[1])


@pytest.mark.parametrize(
    ("target", "enough", "too_old", "lacking"),
    [
        ("aarch64", "cortex-a53", None, None),
        ("aarch64-dotprod", "neoverse-n1", "cortex-a53", "lse"),
        ("x86-64", "qemu64", None, None),
        ("x86-64-v2", "Nehalem", "core2duo", "sse4.1"),
        ("x86-64-v3", "Haswell", "SandyBridge", "fma"),
    ],
)
def test_under_qemu(target, enough, too_old, lacking, exported, tmp_path):
    architecture = NAMED[target].triple.partition("-")[0]
    qemu, compiler = needs(f"qemu-{architecture}"), needs(f"{architecture}-linux-gnu-gcc")
    encoder().export(tmp_path, IDS, target=target)
    assert [*tmp_path.glob("lib*.so")]
    program = build(tmp_path, None, "-static", compiler=[compiler])
    assert_close(result_of(tmp_path, qemu, "-cpu", enough, program)[0], exported[1])
    if too_old:
        done = run(qemu, "-cpu", too_old, program, tmp_path / "weights.bin", check=False)
        assert done.returncode == 1 and f"lacks {lacking}" in done.stderr
