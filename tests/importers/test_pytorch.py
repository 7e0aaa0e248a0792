"""Imported PyTorch models give PyTorch's outputs, gradients and buffers."""

import copy
import functools
import weakref

import numpy as np
import pytest
from helpers import assert_close

import snuggrad as sg

pytestmark = pytest.mark.peers
ARCHITECTURES = ["gpt2", "bert", "llama", "vit", "resnet", "t5", "encoder"]
ARCHITECTURES += ["mixtral", "unet_3d", "graph_network"]
ARCHITECTURES += [
    pytest.param(name, marks=pytest.mark.long)
    for name in ("qwen3_moe", "llava", "bloom", "deberta_v2", "wav2vec2")
]


@pytest.fixture
def torch():
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    return torch


@pytest.fixture
def models(torch):
    pytest.importorskip("transformers")
    import torch_models

    return torch_models


def arrays(inputs):
    return {name: x.numpy() for name, x in inputs.items()}


def loss_and_output(result):
    if hasattr(result, "logits"):
        return result.loss, result.logits
    return (result[..., ::2] * result[..., 1::2]).mean(), result


def assert_same_step(model, peer, inputs):
    """The output, every gradient and every buffer after one backward pass."""

    @sg.jit
    def step(inputs):
        loss, output = loss_and_output(model(**inputs))
        loss.backward()
        return loss, output

    peer.zero_grad()
    ours, theirs = step(arrays(inputs)), loss_and_output(peer(**inputs))
    theirs[0].backward()
    for a, b in zip(ours, theirs, strict=True):
        assert_close(a, b.detach(), 1e-4)
    parameters = dict(model.named_parameters())
    assert parameters.keys() == dict(peer.named_parameters()).keys()
    largest = max(x.grad.abs().max().item() for x in peer.parameters() if x.grad is not None)
    for name, x in peer.named_parameters():
        if x.grad is None:
            assert parameters[name].grad is None, name
        elif x.grad.abs().max() < 1e-6 * largest:  # zero but for rounding, as for a key's bias
            assert np.abs(parameters[name].grad.numpy()).max() < 1e-5 * largest, name
        else:
            # A batch norm cancels the scale before it, so in a vector most sums may be zero.
            scale = x.grad.abs().max().item() if x.ndim == 1 else 0
            assert_close(parameters[name].grad, x.grad, 1e-4, scale)
    state = model.state_dict()
    assert state.keys() == peer.state_dict().keys()
    for name, x in peer.state_dict().items():
        assert_close(state[name], x, 1e-4)


@functools.cache
def imported(make):
    peer, inputs = make()
    return sg.from_torch(peer, (), inputs, device="reference"), peer, inputs


def check_architecture(make, device):
    model, peer, inputs = imported(make)
    assert_same_step(copy.deepcopy(model).to(device), copy.deepcopy(peer), inputs)


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_architecture(torch, models, name, fast_device):
    if name == "llava" and torch.__version__ < "2.13":
        pytest.skip("this PyTorch cannot decompose it")
    check_architecture(getattr(models, name), fast_device)


def test_one_architecture_on_every_device(models, device):
    check_architecture(models.gpt2, device)


def module_of(torch, function, **members):
    class Model(torch.nn.Module):
        def forward(self, x):
            return function(self, x)

    model = Model()
    for name, member in members.items():
        is_buffer = type(member) is torch.Tensor
        (model.register_buffer if is_buffer else model.__setattr__)(name, member)
    return model


def test_distilbert_with_its_real_weights(torch, models):
    name = "distilbert/distilbert-base-uncased"
    peer = models.hf.AutoModelForMaskedLM.from_pretrained(name)
    tokenizer = models.hf.AutoTokenizer.from_pretrained(name)
    text = tokenizer(["Paris is the [MASK] of France.", "Hi."], padding=True, return_tensors="pt")
    inputs = {key: text[key] for key in ("input_ids", "attention_mask")}
    logits = sg.from_torch(peer, (), inputs, device="cpu")(**arrays(inputs)).logits.numpy()
    assert_close(logits, peer(**inputs).logits.detach(), 1e-4)
    assert tokenizer.decode(logits[0, 4].argmax()) == "capital"


def test_trained_weights_load_back(torch, models):
    model, peer, inputs = (copy.deepcopy(x) for x in imported(models.gpt2))
    assert model.to("cpu").lm_head.weight is model.transformer.wte.weight
    optimizer = sg.optim.SGD(model.parameters(), 0.1)

    @sg.jit(memory="1MB")
    def step(inputs):
        loss = model(**inputs)["loss"]
        loss.backward()
        optimizer.step()
        return loss

    losses = [step(arrays(inputs)).item() for _ in range(4)]
    peer.load_state_dict(model.torch_state_dict())
    assert_close(step(arrays(inputs)), peer(**inputs).loss.detach(), 1e-4)
    assert losses[-1] < losses[0]


def test_dynamic_sizes(torch, models):
    peer, inputs = models.gpt2()
    axes = {0: sg.Dim("batch", min=1, max=4), 1: sg.Dim("length", min=2, max=12)}
    dynamic = dict.fromkeys(inputs, axes)
    model = sg.from_torch(peer, (), inputs, dynamic, device="cpu")
    jitted = sg.jit(
        lambda input_ids, attention_mask, labels: model(
            input_ids, attention_mask=attention_mask, labels=labels
        ),
        dynamic=dynamic,
    )
    for sizes in [(1, 5), (4, 12)]:
        inputs = models.tokens(*sizes)
        assert_close(jitted(**arrays(inputs)).logits, peer(**inputs).logits.detach(), 1e-4)
    assert_close(model(**arrays(inputs)).loss, peer(**inputs).loss.detach(), 1e-4)
    assert model._graph_for._exports == 1


def test_a_script_trains_and_evaluates_on_batches_of_any_size(torch, models):
    peer, _ = models.gpt2()
    peer.config.use_cache = True
    original = copy.deepcopy(peer)
    model = sg.from_torch(original, device="cpu", release=True)
    assert all(x.is_meta for x in original.parameters())
    assert original.lm_head.weight is original.transformer.wte.weight
    axes = {0: sg.Dim("batch", min=1, max=4), 1: sg.Dim("length", min=2, max=12)}
    step = sg.jit(lambda **batch: model(**batch), dynamic=dict.fromkeys(models.tokens(), axes))
    for sizes in [(1, 5), (4, 12)]:
        batch = models.tokens(*sizes)
        assert_close(step(**batch).loss, peer(**batch).loss.detach(), 1e-4)
    assert model._graph_for._exports == 1
    del batch["labels"], original
    assert_close(step(**batch).logits, peer(**batch).logits.detach(), 1e-4)
    model.train()
    assert (step(**batch).logits.numpy() != step(**batch).logits.numpy()).any()


def test_a_module_is_followed_without_keeping_its_weights(torch):
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.linear, self.norm = torch.nn.Linear(3, 3), torch.nn.BatchNorm1d(3)
            self.biases = [self.linear.bias]

        def forward(self, x, power=1):
            return (
                self.norm(self.linear(x)) ** power * torch.tensor([1.0, power, 3]) + self.biases[0]
            )

    peer = copy.deepcopy(original := Model())
    model, weight = sg.from_torch(original, device="reference"), weakref.ref(original.linear.weight)
    del original
    assert weight() is None
    for x, power, is_training in [(4, 1, True), (5, 2, True), (4, 1, False), (4, 1, True)]:
        x = torch.randn(x, 3)
        model.norm.train(is_training), peer.norm.train(is_training)
        results = model(x, power=power), peer(x, power)
        assert_close(results[0], results[1].detach(), 1e-4)
        for result in results:
            result.sum().backward()
    assert_close(model.linear.bias.grad, peer.linear.bias.grad, 1e-4)
    assert_close(model.norm.running_mean, peer.norm.running_mean)
    assert model._graph_for._exports == 3


def test_an_export_sees_the_module_as_it_was_imported(torch):
    peer = module_of(torch, lambda m, x: m.linear(x) * m.scale, linear=torch.nn.Linear(2, 2))
    peer.scale, x = 1.2345, torch.randn(1, 2)
    model, expected = sg.from_torch(peer, device="reference"), peer(x).detach()
    peer.scale = 0
    with torch.inference_mode(), torch.autocast("cpu"):
        assert_close(model(x), expected, 1e-6)


def test_the_modes_are_those_of_the_original_train(torch):
    class Frozen(torch.nn.Sequential):
        def train(self, mode=True):
            super().train(mode)[0].eval()
            return self

    model = sg.from_torch(Frozen(torch.nn.BatchNorm1d(2), torch.nn.Dropout()).eval()).train()
    assert [x.training for x in model.modules()] == [True, False, True]


def test_sizes_that_one_graph_cannot_serve(torch):
    def imported(function):
        return sg.from_torch(module_of(torch, function), dynamic=dynamic, device="reference")

    def shifted(_, x):
        y = torch.zeros_like(x)
        y[..., 1:] = x[..., :-1].clone()
        return y.sum()

    dynamic = {"x": {1: sg.Dim("n", min=1, max=8)}}
    model = imported(lambda _, x: x.sum() * (2 if x.shape[1] == 1 else 1))
    assert [model(torch.ones(1, n)).item() for n in (4, 1)] == [4, 2]
    model = imported(lambda _, x: x.sum() * (2 if x.shape[1] < 5 else 1))
    with pytest.warns(UserWarning, match="Each shape"):
        assert [model(torch.ones(1, n)).item() for n in (4, 6)] == [8, 6]
    model = imported(shifted)
    step = sg.jit(lambda x: model(x), dynamic=dynamic)
    assert [step(sg.ones((2, n), device="reference")).item() for n in (4, 2, 1)] == [6, 2, 0]


def test_generate_gives_the_tokens_of_transformers(torch, models):
    sizes = {"vocab_size": 50, "num_key_value_heads": 1, "sliding_window": 4, "eos_token_id": None}
    config = models.hf.MistralConfig(initializer_range=0.5, **sizes, **models.ENCODER)
    peer = models.hf.MistralForCausalLM(config).eval()
    model = sg.from_torch(copy.deepcopy(peer), device="cpu", release=True)
    for length, options in (6, {}), (9, {"do_sample": True}), (5, {"num_beams": 2}):
        batch = models.tokens(2 // options.get("num_beams", 1), length)
        ids, mask = batch["input_ids"], batch["attention_mask"].flip(1)
        results = []
        for each in model, peer:
            torch.manual_seed(1)
            results.append(each.generate(ids, attention_mask=mask, max_new_tokens=8, **options))
        assert torch.equal(*results)
    assert model._graph_for._exports == 2
    guided = {"guidance_scale": 3.0, "negative_prompt_ids": ids[:, :3].flip(1), "max_new_tokens": 8}
    assert torch.equal(*(each.generate(ids, **guided) for each in (model, peer)))


@pytest.mark.long
def test_generate_takes_images_and_outgrows_its_cache(torch, models):
    peer, inputs = models.llava()
    options = {"max_length": 67, "return_dict_in_generate": True, "output_logits": True}
    inputs = {key: inputs[key] for key in ("input_ids", "pixel_values")}
    model = sg.from_torch(peer, device="reference")
    ours, theirs = (x.generate(**inputs, **options, eos_token_id=None) for x in (model, peer))
    assert_close(torch.stack(ours.logits), torch.stack(theirs.logits), 1e-4)


def test_jit_takes_torch_tensors(torch, models):
    total = sg.jit(
        lambda batch: batch.ids.sum(), dynamic={"batch": {"ids": {0: sg.Dim("n", max=9)}}}
    )
    for n in 3, 5:
        assert total(models.hf.BatchEncoding({"ids": torch.ones(n)})).item() == n
    assert total._captures == 1
    double = sg.jit(lambda x: x * 2)
    x = torch.arange(6.0).reshape(2, 3).bfloat16().T
    assert double.plan(x.to("meta")).peak_bytes
    for y in x, x + 1:
        assert (double(y).dtype, double(y).tolist()) == (sg.bfloat16, (y * 2).tolist())
    with pytest.raises(sg.SnuggradError, match="requires a gradient"):
        double(x.requires_grad_())


def test_a_meta_model_is_planned_and_its_causal_mask_is_found(torch, models):
    with torch.device("meta"):
        config = models.hf.GPT2Config(n_layer=1, n_embd=8192, n_head=64, use_cache=False)
        peer = models.hf.GPT2LMHeadModel(config).eval()
    model = sg.from_torch(peer, (np.zeros((2, 64), np.int64),))
    plan = sg.jit(lambda x: model(x).logits).plan(sg.Spec((2, 64), sg.int64, "meta"))
    assert plan.state_bytes == pytest.approx(sum(x.nbytes for x in peer.parameters()), rel=1e-3)
    graph = model._graph_for(model, (np.zeros((2, 64), np.int64),), {})
    (attention,) = (x for x in graph.steps if "scaled_dot" in x.origin)
    assert attention.args[3:] == (None, 0.0, True)


def test_only_a_true_gelu_is_restored(torch, models, composites_built):
    def nearly(x):
        return 0.5 * x * (1 + torch.tanh(0.7978845608 * (x + 0.0447 * x**3)))

    def half_detached(x):
        return 0.5 * x * (1 + torch.erf(x.detach() * 0.5**0.5))

    gelus = [models.hf.activations.ACT2FN[x] for x in ("gelu_new", "gelu_fast", "gelu_python")]
    functions = [*gelus, nearly, half_detached]
    peer = module_of(torch, lambda _, x: torch.stack([f(x * x[0]) for f in functions]))
    theirs = torch.randn(4, 5, requires_grad=True)
    ours = sg.asarray(theirs.detach().numpy(), device="reference", requires_grad=True)
    model = sg.from_torch(peer, (theirs,), device="reference")
    assert_close(model(ours), peer(theirs).detach())
    assert composites_built == ["gelu_tanh", "gelu_tanh", "gelu"]
    model(ours).sum().backward()
    peer(theirs).sum().backward()
    assert_close(ours.grad, theirs.grad)


def operations(torch):
    F = torch.nn.functional
    rows = torch.tensor([2, 0, 2])

    def index(x):
        return x.argsort(-1)[:1, :3, :2]

    def written(x):
        y = x.clone()
        y[:, 1] = x[:, 0] * 2
        y[..., ::2] += 1
        y[0].mul_(x[1])
        return y

    def without_gradient(x):
        with torch.no_grad():
            y = x.exp()
        return x * y

    def whole(x):
        return (x * 9).long()

    return [
        written,
        without_gradient,
        lambda x: x * x.detach()[0] + x.detach(),
        lambda x: x.add(x[0], alpha=2) - (3 - x) / x.exp() + x.pow(3) + 2**x,
        lambda x: x.clamp(-0.5, 0.5) + x.clamp(min=x[0] / 2) + torch.maximum(x, -x / 2),
        lambda x: whole(x).div(-4, rounding_mode="trunc") + whole(x) // 4 * 9 + whole(x) % -4 * 99,
        lambda x: whole(x).fmod(4) + whole(x) / 4 + x.fmod(0.7) + x.round(),
        lambda x: ((x > 0) + (x < -1)) * (x < 1) ^ x.logical_not(),
        lambda x: (x.half() * x.sum()).detach(),
        lambda x: x.masked_fill(x > 0, -1e9).softmax(1) + x.log_softmax(-1),
        lambda x: x.sum() + x.mean((0, 2), keepdim=True) + x.var(1).sum() + x.std() + x.prod(0),
        lambda x: x.max(1).values + x.min(1)[1] + x.amax() + x.argmax() + x.logsumexp(1),
        lambda x: (x > 1).any(1) & (x > -2).all(),
        lambda x: x.cumsum(1) + x.sort(1, descending=True)[0] + x.topk(2)[0].sum(),
        lambda x: F.normalize(x) + x.norm(p=1) + x.norm(p=float("inf")) + (x * 0).norm(),
        lambda x: x.gather(1, index(x) % 4) + x[:, rows, 1:3] + x.index_select(1, rows)[..., -2:],
        lambda x: x.scatter(2, index(x), x[1:, 1:, 4:]) + x.scatter(2, index(x), 5.0),
        lambda x: x.scatter_add(1, index(x) % 4, x[:1, :3, :2]) + x.index_add(1, rows, x[:, :3]),
        lambda x: torch.stack(x.chunk(2, -1)).flip(0).roll(1, 2).repeat(2, 1, 1, 1, 2),
        lambda x: torch.cat([x.tril(), x.triu(1), x.new_ones(2, 1, 6)], 1).unbind(1)[-2].t(),
        lambda x: torch.einsum("bij,bkj->bik", x, x) + torch.addmm(x[0, :, :4], x[0], x[1].T),
        lambda x: F.pad(x, (1, -2, 0, 1), value=3.0),
        lambda x: F.pad(x, (2, 1), "reflect") + F.pad(x, (1, 2), "replicate"),
        lambda x: F.conv1d(x, x[:, :2, :3], x[0, 0, :2], 2, 1, groups=2),
        lambda x: F.conv1d(x, x[..., :3], padding="same", dilation=2),
        lambda x: F.conv_transpose2d(x[None], x[:, None, :2, :3], None, 2, 1, 1),
        lambda x: F.max_pool2d(x, 3, 2, 1, ceil_mode=True),
        lambda x: F.avg_pool2d(x, 2) + F.adaptive_max_pool2d(x, (2, 3)),
        lambda x: F.max_pool1d(x, 2) + F.avg_pool1d(x, 2) + F.adaptive_avg_pool1d(x, 3),
        lambda x: F.interpolate(x[None], scale_factor=1.7),
        lambda x: F.interpolate(x[None], None, 1.5, "bicubic", align_corners=True),
        lambda x: F.interpolate(x, scale_factor=1.3, mode="linear"),
        lambda x: F.interpolate(x[None], (7, 5), mode="bilinear"),
        lambda x: F.group_norm(x, 2) + F.instance_norm(x) + F.rms_norm(x, (6,), x[0, 0]),
        lambda x: F.batch_norm(x, torch.ones(4), torch.ones(4) * 2),
        lambda x: F.elu(x) + F.selu(x) + F.celu(x, 2.0) + F.gelu(x, approximate="tanh"),
        lambda x: F.leaky_relu(x) + F.relu6(x) + F.softplus(x) + F.logsigmoid(x) + F.mish(x),
        lambda x: F.hardswish(x) + F.hardsigmoid(x) + F.prelu(x, x[0, :, 0]) + x.erf(),
        lambda x: F.mse_loss(x[0], x[1]) + F.binary_cross_entropy_with_logits(x[0], x[1].sigmoid()),
        lambda x: F.cross_entropy(x, x.argmin(1), label_smoothing=0.1, reduction="none"),
        lambda x: F.nll_loss(x[0, :3], rows) + F.one_hot(x[0, :3, :3].argmax(1), 3),
    ]


def test_operators(torch):
    functions = operations(torch)
    peer = module_of(torch, lambda _, xs: [f(x) for f, x in zip(functions, xs, strict=True)])
    xs = [torch.randn(2, 4, 6, requires_grad=True) for _ in functions]
    inputs = [sg.asarray(x.detach().numpy(), device="reference", requires_grad=True) for x in xs]
    results = sg.from_torch(peer, (xs,), device="reference")(inputs)
    faults = []
    for function, x, ours, y, theirs in zip(functions, inputs, results, xs, peer(xs), strict=True):
        try:
            assert_close(ours, theirs.detach())
            if theirs.requires_grad:
                weights = torch.randn_like(theirs)
                theirs.backward(weights)
                (ours * weights.numpy()).sum().backward()
                assert_close(x.grad, y.grad)
        except AssertionError as error:
            faults.append(f"Line {function.__code__.co_firstlineno}: {error}")
    assert not faults, "\n".join(faults)


@pytest.mark.parametrize("is_decomposed", [False, True])
def test_an_exported_program_updates_its_buffers(torch, is_decomposed):
    peer = torch.nn.Sequential(
        torch.nn.Linear(3, 4), torch.nn.BatchNorm1d(4), torch.nn.LayerNorm(4)
    )
    peer[0].bias.requires_grad = False
    x = torch.randn(5, 3)
    program = torch.export.export(peer, (x,))
    model = sg.from_torch(program.run_decompositions() if is_decomposed else program)
    assert model.training and not model[0].bias.requires_grad
    for _ in range(2):
        assert_close(model(x.numpy()), peer(x).detach())
    for name, value in peer.state_dict().items():
        assert_close(model.torch_state_dict()[name], value)
    with pytest.raises(sg.SnuggradError, match="exported in training mode"):
        model.eval()
    model[1].eval()
    with pytest.raises(sg.SnuggradError, match="exported in training mode"):
        model(x)


def test_dropout_draws_anew_and_follows_the_mode(torch):
    x = np.ones(4000, np.float32)
    model = sg.from_torch(torch.nn.Dropout(0.25), (x,)).train()
    step = sg.jit(lambda x: model(x))
    first, second = step(x).numpy(), step(x).numpy()
    assert (first != second).any() and first.mean() == pytest.approx(1, abs=0.05)
    assert (first == 0).mean() == pytest.approx(0.25, abs=0.04)
    model.eval()
    assert (step(x).numpy() == 1).all()


def test_bfloat16_weights_go_both_ways(torch):
    peer, x = torch.nn.Linear(3, 2).bfloat16(), np.ones((1, 3), sg.bfloat16.numpy)
    model = sg.from_torch(peer, (x,))
    assert model(x).dtype is sg.bfloat16
    assert torch.equal(model.torch_state_dict()["weight"], peer.weight)
    assert_close(model.to(sg.float32)(torch.ones(1, 3)), peer.float()(torch.ones(1, 3)).detach())


def test_one_example_may_stand_for_two_arguments(torch):
    x = torch.zeros(3)
    model = sg.from_torch(torch.nn.L1Loss(), (x, x))
    assert model(x.numpy(), target=x.numpy() + 2).item() == 2
    assert model([0.0, 0.0, 0.0], target=[1.0, 2.0, 6.0]).item() == 3


def test_all_that_is_unsupported_is_listed_at_once(torch):
    peer = torch.nn.Sequential(
        module_of(torch, lambda _, x: x.det()),
        module_of(torch, lambda _, x: torch.special.airy_ai(x)),
        module_of(torch, lambda _, x: torch.fft.fft(x).real),
    )
    with pytest.raises(sg.SnuggradError) as error:
        sg.from_torch(peer, (torch.ones(1, 4, 4),))
    for line in [
        "aten._linalg_det.default, in 0 (Model)",
        "aten.special_airy_ai.default, in 1 (Model)",
        "aten._fft_r2c.default, in 2 (Model)",
    ]:
        assert line in str(error.value)


def test_the_arguments_of_a_program_must_be_like_its_examples(torch):
    class Scale(torch.nn.Module):
        def forward(self, x, factor=1):
            return x * factor

    x = np.ones((2, 3), np.float32)
    model = sg.from_torch(torch.export.export(Scale(), (torch.ones(2, 3), 2)))
    assert_close(model(factor=2, x=x), x * 2)
    for args, message in [
        ((x, 3), "exported with 2 in factor"),
        ((x,), r"cannot take \(x\)"),
        ((x[:1], 2), r"cannot take \(1, 3\)"),
        ((x.astype(np.int32), 2), "float32 for x, not int32"),
    ]:
        with pytest.raises(sg.SnuggradError, match=message):
            model(*args)
    with pytest.raises(sg.SnuggradError, match="must be a tuple"):
        sg.from_torch(Scale(), x)
    with pytest.raises(sg.SnuggradError, match="names 'y'"):
        sg.from_torch(Scale(), (x,), dynamic={"y": {0: sg.Dim("n", max=4)}})
    with pytest.raises(sg.SnuggradError, match="cannot trace"):
        sg.from_torch(module_of(torch, lambda _, x: x.numpy()), (x,))
