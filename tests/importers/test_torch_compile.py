"""`torch.compile` with our back end gives PyTorch's values, gradients and side effects."""

import copy
import importlib.metadata
import warnings

import pytest

import snuggrad as sg
from snuggrad.core.named_targets import find_target
from snuggrad.generators.families import default_configs, generate

pytestmark = pytest.mark.peers


@pytest.fixture(scope="module", autouse=True)
def libraries():
    """They take seconds to import, so a run without --peers does not."""
    global torch, F, assert_close, tree_leaves, checkpoint, Noisy, Reversal, twice
    global compile_graph, launcher, options, part, Passes, FakeTensorMode, Modes, Recorder
    torch = pytest.importorskip("torch")
    import torch.nn.functional as F
    from torch._subclasses.fake_tensor import FakeTensorMode
    from torch.testing import assert_close
    from torch.utils._pytree import tree_leaves
    from torch.utils.checkpoint import checkpoint
    from torch_extensions import Noisy, Reversal, twice

    from snuggrad.pytorch.backend import compile_graph, launcher, options, part
    from snuggrad.pytorch.backend.nodes import Modes
    from snuggrad.pytorch.backend.passes import Passes
    from snuggrad.pytorch.backend.recorder import Recorder


@pytest.fixture(autouse=True)
def afresh():
    torch.compiler.reset()
    torch.manual_seed(0)
    options._announced.clear()


@pytest.fixture(params=["cpu", "cuda"])
def place(request):
    """PyTorch's default device."""
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("PyTorch has no GPU")
    return request.param


@pytest.fixture
def passes(monkeypatch):
    """Each pass that is compiled."""
    found, build = [], launcher.Launcher.__init__

    def noted(self, work, *args, **kwargs):
        found.append(work)
        build(self, work, *args, **kwargs)

    monkeypatch.setattr(launcher.Launcher, "__init__", noted)
    return found


def ours(function, dynamic=None, fullgraph=False, **given):
    given = {"strict": True} | given
    return torch.compile(
        function, backend=compile_graph, dynamic=dynamic, fullgraph=fullgraph, options=given
    )


def observed(function, *tensors):
    """The results, the arguments afterwards, and the gradients of a sum over both."""
    leaves = [x.detach().clone().requires_grad_(x.is_floating_point()) for x in tensors]
    arguments = [x.clone() for x in leaves]
    results = [x for x in tree_leaves((function(*arguments), arguments)) if torch.is_tensor(x)]
    tracked = [x for x in results if x.requires_grad]
    sum((n + 1) * x.float().sin().sum() for n, x in enumerate(tracked)).backward()
    return results, [x.requires_grad for x in results], [x.grad for x in leaves]


def assert_same(function, compiled, *tensors, **tolerances):
    assert_close(observed(compiled, *tensors), observed(function, *tensors), **tolerances)


def writes_through_views(x, y):
    z = x * 2
    row = z[1]
    z.t()[2:].add_(y[:2, :3])
    z.view(-1)[::5] = 1
    z[:, :2] += y.chunk(2, 1)[1]
    return z, row + 1


def stops_gradients(x, y):
    z = x + 1
    with torch.no_grad():
        scale = y.abs().mean()
        z.clamp_(max=1.5)
    z.detach()[0] = 3
    return z * z * scale + x.detach() * y.data, y.detach(), x.argmax(0)


def breaks_the_graph(x, y):
    z = (x @ y.T).tanh()
    return z.sum(0) if z.sum() > 0 else z.exp()


def makes_tensors(x, y):
    z = torch.zeros(3, 4, device=x.device)
    z[1] = F.pad(y[None, :1, :3], (1, 0), mode="circular").squeeze() + torch.ones_like(x)[0]
    z[:, 0] = torch.tensor([1.0, 2.0, 3.0], device=x.device)
    count = torch.empty(3, 4, dtype=torch.int64, device=x.device)
    torch.mul(x > 0, 2, out=count)
    return (z + y).unsqueeze_(0).transpose_(1, 2) * 2, count


def checkpointed(x, y):
    return checkpoint(lambda a: F.gelu(a @ y.T) @ y, x.sin(), use_reentrant=False) * x


def only_writes(x, y):
    x.mul_(y.detach())


def writes_under_no_grad(x, y):
    with torch.no_grad():
        y[2] -= 1
    x[0].add_(y[1])
    return x * y


def overwrites_an_input_with_a_constant(x, y):
    z = x * 2
    x.fill_(3)
    return z + x * y


def has_its_own_gradient(x, y):
    first, second = Reversal.apply(x, 2, y[0])
    return first * Reversal.apply(second, 3, y)[0]


def branches(x, y):
    return tuple(
        torch.cond(sign * x.sum() > 0, lambda a: (a * y).sin(), lambda a: a.exp(), (x,)) * x
        for sign in (1, -1)
    )


@pytest.mark.parametrize(
    "function",
    [
        writes_through_views,
        writes_under_no_grad,
        stops_gradients,
        breaks_the_graph,
        makes_tensors,
        checkpointed,
        only_writes,
        overwrites_an_input_with_a_constant,
        has_its_own_gradient,
        branches,
    ],
)
def test_values_gradients_and_writes_are_pytorchs(function, place):
    assert_same(function, ours(function), *torch.randn(2, 3, 4, device=place))


def test_results_share_memory_as_in_pytorch(place):
    def function(x):
        y = x + 1
        return x[1:].t(), y, y[0], (x * 2)[:, ::2], x.t() * 3

    x = torch.randn(3, 4, device=place)
    results, expected = ours(function)(x), function(x)
    assert_close(results, expected, check_stride=True)
    assert results[0].data_ptr() == x[1].data_ptr()
    assert results[1].data_ptr() == results[2].data_ptr()


def test_inputs_are_read_where_they_lie_in_any_order_of_axes(place, monkeypatch):
    seen, run = [], launcher.Launcher.run
    monkeypatch.setattr(launcher.Launcher, "run", lambda *x: seen.extend(x[1]) or run(*x))
    a, b = torch.randn(4, 3, device=place).t(), torch.randn(3, 4, device=place)
    gaps, repeated = torch.randn(3, 9, device=place)[:, 1::2], b[0].expand(3, 4)
    function = ours(lambda a, b, c, d: a * b + c * d)
    for _ in range(2):
        assert_close(function(a, b, gaps, repeated), a * b + gaps * repeated)
        a.add_(1)
    assert {a.data_ptr(), b.data_ptr()} <= {*seen}


def test_a_write_to_inputs_that_share_memory_runs_in_pytorch():
    def function(a, b):
        a.add_(1)
        return b * 2

    compiled, x = ours(function, strict=False), torch.zeros(8)
    assert compiled(x[:4], x[4:]).tolist() == [0] * 4
    with pytest.warns(UserWarning, match="inputs that share memory"):
        assert compiled(x[:4], x[2:6]).tolist() == [4, 4, 0, 0]


def test_several_forward_passes_before_a_backward_pass_and_retain_graph(place):
    model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.BatchNorm1d(8), torch.nn.Tanh())
    peer, batches = copy.deepcopy(model.to(place)), torch.randn(3, 5, 4, device=place)
    for own, call in (model, ours(model)), (peer, peer):
        losses = [call(x).square().sum() for x in batches]
        losses[1].backward(retain_graph=True)
        sum(losses).backward()
        with pytest.raises(RuntimeError, match="a second time"):
            losses[0].backward()
        loss = call(batches[0]).sum()
        with torch.no_grad():
            own[1].weight.add_(1)
        with pytest.raises(RuntimeError, match="modified by an inplace"):
            loss.backward()
    assert_close(model.state_dict(), peer.state_dict())
    assert_close(model[0].weight.grad, peer[0].weight.grad, atol=1e-4, rtol=1e-4)


def test_only_the_results_that_are_used_give_gradients():
    x, y = (torch.randn(3, requires_grad=True) for _ in range(2))
    first, _ = ours(lambda x, y: (x.exp().sum(), (x * y).log()))(x, y)
    with pytest.raises(sg.SnuggradError, match="no second derivative"):
        torch.autograd.grad(first, x, create_graph=True)
    first.backward()
    assert_close(x.grad, x.exp())
    assert y.grad is None


def test_a_gradient_may_be_sparse_or_without_memory():
    x = torch.randn(4, 3, requires_grad=True)
    y = ours(torch.sin)(x)
    for given in torch.eye(4, 3).to_sparse(), torch._efficientzerotensor(4, 3):
        (found,) = torch.autograd.grad(y, x, given, retain_graph=True)
        assert_close(found, x.cos() * given.to_dense().clone())
    with pytest.raises(sg.SnuggradError, match="one gradient at a time"):
        torch.autograd.grad(y, x, torch.ones(2, 4, 3), is_grads_batched=True)


def test_a_sparse_embedding_keeps_its_sparse_gradient():
    model = torch.nn.Embedding(5, 3, sparse=True)
    with pytest.warns(UserWarning, match="with a sparse gradient"):
        ours(model, strict=False)(torch.tensor([1, 2])).sum().backward()
    assert model.weight.grad.is_sparse


def test_a_weight_that_is_converted_between_the_passes_is_refused():
    x = torch.randn(4, 3, requires_grad=True)
    loss = ours(torch.sin)(x).sum()
    x.data = x.data.half()
    with pytest.raises(sg.SnuggradError, match=r"is now \(torch\.float16"):
        loss.backward()


def test_forward_mode_gradients_around_a_call_run_in_pytorch():
    forward_ad, x = torch.autograd.forward_ad, torch.ones(3)
    with forward_ad.dual_level(), pytest.warns(UserWarning, match="forward-mode"):
        y = ours(torch.sin, strict=False)(forward_ad.make_dual(x, x))
        assert_close(forward_ad.unpack_dual(y).tangent, x.cos())


def test_a_backward_function_may_draw_random_numbers():
    function, x = ours(lambda x: Noisy.apply(x)), torch.ones(64, requires_grad=True)
    first, second = (torch.autograd.grad(function(x).sum(), x)[0] for _ in range(2))
    assert 0.3 < first.mean() < 0.7 and not torch.equal(first, second)


def test_a_checkpoint_around_calls_repeats_them_with_the_same_programs(monkeypatch):
    monkeypatch.setattr(part, "STEADY_CALLS", 2)
    function, x = ours(torch.exp, dynamic=True), torch.randn(5, requires_grad=True)
    seen, run = [], launcher.Launcher.run
    monkeypatch.setattr(launcher.Launcher, "run", lambda *x: seen.append(x[0]) or run(*x))
    checkpoint(function, x, use_reentrant=False).sum().backward()
    assert_close(x.grad, x.exp())
    assert seen[0] is seen[1]


def test_an_assertion_holds_in_a_graph_without_results():
    @ours
    def function(x):
        torch._assert_async((x > 0).all(), "It must be positive.")

    function(torch.ones(3))
    with pytest.raises(IndexError, match="It must be positive"):
        function(torch.zeros(3))


def test_hooks_run():
    def run(compile):
        torch.manual_seed(0)
        model, seen = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.Linear(3, 1)), []
        model[0].register_forward_hook(lambda _, __, y: seen.append(y) or y.tanh())
        model[0].weight.register_hook(lambda g: seen.append(g) or 2 * g)
        model[1].register_full_backward_hook(lambda _, __, g: seen.append(g[0]))
        compile(model)(torch.ones(2, 3)).sum().backward()
        return seen, model[0].weight.grad

    assert_close(run(lambda x: ours(x, strict=False)), run(lambda x: x))


def test_dropout_follows_the_seed_and_both_passes_use_one_mask(place):
    function, x = ours(lambda x: F.dropout(x, 0.25)), torch.ones(4096, device=place)
    torch.manual_seed(1)
    first, second = function(x.requires_grad_()), function(x)
    torch.manual_seed(1)
    assert torch.equal(first, function(x)) and not torch.equal(first, second)
    assert abs((first == 0).float().mean() - 0.25) < 0.03
    first.sum().backward()
    assert_close(x.grad, first)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: F.cross_entropy(x, x.argmax(1)),
        lambda x: F.interpolate(x, scale_factor=2, mode="bilinear"),
        lambda x: F.adaptive_avg_pool2d(x, 2),
        lambda x: F.max_pool2d(x, 2),
        lambda x: F.rms_norm(x, (8,)),
        lambda x: F.logsigmoid(x),
    ],
)
def test_cudas_autocast_reaches_into_composite_operators(function):
    """Fake tensors need no GPU."""
    with FakeTensorMode(), Modes(False, (("cuda", True, torch.bfloat16),)).applied():
        x, recorder = torch.empty(1, 2, 4, 8, dtype=torch.bfloat16, device="cuda"), Recorder()
        given = recorder.add_input(x, False)
        with recorder.listening():
            result = function(given)
        assert result.dtype == function(x).dtype


def test_autocast_gives_pytorchs_dtypes(place):
    def function(x, w, labels):
        with torch.autocast(place, torch.bfloat16):
            y = F.layer_norm(F.linear(x, w), (8,))
            z = torch.einsum("ab,cb->ac", x, w)
            with torch.autocast(place, enabled=False):
                exact = x @ w.T
            return y, z, exact, F.cross_entropy(z, labels)

    tensors = torch.randn(5, 8), torch.randn(8, 8) / 4, torch.arange(5)
    assert_same(function, ours(function), *(x.to(place) for x in tensors), atol=0.1, rtol=0.05)


def test_sizes_share_programs_up_to_a_power_of_two(place, passes):
    def function(x):
        y = (x[:, 1:] / x.shape[1] ** 0.5).softmax(1).flatten()
        return y, y[2:], x.shape[1] + 1

    compiled = ours(function, dynamic=True)
    for length in 9, 16, 5:
        x = torch.randn(3, length, device=place)
        assert_same(function, compiled, x)
    assert len(passes) == 2
    assert_same(function, compiled, x := torch.randn(3, 17, device=place))
    assert len(passes) == 4
    assert compiled(x.requires_grad_())[2] == 18


def test_sizes_that_stay_get_programs_of_their_own(passes):
    function, x = ours(torch.exp, dynamic=True), torch.randn(5)
    for _ in range(2 * part.STEADY_CALLS):
        assert_close(function(x), x.exp())
    assert [own.graph.outputs[0].shape == (5,) for own in passes] == [False, True]


@pytest.mark.parametrize("shape, dtype", [((3,), "float32"), ((), "bfloat16")])
def test_a_float_that_changes_compiles_nothing_new(passes, shape, dtype):
    function, x = ours(lambda x, rate: x * rate), torch.randn(shape, dtype=getattr(torch, dtype))
    for rate in 0.5, 0.25, 0.125, 3.0:
        assert_close(function(x, rate), x * rate)
    assert len(passes) <= 2


def with_a_foreign_operator(x):
    y = x.sin()
    alias = y.add_(1)
    with torch.no_grad():
        z = twice(y)
    return twice(y.add_(z) + alias).cos(), y


def test_an_operator_that_we_lack_runs_in_pytorch_and_is_named_once(passes):
    compiled = ours(with_a_foreign_operator, strict=False)
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        for shape in (3,), (2, 2):
            assert_same(with_a_foreign_operator, compiled, torch.randn(shape))
    assert [str(x.message) for x in said if "snuggrad" in str(x.message)] == [
        "snuggrad leaves snuggrad_tests.twice.default to PyTorch."
    ]
    assert passes
    torch.compiler.reset()
    with pytest.raises(Exception, match=r"cannot run snuggrad_tests\.twice"):
        ours(with_a_foreign_operator)(torch.ones(3))


@pytest.mark.parametrize("writes", [False, True])
def test_a_bad_index_raises_with_nothing_lost(writes):
    @ours
    def function(ids, table, total):
        rows = F.embedding(ids, table)
        return total.add_(rows) if writes else rows

    table, total = torch.randn(4, 2), torch.zeros(2, 2)
    with pytest.raises(IndexError):
        function(torch.tensor([1, 4]), table, total)
    assert_close(function(torch.tensor([1, 3]), table, total), table[[1, 3]])


def test_a_compiled_optimizer_writes_the_weights_in_place():
    model = torch.nn.Linear(3, 3, bias=False)
    peer, address = copy.deepcopy(model), model.weight.data_ptr()
    steps = (
        ours(torch.optim.AdamW(model.parameters()).step),
        torch.optim.AdamW(peer.parameters()).step,
    )
    for own, step in 2 * [*zip((model, peer), steps, strict=True)]:
        own(torch.ones(3)).square().sum().backward()
        step()
    assert_close(model.weight, peer.weight)
    assert model.weight.data_ptr() == address


def test_bad_options_are_refused_by_name():
    with pytest.raises(Exception, match="no option 'tuen'"):
        ours(torch.sin, tuen=1)(torch.ones(1))


def saved_bytes(function, *args):
    sizes = []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda x: sizes.append(x.nbytes) or x, lambda x: x
    ):
        return function(*args), sum(sizes)


def test_attention_stays_fused_in_both_passes(place, passes):
    def function(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, is_causal=True)

    tensors = torch.randn(3, 1, 2, 256, 16, device=place)
    assert_same(function, ours(function), *tensors, atol=1e-4, rtol=1e-4)
    forward, backward = passes
    assert len(forward.plan.calls) <= 2
    values = [x for own in passes for call in own.plan.calls for x in call.writes]
    assert max(x.size for x in values) <= tensors[0].numel()
    assert not any(getattr(x.op, "kernel", "") == "forward" for x in backward.plan.places)


@pytest.mark.long
def test_both_passes_compile_for_a_gpu(monkeypatch):
    """Attention, a convolution and split-K each lower to operations that only fusion makes."""
    compiler = pytest.importorskip("snuggrad.runtime.cuda.compiler")
    joints, target = [], find_target("h100")
    monkeypatch.setattr(part, "Programs", lambda _, joint, __: joints.append(joint) or 1 / 0)

    @ours
    def function(x, w):
        y = F.conv1d(x, w).transpose(1, 2)[:, None]
        return F.scaled_dot_product_attention(y, y, y).sum()

    shapes = (2, 64, 2048), (64, 64, 1)
    with pytest.raises(ZeroDivisionError):
        function(*(torch.zeros(x, dtype=torch.float16, requires_grad=True) for x in shapes))
    both = Passes(joints[0], (), target)
    plans = both.plan_forward(None).plan, both.plan_backward([0]).work.plan
    assert sum(x.nbytes for x in both.packed) < 2048 * 2048
    for call in (call for plan in plans for call in plan.calls):
        source = generate(call.kernel, default_configs(call.kernel, target)[0], target)
        assert compiler.compile_cuda(source.text, target.architecture)


def chain(x, w):
    for _ in range(12):
        x = (x @ w).tanh()
    return x.sum()


def test_memory_bounds_what_is_used_and_saved(passes):
    x, w = torch.randn(512, 16), (torch.randn(16, 16) / 4).requires_grad_()
    (expected,) = torch.autograd.grad(chain(x, w), w)
    assert saved_bytes(ours(chain), x, w)[1] >= 12 * x.nbytes
    loss, saved = saved_bytes(ours(chain, memory=(budget := 10 * x.nbytes)), x, w)
    assert_close(torch.autograd.grad(loss, w)[0], expected, atol=1e-3, rtol=1e-4)
    assert saved + max(own.plan.arena_bytes for own in passes[1:]) <= budget
    with pytest.raises(sg.OutOfMemoryError, match="does not fit in a budget") as refusal:
        ours(chain, memory=x.nbytes)(x, w)
    assert x.nbytes < refusal.value.required_bytes <= budget


def test_a_checkpointed_block_saves_only_its_inputs():
    x, w = torch.randn(512, 16), torch.randn(16, 16, requires_grad=True)
    function = ours(lambda x, w: checkpoint(chain, x, w, use_reentrant=False))
    assert saved_bytes(function, x, w)[1] < 2 * x.nbytes


def test_it_follows_the_order_of_a_side_stream():
    if not torch.cuda.is_available():
        pytest.skip("PyTorch has no GPU")
    function, x = ours(lambda x: x + 1), torch.zeros(1 << 20, device="cuda")
    function(x)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(100_000_000)
        assert (function(x.add_(1)) * 2).eq(4).all()


def test_a_call_inside_a_cuda_graph_runs_in_pytorch():
    if not torch.cuda.is_available():
        pytest.skip("PyTorch has no GPU")
    function, x = ours(lambda x: x + 1, strict=False), torch.zeros(8, device="cuda")
    function(x)
    with (
        pytest.warns(UserWarning, match="cuda.graph"),
        torch.cuda.graph(graph := torch.cuda.CUDAGraph()),
    ):
        y = function(x)
    x.fill_(2)
    graph.replay()
    assert y.eq(3).all()


def test_it_is_found_through_the_entry_point():
    (entry,) = importlib.metadata.entry_points(group="torch_dynamo_backends", name="snuggrad")
    assert entry.load() is compile_graph
    assert torch.compile(lambda x: x + 1, backend="snuggrad")(torch.ones(1)).item() == 2


def test_a_loop_with_padded_batches_and_evaluation_follows_pytorch(place):
    transformers = pytest.importorskip("transformers")

    def losses(compile):
        torch.manual_seed(0)
        config = transformers.BertConfig(
            vocab_size=50,
            hidden_size=16,
            num_hidden_layers=1,
            num_attention_heads=2,
            intermediate_size=32,
            hidden_dropout_prob=0,
            attention_probs_dropout_prob=0,
        )
        model = compile(transformers.BertForSequenceClassification(config).to(place))
        optimizer, found = torch.optim.AdamW(model.parameters(), 1e-2), []
        for step, length in enumerate([12, 16, 9, 14, 11, 13, 10, 15]):
            ids = torch.randint(1, 50, (4, length)).to(place)
            mask = (torch.arange(length) < torch.tensor([[length], [5], [7], [3]])).to(place)
            model.train(is_training := step % 4 != 3)
            with torch.set_grad_enabled(is_training):
                loss = model(ids * mask, attention_mask=mask, labels=ids[:, 0] % 2).loss
            if is_training:
                loss.backward()
                torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
                optimizer.step()
                optimizer.zero_grad()
            found.append(loss.item())
        return found

    assert_close(losses(lambda x: ours(x, dynamic=True)), losses(lambda x: x), atol=1e-4, rtol=0)


@pytest.mark.long
@pytest.mark.parametrize("name", ["gpt2", "resnet", "qwen"])  # the benchmark runs all six
def test_stock_steps_leave_nothing_to_pytorch(name, place):
    pytest.importorskip("transformers")
    from stock_models import MODELS

    model, batch = MODELS[name]("tiny")
    batch, peer = {k: x.to(place) for k, x in batch.items()}, copy.deepcopy(model.to(place))
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):  # which is on by default
        loss, expected = (x.train()(**batch).loss for x in (ours(model, fullgraph=True), peer))
        (loss + expected).backward()
    found, wanted = ({k: x.grad for k, x in own.named_parameters()} for own in (model, peer))
    if name == "gpt2":  # it has dropout, whose masks differ
        assert_close(loss, expected, atol=0, rtol=0.2)
        assert all(x.isfinite().all() for x in found.values())
    else:
        assert_close((loss, found), (expected, wanted), atol=1e-4, rtol=1e-3)
