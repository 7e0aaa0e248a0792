"""`jit(memory=...)`, plans as users see them, and `snuggrad plan`."""

import contextlib
import dataclasses
import json
import pickle
import re
import subprocess
import sys
import time

import numpy as np
import pytest
from helpers import CUDA_TARGET, assert_close, run_python, sample

import snuggrad as sg
from snuggrad import nn, optim
from snuggrad.core.errors import CaptureError, InputError
from snuggrad.frontend.jit.largest import largest_fitting
from snuggrad.models import GPT2, GPT2Config
from snuggrad.nn import functional as F

TINY = {"vocab_size": 96, "n_positions": 32, "n_embd": 32, "n_layer": 1, "n_head": 2}


def training(model, loss_of, clip=False):
    optimizer = optim.SGD(model.parameters(), lr=0.1, momentum=0.9)

    def step(x, y):
        loss = loss_of(x, y)
        loss.backward()
        if clip:
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        return loss

    return step


def classifier(classes=8, depth=8, clip=False):
    sg.random.seed(0)
    layers = [x for _ in range(depth) for x in (nn.Linear(32, 32), nn.Tanh(), nn.Dropout(0.1))]
    model = nn.Sequential(*layers, nn.Linear(32, classes))
    step = training(model, lambda x, y: F.cross_entropy(model(x), y), clip)
    return model, step, (sg.asarray(sample(256, 32)), sg.arange(256) % classes)


def trained(fraction, **options):
    """Three losses and the weights, with this fraction of the unbudgeted arena."""
    model, step, batch = classifier(**options)
    free = sg.jit(step).plan(*batch)
    budget = free.resident_bytes + int(fraction * free.arena_bytes)
    step = sg.jit(step, memory=budget)
    plan = step.plan(*batch)
    assert plan.peak_bytes <= budget
    return [x.numpy() for x in (*(step(*batch) for _ in range(3)), *model.parameters())], plan


@contextlib.contextmanager
def only_free(nbytes):
    sg.memory.release_cache()
    before = sg.memory.stats()
    sg.memory.set_limit(before.used_bytes + before.cached_bytes + nbytes)
    try:
        yield
    finally:
        sg.memory.set_limit(before.limit_bytes)


@pytest.mark.parametrize("clip", [False, True])
def test_a_budget_changes_no_bit_of_training_with_dropout(fast_device, clip):
    (expected, free), (actual, plan) = trained(1, clip=clip), trained(0.7, clip=clip)
    assert free.recomputed == 0 < plan.recomputed and plan.slices == 1
    for ours, theirs in zip(actual, expected, strict=True):
        np.testing.assert_array_equal(ours, theirs)


def test_logits_and_their_gradient_never_exist_whole(fast_device):
    options = {"classes": 2048, "depth": 1}
    (expected, _), (actual, plan) = trained(1, **options), trained(0.25, **options)
    assert plan.slices > 1 and plan.arena_bytes < 256 * 2048 * 4
    for ours, theirs in zip(actual, expected, strict=True):
        assert_close(ours, theirs)


@pytest.mark.long
def test_a_transformer_trains_the_same_in_the_least_memory(fast_device):
    """On an H100 this slices the fused attention and the tensor-core products."""

    def losses(memory):
        sg.random.seed(0)
        model = GPT2(GPT2Config(**TINY | {"n_embd": 64, "n_positions": 64}))
        tokens = sg.arange(4 * 65).reshape(4, 65) * 7 % 96

        def loss_of(x, y):
            with sg.autocast(sg.bfloat16):
                return model.loss(x, y)

        step, batch = (
            sg.jit(training(model, loss_of), memory=memory),
            (tokens[:, :-1], tokens[:, 1:]),
        )
        return [step(*batch).item() for _ in range(3)]

    if fast_device == "reference":
        pytest.skip("it has no plans")
    with pytest.raises(sg.OutOfMemoryError) as refusal:
        losses(0)
    np.testing.assert_allclose(losses(refusal.value.required_bytes), losses(None), rtol=2e-3)


def test_an_impossible_budget_changes_nothing_and_names_one_that_works(fast_device):
    model, step, batch = classifier(depth=1)
    before = [x.numpy() for x in (*model.parameters(), *batch)]
    launches = sg.counters().launches
    for attempt in (sg.jit(step, memory="1kB"), sg.jit(step, memory="1kB").plan):
        with pytest.raises(sg.OutOfMemoryError, match=r"budget of 1\.00 kB") as refusal:
            attempt(*batch)
    assert sg.counters().launches == launches
    for tensor, array in zip(model.parameters(), before, strict=False):
        np.testing.assert_array_equal(tensor.numpy(), array)
    required = pickle.loads(pickle.dumps(refusal.value)).required_bytes
    plan = sg.jit(step, memory=required).plan(*batch)
    assert plan.peak_bytes <= required < sg.jit(step).plan(*batch).peak_bytes


def wide(x, w):
    return (sg.tanh(x @ w) @ w.T).sum(0)


def test_the_default_budget_is_what_the_device_has_left(fast_device):
    if fast_device == "reference":
        pytest.skip("it has no plans")
    x, w, function = sg.asarray(sample(512, 8)), sg.asarray(sample(8, 2048)), sg.jit(wide)
    expected = function(x, w).numpy()
    assert function.plan(x, w).arena_bytes > 4e6
    assert_close(wide(x, w), expected)
    with only_free(2_000_000):
        assert function.plan(x, w).fits
        assert_close(function(x, w), expected)  # both were compiled with more room
        assert_close(wide(x, w), expected)
    x = sg.asarray(sample(1 << 15, 8))
    with only_free(0):
        assert not function.plan(x, w).fits
        with pytest.raises(sg.OutOfMemoryError, match="does not fit in") as refusal:
            function(x, w)
        assert refusal.value.required_bytes == function.plan(x, w).peak_bytes


MEASURE = """
    import sys
    import numpy as np
    import snuggrad as sg
    from snuggrad import nn, optim

    sg.set_defaults(device=sys.argv[1])
    model = nn.Sequential(nn.Linear(8, 1024, bias=False), nn.ReLU(), nn.Linear(1024, 8, bias=False))
    optimizer = optim.AdamW(model.parameters())

    def train(x):
        (model(x) ** 2).mean().backward()
        optimizer.step()

    x = sg.asarray(np.ones((8192, 8), np.float32))
    step = sg.jit(train if sys.argv[2] == "train" else model.forward)
    plan = step.plan(x)
    step(x)
    sg.memory.release_cache()
    sg.memory.reset_peak()
    step(x)
    print(plan.peak_bytes, sg.memory.stats().peak_bytes, step.plan(x).peak_bytes)
"""


@pytest.mark.parametrize("work", ["infer", "train"])
@pytest.mark.long("opencl")
def test_the_allocator_measures_the_planned_peak(compiled, work):
    planned, measured, later = map(int, run_python(MEASURE, compiled, work).stdout.split())
    assert planned == later == pytest.approx(measured, rel=0.01)


def test_planning_allocates_and_runs_nothing():
    _, step, _ = classifier()
    before = sg.memory.stats().used_bytes, sg.counters()
    plan = sg.jit(step).plan(np.zeros((4096, 32), np.float32), sg.Spec((4096,), sg.int64))
    assert sg.memory.stats().used_bytes <= before[0] and sg.counters() == before[1]
    assert plan.input_bytes == 4096 * (32 * 4 + 8)
    assert plan.peak_bytes == plan.resident_bytes + plan.arena_bytes
    with pytest.raises(InputError, match="Spec"):
        sg.jit(step)(sg.Spec((4, 32)), sg.Spec((4,), sg.int64))


def test_other_tensors_are_counted_apart():
    x, w = sg.asarray(sample(512, 64)), sg.asarray(sample(64, 512))
    before = sg.jit(wide).plan(x, w)
    other = sg.asarray(sample(1 << 20))
    after = sg.jit(wide).plan(x, w)
    assert after.other_bytes - before.other_bytes == pytest.approx(other.size * 4, rel=0.13)
    assert after.peak_bytes == before.peak_bytes


def test_a_model_on_meta_is_planned_for_an_absent_device(tmp_path):
    with sg.config(device="meta"):
        model = nn.Linear(100_000, 100_000, bias=False)
    step = sg.jit(training(model, lambda x, y: F.mse_loss(model(x), y)))
    batch = sg.Spec((8, 100_000)), sg.Spec((8, 100_000))
    plan = step.plan(*batch, target="h100")
    assert plan.state_bytes == pytest.approx(2 * 4e10) and "H100" in plan.device
    small = dataclasses.replace(CUDA_TARGET, name="small", memory_bytes=24 << 30)
    (path := tmp_path / "small.json").write_text(json.dumps(dataclasses.asdict(small)))
    assert step.plan(*batch, target=path) == step.plan(*batch, target=small)
    assert "does not fit" in str(step.plan(*batch, target=str(path)))
    assert step.plan(*batch).device == "cpu"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (None, "not one of .*h100"),
        ("{", "JSON"),
        ("[]", "does not describe a device"),
        ('{"name": "x"}', "does not describe a device"),
        (json.dumps(dataclasses.asdict(CUDA_TARGET) | {"alignment": 0}), "alignment is 0"),
        (json.dumps(dataclasses.asdict(CUDA_TARGET) | {"cores": "8"}), "cores is '8'"),
    ],
)
def test_bad_targets(text, message, tmp_path):
    if text:
        (tmp_path / "target.json").write_text(text)
    with pytest.raises(InputError, match=message):
        sg.jit(sg.exp).plan(sg.Spec((4,)), target=tmp_path / "target.json")


def test_a_tensor_called_target_goes_to_the_function():
    plan = sg.jit(F.mse_loss).plan(sg.Spec((1 << 16,)), target=sg.Spec((1 << 16,)))
    assert plan.input_bytes == 8 << 16


def test_largest_is_the_last_size_that_fits():
    def jitted(most, **options):
        return sg.jit(wide, dynamic={"x": {0: sg.Dim("batch", max=most)}}, **options)

    x, w = sg.Spec((2, 8)), sg.Spec((8, 256))
    largest = jitted(10_000).largest("batch", x, w, memory="1MB")
    assert jitted(largest, memory="1MB").plan(x, w).peak_bytes <= 1e6
    with pytest.raises(sg.OutOfMemoryError):
        jitted(largest + 1, memory="1MB").plan(x, w)
    assert jitted(10_000, memory="1MB").largest("batch", x, w) == largest
    assert jitted(64).largest("batch", x, w, memory="1MB") == 64
    with pytest.raises(sg.OutOfMemoryError):
        jitted(64).largest("batch", x, w, memory=100)
    with pytest.raises(InputError, match="It has 'batch'"):
        jitted(64).largest("rows", x, w)


def test_a_plan_names_the_lines_that_make_its_largest_tensors(tmp_path):
    def function(x):
        products = x @ x.T  # </script><b>
        return products @ products

    plan = sg.jit(function).plan(sg.Spec((500, 8)))
    line = function.__code__.co_firstlineno + 1
    assert re.search(rf"1.00 MB +float32\[.*500\] +test_budget.py:{line} +products =", str(plan))
    plan.save(tmp_path / "plan.html")
    page = (tmp_path / "plan.html").read_text()
    assert "<b>" not in page and not re.search("https?:|src=|href=", page)
    (buffer,) = json.loads(re.search('id="plan">(.*?)</script>', page)[1])[0]["buffers"]
    assert buffer["code"].endswith("</script><b>") and buffer["nbytes"] == plan.arena_bytes
    with pytest.raises(InputError, match="cannot be written"):
        plan.save(tmp_path / "missing" / "plan.html")


@pytest.mark.parametrize("memory", ["lots", -1, "3 parsecs", float("nan")])
def test_a_bad_budget_raises_where_it_is_given(memory):
    with pytest.raises(InputError, match="amount of memory"):
        sg.jit(memory=memory)


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda x, n: x * n, r"computes something else near .*test_budget.py"),
        (lambda x, n: x + sg.asarray(np.full(4, n, np.float32)), "uses another tensor"),
        (lambda x, n: (x, n), "returns or changes something else"),
    ],
)
def test_check_finds_state_that_guards_cannot_see(use, message):
    x = sg.ones(4)
    function = sg.jit(lambda x: use(x, time.perf_counter_ns() % 2**24), check=True)
    function(x)
    with pytest.raises(CaptureError, match=message):
        function(x)


def test_check_passes_a_sound_training_step():
    def losses(check):
        _, step, batch = classifier(depth=1)
        step = sg.jit(step, check=check)
        return [step(*batch).item() for _ in range(4)]

    assert losses(True) == losses(False)


def test_the_short_call_path_tells_calls_apart():
    function, x, y = sg.jit(lambda a, b: a - 2 * b), sg.ones(3), sg.zeros(3)
    for a, b in [(x, y), (x, y), (y, x), (x, x), (x, y), (x[:2], y[:2]), (x, y.astype(sg.float64))]:
        assert_close(function(a, b), a.numpy() - 2 * b.numpy())


def run_command(*arguments):
    line = [sys.executable, "-m", "snuggrad", *map(str, arguments)]
    return subprocess.run(line, capture_output=True, text=True, timeout=120)


@pytest.mark.long
def test_the_command_answers_from_a_config_alone(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(TINY | {"model_type": "gpt2"}))
    (machine := tmp_path / "machine.json").write_text(run_command("devices", "--json").stdout)
    forward = run_command("plan", tmp_path, "--target", machine, "--html", tmp_path / "plan.html")
    assert forward.returncode == 0 and "It fits" in forward.stdout and "gpt2.py" in forward.stdout
    assert (tmp_path / "plan.html").exists()
    training = ["plan", tmp_path, "--train", "--dtype", "bfloat16", "--target", "h100", "--json"]
    step = json.loads(run_command(*training).stdout)
    budgeted = ["plan", tmp_path, "--json", "--memory"]
    found = json.loads(run_command(*budgeted, "150kB").stdout)
    assert found["fits"] and found["peak_bytes"] <= 150_000 and found["largest_batch"] > 1
    assert step["state_bytes"] == pytest.approx(3 * found["state_bytes"], rel=0.1)
    refused = run_command(*budgeted, "1kB")
    found = json.loads(refused.stdout)
    assert (refused.returncode, found["fits"], found["largest_batch"]) == (1, False, 0)
    assert "context is 32" in run_command("plan", tmp_path, "--tokens", 33).stderr


def test_recomputed_dropout_does_not_hold_up_the_updates():
    """It needs the old random counter, and the kernel that advances it serves the optimizer too."""
    with sg.config(device="meta"):
        layers = [x for _ in range(8) for x in (nn.Linear(256, 256), nn.Dropout(0.1))]
        model = nn.Sequential(*layers)
        optimizer = optim.AdamW(model.parameters())

        def step(x):
            (model(x) ** 2).mean().backward()
            optimizer.step()

        x = sg.Spec((1024, 256))
        free = sg.jit(step).plan(x, target="h100")
        plan = sg.jit(step, memory=free.resident_bytes + free.arena_bytes * 0.6).plan(
            x, target="h100"
        )
    assert plan.recomputed and plan.slices == 1


def test_gaps_between_small_tensors_are_not_room_for_the_arena():
    x, w, function = sg.asarray(sample(512, 8)), sg.asarray(sample(8, 2048)), sg.jit(wide)
    plan, expected = function.plan(x, w), wide(x, w).numpy()
    sg.memory.release_cache()
    gaps = sg.memory.stats().cached_bytes
    assert gaps > plan.output_bytes
    with only_free(plan.arena_bytes + plan.output_bytes - gaps):
        assert_close(function(x, w), expected)


def test_a_mild_budget_halves_only_the_wide_start_of_a_convolutional_network():
    with sg.config(device="meta"):
        model = sg.models.ResNet(50).eval().to(sg.float16)
    forward, x = sg.no_grad()(model.forward), sg.Spec((64, 3, 224, 224), sg.float16, "meta")
    free = sg.jit(forward).plan(x, target="h100")
    budget = free.resident_bytes + 0.75 * free.arena_bytes
    plan = sg.jit(forward, memory=budget).plan(x, target="h100")
    assert plan.slices == 2 and len(plan.kernels) < 1.5 * len(free.kernels)


@pytest.mark.parametrize("answer", [1, 7, 93, 96, 877, 4096])
def test_the_largest_size_takes_few_plans(answer):
    def required(size):
        return 10**6 + 5000 + 1000 * size

    def attempt(size):
        tried.append(size)
        if size > answer:
            error = sg.OutOfMemoryError()
            error.required_bytes = required(size)
            raise error

    plan = sg.jit(sg.exp, memory=required(answer)).plan(sg.Spec((4,)))
    for like, most_plans in [(dataclasses.replace(plan, state_bytes=10**6), 9), (None, 15)]:
        tried = []
        assert largest_fitting(attempt, 1, 4096, like) == answer
        assert len(tried) <= most_plans
