"""The operators of ONNX Runtime's own domain, against ONNX Runtime."""

import numpy as np
import onnx
import pytest
from onnx import helper
from onnx_texts import integers, normal, parsed

import snuggrad as sg
from snuggrad.onnx import load
from snuggrad.onnx.narrow import NARROW
from snuggrad.onnx.table import MICROSOFT, RULES

pytestmark = pytest.mark.peers


def i32(*values):
    return np.array(values, np.int32)


def scales(*shape):
    return np.array(abs(normal(*shape)) / 100 + 0.01, np.float32)


def u8(*shape):
    return integers(np.uint8, *shape)


def narrow(x, code):
    return (x % 16).view(helper.tensor_dtype_to_np_dtype(code))


X, Y, Z = normal(2, 5, 32), normal(2, 5, 32)[::-1], normal(2, 5, 32)[:, ::-1]
GAMMA, BETA, W, B = normal(32), normal(32)[::-1], normal(32, 96) / 4, normal(96)
MASK, BIAS = i32([1, 1, 1, 0, 0], [0, 1, 1, 1, 1]), normal(1, 2, 5, 5)
IDS, SEGMENTS = i32([3, 1, 4, 1, 5], [9, 2, 6, 5, 3]), i32([0, 0, 1, 1, 1], [0, 1, 1, 1, 1])
S, ZERO, OUT = scales(), np.array(120, np.uint8), [np.array(0.03, "f"), np.array(99, np.uint8)]
QX, QW, COS, SIN = (
    [u8(2, 5, 32), S, ZERO],
    integers(np.int8, 32, 96),
    normal(16, 8),
    normal(8, 16).T,
)
QIMAGE, PAST = [u8(2, 4, 6, 6), S, ZERO], [normal(2, 2, 3, 16), normal(2, 2, 3, 16)[::-1]]
HEADS, GROUPS = {"num_heads": 2}, {"num_heads": 4, "kv_num_heads": 2}
BITS = {"K": 32, "N": 6, "block_size": 16}
PLACES, PROMPT = IDS.astype(np.int64), [normal(2, 5, 64), Y, Z, None, None]
BIG = [np.array(2.0, "f"), ZERO]

# An operator, its inputs, its attributes, and how many outputs it has.
CASES = [
    ("Gelu", [X], {}, 1),
    ("BiasGelu", [X, BETA], {}, 1),
    ("FastGelu", [X, BETA], {}, 1),
    ("QuickGelu", [X], {"alpha": 1.5}, 1),
    ("FusedMatMul", [X, Y], {"transB": 1, "alpha": 0.3}, 1),
    (
        "FusedMatMul",
        [normal(5, 2, 3), normal(5, 2, 4)],
        {"transA": 1, "transBatchA": 1, "transBatchB": 1},
        1,
    ),
    ("FusedGemm", [X[0], W, B], {"activation": "LeakyRelu", "activation_alpha": 0.2}, 1),
    (
        "FusedConv",
        [normal(1, 4, 6, 6), normal(3, 4, 3, 3), normal(3), normal(1, 3, 4, 4)],
        {"activation": "Clip", "activation_params": [0.0, 6.0]},
        1,
    ),
    ("SimplifiedLayerNormalization", [X, GAMMA], {"epsilon": 0.1}, 1),
    ("SkipLayerNormalization", [X, Y, GAMMA, BETA, GAMMA], {"epsilon": 0.1}, "y,,,sum"),
    ("SkipSimplifiedLayerNormalization", [X, Y[0], GAMMA, BETA], {"epsilon": 0.1}, "y,,,sum"),
    (
        "EmbedLayerNormalization",
        [
            IDS,
            SEGMENTS,
            normal(10, 32),
            normal(7, 32),
            normal(2, 32),
            GAMMA,
            BETA,
            i32([1, 1, 0, 0, 0], [1] * 5),
        ],
        {},
        3,
    ),
    (
        "EmbedLayerNormalization",
        [IDS, None, normal(10, 32), normal(7, 32), None, GAMMA, BETA, None, SEGMENTS],
        {},
        2,
    ),
    (
        "QEmbedLayerNormalization",
        [
            IDS,
            SEGMENTS,
            u8(10, 32),
            u8(7, 32),
            u8(2, 32),
            u8(32),
            u8(32),
            i32([1, 1, 0, 0, 0], [1] * 5),
            *[S] * 5,
            *[ZERO] * 5,
        ],
        {},
        2,
    ),
    ("Attention", [X, W, B, MASK], HEADS, 1),
    ("Attention", [X, W, B, i32(3, 5), None, BIAS], HEADS | {"scale": 0.1}, 1),
    ("Attention", [X, W, B, i32(4, 5, 1, 2)], HEADS | {"qkv_hidden_sizes": [24, 24, 48]}, 1),
    ("Attention", [X, W, B, MASK[:, None] * MASK[0, :, None] | np.eye(5, dtype="i")], HEADS, 1),
    ("Attention", [X, W, B, None, np.stack(PAST)], HEADS | {"unidirectional": 1}, 2),
    ("QAttention", [QX[0], QW, B, S, scales(96) / 9, MASK, ZERO, np.zeros(96, "i1")], HEADS, 1),
    ("MultiHeadAttention", [X, Y, Z, B, MASK, BIAS], HEADS, 1),
    ("MultiHeadAttention", [X, Y, Z], HEADS | {"unidirectional": 1}, 1),
    ("MultiHeadAttention", [X, *PAST, B], HEADS, 1),
    ("MultiHeadAttention", [X, Y, Z, None, None, None, *PAST], HEADS | {"unidirectional": 1}, 3),
    ("MultiHeadAttention", [X[:, :3], Y, Z], HEADS | {"unidirectional": 1}, 1),
    ("MultiHeadAttention", [X, Y[:, :3], Z[:, :3]], HEADS | {"unidirectional": 1}, 1),
    ("MultiHeadAttention", [X[:, :2], Y, Z, *[None] * 3, *PAST], HEADS | {"unidirectional": 1}, 3),
    ("RotaryEmbedding", [X, PLACES, COS, SIN], {}, 1),
    ("RotaryEmbedding", [X, np.array([3]), COS, SIN], {"interleaved": 1}, 1),
    (
        "RotaryEmbedding",
        [X, PLACES, COS[:, :4], SIN[:, :4]],
        HEADS | {"rotary_embedding_dim": 8},
        1,
    ),
    (
        "GroupQueryAttention",
        [*PROMPT, i32(2, 4), np.int32(5)],
        GROUPS | {"local_window_size": 2},
        3,
    ),
    (
        "GroupQueryAttention",
        [*PROMPT, i32(4, 4), np.int32(5), COS, SIN, PLACES],
        GROUPS | {"do_rotary": 1},
        3,
    ),
    (
        "GroupQueryAttention",
        [normal(2, 1, 128), None, None, *PAST, i32(3, 1), np.int32(4), COS, SIN, PLACES[:, :1]],
        GROUPS | {"do_rotary": 1},
        3,
    ),
    (
        "GroupQueryAttention",
        [normal(2, 1, 128), None, None, *PAST, i32(3, 1), np.int32(4), COS, SIN],
        GROUPS | {"do_rotary": 1},
        3,
    ),
    (
        "GroupQueryAttention",
        [normal(1, 5, 64), Y[:1], Z[:1], PAST[0][:1], PAST[1][:1], i32(7), np.int32(8), COS, SIN],
        GROUPS | {"do_rotary": 1, "rotary_interleaved": 1},
        3,
    ),
    ("QuantizeLinear", [X, S, ZERO], {}, 1),
    ("DequantizeLinear", QX, {}, 1),
    ("DynamicQuantizeMatMul", [X, u8(32, 96), scales(96), u8(96), B], {}, 1),
    ("MatMulIntegerToFloat", [QX[0], QW, S, scales(96), ZERO, None, B], {}, 1),
    (
        "QGemm",
        [
            u8(32, 5),
            S,
            ZERO,
            QW.T,
            scales(96),
            np.zeros(96, "i1"),
            integers(np.int16, 96).astype("i"),
            *BIG,
        ],
        {"transA": 1, "transB": 1, "alpha": 0.5},
        1,
    ),
    (
        "QLinearConv",
        [
            u8(1, 6, 6, 4),
            S,
            ZERO,
            u8(8, 4, 3, 3),
            scales(8),
            ZERO,
            *BIG,
            np.arange(8, dtype="i") * 999,
        ],
        {"channels_last": 1, "pads": [1, 1, 1, 1]},
        1,
    ),
    ("MatMulNBits", [X, u8(6, 2, 8), scales(12)], BITS, 1),
    (
        "MatMulNBits",
        [X[..., :20], u8(6, 2, 8), scales(6, 2), u8(6), None, normal(6)],
        BITS | {"K": 20},
        1,
    ),
    ("MatMulNBits", [X, u8(6, 2, 8), scales(12), normal(12)], BITS, 1),
    ("MatMulNBits", [X, u8(6, 2, 16), scales(12)], BITS | {"bits": 8}, 1),
    ("MatMulNBits", [X, u8(6, 2, 4), scales(12)], BITS | {"bits": 2}, 1),
    ("GatherBlockQuantized", [u8(10, 16), IDS, scales(10, 2)], {"block_size": 16}, 1),
    ("GatherBlockQuantized", [u8(10, 16), IDS, scales(10, 2), u8(10, 1)], {"block_size": 16}, 1),
    (
        "GatherBlockQuantized",
        [narrow(u8(10, 32), onnx.TensorProto.INT4), IDS, scales(10, 2)],
        {"block_size": 16},
        1,
    ),
    ("QLinearAdd", [*QX, u8(32), S, ZERO, *OUT], {}, 1),
    ("QLinearMul", [*QX, u8(32), S, ZERO, *OUT], {}, 1),
    ("QLinearWhere", [X > 0, *QX, u8(2, 5, 32)[::-1], S, ZERO, *OUT], {}, 1),
    ("QLinearConcat", [*OUT, *QX, *QX], {"axis": 1}, 1),
    ("QLinearSigmoid", [*QX, *OUT], {}, 1),
    ("QLinearLeakyRelu", [*QX, *OUT], {"alpha": 0.3}, 1),
    ("QLinearSoftmax", [*QX, np.array(1 / 256, "f"), np.uint8(0)], {"opset": 13, "axis": 1}, 1),
    ("QLinearSoftmax", [*QX, np.array(1 / 256, "f"), np.uint8(0)], {"opset": 11, "axis": 1}, 1),
    ("QLinearAveragePool", [*QIMAGE, *OUT], {"kernel_shape": [3, 3], "pads": [1, 1, 1, 1]}, 1),
    (
        "QLinearAveragePool",
        [*QIMAGE, *OUT],
        {"kernel_shape": [3, 3], "strides": [2, 2], "ceil_mode": 1, "count_include_pad": 1},
        1,
    ),
    ("QLinearGlobalAveragePool", [*QIMAGE, *OUT], {"channels_last": 1}, 1),
]


def model_of(op, inputs, attributes, outputs):
    """The first input is the model's, unless its type is narrow. The others are its weights."""
    names = ["" if x is None else f"x{n}" for n, x in enumerate(inputs)]
    outputs = outputs.split(",") if isinstance(outputs, str) else list("abc"[:outputs])
    domain = "com.microsoft" if MICROSOFT + op in RULES else ""
    weights = [
        onnx.numpy_helper.from_array(np.asarray(x), name)
        for name, x in zip(names, inputs, strict=True)
        if name
    ]
    first = weights.pop(weights[0].data_type in NARROW)
    graph = helper.make_graph(
        [helper.make_node(op, names, outputs, domain=domain, **attributes)],
        "g",
        [helper.make_tensor_value_info(first.name, first.data_type, first.dims)],
        [onnx.ValueInfoProto(name=name) for name in outputs if name],
        weights,
    )
    imports = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    model = helper.make_model(graph, opset_imports=imports, ir_version=10)
    return model, {first.name: onnx.numpy_helper.to_array(first)}


@pytest.mark.parametrize("case", CASES, ids=[case[0] for case in CASES])
def test_an_operator_matches(case):
    runtime = pytest.importorskip("onnxruntime")
    model, x = model_of(*case)
    options = runtime.SessionOptions()  # without VNNI, its products of bytes saturate by default
    options.add_session_config_entry("session.x64quantprecision", "1")
    wanted = runtime.InferenceSession(model.SerializeToString(), options).run(None, x)
    for info, y in zip(model.graph.output, wanted, strict=True):
        info.type.tensor_type.elem_type = helper.np_dtype_to_tensor_dtype(y.dtype)
    for got, y in zip(load(model, device="reference")(**x).values(), wanted, strict=True):
        if y.dtype.kind == "f":
            np.testing.assert_allclose(got.numpy(), y, atol=1e-4, rtol=1e-4, strict=True)
        else:  # a value within rounding of halfway may go either way
            apart = abs(got.numpy().astype(int) - y)
            assert got.shape == y.shape and apart.max() <= 1 and apart.mean() < 0.02


# ONNX Runtime has no kernel for these on a CPU, so it runs what they stand for.
SPELLED_OUT = {
    "BiasAdd": ([X, BETA, Y], "y = Sum(x0, x1, x2)"),
    "BiasSplitGelu": (
        [X, BETA],
        "s = Add(x0, x1) a, b = Split<axis=-1, num_outputs=2>(s) g = Gelu(b) y = Mul(a, g)",
    ),
    "GemmFastGelu": (
        [X, W, B],
        'p = MatMul(x0, x1) s = Add(p, x2) y = Gelu<approximate="tanh">(s)',
    ),
}


@pytest.mark.parametrize("op", SPELLED_OUT)
def test_an_operator_for_gpus_matches_its_definition(op):
    inputs, nodes = SPELLED_OUT[op]
    weights = {f"x{n}": x for n, x in enumerate(inputs) if n}
    plain = parsed(f"(float[2, 5, 32] x0) => (float[2, 5, n] y) {{ {nodes} }}", 21, **weights)
    model, x = model_of(op, inputs, {}, 1)
    model.graph.output[0].type.tensor_type.elem_type = onnx.TensorProto.FLOAT
    session = pytest.importorskip("onnxruntime").InferenceSession(plain.SerializeToString())
    got = load(model, device="reference")(**x)["a"].numpy()
    np.testing.assert_allclose(got, session.run(None, x)[0], atol=1e-5, strict=True)


STEP = [normal(2, 1, 128), None, None, *PAST]


@pytest.mark.parametrize(
    ("op", "inputs", "attributes", "message"),
    [
        ("MultiHeadAttention", [X, Y, Z, None, None, None, PAST[0]], HEADS, "both past keys"),
        ("GroupQueryAttention", [*STEP, i32(5, 5), np.int32(6)], GROUPS, "not a total of 6"),
        ("GroupQueryAttention", [*STEP, i32(3, 4), np.int32(4)], GROUPS, "out of range"),
        ("GroupQueryAttention", [*STEP, i32(3, -2), np.int32(4)], GROUPS, "out of range"),
        ("RotaryEmbedding", [X, -PLACES, COS, SIN], {}, "out of range"),
        ("RotaryEmbedding", [X, PLACES[:, :1], COS, SIN], {}, "do not fit a sequence of 5"),
        ("RotaryEmbedding", [X, PLACES, COS, SIN], HEADS | {"rotary_embedding_dim": 8}, "table"),
        ("QGemm", [u8(5, 32), S, ZERO, QW, S, None, None, S], {}, "a scale and a zero point"),
        ("QLinearConcat", [*OUT, *QX, QX[0]], {"axis": 1}, "a scale and a zero point"),
        ("QEmbedLayerNormalization", [IDS, None, u8(10, 32)], {}, "needs its tables"),
    ],
)
def test_inputs_that_do_not_fit_are_refused(op, inputs, attributes, message):
    model, x = model_of(op, inputs, attributes, 1)
    model.graph.output[0].type.tensor_type.elem_type = onnx.TensorProto.FLOAT
    with pytest.raises(sg.SnuggradError, match=message):
        load(model, device="reference")(**x)["a"].numpy()


def test_every_operator_has_a_case():
    known = {name.removeprefix(MICROSOFT) for name in RULES if name.startswith(MICROSOFT)}
    assert known - {case[0] for case in CASES} == SPELLED_OUT.keys()


@pytest.mark.filterwarnings("error")  # a size that had to be fixed would warn
def test_decoding_with_a_cache_that_grows_compiles_once():
    runtime = pytest.importorskip("onnxruntime")
    cache = "float[1, 2, past, 16]"
    model = parsed(
        f"""(float[1, n, 128] x, int64[1, total] mask, {cache} keys, {cache} values)
        => (float[1, n, 64] y, float[] new_keys, float[] new_values) {{
        seen = ReduceSum<keepdims=0>(mask, axes) less = Sub(seen, one) last = Cast<to=6>(less)
        shape = Shape(mask) length = Gather(shape, one) total = Cast<to=6>(length)
        y, new_keys, new_values = com.microsoft.GroupQueryAttention<num_heads=4, kv_num_heads=2,
        do_rotary=1>(x, , , keys, values, last, total, cos, sin) }}""",
        axes=np.array([1]),
        one=np.array(1),
        cos=COS,
        sin=SIN,
    )
    net = load(model, device="cpu", dims={"n": 8, "past": 15, "total": 16})
    session = runtime.InferenceSession(model.SerializeToString())
    keys = values = normal(1, 2, 0, 16)
    compiled = []
    for n in 5, 1, 1, 3:
        mask = np.ones((1, keys.shape[2] + n), np.int64)
        inputs = {"x": normal(1, n, 128), "mask": mask, "keys": keys, "values": values}
        _, keys, values = wanted = session.run(None, inputs)
        for got, y in zip(net(**inputs).values(), wanted, strict=True):
            np.testing.assert_allclose(got.numpy(), y, atol=1e-4, strict=True)
        compiled.append(sg.counters().compiles)
    assert compiled[1] == compiled[-1]
