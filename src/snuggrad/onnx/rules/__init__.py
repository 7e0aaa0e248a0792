"""The operators, by subject. Importing them fills the table."""

from snuggrad.onnx.rules import (  # noqa: F401
    control,
    counted,
    elementwise,
    fused,
    fused_attention,
    grids,
    indexing,
    integer_products,
    layers,
    quantization,
    random,
    recurrent,
    reductions,
    resize,
    roi_align,
    sequences,
    shapes,
    signal,
    suppression,
    windows,
)
