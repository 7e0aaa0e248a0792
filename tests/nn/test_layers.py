"""Every layer's values and gradients: against PyTorch, and on each device against the reference."""

import math

import numpy as np
import pytest
from helpers import assert_close, sample

import snuggrad as sg
from snuggrad import nn
from snuggrad.nn import functional as F

IMAGE, SIGNAL, ROWS = (2, 4, 7, 9), (2, 4, 11), (5, 7)
IDS = np.array([3, 0, 6, 3, 1])
IGNORING = np.array([3, -100, 6, 3, 1])
CHANCES = np.abs(sample(*ROWS, dtype=sg.float64, seed=5)).clip(0, 1).round(1)
MASK = np.tri(5, 6, -1, dtype=bool)  # the first query sees nothing
ACTIVATIONS = (
    "ReLU ReLU6 LeakyReLU ELU GELU SiLU Mish Sigmoid LogSigmoid Tanh Hardtanh Hardsigmoid "
    "Hardswish Softplus"
)

# A layer, as both libraries spell it, and its inputs: shapes of random floats, or arrays.
LAYERS = [
    *[(f"{name}()", ROWS) for name in ACTIVATIONS.split()],
    ("GELU('tanh')", ROWS),
    ("Softmax(0)", ROWS),
    ("LogSoftmax(-1)", ROWS),
    ("Flatten()", IMAGE),
    ("Linear(11, 3)", SIGNAL),
    ("Linear(7, 1, bias=False)", (7,)),
    ("Embedding(7, 3, padding_idx=3)", IDS),
    ("Conv1d(4, 6, 3, stride=2, padding=2, dilation=2, groups=2)", SIGNAL),
    ("Conv2d(4, 5, (2, 3), stride=(2, 1), padding=(0, 1))", IMAGE),
    ("Conv2d(4, 8, 3, stride=3, groups=4, bias=False)", IMAGE[1:]),
    ("Conv2d(4, 3, (3, 4), padding='same', dilation=(2, 1))", IMAGE),
    ("Conv3d(2, 2, 2)", (1, *IMAGE)),
    ("ConvTranspose2d(4, 6, 3, stride=2, padding=1, output_padding=1, groups=2)", IMAGE),
    ("ConvTranspose2d(4, 2, (2, 3), stride=(3, 1), output_padding=(2, 1), dilation=2)", IMAGE),
    ("ConvTranspose1d(4, 2, 4, stride=2, padding=1)", SIGNAL),
    ("ConvTranspose3d(2, 4, (2, 3, 2), (2, 1, 2), 1, (1, 0, 0), groups=2)", (1, 2, 3, 4, 3)),
    ("MaxPool3d((2, 3, 3), 2, 1, ceil_mode=True)", sample(*IMAGE, dtype=sg.float64).round()),
    ("AvgPool3d(2, (1, 2, 3), 1, count_include_pad=False)", (1, *IMAGE)),
    ("AdaptiveAvgPool3d((2, 3, 1))", IMAGE),
    ("AdaptiveMaxPool3d((3, 1, 3))", IMAGE),
    ("MaxPool2d(3, 2, 1)", IMAGE),
    ("MaxPool2d(3, 2, 1)", sample(*IMAGE, dtype=sg.float64).round()),  # with ties
    ("MaxPool2d(2, dilation=(1, 2), ceil_mode=True)", IMAGE),
    ("MaxPool1d(2, 2, 1, ceil_mode=True)", SIGNAL),
    ("AvgPool2d(2)", IMAGE),
    ("AvgPool2d((3, 4), 3, 1, ceil_mode=True)", IMAGE),
    ("AvgPool1d(3, 2, 1, count_include_pad=False)", SIGNAL),
    ("AdaptiveAvgPool2d((1, 4))", IMAGE),
    ("AdaptiveAvgPool1d(13)", SIGNAL),
    ("AdaptiveMaxPool2d(3)", IMAGE),
    ("Upsample(scale_factor=(2, 1.5))", IMAGE),
    ("Upsample(5, mode='nearest-exact')", SIGNAL),
    ("Upsample(17, mode='linear', align_corners=True)", SIGNAL),
    ("Upsample(scale_factor=(0.6, 1.7), mode='bilinear')", IMAGE),
    ("Upsample((9, 4), mode='bicubic')", IMAGE),
    ("Upsample((3, 4), mode='area')", IMAGE),
    ("LayerNorm((7, 9))", IMAGE),
    ("RMSNorm(7, eps=1e-6)", ROWS),
    ("GroupNorm(2, 4)", IMAGE),
    ("BatchNorm2d(4)", IMAGE),
    ("BatchNorm2d(4).eval()", IMAGE),
    ("BatchNorm1d(7, momentum=None, affine=False)", ROWS),
    ("BatchNorm1d(4, track_running_stats=False).eval()", SIGNAL),
    ("CrossEntropyLoss()", ROWS, IGNORING),
    ("CrossEntropyLoss(tensor(CHANCES[0] + 1), label_smoothing=0.1)", ROWS, IGNORING),
    ("CrossEntropyLoss(reduction='none')", SIGNAL, np.arange(22).reshape(2, 11) % 4),
    ("CrossEntropyLoss(label_smoothing=0.2)", ROWS, CHANCES),
    ("NLLLoss(reduction='sum')", ROWS, IGNORING),
    *[(f"{name}Loss()", ROWS, ROWS) for name in ("MSE", "L1", "Huber")],
    ("SmoothL1Loss(beta=0.5)", ROWS, ROWS),
    ("BCELoss()", CHANCES * 0.8 + 0.1, CHANCES[::-1].copy()),
    ("BCEWithLogitsLoss(pos_weight=tensor(CHANCES[0]))", ROWS, CHANCES),
    ("KLDivLoss(reduction='batchmean')", ROWS, CHANCES + 0.1),
    ("functional.normalize", ROWS),
    ("functional.grid_sample, dict(align_corners=False)", IMAGE, (2, 3, 5, 2)),
    ("functional.affine_grid, dict(size=(2, 1, 3, 4), align_corners=True)", (2, 2, 3)),
    ("functional.pad, dict(pad=(1, -2, 0, 3), value=2)", IMAGE),
    *[
        (f"functional.pad, dict(pad=(1, 2), mode={x!r})", SIGNAL)
        for x in ("reflect", "replicate", "circular")
    ],
    ("functional.scaled_dot_product_attention", (2, 5, 4), (2, 6, 4), (6, 3), (5, 6)),
    ("functional.scaled_dot_product_attention", (2, 5, 4), (2, 6, 4), (2, 6, 3), MASK),
    (
        "functional.scaled_dot_product_attention, dict(is_causal=True, enable_gqa=True)",
        *[(2, heads, 5, 4) for heads in (6, 2, 2)],
    ),
    ("Linear(7, 3)", (0, 7)),
    ("Conv2d(4, 2, 3)", (0, 4, 5, 5)),
    ("LayerNorm(7)", (0, 7)),
    ("Softmax(-1)", (3, 0)),
]
EXTREMES = np.array(
    [[-math.inf, -1e4, -0.0, 1e4, 2], [math.nan, 1, 2, 3, 4], [math.inf, 0, 0, 0, 0]]
)


def run(library, tensor, dtype, source, *inputs):
    """The result, the gradients of inputs and parameters, and the buffers afterwards."""
    layer = eval(source, {**vars(library), "tensor": tensor, "CHANCES": CHANCES})
    layer, options = layer if isinstance(layer, tuple) else (layer, {})
    parameters, buffers = [], []
    if isinstance(layer, library.Module):
        layer.to(dtype)
        state = {
            name: tensor(np.abs(x) if "var" in name else x)
            for seed, (name, old) in enumerate(layer.state_dict().items())
            if "Loss" not in source and "batches" not in name
            for x in [sample(*old.shape, dtype=sg.float64, seed=seed)]
        }
        layer.load_state_dict(layer.state_dict() | state)
        parameters, buffers = list(layer.parameters()), list(layer.buffers())
    arrays = [
        sample(*x, dtype=sg.float64, seed=n) if type(x) is tuple else x
        for n, x in enumerate(inputs)
    ]
    tensors = [tensor(x).requires_grad_(x.dtype.kind == "f") for x in arrays]
    result = layer(*tensors, **options)
    result.backward(tensor(sample(*result.shape, dtype=sg.float64, seed=9)))
    gradients = [x.grad for x in tensors + parameters if x.requires_grad]
    return [result.detach(), *gradients, *buffers]


def ours(case, dtype, device):
    def tensor(x):
        return sg.asarray(x, dtype=dtype if x.dtype.kind == "f" else None)

    with sg.config(device=device):
        return [x.numpy() for x in run(nn, tensor, dtype, *case)]


def theirs(case):
    torch = pytest.importorskip("torch")
    return [x.numpy() for x in run(torch.nn, torch.tensor, torch.float64, *case)]


def name_of(case):
    return case[0]


@pytest.mark.peers
@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("case", LAYERS, ids=name_of)
def test_layers_match_pytorch(case):
    tolerance = 1e-7 if "Hardsigmoid" in case[0] else 1e-11  # its sixth is a float32 in PyTorch
    for actual, expected in zip(ours(case, sg.float64, "reference"), theirs(case), strict=True):
        assert_close(actual, expected, tolerance)


@pytest.mark.peers
@pytest.mark.parametrize(
    "source",
    [
        "ReLU()",
        "Sigmoid()",
        "Tanh()",
        "ELU()",
        "Softplus()",
        "Softmax(1)",
        "LogSoftmax(1)",
        "LayerNorm(5)",
        "MaxPool1d(2)",
    ],
)
def test_infinities_and_nan_match_pytorch(source, fast_device):
    case = source, EXTREMES
    actual, expected = ours(case, sg.float64, fast_device), theirs(case)
    assert_close(actual[0], expected[0])
    assert_close(actual[1][0], expected[1][0])  # the gradient of the row without NaN


@pytest.mark.parametrize("case", LAYERS, ids=name_of)
def test_layers_match_the_reference(case, fast_device):
    expected = ours(case, sg.float64, "reference")
    for actual, wanted in zip(ours(case, sg.float32, fast_device), expected, strict=True):
        assert_close(actual, wanted.astype(actual.dtype), 1e-4)


HALVES = [
    "GELU('",
    "Linear(11",
    "Embed",
    "Conv2d(4, 5",
    "LayerNorm((",
    "BatchNorm2d(4)",
    "CrossEntropyLoss()",
    "enable_gqa",
]


@pytest.mark.parametrize("dtype", [sg.float16, sg.bfloat16], ids=str)
@pytest.mark.parametrize("part", HALVES)
def test_layers_in_half_precision(part, dtype, fast_device):
    case = next(case for case in LAYERS if part in case[0])
    expected = ours(case, sg.float64, "reference")
    for actual, wanted in zip(ours(case, dtype, fast_device), expected, strict=True):
        assert actual.dtype in (dtype.numpy, np.int64)
        assert_close(actual, wanted.astype(actual.dtype), 4e-3 if dtype is sg.float16 else 3e-2)


@pytest.mark.parametrize("target", [7, -1])
def test_a_class_out_of_range_is_an_error(target, device):
    with pytest.raises(IndexError):
        F.cross_entropy(sg.asarray(sample(2, 7)), sg.asarray([1, target])).item()


def test_one_hot():
    assert F.one_hot(sg.asarray([2, 0]), 3).tolist() == [[0, 0, 1], [1, 0, 0]]
    with pytest.raises(IndexError):
        F.one_hot(sg.asarray([3]), 3).numpy()


def test_dropout_keeps_the_mean_and_its_gradient_has_the_same_mask():
    sg.random.seed(0)
    x, layer = sg.ones(20_000).requires_grad_(), nn.Dropout(0.25)
    y = layer(x)
    y.sum().backward()
    assert_close(x.grad, y.numpy())
    assert y.mean().item() == pytest.approx(1, abs=0.02)
    assert (y == 0).mean().item() == pytest.approx(0.25, abs=0.02)
    assert layer.eval()(x) is x
    assert F.dropout(x, 1).max().item() == 0
    assert set(nn.Dropout2d()(sg.ones((4, 8, 2, 2))).sum((2, 3)).flatten().tolist()) == {0, 8}


def test_dropout_in_attention_drops_single_weights():
    query, key, value = sg.asarray(sample(4, 5, 3)), sg.asarray(sample(2, 6, 3)), sg.eye(6)
    whole, dropped = (
        F.scaled_dot_product_attention(
            query, key, value, sg.asarray(MASK[:, ::-1].copy() | MASK), p, True, enable_gqa=True
        ).numpy()
        for p in (0, 0.5)
    )
    assert 0 < np.count_nonzero(dropped) < np.count_nonzero(whole)
    assert_close(dropped, np.where(dropped, 2 * whole, 0))


def test_autocast_chooses_each_dtype_when_the_operation_is_made():
    x, linear = sg.asarray(sample(2, 4, 4)), nn.Linear(4, 4)
    with sg.autocast(sg.bfloat16):
        halves = [linear(x), x @ x, nn.Conv1d(4, 4, 1)(x), F.scaled_dot_product_attention(x, x, x)]
        y = halves[0]
        singles = [x + y, F.softmax(y), F.layer_norm(y, 4), F.mse_loss(y, y)]
        with sg.autocast(enabled=False):
            singles.append(linear(x))
    assert ({x.dtype for x in halves}, {x.dtype for x in singles}) == ({sg.bfloat16}, {sg.float32})
    y.sum().backward()
    assert_close(linear.weight.grad, np.tile(x.numpy().sum((0, 1)), (4, 1)), 2e-2)


@pytest.mark.parametrize(
    "mistake, message",
    [
        (lambda: nn.Conv2d(3, 4, 3)(sg.ones((1, 2, 5, 5))), "take 3 channels"),
        (lambda: nn.Conv2d(3, 4, 7)(sg.ones((1, 3, 5, 5))), "smaller than the window"),
        (lambda: nn.Conv2d(3, 4, 3, groups=2), "do not divide"),
        (lambda: nn.Conv2d(3, 4, 3, stride=0), "stride"),
        (lambda: nn.Conv2d(3, 4, 3, stride=2, padding="same"), "at stride 1"),
        (lambda: F.max_pool2d(sg.ones((1, 4, 4)), 2, padding=2), "at most half"),
        (lambda: nn.BatchNorm1d(3)(sg.ones((1, 3))), "more than one value"),
        (lambda: nn.BatchNorm2d(3)(sg.ones((2, 4, 2, 2))), "channels"),
        (lambda: F.mse_loss(sg.ones((3, 1)), sg.ones(3)), "but the target"),
        (lambda: F.cross_entropy(sg.ones((2, 5, 7)), sg.zeros((2, 5), dtype=sg.int64)), "axis 1"),
        (lambda: F.l1_loss(sg.ones(1), sg.ones(1), reduction="avg"), "reduction"),
        (lambda: F.dropout(sg.ones(1), 1.5), "from 0 to 1"),
        (lambda: F.interpolate(sg.ones((1, 1, 2))), "either a size"),
        (lambda: F.cross_entropy(sg.ones((1, 2)), IDS[:1]), "sg.asarray"),
        (lambda: nn.Embedding(7, 1)(IDS), "sg.asarray"),
        (lambda: setattr(nn.Linear(1, 1), "bias", sg.ones(1)), "would stop being one"),
        (lambda: nn.Softmax(dim=1), "takes axis"),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises(sg.SnuggradError, match=message):
        mistake()


def test_dropouts_mask_shows_no_pattern():
    sg.random.seed(0)
    kept = F.dropout(sg.ones((512, 512))).numpy() - 1  # -1 or 1, so any product has a mean of 0
    rows, columns = kept @ kept.T / 512, kept.T @ kept / 512
    corners = kept[::2, ::2] * kept[1::2, ::2] * kept[::2, 1::2] * kept[1::2, 1::2]
    assert abs(kept.mean()) < 4 / 512 and abs(corners.mean()) < 4 / 256
    for pairs in rows, columns:  # their variance is that of independent draws
        assert pairs[np.triu_indices(512, 1)].var() * 512 == pytest.approx(1, abs=0.05)
    assert abs((kept * (F.dropout(sg.ones((512, 512))).numpy() - 1)).mean()) < 4 / 512


def test_the_probability_of_dropout_is_a_run_time_value():
    dropped = sg.jit(lambda x, p: (F.dropout(x, p) == 0).mean())
    dropped(x := sg.ones((200, 200)), 0.1), dropped(x, 0.2)
    before = sg.counters().compiles
    assert dropped(x, 0.7).item() == pytest.approx(0.7, abs=0.02)
    assert sg.counters().compiles == before
