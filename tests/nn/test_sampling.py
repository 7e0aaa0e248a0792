"""`grid_sample` and `affine_grid`, natively and through the importers."""

import itertools

import numpy as np
import pytest
from helpers import assert_close, sample

import snuggrad as sg
from snuggrad.graph.index_checks import fallible_lookups
from snuggrad.graph.walk import topological
from snuggrad.nn import functional as F

OPTIONS = [
    *itertools.product(
        ("bilinear", "nearest", "bicubic"), ("zeros", "border", "reflection"), (False, True)
    )
]


def operands(*space, dtype=sg.float64):
    """Some places lie far outside, and some on elements, between two, and on the border."""
    grid = sample(2, *[4] * len(space), len(space), dtype=dtype) * 1.5
    grid[0] = (grid[0] * 4).round() / 4
    return sample(2, 3, *space, dtype=dtype), grid


def with_gradients(function, tensor, arrays, options):
    given = [tensor(x).requires_grad_() for x in arrays]
    result = function(*given, *options)
    result.backward(tensor(sample(*result.shape).astype(arrays[0].dtype)))
    found = [result.detach(), *(x.detach() * 0 if x.grad is None else x.grad for x in given)]
    return [x.numpy() for x in found]


def on(device):
    return lambda x: sg.asarray(x, device=device)


@pytest.mark.peers
@pytest.mark.parametrize("space", [(5, 4), (1, 3), (3, 5, 4)], ids=str)
def test_values_and_gradients_match_pytorch(space):
    torch = pytest.importorskip("torch")
    for options in OPTIONS[: 18 if len(space) == 2 else 12]:  # it has no cubic mode in 3-D
        arrays = operands(*space)
        ours = with_gradients(F.grid_sample, on("reference"), arrays, options)
        theirs = with_gradients(torch.nn.functional.grid_sample, torch.tensor, arrays, options)
        for actual, expected in zip(ours, theirs, strict=True):
            np.testing.assert_allclose(actual, expected, atol=1e-11, err_msg=str(options))


@pytest.mark.parametrize(
    ("space", "options"),
    [((5,), ("bicubic", "reflection", True)), ((3, 5, 4), ("nearest", "border", False))],
    ids=str,
)
def test_devices_match_the_reference(space, options, fast_device):
    arrays = operands(*space, dtype=sg.float32)
    ours, wanted = (
        with_gradients(F.grid_sample, on(x), arrays, options) for x in (fast_device, "reference")
    )
    for actual, expected in zip(ours, wanted, strict=True):
        assert_close(actual, expected, 1e-4, scale=1)


@pytest.mark.parametrize("mode", ["bilinear", "nearest", "bicubic"])
@pytest.mark.parametrize("aligns", [False, True])
def test_the_identity_grid_gives_the_image(mode, aligns):
    for space in (1, 5), (2, 3, 4):
        image = sg.asarray(sample(1, 2, *space), device="reference")
        theta = sg.eye(len(space), len(space) + 1, device="reference")[None]
        grid = F.affine_grid(theta, image.shape, aligns)
        assert_close(F.grid_sample(image, grid, mode, align_corners=aligns), image.numpy())


def test_places_that_are_not_finite_read_nothing_outside(fast_device):
    image = sg.full((1, 1, 2, 2), np.inf)
    grid = sg.asarray([[[[np.inf, 0], [0, -1e30], [np.nan, 0]]]])
    result = F.grid_sample(image, grid)
    trace, _ = sg.jit(F.grid_sample)._trace((image, grid), {})
    assert not fallible_lookups(topological(trace.graph.outputs))
    np.testing.assert_array_equal(result.numpy().ravel(), [0, 0, np.nan])


def test_sizes_may_be_dynamic():
    def warp(image, theta):
        return F.grid_sample(image, F.affine_grid(theta, image.shape), padding_mode="reflection")

    sizes = {2: sg.Dim("height", min=1, max=9), 3: sg.Dim("width", min=1, max=9)}
    jitted = sg.jit(warp, dynamic={"image": sizes})
    for space in (1, 4), (7, 3):
        image, theta = sg.asarray(sample(2, 3, *space)), sg.asarray(sample(2, 2, 3))
        assert_close(jitted(image, theta), warp(image.to("reference"), theta.to("reference")))


@pytest.mark.peers
def test_an_imported_spatial_transformer_matches_pytorch():
    torch = pytest.importorskip("torch")
    functional = torch.nn.functional

    class Warp(torch.nn.Module):
        def forward(self, image, volume, theta):
            flat = functional.affine_grid(theta[:, :2, :3], image.shape, align_corners=False)
            deep = functional.affine_grid(theta, volume.shape, align_corners=True)
            return (
                functional.grid_sample(image, flat, "bicubic", "border", False).sum()
                + functional.grid_sample(volume, deep, "bilinear", "reflection", True).sin()
            )

    arrays = [sample(2, *x, dtype=sg.float64) for x in ((3, 4, 5), (1, 2, 3, 4), (3, 4))]
    model = sg.from_torch(Warp(), tuple(map(torch.tensor, arrays)), device="reference")
    ours = with_gradients(model, on("reference"), arrays, ())
    for actual, expected in zip(
        ours, with_gradients(Warp(), torch.tensor, arrays, ()), strict=True
    ):
        assert_close(actual, expected, 1e-10)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda x: F.grid_sample(x, x), "last of size 2"),
        (lambda x: F.grid_sample(x, x[..., :2], "linear"), "mode must be one of"),
        (lambda x: F.grid_sample(x, x[..., :2], padding_mode="wrap"), "padding_mode must be"),
        (lambda x: F.grid_sample(x[:, :, :0], x[..., :2]), "is empty"),
        (lambda x: F.affine_grid(x[0], x.shape), "takes matrices"),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises(sg.SnuggradError, match=message):
        mistake(sg.ones((1, 2, 3, 3)))


@pytest.mark.peers
def test_onnx_grid_sample_matches_onnx_runtime(tmp_path):
    onnx, runtime = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")
    names = [f"y{n}" for n in range(len(OPTIONS))]
    nodes = [
        f'{y} = GridSample<mode="{mode.removeprefix("bi")}", padding_mode="{padding}", '
        f"align_corners={aligns:d}>(x, grid)"
        for y, (mode, padding, aligns) in zip(names, OPTIONS, strict=True)
    ]
    results = ", ".join(f"float[2,3,4,4] {y}" for y in names)
    text = f"""<ir_version: 9, opset_import: ["": 20]>
        warp (float[2,3,5,4] x, float[2,4,4,2] grid) => ({results}) {{ {" ".join(nodes)} }}"""
    onnx.save(onnx.parser.parse_model(text), path := tmp_path / "warp.onnx")
    feeds = {"x": sample(2, 3, 5, 4), "grid": sample(2, 4, 4, 2) * 1.5}
    ours = sg.onnx.load(path, device="reference")(**feeds)
    expected = runtime.InferenceSession(path).run(names, feeds)
    for y, wanted, options in zip(names, expected, OPTIONS, strict=True):
        np.testing.assert_allclose(ours[y].numpy(), wanted, atol=1e-4, err_msg=str(options))
