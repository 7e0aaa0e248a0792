"""Brings a model of an opset before the oldest that has rules up to that one."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import onnx
import onnx.version_converter

from snuggrad.onnx.graph import OLDEST_OPSET, opset_of
from snuggrad.onnx.table import UnsupportedError

# What `Resize` and `Upsample` meant then, which the converter does not keep whole.
_OLD_RESIZE = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "simple"}


def _nodes(graph: Any) -> Iterator[Any]:
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            yield from _nodes(attribute.g)


def upgraded(model: Any) -> Any:
    """The same model, if none of its operators has changed since its opset."""
    opset = opset_of(model.opset_import, OLDEST_OPSET)
    used = {x.op_type for x in _nodes(model.graph) if x.domain in ("", "ai.onnx")}
    changed = sorted(
        op
        for op in used
        if onnx.defs.has(op, opset)
        and onnx.defs.get_schema(op, max(opset, OLDEST_OPSET)).since_version > opset
    )
    if not changed:
        return model
    if "Scan" in changed and opset == 8:  # the converter would drop the inputs' batch axis
        raise UnsupportedError("Scan of opset 8 is not supported.")
    try:
        model = onnx.version_converter.convert_version(model, OLDEST_OPSET)
    except (
        RuntimeError,
        ValueError,
        IndexError,
        onnx.version_converter.ConvertError,
        onnx.shape_inference.InferenceError,
    ) as error:
        cause = " ".join(str(error).split()).rpartition("failed: ")[2]
        raise UnsupportedError(
            f"{', '.join(changed)} of opset {opset} is not supported, and onnx cannot convert the "
            f"model to {OLDEST_OPSET}: {cause}"
        ) from None
    for node in (x for x in _nodes(model.graph) if x.op_type == "Resize"):
        kept = [x for x in node.attribute if x.name not in _OLD_RESIZE]
        del node.attribute[:]
        node.attribute.extend(
            [*kept, *(onnx.helper.make_attribute(*x) for x in _OLD_RESIZE.items())]
        )
    return model
