"""An export gives the bits that `jit` does, from C and from `load_exported`."""

import collections
import functools
import json
import shutil
import threading
import types

import numpy as np
import pytest
from c_export import (
    Code,
    Instance,
    Refused,
    assert_same_bits,
    has_opencl_in_c,
    on_posix,
    refused,
)
from helpers import run_python, sample
from programs import random_dynamic_program, random_inputs, random_program, region_steps

import snuggrad as sg
from snuggrad import nn, optim
from snuggrad.core import dtypes
from snuggrad.frontend.base import pytree
from snuggrad.nn import functional as F

pytestmark = [on_posix, pytest.mark.filterwarnings("ignore:.*could not link.*CL/cl.h")]
ROWS = sg.Dim("rows", min=1, max=40)


class InPython:
    """`load_exported`, called as `Instance` is."""

    def __init__(self, folder):
        self.loaded = sg.load_exported(folder)

    def __call__(self, *arrays, **sizes):
        function = self.loaded.functions["run"]._function
        tensors = [sg.asarray(x) for x in arrays]
        integers = {route[0]: sizes[x.text] for route, x in function.integers}
        results = pytree.flatten(self.loaded(*tensors, **integers))[0]
        for array, tensor in zip(arrays, tensors, strict=True):
            array[...] = tensor.numpy()
        return [x.numpy() for x in results]


@pytest.fixture(params=["c", "python"])
def opened(request, compiled):
    """Makes an instance of an export for the default device."""
    if compiled == "cuda":
        pytest.skip("there is no export for CUDA")
    if request.param == "c" and compiled.startswith("opencl") and not has_opencl_in_c():
        pytest.skip("needs OpenCL's header, and a driver that the system's loader finds")
    return Instance if request.param == "c" else InPython


def failing(opened, code, error):
    return refused(code) if opened is Instance else pytest.raises(error)


def classifier():
    sg.random.seed(0)
    return nn.Sequential(nn.Linear(24, 64), nn.GELU(), nn.Dropout(0.25), nn.Linear(64, 10))


def training_step(model):
    optimizer = optim.AdamW(model.parameters(), lr=0.01)

    @sg.jit(dynamic={"x": {0: ROWS}, "y": {0: ROWS}})
    def step(x, y):
        loss = F.cross_entropy(model(x), y)
        loss.backward()
        optimizer.step()
        return loss

    return step


def batch(rows):
    return sample(rows, 24, seed=rows), np.arange(rows) % 10


@pytest.mark.long("opencl")
def test_dynamic_sizes(opened, tmp_path):
    model = classifier().eval()
    predict = sg.jit(lambda x: F.softmax(model(x), -1), dynamic={"x": {0: ROWS}})
    predict.export(tmp_path, sg.Spec((3, 24)))
    instance = opened(tmp_path)
    for rows in (40, 1, 17):
        assert_same_bits(instance(x := sample(rows, 24), rows=rows), [predict(x)])
    for rows in (0, 41):
        with failing(opened, Code.BAD_SIZE, ValueError):
            instance(sample(rows, 24), rows=rows)


@pytest.mark.long("opencl")
def test_training_goes_on_from_the_state_at_export(opened, tmp_path):
    step = training_step(classifier())
    step(*batch(5))
    step.export(tmp_path, *batch(8))
    first, second = opened(tmp_path), opened(tmp_path)
    losses = []
    for rows in (8, 33, 2):
        x, y = batch(rows)
        with failing(opened, Code.BAD_INDEX, IndexError):  # which must change nothing
            first(x, y + 9, rows=rows)
        losses += first(x, y, rows=rows)
        assert_same_bits(losses[-1:], [step(x, y)])
    assert_same_bits(second(*batch(8), rows=8), losses[:1])


def test_a_cache_at_a_dynamic_position(opened, tmp_path):
    cache = sg.zeros((512, 32))

    @sg.jit(dynamic={"at": sg.Dim("at", max=511)})
    def append(row, at):
        cache[at] = row
        return cache[: at + 1].sum(0), cache[at // 2 :][:1]

    append.export(tmp_path, sample(32), 0)
    assert (tmp_path / "weights.bin").stat().st_size == 64  # zeros are not stored
    instance = opened(tmp_path)
    for at in (0, 1, 7, 511, 3):
        assert_same_bits(instance(row := sample(32, seed=at), at=at), append(row, at))


def test_a_bad_index_without_state(opened, tmp_path):
    table = sg.asarray(sample(10, 4))
    sg.jit(lambda ids: table[ids]).export(tmp_path, np.arange(3))
    instance = opened(tmp_path)
    for bad in (10, -11, 1 << 40):
        with failing(opened, Code.BAD_INDEX, IndexError):
            instance(np.array([0, bad, 1]))
        assert_same_bits(instance(np.array([9, -1, 0])), [table[np.array([9, -1, 0])]])


def test_a_bad_index_ends_a_loop_that_it_made_endless(opened, tmp_path):
    links = sg.asarray([0, 2, 3, 77])
    sg.jit(lambda at: sg.while_loop(lambda x: x != 5, lambda x: links[x], at)).export(
        tmp_path, np.array(1)
    )
    with failing(opened, Code.BAD_INDEX, IndexError):
        opened(tmp_path)(np.array(1))


def test_sizes_that_do_not_fit_each_other(opened, tmp_path):
    dynamic = {"x": {0: ROWS}, "at": sg.Dim("at", max=39)}
    sg.jit(lambda x, at: x[at], dynamic=dynamic).export(tmp_path, sample(3), 0)
    assert opened(tmp_path)(sample(3), rows=3, at=2) == [sample(3)[2]]
    with failing(opened, Code.BAD_SIZE, ValueError):
        opened(tmp_path)(sample(3), rows=3, at=3)


def test_results_that_are_inputs_weights_or_repeats(opened, tmp_path):
    weight, count = sg.asarray(sample(3)), sg.ones(2)

    def function(x, y):
        y += 1
        count[...] = 2 * count
        return x, y, weight, count, (z := x * weight), z, x[:0]

    sg.jit(function).export(tmp_path, x := sg.asarray(sample(3, seed=1)), x)
    results = opened(tmp_path)(x.numpy(), y := sample(3, seed=2))
    assert_same_bits([*results, y], [*function(x, own := sg.asarray(sample(3, seed=2))), own])


def test_every_dtype(opened, compiled, tmp_path):
    kinds = [x for x in dtypes.ALL if x.name in sg.__array_namespace_info__().dtypes() or x.is_half]
    arrays = [np.arange(5).astype(x.numpy) for x in kinds]
    function = sg.jit(lambda *xs: [sg.maximum(x, x[::-1]) for x in xs])
    function.export(tmp_path, *arrays)
    assert_same_bits(opened(tmp_path)(*arrays), function(*arrays))


def test_floats_that_have_become_parameters(opened, tmp_path):
    scaled = sg.jit(lambda x, rate: x * rate)
    for rate in (0.5, 0.25):
        scaled(x := sample(5), rate)
    scaled.export(tmp_path, x, 0.1)
    assert_same_bits(opened(tmp_path)(x), [scaled(x, 0.1)])


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.long("opencl")
def test_random_programs_with_regions(opened, compiled, seed, tmp_path):
    if compiled.startswith("opencl") and seed not in (1, 2):
        pytest.skip("too slow to compile")
    program = functools.partial(random_program, seed, steps=4, more=region_steps(sg) * 3)
    jitted, arrays = sg.jit(lambda *inputs: program(*inputs)), random_inputs(seed)
    jitted.export(tmp_path, *arrays)
    tensors, instance = [sg.asarray(x) for x in arrays], opened(tmp_path)
    for _ in range(2):
        assert_same_bits([*instance(*arrays), *arrays], [*jitted(*tensors), *tensors])


@pytest.mark.parametrize("seed", range(4))
def test_random_programs_with_empty_axes(seed, tmp_path):
    dynamic = {"x": {0: sg.Dim("rows", max=21)}, "count": sg.Dim("count", max=4)}
    jitted = sg.jit(functools.partial(random_dynamic_program, seed), dynamic=dynamic)
    jitted.export(tmp_path, sample(2, 5, dtype=sg.int32), 1)
    for instance in (InPython(tmp_path), Instance(tmp_path)):
        for rows, count in [(0, 2), (1, 0), (21, 4)]:
            x = sample(rows, 5, dtype=sg.int32)
            assert_same_bits(instance(x, rows=rows, count=count), jitted(x, count))


@pytest.mark.long("opencl")
def test_the_gradient_of_a_checkpointed_scan(opened, tmp_path):
    def gradient(xs):
        def loss(w):
            return sg.scan(lambda h, x: (sg.tanh(h @ w + x), None), sg.ones((64, 8)), xs)[0].sum()

        return sg.grad(loss)(weight)

    weight, options = sg.asarray(sample(8, 8) / 4), {"dynamic": {"xs": {0: ROWS}}}
    budget = sg.jit(gradient, **options).plan(sample(4, 8)).peak_bytes * 2 // 3
    (jitted := sg.jit(gradient, memory=budget, **options)).export(tmp_path, sample(4, 8))
    assert "for (int64_t step0" in next(tmp_path.glob("sg_*.c")).read_text()
    instance = opened(tmp_path)
    for rows in (1, 23, 40):
        assert_same_bits(instance(xs := sample(rows, 8), rows=rows), [jitted(xs)])


def test_a_users_kernel(opened, compiled, tmp_path):
    if not compiled.startswith("opencl"):
        pytest.skip("the CPU takes no kernels of users")
    source = """__kernel void scale(__global float* out, float a, __global const float* x) {
        size_t i = get_global_id(0) * 8 + get_global_id(1);  // "é" ??/ \\ */
        out[i] = a * x[i];
    }"""
    scale = sg.kernel(source, "scale")
    jitted = sg.jit(lambda x: scale(sg.Spec(x.shape), np.float32(3), x + 1, threads=(4, 8)))
    jitted.export(tmp_path, x := sample(32))
    assert_same_bits(opened(tmp_path)(x), [3 * (x + 1)])


@pytest.mark.parametrize("images", [True, "half"])
def test_images(opened, compiled, images, tmp_path):
    if not compiled.startswith("opencl"):
        pytest.skip("only OpenCL has images")
    w = sg.asarray(sample(32, 16))
    layers = sg.jit(lambda x: sg.tanh(x @ w.T) @ w)
    with sg.config(images=images):
        layers.export(tmp_path, sample(8, 16))
        expected = [layers(sample(8, 16, seed=n)) for n in range(3)]
    assert "{IMAGE" in next(tmp_path.glob("sg_*.c")).read_text()
    instance = opened(tmp_path)
    assert_same_bits([instance(sample(8, 16, seed=n))[0] for n in range(3)], expected)


def test_a_budget_holds(tmp_path):
    def wide(x):
        return sg.tanh(x @ first) @ second

    first, second, x = sg.asarray(sample(16, 2048)), sg.asarray(sample(2048, 4)), sample(512, 16)
    assert sg.jit(wide).plan(x).arena_bytes > 4e6
    (tight := sg.jit(wide, memory="1MB")).export(tmp_path, x)
    instance = Instance(tmp_path)
    assert instance.layout.device_bytes <= 1e6
    assert_same_bits(instance(x), [tight(x)])
    with pytest.raises(sg.OutOfMemoryError, match="budget"):
        sg.jit(wide, memory="100kB").export(tmp_path, x)
    assert_same_bits(Instance(tmp_path)(x), [tight(x)])  # the last export is whole


class TestFromC:
    @pytest.fixture(scope="class")
    @classmethod
    def folder(cls, tmp_path_factory):
        training_step(classifier()).export(folder := tmp_path_factory.mktemp("train"), *batch(8))
        return folder

    def test_state_moves_between_instances(self, folder):
        first, second = Instance(folder), Instance(folder, arena=None, threads=1)
        first(*batch(8), rows=8)
        second.call("write_state", first.state())
        assert_same_bits(second(*batch(9), rows=9), first(*batch(9), rows=9))
        assert_same_bits([second.state()], [first.state()])

    def test_the_header_says_where_state_lies(self, folder):
        instance, loaded = Instance(folder), sg.load_exported(folder)
        instance(*batch(8), rows=8), loaded(*batch(8))
        header = next(folder.glob("sg_*.h")).read_text()
        for name in ("model.3.weight", "optimizer.model.0.bias.exp_avg"):
            offset = int(header.partition(f"  state_{name.replace('.', '_')}:")[0].split()[-1])
            expected = loaded.state[name].numpy().tobytes()
            assert instance.state()[offset:].tobytes().startswith(expected)

    def test_instances_run_at_once(self, folder):
        def train(losses):
            instance = Instance(folder)
            losses += [instance(*batch(40), rows=40)[0] for _ in range(50)]

        runs = [[] for _ in range(4)]
        threads = [threading.Thread(target=train, args=(x,)) for x in runs]
        [x.start() for x in threads], [x.join() for x in threads]
        assert len(runs[0]) == 50
        for other in runs[1:]:
            assert_same_bits(other, runs[0])

    def test_one_instance_takes_one_call_at_a_time(self, folder):
        shared, alone, done = Instance(folder), Instance(folder), []

        def train():
            for _ in range(200):
                try:
                    done.append(shared(*batch(40), rows=40))
                except Refused as error:
                    assert "BUSY" in str(error)

        threads = [threading.Thread(target=train) for _ in range(3)]
        [x.start() for x in threads], [x.join() for x in threads]
        for _ in done:
            alone(*batch(40), rows=40)
        assert_same_bits([shared.state()], [alone.state()])

    def test_bad_pointers(self, folder):
        instance, (x, y) = Instance(folder), batch(8)
        with refused(Code.BAD_ARGUMENT, "NULL"):
            instance.call("run", x, None, np.zeros(1, np.float32), 8)
        with refused(Code.BAD_ARGUMENT, "overlaps"):
            instance.call("run", x, y, x[7, 23:], 8)
        for rows in (-1, 1 << 62):
            with refused(Code.BAD_SIZE, "n_rows must be from 1 to 40"):
                instance.call("run", x, y, np.zeros(1, np.float32), rows)

    def test_bad_options(self, folder):
        for code, options in (
            (Code.NO_MEMORY, {"arena_bytes": Instance(folder).layout.arena_bytes - 1}),
            (Code.BAD_ARGUMENT, {"threads": 10_000}),
            (Code.BAD_ARGUMENT, {"weights_path": None}),
            (Code.BAD_WEIGHTS, {"weights_path": bytes(folder / "absent")}),
            (Code.BAD_WEIGHTS, {"weights_path": bytes(folder)}),
        ):
            with refused(code):
                Instance(folder, **options)

    def test_weights_in_memory(self, folder):
        data = np.memmap(folder / "weights.bin", mode="r")
        given = {"weights_path": None, "weights": data.ctypes.data, "weights_bytes": len(data)}
        assert_same_bits([Instance(folder, **given).state()], [Instance(folder).state()])

    @pytest.mark.parametrize(
        ("damage", "words"),
        [
            (lambda x: x[:-64], "cut short"),
            (lambda x: b"", "cut short"),
            (lambda x: x + bytes(64), "another export's"),
            (lambda x: x[:16] + bytes(8) + x[24:], "of this export"),
            (lambda x: x[:-70] + bytes([x[-70] ^ 128]) + x[-69:], "damaged"),
            (lambda x: x[:4096] + bytes(512) + x[4608:], "damaged"),
            (lambda x: x[:1024] + x[2048:3072] + x[1024:2048] + x[3072:], "damaged"),
        ],
    )
    def test_damaged_weights(self, folder, damage, words, tmp_path):
        path = shutil.copytree(folder, tmp_path / "copy") / "weights.bin"
        path.write_bytes(damage(path.read_bytes()))
        with pytest.raises(sg.SnuggradError, match=words):
            sg.load_exported(path.parent)
        with refused(Code.BAD_WEIGHTS, words):
            Instance(path.parent)


class TestFromPython:
    Pair = collections.namedtuple("Pair", "low high")

    @pytest.fixture(scope="class")
    @classmethod
    def folder(cls, tmp_path_factory):
        def function(batch, count, mode="sum"):
            x = batch["x"][:count]
            return {"pair": cls.Pair(x - 1, x + batch["more"][0].sum()), "n": count + 1, 3: mode}

        dynamic = {"count": sg.Dim("count", max=4)}
        folder, batch = tmp_path_factory.mktemp("nested"), {"x": sample(4), "more": [sample(2)]}
        with pytest.MonkeyPatch.context() as patch:  # so that there is no C compiler
            patch.setenv("PATH", ""), patch.setenv("CC", "")
            sg.jit(function, dynamic=dynamic).export(folder, batch, 2, mode="sum")
        assert not [*folder.glob("lib*")]
        return folder

    def test_it_is_called_as_the_function_was(self, folder):
        x, loaded = sample(4), sg.load_exported(folder)
        for more in ({}, {"mode": "sum"}):
            result = loaded({"more": [np.ones(2, np.float32)], "x": x}, count=3, **more)
            assert_same_bits(result.pop("pair"), [x[:3] - 1, x[:3] + 2])
            assert result == {"n": 4, 3: "sum"}

    def test_it_compiles_nothing(self, folder):
        code = """if True:
            import sys, numpy as np, snuggrad as sg
            x = np.ones(4, np.float32)
            print(sg.load_exported(sys.argv[1])({"x": x, "more": [x[:2]]}, 1)["pair"][1].item())
            print(sg.counters().compiles, "snuggrad.generators.families" in sys.modules)"""
        assert run_python(code, str(folder)).stdout.split() == ["3.0", "0", "False"]

    def test_bad_calls(self, folder):
        loaded, good = sg.load_exported(folder), {"x": sample(4), "more": [sample(2)]}
        for arguments, words in (
            ((good, 5), "goes from 0 to 4"),
            ((good, 1.5), "must be an integer"),
            ((good,), "No value is given for count"),
            ((good, 1, "mean"), "pass 'sum' in its place"),
            ((good, 1, "sum", 0), "unknown"),
            ((good | {"y": sample(1)}, 1), r"takes no batch\['y'\]"),
            ((good | {"x": sample(5)}, 1), "must be 4, not 5"),
            ((good | {"x": sample(4, 1)}, 1), "must have the shape"),
            ((good | {"x": np.zeros(4)}, 1), "must be float32"),
        ):
            with pytest.raises(sg.SnuggradError, match=words):
                loaded(*arguments)

    def test_damaged_files(self, folder, tmp_path):
        def loads(name, change):
            path = shutil.copytree(folder, tmp_path / "copy", dirs_exist_ok=True) / name
            path.write_bytes(change(path.read_bytes())) if change else path.unlink()
            return sg.load_exported(path.parent)

        resaved = lambda x: json.dumps(json.loads(x), indent=1).replace("\n", "\r\n")  # noqa: E731
        assert loads("export.json", lambda x: resaved(x).encode("utf-8-sig")).functions
        for name, change, words in (
            ("export.json", lambda x: x[:-9], "damaged"),
            ("export.json", lambda x: b"[1]", "no export's manifest"),
            ("export.json", lambda x: x.replace(b'"count",0,4', b'"count",0,9'), "checksum"),
            ("export.json", lambda x: x.replace(b'export":1', b'export":2'), "Upgrade"),
            ("export.json", None, "export.json cannot be read"),
            ("kernels.o", lambda x: x[:-1] + b"?", "kernels.o is damaged"),
            ("weights.bin", None, "weights.bin cannot be read"),
        ):
            with pytest.raises(sg.SnuggradError, match=words):
                loads(name, change)

    def test_positions_are_those_of_the_signature(self, tmp_path):
        def function(model, none, a, b, scale=1.0, dtype=None, n=2):
            return (model(a) - b)[:n].astype(dtype) * scale

        model, (a, b) = nn.Linear(3, 3), (sample(3, seed=n) for n in range(2))
        jitted = sg.jit(function, dynamic={"n": sg.Dim("n", max=3)})
        jitted.export(tmp_path, model, [], dtype=sg.float16, b=b, a=a, scale=np.float16(3))
        loaded, rest = sg.load_exported(tmp_path), ([], a, b, np.float16(3), sg.float16, 3)
        assert_same_bits([loaded(None, *rest), loaded(b=b, a=a, n=3)], [jitted(model, *rest)] * 2)
        assert "*in_a, const float *in_b" in next(tmp_path.glob("sg_*.c")).read_text()
        with pytest.raises(sg.SnuggradError, match="pass None in its place"):
            loaded(model, *rest)

    def test_weights_that_share_their_data(self, tmp_path):
        sg.realize(square := sg.asarray(sample(4, 4)))
        flat = square.reshape(16)
        (function := sg.jit(lambda x: (x + 1, flat, square))).export(tmp_path, np.zeros((), "f"))
        assert_same_bits(sg.load_exported(tmp_path)(np.float32(2)), function(np.array(2, "f")))

    def test_state_that_was_read_keeps_its_value(self, tmp_path):
        count = sg.ones(3)
        sg.jit(lambda: count.__iadd__(1)).export(tmp_path)
        loaded = sg.load_exported(tmp_path)
        before, first = loaded.state["count"] * 2, loaded()
        assert [x[0].item() for x in (loaded(), first, before, count)] == [3, 2, 2, 1]


class TestRefusals:
    def test_gradients_that_pile_up(self, tmp_path):
        model = classifier()
        with pytest.raises(sg.SnuggradError, match="adds to gradients"):
            sg.jit(lambda x: model(x).sum().backward()).export(tmp_path / "new", sample(2, 24))
        assert not [*tmp_path.iterdir()]

    def test_inputs_that_would_become_weights(self, tmp_path):
        with pytest.warns(match="tensors in batch, a SimpleNamespace"):
            sg.jit(lambda batch: batch.x + 1).export(tmp_path, types.SimpleNamespace(x=sg.ones(2)))

    def test_a_renamed_folder_loses_its_old_files(self, tmp_path):
        sg.jit(sg.exp).export(tmp_path / "one", sample(2))
        sg.jit(sg.exp).export((tmp_path / "one").rename(tmp_path / "two"), sample(2))
        assert not [*tmp_path.glob("two/*one*")]

    def test_several_devices(self, tmp_path):
        with pytest.raises(sg.SnuggradError, match="one device"):
            sg.jit(lambda x: (x + 1).to("reference") * 2).export(tmp_path, sample(2))

    def test_weights_without_data(self, tmp_path):
        with sg.config(device="meta"), pytest.raises(sg.SnuggradError, match="on meta"):
            sg.jit(classifier()).export(tmp_path / "new", sg.Spec((2, 24)))
        assert not [*tmp_path.iterdir()]

    @pytest.mark.parametrize("target", ["h100", "cuda", "x86-64-v9", ""])
    def test_other_targets(self, target, tmp_path):
        with pytest.raises(sg.SnuggradError, match=r"no export for .* aarch64"):
            sg.jit(sg.exp).export(tmp_path, sample(2), target=target)

    def test_files_of_the_users_stay(self, tmp_path):
        (own := tmp_path / "CMakeLists.txt").write_text("mine")
        with pytest.raises(sg.SnuggradError, match="would be overwritten"):
            sg.jit(sg.exp).export(tmp_path, sample(2))
        with pytest.raises(sg.SnuggradError, match="cannot be written"):
            sg.jit(sg.exp).export(own, sample(2))
        assert [*tmp_path.iterdir()] == [own] and own.read_text() == "mine"
