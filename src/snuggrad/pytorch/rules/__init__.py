"""The table from PyTorch's operators to ours. PyTorch decomposes those that are not in it.

A rule takes the operator's arguments in the order of its schema, and its keyword-only ones by name.
It may leave out the last: a model that gives one of those is refused. `dtype` is always that of the
result, and the caller converts the result to it.
"""

from typing import Any

from snuggrad.pytorch.rules import (
    counted,
    draws,
    elementwise,
    experts,
    histograms,
    images,
    indexing,
    layers,
    losses,
    norms,
    order,
    recurrent,
    reductions,
    scatters,
    shapes,
    special,
    transcendental,
    values,
)

_SUBJECTS: tuple[Any, ...] = counted, draws, elementwise, experts, histograms, images, indexing
_SUBJECTS += layers, losses, norms, order, recurrent, reductions, scatters, shapes, special
_SUBJECTS += transcendental, values

# A key of the subjects' tables may name several operators.
RULES = {
    name: rule
    for subject in _SUBJECTS
    for names, rule in subject.RULES.items()
    for name in names.split()
}
