"""The operators, by subject. Importing them fills the table."""

from snuggrad.onnx.rules import (  # noqa: F401
    control,
    counted,
    elementwise,
    grids,
    indexing,
    layers,
    random,
    recurrent,
    reductions,
    resize,
    shapes,
    signal,
    suppression,
    windows,
)
