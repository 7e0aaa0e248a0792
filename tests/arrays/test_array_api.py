"""The array API standard's names, signatures, dtypes and special cases."""

import inspect
import itertools
import math

import array_api_strict as strict
import ml_dtypes
import numpy as np
import pytest
from helpers import assert_close, check, sample

import snuggrad as sg

FLOATS = [sg.float16, sg.bfloat16, sg.float32, sg.float64]
NOT_IN_THE_STANDARD = {"Device", "ArrayAPIStrictFlags", "__version__"}
NEWER = {"broadcast_shapes", "isin"}
LEFT_OUT = {"complex64", "complex128", "fft", "linalg"}
NAMES = sorted(
    name
    for name in set(strict.__all__) - NOT_IN_THE_STANDARD - NEWER - LEFT_OUT
    if "strict_flags" not in name
)
STANDARD_DTYPES = [name for name in NAMES if isinstance(getattr(sg, name, None), sg.DType)]


def assert_takes_the_same_calls(ours, theirs):
    """Ours may take more: further arguments with defaults, and keywords by position too."""
    ours, theirs = (inspect.signature(f).parameters for f in (ours, theirs))
    for place, wanted in enumerate(theirs.values()):
        if wanted.kind is wanted.KEYWORD_ONLY:
            own = ours[wanted.name]
            assert own.kind in (own.KEYWORD_ONLY, own.POSITIONAL_OR_KEYWORD)
        else:
            own = list(ours.values())[place]
            assert (own.name, own.kind) == (wanted.name, wanted.kind)
        if wanted.default is not wanted.empty:
            is_unset = type(wanted.default).__name__ == "Undef"
            assert own.default == (None if is_unset else wanted.default)
    assert all(own.default is not own.empty for name, own in ours.items() if name not in theirs)


@pytest.mark.parametrize("name", NAMES)
def test_every_name_and_signature(name):
    assert name in sg.__all__
    if inspect.isfunction(getattr(strict, name)):
        assert_takes_the_same_calls(getattr(sg, name), getattr(strict, name))


def test_the_array_object():
    x = sg.asarray([[1.0]])
    theirs = set(dir(strict.asarray(1))) - {"__buffer__", "__annotations__"}
    assert not [n for n in theirs if (n[0] != "_" or n[1] == "_") and not hasattr(x, n)]
    assert x.__array_namespace__() is x.__array_namespace__(api_version="2024.12") is sg
    assert x.to_device("reference").device == "reference"
    assert complex(x) == 1
    with pytest.raises(ValueError, match="2030"):
        x.__array_namespace__(api_version="2030.12")


def test_constants_and_inspection():
    assert (sg.e, sg.pi, sg.inf, sg.newaxis) == (math.e, math.pi, math.inf, None)
    assert math.isnan(sg.nan) and sg.__array_api_version__ == "2024.12"
    info = sg.__array_namespace_info__()
    assert info.capabilities().keys() == strict.__array_namespace_info__().capabilities().keys()
    assert info.default_device() == sg.zeros(1).device and info.default_device() in info.devices()
    assert info.default_dtypes()["real floating"] is sg.asarray(1.0).dtype
    assert info.default_dtypes()["indexing"] is sg.argmax(sg.ones(2)).dtype
    assert sorted(info.dtypes()) == STANDARD_DTYPES
    assert list(info.dtypes(kind=("bool", "real floating"))) == ["bool", "float32", "float64"]


def test_promotion_and_casting_rules():
    for a, b in itertools.product(STANDARD_DTYPES, repeat=2):
        ours, theirs = ([getattr(xp, a), getattr(xp, b)] for xp in (sg, strict))
        assert sg.can_cast(*ours) == strict.can_cast(*theirs), (a, b)
        try:
            expected = strict.result_type(*theirs)
        except TypeError:
            continue
        x, y = (sg.ones(1, dtype=dtype) for dtype in ours)
        assert (x * y).dtype is sg.result_type(*ours) is sg.result_type(x, y)
        assert getattr(strict, (x * y).dtype.name) == expected
    assert sg.result_type(sg.int8, 1) is sg.int8
    assert sg.result_type(1.0, sg.int64) is sg.result_type(sg.float16, sg.bfloat16) is sg.float32


def test_kinds_and_limits():
    kinds = ["bool", "signed integer", "unsigned integer", "integral", "real floating"]
    for name, kind in itertools.product(STANDARD_DTYPES, [*kinds, "complex floating", "numeric"]):
        assert sg.isdtype(getattr(sg, name), kind) == strict.isdtype(getattr(strict, name), kind)
    for dtype in FLOATS:
        ours, theirs = sg.finfo(dtype), ml_dtypes.finfo(dtype.numpy)
        for field in ("bits", "eps", "max", "min", "smallest_normal"):
            assert getattr(ours, field) == float(getattr(theirs, field))
    limits = sg.iinfo(sg.zeros(1, dtype=sg.int16))
    assert (limits.bits, limits.min, limits.max, limits.dtype) == (16, -32768, 32767, sg.int16)


def assert_identical(actual, expected, name):
    """Signs of zero included."""
    actual, expected = (np.asarray(x).astype(np.float64) for x in (actual, expected))
    np.testing.assert_array_equal(actual, expected, name)
    is_zero = expected == 0
    np.testing.assert_array_equal(np.signbit(actual[is_zero]), np.signbit(expected[is_zero]), name)


def check_special_cases(names, arrays):
    """The standard fixes each result that is a zero, a one, an infinity or NaN, as C does."""
    results = [getattr(sg, name)(*map(sg.asarray, arrays)) for name in names]
    sg.realize(results)
    for name, result in zip(names, results, strict=True):
        with np.errstate(all="ignore"):
            expected = getattr(np, name)(*(x.astype(np.float64) for x in arrays))
        is_fixed = np.isin(np.abs(expected), [0, 1, math.inf]) | np.isnan(expected)
        assert_identical(result.numpy()[is_fixed], expected[is_fixed], name)
        assert_close(result, expected.astype(result.dtype.numpy))


SPECIAL = [0.0, -0.0, 1.0, -1.0, 0.5, -0.5, 2.0, -2.0, 2.5, -3.0, math.inf, -math.inf, math.nan]


@pytest.mark.parametrize("dtype", [sg.float16, sg.float32, sg.float64], ids=str)
def test_special_cases(fast_device, dtype):
    x = np.array(SPECIAL, dtype.numpy)
    unary = """abs acos acosh asin asinh atan atanh ceil cos cosh exp expm1 floor isfinite isinf
        isnan log log1p log2 log10 negative positive reciprocal round signbit sin sinh sqrt square
        tan tanh trunc real imag conj"""
    check_special_cases(unary.split(), [x])
    binary = (
        "add subtract multiply divide floor_divide remainder pow atan2 hypot copysign logaddexp"
    )
    check_special_cases(binary.split(), [grid.ravel() for grid in np.meshgrid(x, x)])


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_functions_of_bits(device, dtype):
    tiny, most = sg.finfo(dtype).smallest_normal, sg.finfo(dtype).max
    x = np.array([*SPECIAL, tiny, -tiny, most, -most], dtype.numpy)
    a, b = (grid.ravel() for grid in np.meshgrid(x, x))
    ours = sg.asarray(a)
    results = sg.nextafter(ours, sg.asarray(b)), sg.sign(ours), sg.signbit(-ours)
    sg.realize(results)
    with np.errstate(all="ignore"):
        assert_identical(results[0], np.where(a == b, b, np.nextafter(a, b)), "nextafter")
        assert_close(results[1], np.sign(a))
        assert_close(results[2].numpy()[a == a], np.signbit(-a)[a == a])


def test_integers_wrap_and_have_signs(device):
    arrays = [np.array([0, 1, 200, 255], np.uint8), np.array([-128, -3, 0, 127], np.int8)]
    check(
        lambda xp, *xs: [y for x in xs for y in (-x, -x // 2, abs(x), xp.sign(x), xp.isfinite(x))],
        *arrays,
    )


def test_a_number_is_not_rounded_to_a_half_first(device):
    values = np.array([0, 1e-3, 60_000, math.inf], np.float16)
    x, wide = sg.asarray(values), values.astype(np.float32)
    ours = [x * 70_000, x / 100_000, x * 1e-8, 1e5 - x, sg.maximum(x, -1e9), sg.clip(x, -1e9, 1e9)]
    tests = [x > 70_000, x < 1e-10, x == 1e-3, x < 60_001]
    sg.realize(ours, tests)
    with np.errstate(over="ignore"):
        theirs = [wide * 70_000, wide / 100_000, wide * 1e-8, 1e5 - wide, wide, wide]
        for actual, expected in zip(ours, theirs, strict=True):
            assert_identical(actual, expected.astype(np.float16), "")
            assert actual.dtype is sg.float16
    assert [np.flatnonzero(test).tolist() for test in tests] == [[3], [0], [1], [0, 1, 2]]


def test_integers_compare_with_any_number(device):
    x = np.array([0, 156, 255], np.uint8)
    check(lambda xp, x: (x == -100, x > -1, x < 256, xp.clip(x, -5, 300)), x)


def test_numpy_operands(device):
    x = sg.asarray(sample(3))
    assert (x * np.float64(2)).dtype is (np.int64(2) * x).dtype is sg.float32  # as Python's do
    assert (x + np.ones(3)).dtype is sg.float64
    assert_close(np.ones(3, ">f4")[::-1] - x, 1 - sample(3))


def test_asarray_keeps_what_it_is_given(device):
    big = [2**63 + 1, 1]
    assert sg.asarray(big, dtype=sg.uint64).tolist() == big
    assert sg.asarray([np.ones(2), [1.0, 2.0]]).dtype is sg.float64
    x = sg.asarray([1.0, 2.0])
    stacked = sg.jit(lambda x: sg.asarray([[x[1], 5], x * 2]))(x)
    assert_close(stacked, np.array([[2, 5], [2, 4]], np.float32))


def half():
    return sg.ones(2, dtype=sg.float16)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: sg.where(half() > 0, half(), -1e9), "does not fit in float16"),
        (lambda: sg.full(2, 65_520, dtype=sg.float16), "does not fit in float16"),
        (lambda: sg.ones(2) * 1e39, "does not fit in float32"),
        (lambda: sg.ones(2, dtype=sg.uint8) + -1, "does not fit in uint8"),
        (lambda: sg.arange(300, dtype=sg.uint8), "299 does not fit in uint8"),
        (lambda: sg.asarray([300], dtype=sg.uint8), "does not fit in uint8"),
        (lambda: sg.asarray([2**70]), "does not fit in int64"),
        (lambda: sg.asarray([2**63 + 1, 1]), "does not fit in int64"),
        (lambda: sg.max(sg.ones((2, 2)), sg.arange(2)), "sg.maximum"),
        (lambda: sg.asarray(["1"], dtype=sg.int32), "only be made of numbers"),
        (lambda: sg.asarray([1, None]), "only be made of numbers"),
        (lambda: sg.asarray([1j]), "not a supported dtype"),
        (lambda: sg.concat([half(), 1.0]), "not numbers"),
        (lambda: sg.arange(math.inf), "finite"),
        (lambda: sg.zeros(2.5), "must be an integer"),
        (lambda: sg.linspace(0, 5, 3, dtype=sg.int32), "makes floats"),
        (lambda: sg.finfo(sg.int8), "use iinfo"),
        (lambda: sg.isdtype(sg.int8, ("integral", "whole")), "no kind 'whole'"),
        (lambda: sg.result_type(1), "at least one"),
        (lambda: sg.split(half(), 2), "sg.chunk"),
        (lambda: half().split(2), "sg.chunk"),
        (lambda: half().repeat(2), "sg.tile"),
        (lambda: half().sort(), "sg.argsort"),
        (lambda: sg.pad(sg.ones((2, 2)), (1, 1)), "a pair"),
    ],
)
def test_what_would_be_silently_wrong_raises(call, message):
    with pytest.raises(sg.SnuggradError, match=message):
        call()
