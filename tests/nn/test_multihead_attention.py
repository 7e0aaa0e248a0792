"""`nn.MultiheadAttention`: against PyTorch, and that it is one fused operation."""

import numpy as np
import pytest
from helpers import assert_close, sample

import snuggrad as sg
from snuggrad import nn
from snuggrad.graph import node as ops
from snuggrad.graph.walk import topological

LATER = ~np.tri(4, 5, dtype=bool)
PADDING = np.arange(5) >= np.array([[5], [3]])
CROSS = (4, 2, 6), (5, 2, 6), (5, 2, 6)

# The layer's options, the shapes of its inputs (one for self-attention), and the call's options.
CASES = [
    ({}, [(4, 2, 6)], {}),
    ({"batch_first": True, "bias": False}, [(2, 4, 6)], {"need_weights": False}),
    ({"kdim": 3, "vdim": 7}, [(4, 6), (5, 3), (5, 7)], {"key_padding_mask": PADDING[1]}),
    ({}, CROSS, {"attn_mask": LATER, "key_padding_mask": PADDING, "average_attn_weights": False}),
    ({}, CROSS, {"attn_mask": sample(6, 4, 5, dtype=sg.float64)}),
    ({}, CROSS, {"attn_mask": LATER, "is_causal": True}),
    ({"add_bias_kv": True, "add_zero_attn": True}, CROSS, {"key_padding_mask": PADDING}),
    ({"add_bias_kv": True}, CROSS, {"attn_mask": LATER, "is_causal": True}),
]


def run(layer, tensor, shapes, options):
    inputs = [
        tensor(sample(*x, dtype=sg.float64, seed=n)).requires_grad_() for n, x in enumerate(shapes)
    ]
    options = {k: tensor(x) if isinstance(x, np.ndarray) else x for k, x in options.items()}
    results = [x for x in layer(*(inputs * 3)[:3], **options) if x is not None]
    sum(x.sin().sum() for x in results).backward()
    weights = [x for _, x in sorted(layer.named_parameters())]
    return [x.detach().numpy() for x in results + [x.grad for x in inputs + weights]]


@pytest.mark.peers
@pytest.mark.parametrize(("settings", "shapes", "options"), CASES)
def test_it_matches_pytorch(settings, shapes, options):
    torch = pytest.importorskip("torch")
    theirs = torch.nn.MultiheadAttention(6, 3, **settings).double()
    for parameter in theirs.parameters():
        torch.nn.init.normal_(parameter, std=0.5)
    with sg.config(device="reference"):
        ours = nn.MultiheadAttention(6, 3, **settings, dtype=sg.float64)
        ours.load_state_dict({name: x.numpy() for name, x in theirs.state_dict().items()})
        found = run(ours, sg.asarray, shapes, options)
    for actual, expected in zip(found, run(theirs, torch.tensor, shapes, options), strict=True):
        assert_close(actual, expected, 1e-10, scale=1)


@pytest.mark.peers
def test_an_imported_layer_is_fused_and_matches():
    torch = pytest.importorskip("torch")
    theirs, x = torch.nn.MultiheadAttention(6, 3).eval(), torch.randn(4, 2, 6)
    model = sg.from_torch(theirs, (x, x, x), {"need_weights": False}, device="reference")
    result, _ = model(*[sg.asarray(x.numpy(), device="reference")] * 3, need_weights=False)
    assert any(isinstance(x.op, ops.Attention) for x in topological([result._node]))
    assert_close(result, theirs(x, x, x)[0].detach().numpy())


def test_the_result_is_fused_and_agrees_with_the_weights(fast_device):
    layer, x = (
        nn.MultiheadAttention(8, 1, batch_first=True, bias=False),
        sg.asarray(sample(2, 5, 8)),
    )
    result, weights = layer(x, x, x, key_padding_mask=sg.asarray(PADDING), is_causal=True)
    kinds = {type(x.op) for x in topological([result._node])}
    assert ops.Attention in kinds and ops.Reduce not in kinds
    values = x @ layer.in_proj_weight[16:].T
    assert_close(result, layer.out_proj(weights @ values).numpy())
    assert np.array_equal(weights.numpy() > 0, np.tri(5, dtype=bool) & ~PADDING[:, None])


def test_dropout_drops_the_weights_that_are_used():
    with sg.config(device="reference"):
        layer, x = nn.MultiheadAttention(8, 1, 0.5, bias=False), sg.asarray(sample(9, 8))
        result, weights = layer(x, x, x)
        assert 0 < np.count_nonzero(weights.numpy()) < 81
        assert_close(result, layer.out_proj(weights @ x @ layer.in_proj_weight[16:].T).numpy())
        assert layer.eval()(x, x, x)[1].numpy().all()


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda layer, x: nn.MultiheadAttention(6, 4), "do not divide"),
        (lambda layer, x: layer(x, x[:, :1], x[:, :1]), "cannot take query"),
        (lambda layer, x: layer(x, x, x, attn_mask=sg.ones((4, 3))), r"must be \(4, 4\)"),
        (lambda layer, x: layer(x, x, x, sg.ones((4, 2))), r"must be \(2, 4\)"),
        (lambda layer, x: layer(x, x, x, sg.ones((2, 4), dtype=sg.int64)), "bool or floating"),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises(sg.SnuggradError, match=message):
        mistake(nn.MultiheadAttention(6, 3), sg.ones((4, 2, 6)))
