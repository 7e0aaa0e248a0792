"""`einsum`, as matrix products of two operands at a time."""

from __future__ import annotations

import itertools
import re
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from snuggrad.core.errors import InputError, ShapeError
from snuggrad.core.index import Size, high
from snuggrad.core.operators import Op
from snuggrad.core.shapes import product, with_size
from snuggrad.frontend.base.handle import wrap
from snuggrad.frontend.base.operands import Operand
from snuggrad.frontend.ops.linear_algebra import factors, grouped, product_of
from snuggrad.graph import build
from snuggrad.graph.node import Node

if TYPE_CHECKING:
    from snuggrad.frontend.tensor import Tensor

Label = str | int  # a letter, or an axis under the ellipsis, counted from its end

_TERM = re.compile(r"([a-zA-Z]*)(\.\.\.)?([a-zA-Z]*)")


@dataclass(frozen=True)
class _Term:
    node: Node
    labels: tuple[Label, ...]

    def axes(self, labels: Sequence[Label]) -> list[int]:
        return [self.labels.index(label) for label in labels]

    def sizes(self, labels: Sequence[Label]) -> list[Size]:
        return [self.node.shape[axis] for axis in self.axes(labels)]


def einsum(subscripts: str, /, *operands: Operand) -> Tensor:
    """Sums of products in Einstein notation, as in `einsum("bij,bjk->bik", a, b)`.

    The pair with the smallest product is always multiplied next.
    """
    if not isinstance(subscripts, str) or not operands:
        raise InputError("einsum takes a string of subscripts, and then at least one tensor.")
    terms, output = _parse(subscripts.replace(" ", ""), factors("einsum", operands))
    sizes = _sizes(terms)
    terms = [_diagonal(_without_ones(term, sizes)) for term in terms]

    def needed(*used: int) -> set[Label]:
        return {*output, *(x for n, term in enumerate(terms) if n not in used for x in term.labels)}

    def cost(pair: tuple[int, int]) -> int:
        left = needed(*pair) & {label for n in pair for label in terms[n].labels}
        return high(product([sizes[label] for label in left]))

    terms = [_summed(term, needed(n)) for n, term in enumerate(terms)]
    while len(terms) > 1:
        first, second = min(itertools.combinations(range(len(terms)), 2), key=cost)
        terms[first] = _multiplied(terms[first], terms[second], needed(first, second))
        del terms[second]
    return wrap(build.permute(terms[0].node, terms[0].axes(output)))


def _parse(subscripts: str, nodes: list[Node]) -> tuple[list[_Term], tuple[Label, ...]]:
    left, arrow, right = subscripts.partition("->")
    texts = left.split(",")
    if len(texts) != len(nodes):
        raise InputError(f"{subscripts!r} has {len(texts)} terms, for {len(nodes)} operands.")
    terms = []
    for text, node in zip(texts, nodes, strict=True):
        labels = _labels(text, len(node.shape) - len(text.replace("...", "")))
        if len(labels) != len(node.shape):
            raise ShapeError(f"The subscripts {text!r} do not fit the shape {node.shape}.")
        terms.append(_Term(node, labels))
    counts = Counter(label for term in terms for label in term.labels)
    if not arrow:
        once = sorted(x for x, count in counts.items() if isinstance(x, str) and count == 1)
        right = "..." + "".join(once)
    output = _labels(right, sum(isinstance(label, int) for label in counts))
    if len(set(output)) < len(output) or not set(output) <= set(counts):
        raise InputError(f"Each letter of the result {right!r} must be in an operand, and be new.")
    return terms, output


def _labels(text: str, under_ellipsis: int) -> tuple[Label, ...]:
    if not (found := _TERM.fullmatch(text)):
        raise InputError(f"Subscripts are letters and at most one '...', not {text!r}.")
    return (*found[1], *(range(-under_ellipsis, 0) if found[2] else ()), *found[3])


def _sizes(terms: list[_Term]) -> dict[Label, Size]:
    """Size one broadcasts between operands, but not along a diagonal."""
    sizes: dict[Label, Size] = {}
    for term in terms:
        for label, size, own in zip(
            term.labels, term.node.shape, term.sizes(term.labels), strict=True
        ):
            known = sizes.get(label, 1)
            if size != own or (size != 1 and known not in (1, size)):
                name = repr(label) if isinstance(label, str) else "an axis under '...'"
                raise ShapeError(
                    f"In einsum, {name} has the sizes {own if size != own else known} and {size}."
                )
            sizes[label] = known if size == 1 else size
    return sizes


def _without_ones(term: _Term, sizes: dict[Label, Size]) -> _Term:
    """Drop the axes that broadcast."""
    pairs = zip(term.labels, term.node.shape, strict=True)
    labels = tuple(label for label, size in pairs if size == sizes[label])
    return _Term(build.reshape(term.node, tuple(sizes[label] for label in labels)), labels)


def _diagonal(term: _Term) -> _Term:
    """Where a label repeats, keep the elements at which its axes agree."""
    labels = tuple(dict.fromkeys(term.labels))
    if labels == term.labels:
        return term
    ones, device = (1,) * len(labels), term.node.device
    lines = {
        label: build.positions(with_size(ones, axis, size), axis, device)
        for axis, (label, size) in enumerate(zip(labels, term.sizes(labels), strict=True))
    }
    return _Term(build.gather(term.node, [lines[label] for label in term.labels]), labels)


def _summed(term: _Term, needed: Collection[Label]) -> _Term:
    kept = tuple(label for label in term.labels if label in needed)
    if kept == term.labels:
        return term
    total = build.reduce(Op.ADD, term.node, term.axes([x for x in term.labels if x not in kept]))
    return _Term(build.reshape(total, tuple(term.sizes(kept))), kept)


def _multiplied(a: _Term, b: _Term, needed: Collection[Label]) -> _Term:
    batch = [x for x in a.labels if x in b.labels and x in needed]
    depth = [x for x in a.labels if x in b.labels and x not in needed]
    rows = [x for x in a.labels if x not in b.labels]
    columns = [x for x in b.labels if x not in a.labels]
    left = grouped(a.node, *map(a.axes, (batch, rows, depth)))
    right = grouped(b.node, *map(b.axes, (batch, depth, columns)))
    result = product_of(left, right) if depth else build.elementwise(Op.MULTIPLY, left, right)
    shape = (*a.sizes(batch + rows), *b.sizes(columns))
    return _Term(build.reshape(result, shape), (*batch, *rows, *columns))
