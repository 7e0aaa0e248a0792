"""The CPU's products: every way to read an operand, for every kind of register."""

import dataclasses
import itertools

import llvmlite.binding as llvm
import numpy as np
import pytest
from helpers import assert_close, check, plan_of, sample

import snuggrad as sg
from snuggrad.fusion.kernel import Contraction
from snuggrad.fusion.weight_packing import panel_width
from snuggrad.generators.families import default_configs, generate
from snuggrad.generators.matmul.cpu import PackedMatmul
from snuggrad.runtime.buffer import Buffer
from snuggrad.runtime.device import Launch, Region
from snuggrad.runtime.registry import get_device

REGISTERS = {"avx512": (64, 32), "avx2": (32, 16), "neon": (16, 32)}


@pytest.fixture(autouse=True)
def _on_the_cpu():
    with sg.config(device="cpu"):
        yield


def target_with(registers):
    size, count = REGISTERS[registers]
    return dataclasses.replace(get_device().target, vector_bytes=size, vector_registers=count)


def windows(xp, image, step=1):
    """(pixels, taps x channels) of a channels-last image, as a view."""
    if xp is np:
        image = np.pad(image, [(0, 0), (1, 1), (1, 1), (0, 0)])
        view = np.lib.stride_tricks.sliding_window_view(image, (3, 3), (1, 2))[:, ::step, ::step]
        return view.transpose(0, 1, 2, 4, 5, 3).reshape(-1, 9 * image.shape[3])
    from snuggrad.frontend.base.handle import node_of, wrap
    from snuggrad.graph import build

    node = build.pad(build.pad(node_of(image), 1, 1, 1, 0), 2, 1, 1, 0)
    node = build.windows(build.windows(node, 2, 3, step, 1), 1, 3, step, 1)
    return wrap(build.permute(node, (0, 1, 3, 2, 4, 5))).reshape(-1, 9 * image.shape[3])


def from_panels(xp, panels, columns):
    return xp.permute_dims(panels, (1, 0, 2)).reshape(panels.shape[1], -1)[:, :columns]


CASES = {
    "plain": (lambda xp, a, b, c: a @ b + c, [(2, 45, 150), (2, 150, 67), (2, 45, 67)]),
    "transposed": (lambda xp, a, b: a.T @ b.T, [(130, 53), (52, 130)]),
    "strided": (lambda xp, a, b: a[::-1, ::3] @ b[:, 1::2], [(20, 99), (33, 70)]),
    "panels": (lambda xp, a, b: a @ from_panels(xp, b, 125), [(13, 70), (2, 70, 64)]),
    "windows": (lambda xp, x, w: windows(xp, x) @ w, [(2, 7, 5, 48), (432, 20)]),
    "three channels": (lambda xp, x, w: windows(xp, x, 2) @ w, [(1, 9, 9, 3), (27, 16)]),
    "transposed windows": (lambda xp, x, g: windows(xp, x).T @ g, [(2, 5, 7, 16), (70, 24)]),
    "padded with ones": (
        lambda xp, a, b: xp.pad(a, [(1, 2), (0, 0)], constant_values=1) @ b,
        [(9, 20), (20, 9)],
    ),
}


def call_of(case, target):
    function, shapes = CASES[case]
    arrays = [sample(*shape) for shape in shapes]
    (call,) = plan_of(lambda *xs: function(sg, *xs), *arrays, target=target).calls
    assert isinstance(call.kernel.anchor, Contraction)
    # The kernel has no base offsets: a launch passes each operand from its displacement on.
    operands = [
        arrays[x.op.slot].ravel()[call.displacements.get(number, 0) :]
        for number, x in enumerate(call.reads)
    ]
    return call, operands, function(np, *arrays)


def run(source, arrays, like):
    device = get_device()
    buffers = [Buffer(device, x.size, sg.float32) for x in (*arrays, like)]
    for buffer, array in zip(buffers, (*arrays, np.full_like(like, np.nan)), strict=True):
        buffer.write(array.ravel())
    regions = [Region(buffer.block, 0) for buffer in buffers]
    device.record([Launch(source, device.compile(source), regions)]).run()
    return buffers[-1].read().reshape(like.shape)


@pytest.mark.parametrize("case", CASES)
def test_each_way_to_read_the_operands_gives_the_product(case):
    ways = itertools.product((False, True), repeat=2)
    for registers, (packs_left, packs_right), block_k in zip(
        ("avx512", "avx2", "neon", "avx2"), ways, (32, 512, 24, 64), strict=True
    ):
        target = target_with(registers)
        call, arrays, expected = call_of(case, target)
        default = PackedMatmul.default(call.kernel, target)
        assert default.is_legal(call.kernel, target)
        knobs = {"packs_left": packs_left, "packs_right": packs_right, "block_k": block_k}
        config = dataclasses.replace(default, **knobs, prefetches=True, row_blocks=2)
        config = config if config.is_legal(call.kernel, target) else default
        assert_close(run(generate(call.kernel, config, target), arrays, expected), expected)


@pytest.mark.parametrize(
    ("case", "packs"),
    [("panels", (False, False)), ("transposed", (True, True)), ("padded with ones", (True, False))],
)
def test_only_what_lies_badly_is_packed(case, packs):
    target = target_with("avx512")
    config = PackedMatmul.default(call_of(case, target)[0].kernel, target)
    assert (config.packs_left, config.packs_right) == packs


@pytest.mark.parametrize("registers", REGISTERS)
def test_a_short_product_is_finished_in_registers(registers):
    """With remainder rows and a residual. Each vector of a tile then has a store of its own."""
    target, arrays = target_with(registers), [sample(2, 1003, 16), sample(16, 192), sample(192)]
    arrays.append(sample(2006, 192))
    (call,) = plan_of(
        lambda a, b, bias, x: sg.maximum(a.reshape(-1, 16) @ b + bias, 0) + x,
        *arrays,
        target=target,
    ).calls
    config = dataclasses.replace(
        PackedMatmul.default(call.kernel, target), rows=4, prefetches=False
    )
    source = generate(call.kernel, config, target)
    assert source.text.count("getelementptr float, ptr %p4,") == (4 + 2) * config.vectors
    expected = np.maximum(arrays[0].reshape(-1, 16) @ arrays[1] + arrays[2], 0) + arrays[3]
    operands = [arrays[x.op.slot] for x in call.reads]
    assert_close(run(source, operands, expected), expected)


def test_a_vector_streams_prepacked_weights_panel_by_panel():
    target, arrays = target_with("avx512"), (sample(1, 90), sample(7, 90, 48))
    (call,) = plan_of(lambda a, b: a @ from_panels(sg, b, 330), *arrays, target=target).calls
    config = default_configs(call.kernel, target)[0]
    assert config.is_legal(call.kernel, target) and config.strip * config.lanes == 48
    expected = arrays[0] @ from_panels(np, arrays[1], 330)
    assert_close(run(generate(call.kernel, config, target), arrays, expected), expected)


def test_padding_is_zero_whatever_lies_beside_it():
    image, weights = np.ones((1, 4, 4, 16), np.float32), np.ones((144, 16), np.float32)
    image[0, 1, 3] = np.inf  # in memory, the left neighbour of pixel (2, 0)
    result = windows(sg, sg.asarray(image)) @ sg.asarray(weights)
    np.testing.assert_array_equal(result.numpy(), windows(np, image) @ weights)


def test_dynamic_sizes_are_read_in_place():
    rows, depth = sg.Dim("rows", max=40), sg.Dim("depth", max=700)
    product = sg.jit(lambda a, b: a @ b, dynamic={"a": {0: rows, 1: depth}, "b": {0: depth}})
    for m, k in [(2, 3), (13, 700), (40, 353)]:
        a, b = sample(m, k), sample(k, 70)
        assert_close(product(a, b), a @ b)


@pytest.mark.parametrize(("registers", "width"), [("avx512", 64), ("avx2", 16), ("neon", 16)])
def test_panels_follow_the_registers(registers, width):
    assert panel_width(1024, sg.float32, target_with(registers)) == width


@pytest.mark.parametrize(
    ("registers", "triple", "processor", "instruction"),
    [
        ("avx512", "x86_64-linux-gnu", "skylake-avx512", "vfmadd"),
        ("avx2", "x86_64-linux-gnu", "haswell", "vfmadd"),
        ("neon", "aarch64-linux-gnu", "neoverse-n1", "fmla"),
    ],
)
def test_the_tile_stays_in_registers_on_other_processors(registers, triple, processor, instruction):
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    target = target_with(registers)
    kernel = plan_of(lambda a, b: a @ b, sample(96, 256), sample(256, 256)).calls[0].kernel
    config = PackedMatmul.default(kernel, target)
    machine = llvm.Target.from_triple(triple).create_target_machine(cpu=processor, opt=2)
    module = llvm.parse_assembly(generate(kernel, config, target).text)
    passes = llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(speed_level=2))
    passes.getModulePassManager().run(module, passes)
    blocks = machine.emit_assembly(module).split("\n.LBB")
    loop = max(blocks, key=lambda block: block.count(instruction))
    loop = loop[loop.index(instruction) : loop.rindex(instruction)]
    assert loop.count(instruction) >= config.rows * config.vectors - 1
    assert "(%rsp)" not in loop
    assert "[sp" not in loop


@pytest.mark.parametrize("dtype", [sg.float32, sg.int8, sg.bool, sg.float64, sg.bfloat16], ids=str)
def test_near_lanes_are_shuffled_into_place(dtype):
    views = [
        lambda xp, x: x[:, ::2],
        lambda xp, x: x[:, ::-9],
        lambda xp, x: xp.repeat(x, 2, axis=1)[::-1, ::-1],
        lambda xp, x: xp.pad(x[:, 1::3], [(1, 1), (0, 0)]),
    ]
    check(lambda xp, x: [view(xp, x) for view in views], sample(3, 576, dtype=dtype))


def test_a_padded_stride_may_read_a_fixed_part_of_a_dynamic_tensor():
    def padded(x):
        return sg.nn.functional.pad(x[0, ::2], (3, 2))

    x, dynamic = sample(3, 40), {"x": {0: sg.Dim("rows", min=1, max=9)}}
    assert_close(sg.jit(padded, dynamic=dynamic)(sg.asarray(x)), np.pad(x[0, ::2], (3, 2)))


def test_short_strides_need_no_gather():
    target, kernel = target_with("avx512"), plan_of(lambda x: x[::3], sample(960)).calls[0].kernel
    assert "gather" not in generate(kernel, default_configs(kernel, target)[0], target).text


@pytest.mark.parametrize("dtype", [sg.float32, sg.float64, sg.bool, sg.float16], ids=str)
def test_squares_are_transposed_in_registers(dtype):
    def moved(xp, x, y):
        first = xp.permute_dims(x, (0, 2, 1))
        padded = xp.pad(xp.permute_dims(x[:, 2:], (0, 2, 1)), [(0, 0), (0, 0), (1, 1)])
        return xp.where(y, first, padded), xp.permute_dims(x, (2, 1, 0))[::-1]

    check(moved, sample(3, 70, 83, dtype=dtype), sample(3, 83, 70, dtype=sg.bool))


@pytest.mark.parametrize("dtype", [sg.float32, sg.float64, sg.uint8], ids=str)
@pytest.mark.parametrize("colours", [2, 3, 4])
def test_few_columns_are_interleaved(colours, dtype):
    def moved(xp, x, y):
        image = xp.pad(xp.permute_dims(x, (0, 2, 3, 1)), [(0, 0), (1, 0), (2, 1), (0, 0)])
        return image + y, image * 2

    check(moved, sample(2, colours, 5, 19, dtype=dtype), sample(colours, dtype=dtype))


def test_few_columns_take_dynamic_rows():
    turn = sg.jit(lambda x: x.T + 1, dynamic={"x": {1: sg.Dim("rows", max=90)}})
    for rows in (2, 17, 90):
        assert_close(turn(sample(3, rows)), sample(3, rows).T + 1)


def test_a_tile_on_avx2_spans_several_narrow_panels():
    target = dataclasses.replace(get_device().target, vector_bytes=32, vector_registers=16)
    target = dataclasses.replace(target, has_fma=True)
    arrays = sample(50, 70), sample(3, 70, 8)
    (call,) = plan_of(lambda a, b: a @ from_panels(sg, b, 24), *arrays, target=target).calls
    config = default_configs(call.kernel, target)[0]
    assert (config.rows, config.vectors, config.packs_right) == (4, 3, False)
    expected = arrays[0] @ from_panels(np, arrays[1], 24)
    source = generate(call.kernel, config, target)
    assert_close(run(source, [x.ravel() for x in arrays], expected), expected)


@pytest.mark.parametrize("bound", [90, 1 << 12], ids=["small", "large enough to prefetch"])
def test_a_transposing_map_takes_dynamic_sizes(bound):
    sizes = {0: sg.Dim("rows", max=bound), 1: sg.Dim("columns", max=bound)}
    turn = sg.jit(lambda x: x.T + 1, dynamic={"x": sizes})
    for shape in [(2, 3), (65, 17), (90, 90)]:
        assert_close(turn(sample(*shape)), sample(*shape).T + 1)


@pytest.mark.parametrize("case", ["strided", "transposed", "three channels"])
def test_pairs_of_bfloat16_give_the_exact_sums(case):
    """Small integers, so that no order of summation rounds. Two cases have an odd K."""
    if not get_device().target.has_bfloat16_dot:
        pytest.skip("needs a processor with a fast vdpbf16ps")
    function, shapes = CASES[case]
    shapes = [(100, 99), (33, 70)] if case == "strided" else shapes
    shapes = [(3, 9, 9, 3), (27, 16)] if case == "three channels" else shapes
    arrays = [np.sign(sample(*shape, seed=n)) for n, shape in enumerate(shapes)]
    halves = [x.astype(sg.bfloat16.numpy) for x in arrays]
    kernel, target = (
        plan_of(lambda *x: function(sg, *x), *halves).calls[-1].kernel,
        get_device().target,
    )
    assert "dpbf16ps" in generate(kernel, PackedMatmul.default(kernel, target), target).text
    result = function(sg, *map(sg.asarray, halves)).astype(sg.float32)
    np.testing.assert_array_equal(result.numpy(), function(np, *arrays))
