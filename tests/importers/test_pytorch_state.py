"""What export leaves out of a model is kept or refused: gradient modes, hooks and Python state."""

import itertools
import random
import time
import types

import numpy as np
import pytest
from helpers import assert_close

import snuggrad as sg

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.peers
STEPS = 0


class Model(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function
        self.w = torch.nn.Parameter(torch.tensor([2.0, -0.5]))
        self.norm = torch.nn.BatchNorm1d(2)
        self.register_buffer("total", torch.zeros(2))
        self.n, self.cache, self.seen, self.plain = 0, None, [], torch.ones(2)
        self.inner = types.SimpleNamespace(n=0, array=np.zeros(2), count=itertools.count())
        self.generator = np.random.default_rng(0)

    def forward(self, x):
        return self.function(self, x)


def cases(functions):
    def add(function):
        functions.append(function)
        return function

    return add


KEPT, REFUSED = [], []
kept = cases(KEPT)


def refused(message):
    return lambda function: REFUSED.append(pytest.param(function, message, id=function.__name__))


@kept
def weight_clamped_without_gradient(m, x):
    with torch.no_grad():
        m.w.clamp_(-1, 1)
    return m.w * x


@kept
def views_written_without_gradient(m, x):
    y = x + m.w
    row = y[1]
    with torch.no_grad():
        y[0] = m.w * 5
        row.mul_(m.w)
        m.w[1:].add_(1)
    return y * y + row + m.w


@kept
def writes_through_data_and_detach(m, x):
    m.w.data.clamp_(-1, 1)
    m.w.data *= 0.5
    y = x * m.w
    y.detach().round_()
    return y * y


@kept
def made_without_gradient_and_written_with(m, x):
    with torch.no_grad():
        y = (x * m.w).exp()
        same, view = m.w.float().contiguous(), m.w[:1]
        with torch.enable_grad():
            z = x * m.w
    y += x
    return y * same + view.detach() * m.w + z


@kept
def teacher_in_inference_mode(m, x):
    with torch.inference_mode():
        with torch.no_grad():
            y = x * m.w
        y = m.norm(y) + m.w
    return y + torch.inference_mode()(lambda: x * x)() + x * m.w


@kept
def write_in_nested_blocks(m, x):
    y = x * m.w
    with torch.no_grad(), torch.autocast("cpu", enabled=False):
        y.mul_(3)
        z = y * 2
    return y * z


@kept
def constant_cache(m, x):
    if m.cache is None:
        m.cache, m.lazy = torch.arange(2.0).cos() + m.plain, 3
    return x * m.cache * m.lazy + torch.from_numpy(np.ones(2, np.float32)) + torch.tensor(2.0)


@kept
def result_kept_for_a_look(m, x):
    m.cache = y = m.norm(x * m.w)
    return y * x


@kept
def new_tensors_written_with_gradient(m, x):
    return (x * m.w).detach().add_(m.w) * torch.zeros_like(x).add_(x * m.w)


@kept
def buffer_assigned(m, x):
    m.total = m.total + x.detach().sum(0)
    return x * m.total


@kept
def layer_drop_that_is_off(m, x):
    return x if random.uniform(0, 1) < 0.0 else x * m.w


@pytest.mark.filterwarnings("ignore:The tensor attribute")
@pytest.mark.parametrize("function", KEPT)
def test_three_calls_match(function):
    peer = Model(function)
    model = sg.from_torch(peer, (torch.ones(3, 2),), device="reference")
    assert peer.cache is None and not hasattr(peer, "lazy")
    for seed in range(3):
        theirs = torch.randn(3, 2, generator=torch.manual_seed(seed), requires_grad=True)
        ours = sg.asarray(theirs.detach().numpy(), device="reference", requires_grad=True)
        results = model(ours), peer(theirs)
        assert_close(results[0], results[1].detach(), 1e-4)
        for result in results:
            result.sum().backward()
        for a, b in (ours, theirs), (model.w, peer.w):
            assert (a.grad is None) == (b.grad is None)
            if b.grad is not None:
                np.testing.assert_allclose(a.grad.numpy(), b.grad, 1e-3, 1e-4)
        for name, value in peer.state_dict().items():
            assert_close(model.state_dict()[name], value, 1e-4)


@refused("hook on a tensor's gradient, in tensor_hook")
def tensor_hook(m, x):
    if (y := x * m.w).requires_grad:
        y.register_hook(torch.neg)
    return y


@refused("hook on a tensor's gradient")
def node_hook(m, x):
    (y := x * m.w).grad_fn.register_prehook(lambda g: (-g[0],))
    return y


@refused("assignment to .data")
def data_assigned(m, x):
    old, m.w.data = m.w.data, m.w.data.clamp(-1, 1)
    return x * m.w + old


@refused("assignment to .data after")
def data_assigned_after_its_use(m, x):
    y, m.w.data = x * m.w, m.w.data * 2
    return y


@refused("change of requires_grad")
def frozen_on_the_way(m, x):
    return x * m.w.requires_grad_(False)


@refused("on a detached tensor")
def gradient_written_into_a_detached_tensor(m, x):
    return (y := x * 2).detach().add_(m.w) + y


@refused(r"call to call .*, in self\.n$")
def counter(m, x):
    m.n += 1
    return x * m.n


@refused(r"self\.inner\.n")
def warm_up(m, x):
    m.inner.n += 1
    return x * 2 if m.inner.n > 100 else x


@refused(r"self\.n")
def first_call_differs(m, x):
    y, m.n = x * m.n, 1
    return y


@refused(r"self\.inner\.array")
def array_written(m, x):
    m.inner.array += 1
    return x


@refused(r"self\.inner\.count")
def iterator(m, x):
    return x * 2 if next(m.inner.count) > 100 else x


@refused("call to call")
def global_counter(m, x):
    global STEPS
    STEPS += 1
    return x * STEPS


@refused(r"self\.cache")
def first_argument_kept(m, x):
    m.cache = x if m.cache is None else m.cache
    return x - m.cache


@refused(r"self\.cache")
def first_weights_kept(m, x):
    m.cache = m.w.detach().clone() if m.cache is None else m.cache
    return x * (m.w - m.cache)


@refused(r"self\.cache")
def first_draw_kept(m, x):
    m.cache = torch.rand(2) if m.cache is None else m.cache
    return x * m.cache


@refused(r"self\.plain")
def recurrent_attribute(m, x):
    m.plain = m.plain + x[0]
    return x * m.plain


@refused(r"self\.seen")
def growing_list(m, x):
    m.seen.append(x)
    return sum(m.seen)


@refused("numpy.random")
def numpy_draw(m, x):
    return x * 2 if np.random.rand() < 1e-9 else x


@refused(r"self\.generator")
def own_generator(m, x):
    return x * 2 if m.generator.random() < 1e-9 else x


@refused("call to call")
def new_generator(m, x):
    return x * torch.from_numpy(np.random.default_rng().random(2))


@refused("Python's random")
def rare_branch(m, x):
    return x * 2 if random.random() > 1 - 1e-9 else x


@refused("Python's random")
def rare_choice(m, x):
    return x * 2 if random.randrange(10**6) == 5 else x


@refused("call to call")
def clock(m, x):
    return x * time.perf_counter()


@pytest.mark.filterwarnings("ignore:The tensor attribute")
@pytest.mark.parametrize(("function", "message"), REFUSED)
def test_what_cannot_be_kept_is_named(function, message):
    peer = Model(function)
    with pytest.raises(sg.SnuggradError, match=message):
        sg.from_torch(peer, (torch.ones(3, 2),), device="reference")
    assert (peer.n, peer.inner.n, peer.cache, peer.seen) == (0, 0, None, [])


@pytest.mark.parametrize(
    "register",
    [
        lambda m: m.weight.register_hook(torch.neg),
        lambda m: m.bias.register_post_accumulate_grad_hook(print),
        lambda m: m.register_full_backward_hook(print),
        lambda m: m.register_full_backward_pre_hook(print),
        lambda m: torch.nn.modules.module.register_module_full_backward_hook(print),
    ],
)
def test_hooks_from_before_the_import_are_refused(register):
    peer = torch.nn.Linear(2, 2)
    with register(peer), pytest.raises(sg.SnuggradError, match="hook"):
        sg.from_torch(peer, (torch.ones(2),))


def test_an_exported_program_keeps_a_write_without_gradient():
    program = torch.export.export(Model(weight_clamped_without_gradient), (torch.ones(2),))
    with torch.inference_mode():
        model = sg.from_torch(program)
    sg.jit(lambda x: model(x).sum().backward())(np.array([3, 4], np.float32))
    assert (model.w.tolist(), model.w.grad.tolist()) == ([1, -0.5], [3, 4])


def test_an_attribute_that_requires_a_gradient():
    peer = Model(lambda m, x: x * m.plain)
    peer.plain.requires_grad_()
    model = sg.from_torch(peer, (torch.ones(2),))
    model(np.array([3, 4], np.float32)).sum().backward()
    assert model.plain.grad.tolist() == [3, 4]
    peer.plain = peer.w * 2
    with pytest.raises(sg.SnuggradError, match="computed from a weight before the call"):
        sg.from_torch(peer, (torch.ones(2),))
