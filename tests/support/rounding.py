"""Tells rounding from a wrong value, element by element, by Monte Carlo arithmetic.

The `reference` device runs a program again with each input and each rounded result moved by a few
ulps. How far an element then moves is how far rounding can move it: much after cancellation or at a
tie of `max`, and not at all if it is an exact zero.
"""

import contextlib
import functools
import random
from unittest import mock

import ml_dtypes
import numpy as np

from snuggrad.core.operators import Op
from snuggrad.frontend.ops import elementwise, linear_algebra
from snuggrad.graph import evaluate_regions
from snuggrad.graph import node as ops
from snuggrad.graph.attention_gradient import attention_gradients
from snuggrad.graph.evaluate import evaluate_node
from snuggrad.graph.walk import topological

# Halves accumulate in float32 and round once. Wider sums round at every term, and in any order.
ULPS = {"float16": 1, "bfloat16": 1, "float32": 16, "float64": 16}
MARGIN = 3  # times the furthest that an element has moved
MAX_RUNS = 48  # an element is wrong only if none of these moves it far enough

EXACT = {Op.COPY, Op.WHERE, Op.MAXIMUM, Op.MINIMUM, Op.NEGATIVE, Op.ABS}


def disturbed(key, array):
    """Moved by a hash of each value, since equal values round alike: in a sum, that adds up."""
    if not (ulps := ULPS.get(array.dtype.name)):
        return array
    bits = array.view(f"u{array.itemsize}")
    hashed = (bits.astype(np.uint64) * np.uint64(key) >> np.uint64(48)).astype(np.uint32)
    steps = (hashed * np.uint32(2 * ulps + 1) >> np.uint32(16)).astype(bits.dtype)
    size = bits & (np.iinfo(bits.dtype).max >> 1)
    infinity = int(np.array(np.inf, array.dtype).view(bits.dtype))
    with np.errstate(over="ignore"):
        moved = np.where((size >= ulps) & (size < infinity - ulps), bits + steps - ulps, bits)
    return moved.view(array.dtype)


def _rounds(node):
    match node.op:
        case ops.Elementwise(op) | ops.Reduce(op) | ops.Scan(op) | ops.Scatter(op):
            return op not in EXACT
        case ops.Cast():
            return node.dtype.itemsize <= node.inputs[0].dtype.itemsize
    products = ops.Contract | ops.Conv | ops.ConvImage | ops.ConvWeights | ops.Attention
    return isinstance(node.op, products | ops.Fold)


def _evaluate_gradient(key, node, inputs, sizes):
    """By the kernels' formula, from the rounded result, which `reference` itself does not use."""
    leaves = [ops.Node(ops.Input(0), (), x.shape, x.dtype, x.device) for x in node.inputs]
    (result, g, *operands), values = leaves, dict(zip(leaves, inputs, strict=True))
    root = attention_gradients(node.op.attention, g, result, (*operands,))[node.op.operand]
    for x in topological([root]):
        if x not in values:
            values[x] = _evaluate_disturbed(key, x, [values[y] for y in x.inputs], sizes)
    return values[root]


def _evaluate_disturbed(key, node, inputs, sizes):
    if isinstance(node.op, ops.AttentionGradient):
        return _evaluate_gradient(key, node, inputs, sizes)
    if node.op in (ops.Elementwise(Op.MULTIPLY), ops.Elementwise(Op.DIVIDE)):
        inputs = [  # a fused kernel may hold a scale in more bits than the formula does
            disturbed(key, value) if isinstance(x.op, ops.Fill) else value
            for x, value in zip(node.inputs, inputs, strict=True)
        ]
    result = evaluate_node(node, inputs, sizes)
    return disturbed(key, result) if _rounds(node) else result


def _reference(program, key=None):
    """With no pattern matching, so that the formulas are evaluated as they are written."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(linear_algebra, "as_attention", lambda x: None))
        stack.enter_context(mock.patch.object(elementwise, "recognised", lambda x: x))
        if key is None:
            return program.run("reference", is_oracle=True)
        evaluate = functools.partial(_evaluate_disturbed, key)
        stack.enter_context(mock.patch.object(evaluate_regions, "evaluate_node", evaluate))
        return program.run("reference", is_oracle=True, disturb=functools.partial(disturbed, key))


def _movements(program, expected, keys):
    """How far each run moves each element. The later ones are of the formulas that kernels use.

    FlashAttention's backward pass takes a mean from the rounded result, so it has a rounding that
    the written formula lacks. Such a run is compared with its own kind, so it excuses no fault.
    """
    for _ in range(MAX_RUNS):
        yield map(_distance, _reference(program, keys.getrandbits(64) | 1), expected)
    fused = program.run("reference")
    for _ in range(MAX_RUNS):
        key = keys.getrandbits(64) | 1
        evaluate = functools.partial(_evaluate_disturbed, key)
        with mock.patch.object(evaluate_regions, "evaluate_node", evaluate):
            moved = program.run("reference", disturb=functools.partial(disturbed, key))
        yield map(_distance, moved, fused)


def _distance(a, b):
    with np.errstate(all="ignore"):
        a, b = a.astype(np.float64), b.astype(np.float64)
        is_same = (a == b) | (np.isnan(a) & np.isnan(b))
        return np.where(is_same, 0, np.where(np.isfinite(a - b), np.abs(a - b), np.inf))


def _least_tolerance(expected):
    """The last rounding of each element. Subnormal numbers have no relative precision."""
    if expected.dtype.name not in ULPS:
        return np.zeros(expected.shape)
    limits = ml_dtypes.finfo(expected.dtype)
    size = np.nan_to_num(np.abs(expected.astype(np.float64)), posinf=0)
    floor = limits.smallest_subnormal if expected.dtype == np.float16 else limits.tiny
    return MARGIN * ULPS[expected.dtype.name] * (float(limits.eps) * size + float(floor))


def wrong_value(program, results):
    """Describes the first of the results that rounding cannot explain, if there is one."""
    expected, keys = _reference(program), random.Random(program.seed)
    kinds = [[(x.shape, x.dtype.name) for x in arrays] for arrays in (results, expected)]
    if kinds[0] != kinds[1]:
        return f"the results are {kinds[0]}, not {kinds[1]}"
    errors = [_distance(*pair) for pair in zip(results, expected, strict=True)]
    tolerances = [_least_tolerance(x) for x in expected]
    movements = _movements(program, expected, keys)
    while suspects := [n for n, error in enumerate(errors) if (error > tolerances[n]).any()]:
        if (moved := next(movements, None)) is None:
            break
        tolerances = [np.maximum(x, MARGIN * y) for x, y in zip(tolerances, moved, strict=True)]
    else:
        return None
    n = suspects[0]
    is_wrong = errors[n] > tolerances[n]
    worst = np.where(is_wrong, errors[n], -1).argmax()
    place = [int(i) for i in np.unravel_index(worst, is_wrong.shape)]
    return (
        f"result {n} is wrong in {is_wrong.sum()} of {is_wrong.size} elements: at {place} it is "
        f"{float(results[n].flat[worst]):.9g}, not {float(expected[n].flat[worst]):.9g} "
        f"+- {tolerances[n].flat[worst]:.2g}"
    )
