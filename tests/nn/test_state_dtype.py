"""Adam's moments in bfloat16 and in 8 bits."""

import numpy as np
import pytest
from helpers import sample
from numpy.testing import assert_allclose, assert_array_equal

import snuggrad as sg
from snuggrad import nn, optim

short = pytest.mark.parametrize("state_dtype", [sg.bfloat16, "int8"], ids=str)


@pytest.fixture
def reference():
    with sg.config(device="reference"):
        yield


def adam(shape, state_dtype, **options):
    w = nn.Parameter(sg.zeros(shape))
    return w, optim.Adam([w], lr=0.01, state_dtype=state_dtype, **options)


def run(w, optimizer, gradients, jit=lambda f: f):
    @jit
    def step(gradient):
        w.grad = gradient
        optimizer.step()

    for gradient in gradients:
        step(sg.asarray(gradient, dtype=w.dtype))
    return w.numpy()


def moments(w, optimizer):
    _, plain = adam(w.shape, None)
    plain.load_state_dict(optimizer.state_dict())
    return [plain.state_dict()["state"][0][name].numpy() for name in ("exp_avg", "exp_avg_sq")]


@short
def test_steps_follow_float32_moments(device, state_dtype):
    gradients = [sample(7, 111, seed=n) + 0.5 for n in range(8)]
    expected = run(*adam((7, 111), None), gradients, sg.jit)
    found = run(*adam((7, 111), state_dtype), gradients, sg.jit)
    assert np.abs(found - expected).mean() < 0.03 * np.abs(expected).mean()


@short
def test_jit_changes_no_bit(state_dtype):
    gradients = [sample(512, seed=n) for n in range(3)]
    runs = [run(*adam(512, state_dtype, amsgrad=True), gradients, f) for f in (sg.jit, lambda f: f)]
    assert_array_equal(*runs)


@short
def test_a_slow_second_moment_does_not_stall(state_dtype):
    """Rounded to nearest, it would stop rising early, and never decay."""
    w, optimizer = adam(512, state_dtype)
    sizes = np.geomspace(0.01, 1, 512, dtype=np.float32)
    run(w, optimizer, [sizes] * 1000, sg.jit)
    risen = moments(w, optimizer)[1] / (sizes**2 * (1 - 0.999**1000))
    assert risen.mean() == pytest.approx(1, abs=0.02) and risen.std() < 0.1
    run(w, optimizer, [sizes * 0] * 1000, sg.jit)
    decayed = moments(w, optimizer)[1] / (sizes**2 * (1 - 0.999**1000))
    assert decayed.mean() == pytest.approx(0.999**1000, rel=1 / 8)  # the spacing of 8-bit values


def test_an_outlier_does_not_blow_up_the_rest_of_its_block(reference):
    first = np.geomspace(1e-12, 1e3, 256)
    first[0] = 0
    w, optimizer = adam(256, "int8", eps=1e-30)
    found = run(w, optimizer, [first, *[first * 0] * 5])
    assert found[0] == 0 and (moments(w, optimizer)[1] > 0).all()
    assert np.abs(found).max() < 6 * 0.01


@short
def test_a_nan_is_kept_and_a_skipped_step_changes_nothing(reference, state_dtype):
    w, optimizer = adam(3, state_dtype)
    run(w, optimizer, [[1, -2, 3]])
    before = moments(w, optimizer)
    w.grad = sg.asarray([1, np.inf, 1])
    optim.GradScaler().step(optimizer)
    assert_array_equal(moments(w, optimizer), before)
    run(w, optimizer, [[1, np.nan, 1]])
    assert np.isnan(moments(w, optimizer))[:, 1].all()


def test_each_group_has_its_own_dtype_and_state_is_lazy(reference):
    shapes = (1000, 3), (), (0, 2), (300,)
    a, b, c, d = (nn.Parameter(sg.zeros(shape)) for shape in shapes)
    half = nn.Parameter(sg.zeros(300, dtype=sg.bfloat16))
    groups = [{"params": [a, b, c, half]}, {"params": [d], "state_dtype": sg.float32}]
    optimizer = optim.AdamW(groups, lr=0.5, state_dtype=sg.int8)
    state = optimizer.state
    assert all(type(x._node.op).__name__ != "Data" for x in state[a].values())
    assert sum(x.size * x.dtype.itemsize for x in state[a].values()) == 2 * (3000 + 2 * 12) + 8
    assert state[d]["exp_avg"].dtype is sg.float32
    sum(x.sum() for x in state).backward()
    optimizer.step()
    for x in state:
        assert_allclose(x.numpy().astype(float), -0.5, rtol=1e-5)


@pytest.mark.parametrize(
    ("state_dtype", "shape", "kernels", "temporaries"),
    [("bfloat16", (1001, 999), 2, 0), ("int8", (1024, 1024), 4, 0), ("int8", (1001, 999), 6, 4)],
)
def test_the_update_is_fused(state_dtype, shape, kernels, temporaries):
    w, optimizer = adam(shape, state_dtype)
    w.grad = sg.ones(shape)
    plan = sg.jit(optimizer.step).plan(target="h100")
    assert len(plan.kernels) <= kernels and plan.arena_bytes < (temporaries + 0.1) * w.size


@pytest.mark.parametrize("saved_as", [None, "bfloat16", "int8"])
@pytest.mark.parametrize("loaded_as", [None, "bfloat16", "int8"])
def test_a_saved_state_resumes_exactly_or_is_converted(reference, tmp_path, saved_as, loaded_as):
    gradients = [sample(300, seed=n) + 0.5 for n in range(6)]
    (w, first), (twin, second) = adam(300, saved_as), adam(300, loaded_as)
    twin[...] = sg.asarray(run(w, first, gradients[:3]))
    sg.save(first.state_dict(), tmp_path / "state")
    second.load_state_dict(sg.load(tmp_path / "state", device="reference"))
    assert second.param_groups[0]["state_dtype"] == (loaded_as or "float32")
    is_exact = loaded_as in (saved_as, None)
    assert_allclose(moments(twin, second), moments(w, first), rtol=0 if is_exact else 1 / 8)
    found, expected = run(twin, second, gradients[3:]), run(w, first, gradients[3:])
    assert_allclose(found, expected, rtol=0, atol=0 if saved_as == loaded_as else 0.005)


@short
@pytest.mark.parametrize("dtype", [sg.bfloat16, sg.float16], ids=str)
def test_half_weights_take_no_more_state_and_small_updates_add_up(state_dtype, dtype):
    w = nn.Parameter(sg.asarray(start := np.linspace(1.1, 1.9, 512).astype(dtype.numpy)))
    optimizer = optim.Adam(
        [w], lr=(rate := float(sg.finfo(dtype).eps) / 400), state_dtype=state_dtype
    )
    step = sg.jit(lambda: (w.sum().backward(), optimizer.step()))
    for _ in range(1200):
        step()
    assert optimizer.state[w]["residual"].dtype == sg.bfloat16
    assert_allclose(np.float64(start) - np.float64(w.numpy()), 1200 * rate, rtol=1e-3)


def test_errors(reference):
    for wrong in (sg.float16, "8bit", 8):
        with pytest.raises(sg.SnuggradError, match="float32, bfloat16 or int8"):
            adam(3, wrong)
    _, optimizer = adam(3, "int8")
    with pytest.raises(sg.SnuggradError, match="cannot change"):
        optimizer.param_groups[0]["state_dtype"] = "bfloat16"
    saved = optimizer.state_dict()
    del saved["state"][0]["exp_avg_offsets"]
    with pytest.raises(sg.SnuggradError, match="lacks exp_avg_offsets"):
        optimizer.load_state_dict(saved)
