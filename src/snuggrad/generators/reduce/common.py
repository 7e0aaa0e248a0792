"""What the families for `Rows` anchors share."""

from __future__ import annotations

from snuggrad.core.index import variables
from snuggrad.core.operators import Op
from snuggrad.fusion.kernel import Apply, Kernel, Reduction, Ref, Rows
from snuggrad.generators.config import is_contiguous, length_of
from snuggrad.generators.frame import Point
from snuggrad.loops.arithmetic import compute
from snuggrad.loops.ir import Value


def reads_across(kernel: Kernel, anchor: Rows) -> bool:
    """Whether to vectorise across rows, rather than along the reduced axis."""
    swept = [load for load in kernel.loads() if anchor.column in variables(load.offset)]
    wide = [load for load in swept if anchor.row in variables(load.offset)] or swept
    is_strided = is_contiguous(wide, anchor.row) and not is_contiguous(wide, anchor.column)
    return anchor.row.high > 0 and (is_strided or length_of(anchor.column) < 4)


def reduced(point: Point, reduction: Reduction, so_far: Value) -> Value:
    """`so_far`, with the point's element combined into it. A sum of products uses FMA."""
    code, term = point.code, point.kernel.values[reduction.argument]
    anchor = point.kernel.anchor_as(Rows)
    is_product = isinstance(term, Apply) and term.op is Op.MULTIPLY and term.dtype.is_float
    if reduction.op is Op.ADD and isinstance(term, Apply) and is_product:
        left, right = map(point.value, term.arguments)
        combined = code.multiply_add(left, right, so_far)
    else:
        combined = compute(code, reduction.op, point.value(reduction.argument), so_far)
    return code.select(point.is_inside(anchor.column), combined, so_far)


def rounds_of(kernel: Kernel) -> list[dict[Ref, Reduction]]:
    """The reductions in rounds. Those in one round do not depend on one another."""
    depths: list[int] = []
    rounds: dict[int, dict[Ref, Reduction]] = {}
    for ref, value in enumerate(kernel.values):
        depth = max((depths[source] for source in kernel.sources[ref]), default=0)
        depths.append(depth + isinstance(value, Reduction))
        if isinstance(value, Reduction):
            rounds.setdefault(depth, {})[ref] = value
    return [rounds[depth] for depth in sorted(rounds)]
