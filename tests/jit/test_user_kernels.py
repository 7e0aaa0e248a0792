import math

import numpy as np
import pytest
from helpers import CUDA_TARGET, assert_close, plan_of, sample

import snuggrad as sg
from snuggrad.core.errors import CompileError
from snuggrad.generators.families import generate
from snuggrad.generators.user_kernel import AsWritten
from snuggrad.search.work_group_size import candidates

PRELUDES = {
    "opencl": """
        #define KERNEL __kernel
        #define GLOBAL __global
        #define LOCAL __local
        #define WAIT barrier(CLK_LOCAL_MEM_FENCE)
        #define X get_global_id(0)
        #define Y get_global_id(1)
        #define THREAD get_local_id(0)
        #define WIDTH get_local_size(0)
    """,
    "cuda": """
        #define KERNEL extern "C" __global__ __launch_bounds__(1024)
        #define GLOBAL
        #define LOCAL __shared__
        #define WAIT __syncthreads()
        #define X (blockIdx.x * blockDim.x + threadIdx.x)
        #define Y (blockIdx.y * blockDim.y + threadIdx.y)
        #define THREAD threadIdx.x
        #define WIDTH blockDim.x
    """,
}
KERNELS = """
KERNEL void axpy(GLOBAL float* out, float a, GLOBAL const float* x, GLOBAL const float* y) {
  out[X] = a * x[X] + y[X];
}
KERNEL void turn(GLOBAL const float* x, GLOBAL float* out, GLOBAL long* at, int rows, long base) {
  out[X * rows + Y] = x[Y * 8 + X];
  at[Y * 8 + X] = base + Y * 8 + X;
}
KERNEL void flip(GLOBAL float* out, GLOBAL const float* x) {
  LOCAL float tile[8];
  tile[THREAD] = x[X];
  WAIT;
  out[X] = tile[7 - THREAD];
}
KERNEL void width(GLOBAL int* out) { out[X] = WIDTH; }
KERNEL void vandal(GLOBAL float* out, GLOBAL float* x) { out[X] = x[X]++; }
"""


@pytest.fixture
def build(compiled):
    if compiled == "cpu":
        pytest.skip("it takes no C")
    return lambda name: sg.kernel(PRELUDES[compiled.split(":")[0]] + KERNELS, name)


def test_tensors_and_numbers_and_other_numbers_compile_nothing(build):
    axpy, a = build("axpy"), sample(4, 4)
    x, out = sg.asarray(a), sg.Spec((4, 4))
    assert_close(axpy(out, np.float32(2), x.T, sg.ones(16), threads=16, group=8), 2 * a.T + 1)
    before = sg.counters().compiles
    assert_close(axpy(out, np.float32(-3), x, x * 1, threads=16, group=8), -2 * a)
    assert sg.counters().compiles - before <= 1  # for `x * 1`
    assert 0 < axpy.time(out, np.float32(1), x, x, threads=16, group=8) < 5


@pytest.mark.parametrize("wrap", [lambda f: f, sg.jit], ids=["plain", "jit"])
def test_several_outputs_and_two_axes(build, wrap):
    turn, a = build("turn"), sample(6, 8)
    outputs = sg.Spec((8, 6)), sg.Spec((48,), sg.int64)

    def both(x):
        return turn(x, *outputs, np.int32(6), np.int64(-(2**40)), threads=(8, 6), group=(4, 2))

    x, before = sg.asarray(a), sg.counters().launches
    turned, at = wrap(both)(x)
    assert_close(turned, a.T)
    assert_close(at, np.arange(48) - 2**40)
    assert sg.counters().launches == before + 1
    assert_close(wrap(lambda x: both(x)[0])(x), a.T)


def test_a_tensor_filled_with_a_changing_number_is_read_whole(build):
    flip = build("flip")
    flipped = sg.jit(lambda value: flip(sg.Spec((16,)), sg.full(16, value), threads=16, group=8))
    for value in (1.0, 2.0, 3.0):
        assert flipped(value).tolist() == [value] * 16


def test_among_generated_kernels_and_state_under_jit(build):
    flip, a = build("flip"), sample(2, 8)

    @sg.jit
    def step(x):
        x[...] = flip(sg.Spec(x.shape), x, threads=16, group=8)
        return flip(sg.Spec(x.shape), x * 2, threads=16, group=8) + 1

    x, before = sg.asarray(a), sg.counters()
    assert "flip" in " ".join(step.plan(x).kernels) and sg.counters() == before
    for _ in range(3):
        assert_close(step(x), 2 * a + 1)
        assert_close(x, a := a[:, ::-1])


def test_a_group_is_searched_for_once(build):
    width, before = build("width"), sg.counters().candidates_timed
    (found,) = set(width(sg.Spec((96,), sg.int32), threads=96).tolist())
    timed = sg.counters().candidates_timed - before
    assert 96 % found == 0 and timed > 1
    assert sg.jit(lambda: width(sg.Spec((96,), sg.int32), threads=96))().tolist() == [found] * 96
    assert sg.counters().candidates_timed - before == timed


@pytest.mark.parametrize("threads", [(1,), (97,), (1 << 20,), (48, 1000), (7, 64, 64)])
def test_candidate_groups_are_legal(threads):
    for most in (1, 32, 1024):
        assert (groups := candidates(threads, most, (1024, 1024, 16)))
        assert all(group[2] <= 16 for group in groups if len(group) == 3)
        assert all(math.prod(group) <= most for group in groups)
        assert not any(n % each for group in groups for n, each in zip(threads, group, strict=True))


def test_a_kernel_that_could_write_to_an_input_does_not_build(build):
    x = sg.asarray([1.0])
    with pytest.raises(CompileError, match=r"const|qualifier|conversion"):
        build("vandal")(sg.Spec((1,)), x, threads=1)
    assert x.tolist() == [1]


def test_a_gradient_through_it_raises(build):
    x = sg.asarray(sample(16), requires_grad=True)
    loss = (build("flip")(sg.Spec((16,)), x, threads=16, group=8) * x).sum()
    with pytest.raises(sg.SnuggradError, match="no gradient"):
        loss.backward()


def test_mistakes_are_named(build):
    flip, x, out = build("flip"), sg.asarray(sample(16)), sg.Spec((16,))
    for mistake, message in [
        (lambda: sg.kernel(KERNELS, "flip", "cpu"), "opencl or cuda"),
        (lambda: sg.kernel("void f( {", "f"), r"(?s)error.*void f\( \{"),
        (lambda: build("missing"), "no kernel named"),
        (lambda: build("flip(); //"), "no kernel named"),
        (lambda: flip(out, 1.5, threads=16), "Argument 1 of flip is a float"),
        (lambda: flip(x, x, threads=16), "no output"),
        (lambda: flip(out, threads=16, group=8), "too few"),
        (lambda: flip(out, x.to("cpu"), threads=16), "is on cpu"),
        (lambda: flip(out, x[:0], threads=16), "empty"),
        (lambda: flip(out, x, threads=0), "threads must be"),
        (lambda: flip(out, x, threads=16, group=5), "must divide"),
        (lambda: flip(out, x, threads=1 << 20, group=1 << 20), "too large"),
        (lambda: sg.jit(lambda x: flip.time(out, x, threads=16))(x), "inside jit"),
    ]:
        with pytest.raises(sg.SnuggradError, match=message):
            mistake()


def test_cuda_wrappers_compile_without_a_gpu(monkeypatch):
    compiler = pytest.importorskip("snuggrad.runtime.cuda.compiler")
    from snuggrad.runtime.registry import get_device

    monkeypatch.setattr(get_device("meta"), "_target", CUDA_TARGET)
    monkeypatch.setattr("snuggrad.frontend.user_kernel.load_kernels", lambda *_: None)

    def cubin(name, *arguments):
        kernel = sg.kernel(PRELUDES["cuda"] + KERNELS, name, "meta")
        x = sg.asarray(sample(8), device="meta")
        plan = plan_of(
            lambda x: kernel(*[x if a is ... else a for a in arguments], threads=8),
            x,
            target=CUDA_TARGET,
        )
        source = generate(plan.calls[0].kernel, AsWritten((8,)), CUDA_TARGET)
        return compiler.compile_cuda(source.text, "sm_90")

    out = sg.Spec((8,))
    assert b"launch_turn" in cubin("turn", ..., out, out, np.int32(1), np.int64(-1))
    assert b"launch_flip" in cubin("flip", out, ...)
    with pytest.raises(CompileError, match="conversion"):
        cubin("vandal", out, ...)
