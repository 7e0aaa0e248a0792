"""The self-test: small programs on one device, each held to `reference`, through every family.

`runtime/vetting.py` runs this module as a process, and reads the outcomes from a file.
"""

from __future__ import annotations

import dataclasses
import json
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

import snuggrad as sg
from snuggrad import Tensor
from snuggrad.core.dtypes import DType
from snuggrad.core.target import Target
from snuggrad.frontend.base.handle import node_of, wrap
from snuggrad.generators.config import Config
from snuggrad.generators.opencl_images import usable_defaults
from snuggrad.graph import build
from snuggrad.graph.block_scaled import unpacked
from snuggrad.nn import functional as F
from snuggrad.runtime.registry import get_device
from snuggrad.runtime.vetting import Outcome
from snuggrad.search.choice import collecting_programs, preferring

# Of the largest value in a result, by the bytes of the narrowest float on the way to it.
TOLERANCES = {2: 2e-2, 4: 1e-4, 8: 1e-11}
attend = F.scaled_dot_product_attention


@dataclass(frozen=True)
class Case:
    function: Callable[..., Any]
    shapes: list[tuple[int, ...]]
    dtype: DType = sg.float32
    settings: Mapping[str, Any] = field(default_factory=dict)

    def suits(self, target: Target) -> bool:
        return (
            (target.has_float64 or self.dtype is not sg.float64)
            and (target.image_width > 0 or "images" not in self.settings)
            and (target.has_mma or "tf32" not in self.settings)
        )

    def inputs(self) -> list[NDArray[Any]]:
        random = np.random.default_rng(0)
        return [random.standard_normal(shape).astype(self.dtype.numpy) for shape in self.shapes]


def _layer(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return x @ weight + bias


def block_scaled_product(left_scales: Tensor, right_scales: Tensor) -> Tensor:
    """Of random int8 codes, with a scale for each 32. The right ones lie in panels."""
    (rows, blocks, _), columns = left_scales.shape, len(right_scales)
    random = np.random.default_rng(0)
    left, panels = (
        sg.asarray(random.integers(-128, 128, shape, np.int8), device=left_scales.device)
        for shape in ((rows, blocks, 32), (columns // 16, blocks * 8, 16, 4))
    )
    right = panels.swapaxes(1, 2).reshape(columns, blocks, 32)
    left, right = (
        (codes.astype(sg.float32) * scales.astype(sg.float32)).reshape(-1, blocks * 32)
        for codes, scales in ((left, left_scales), (right, right_scales))
    )
    return left @ right[:-5].T


def packed_vector_product(x: Tensor, scales: Tensor, minimums: Tensor) -> Tensor:
    """Of a bfloat16 row and random 4-bit codes, with a scale and a minimum for each 32."""
    packed = np.random.default_rng(0).integers(0, 256, (*scales.shape[:2], 16), np.uint8)
    codes = wrap(unpacked(node_of(sg.asarray(packed, device=x.device)), 4).node)
    weight = codes.astype(sg.float32) * scales.astype(sg.float32) + minimums.astype(sg.float32)
    return x.astype(sg.bfloat16).astype(sg.float32) @ weight.reshape(len(scales), -1).T


def _scatter(x: Tensor, rows: Tensor) -> Tensor:
    x = x + 1
    x[sg.arange(rows.shape[0]) * 7 % x.shape[0]] = rows
    return x


def draw_case(scores: Tensor, noise: Tensor) -> Tensor:
    """Any `noise` gives valid settings, with and without top-k and top-p."""
    spans = sg.asarray([3, 1.5 * scores.shape[1], 2, 8, 1], device=scores.device)
    settings = (abs(noise).astype(sg.float32) * 7 % 1) * spans
    settings[:, 1] = sg.floor(settings[:, 1]) + 1
    return wrap(build.draw(node_of(scores.astype(sg.float32)), node_of(settings)))


def _attention_gradients(*inputs: Tensor) -> Any:
    return sg.grad(lambda q, k, v: (attend(q, k, v, is_causal=True) ** 2).sum(), (0, 1, 2))(*inputs)


def _dropout_gradients(*inputs: Tensor) -> Any:
    return sg.grad(lambda q, k, v: (attend(q, k, v, dropout_p=0.3) ** 2).sum(), (0, 1, 2))(*inputs)


# No size fills a whole tile, so that the masks are tried too.
QUICK = {
    "elementwise": Case(lambda x, y: sg.exp(x.T) * 2 + sg.tanh(y), [(37, 45), (45, 37)]),
    "softmax": Case(F.softmax, [(21, 301)], sg.float16),
    "matmul": Case(_layer, [(2, 45, 70), (2, 70, 67), (67,)]),
    "decoding": Case(attend, [(1, 2, 1, 32), *[(1, 2, 150, 32)] * 2]),
}
CASES = QUICK | {
    "column sums": Case(lambda x: x.sum(0), [(75, 333)]),
    "matrix-vector product": Case(_layer, [(1, 300), (300, 1100), (1100,)], sg.bfloat16),
    "bfloat16 matmul": Case(_layer, [(136, 72), (72, 136), (136,)], sg.bfloat16),
    "float16 matmul": Case(_layer, [(136, 72), (72, 136), (136,)], sg.float16),
    "matmul of few rows": Case(_layer, [(5, 520), (520, 264), (264,)], sg.bfloat16),
    "TF32 matmul": Case(_layer, [(136, 72), (72, 136), (136,)], settings={"tf32": True}),
    "matmul in images": Case(_layer, [(10, 32), (32, 24), (24,)], settings={"images": True}),
    "block-scaled matmul": Case(block_scaled_product, [(17, 3, 1), (48, 3, 1)]),
    "4-bit matrix-vector product": Case(
        packed_vector_product, [(1, 576), *[(37, 18, 1)] * 2], sg.bfloat16
    ),
    "convolution": Case(lambda x, w: F.conv2d(x, w, padding=1), [(2, 8, 7, 5), (12, 8, 3, 3)]),
    "depthwise convolution": Case(
        lambda x, w: F.conv2d(x, w, padding=1, groups=20), [(1, 20, 9, 11), (20, 1, 3, 3)]
    ),
    "attention": Case(attend, [(1, 1, 136, 64), *[(1, 1, 72, 64)] * 2], sg.bfloat16),
    "float16 attention": Case(attend, [(1, 1, 40, 32), *[(1, 1, 72, 32)] * 2], sg.float16),
    "attention's gradients": Case(_attention_gradients, [(1, 2, 37, 24)] * 3),
    "attention with dropout": Case(
        _dropout_gradients, [(1, 1, 136, 64), *[(1, 1, 72, 64)] * 2], sg.bfloat16
    ),
    "scatter": Case(_scatter, [(150, 21), (140, 21)]),
    "scan": Case(lambda x: sg.cumulative_sum(x, axis=1), [(5, 33, 9)]),
    "sort": Case(sg.sort, [(5, 23)]),
    "sampling": Case(draw_case, [(6, 4501), (6, 5)]),
    "float64": Case(lambda x: sg.sqrt(x * x + 1).sum(1), [(9, 75)], sg.float64),
}


def difference(case: Case, device: str) -> str | None:
    """How the device's results differ from those of `reference`, if they do."""
    results = []
    for name in (device, "reference"):
        with sg.config(device=name):
            sg.random.seed(0)
            found = sg.jit(case.function)(*map(sg.asarray, case.inputs()))
        results.append([found] if isinstance(found, Tensor) else found)
    tolerance = TOLERANCES[2 if "tf32" in case.settings else case.dtype.itemsize]
    for pair in zip(*results, strict=True):
        ours, right = (x.numpy().astype(np.float64) for x in pair)
        if (is_wrong := ~(np.abs(ours - right) <= tolerance * np.abs(right).max())).any():
            at = tuple(np.argwhere(is_wrong)[0].tolist())
            count = f"{is_wrong.sum()} of {is_wrong.size} elements are wrong"
            return f"{count}. At {at}, {ours[at]:.6g} should be {right[at]:.6g}"
    return None


def _tried(
    test: str, device: str, family: type[Config] | None
) -> tuple[Outcome, list[type[Config]]]:
    """Also gives the families that could have served the case, but were not asked to."""
    case, status = CASES[test], "failed"
    with (
        sg.config(**case.settings),
        collecting_programs() as programs,
        preferring(family),
        warnings.catch_warnings(record=True) as remarks,
    ):
        try:
            if not (detail := difference(case, device)):
                status, detail = "passed", "\n".join(str(x.message) for x in remarks)
        except MemoryError as error:
            status, detail = "untried", str(error)
        except sg.SnuggradError as error:
            detail = str(error)
        target = get_device(device).target
    kernels = dict.fromkeys(call.kernel for x in programs for call in x.launches(x.plan).calls)
    offers = [[*map(type, usable_defaults(kernel, target))] for kernel in kernels]
    used = dict.fromkeys(family if family in own else own[0] for own in offers)
    others = dict.fromkeys(x for own in offers for x in own if x not in used)
    names = ", ".join(x.__name__ for x in used if x)
    is_quick = test in QUICK and not family
    return Outcome(test, status, is_quick, names, detail), [*others]  # type: ignore[arg-type]


def records(device: str, is_quick: bool) -> Iterator[dict[str, Any]]:
    """Each test as it begins, so that a crash can be blamed on it, and then its outcome."""
    yield {"test": "opening"}
    try:
        target = get_device(device).target
    except (sg.SnuggradError, MemoryError) as error:  # another process may have it to itself
        yield dataclasses.asdict(Outcome("opening", "untried", detail=str(error)))
        return
    for test in [name for name, x in (QUICK if is_quick else CASES).items() if x.suits(target)]:
        yield {"test": test, "is_quick": test in QUICK}
        outcome, others = _tried(test, device, None)
        yield dataclasses.asdict(outcome)
        for family in () if is_quick else others:
            yield {"test": test, "is_quick": False, "families": family.__name__}
            yield dataclasses.asdict(_tried(test, device, family)[0])


def main(device: str, extent: str, path: str) -> None:
    with open(path, "w", encoding="utf-8") as log:
        for record in records(device, extent == "quick"):
            print(json.dumps(record), file=log, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
