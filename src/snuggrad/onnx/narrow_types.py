"""Follows the narrow types through a graph as it is read, since their values do not show them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import onnx

from snuggrad.onnx.narrow import NARROW
from snuggrad.onnx.table import DEQUANTIZERS, MICROSOFT, UnsupportedError

# These only move the elements of their first input.
_MOVERS = "Concat Expand Flatten Gather Identity Pad Reshape Slice Squeeze Tile Transpose Unsqueeze"


@dataclass
class NarrowTypes:
    codes: dict[str, int] = field(default_factory=dict)  # by the name of a value

    def note(self, name: str, code: int) -> None:
        if code in NARROW:
            self.codes[name] = code
        else:
            self.codes.pop(name, None)  # another branch may have used the name

    def follow(
        self, op: str, inputs: Sequence[str], outputs: Sequence[str], attributes: dict[str, Any]
    ) -> None:
        """Note the types of a node's results. Its rule is told them through `attributes`."""
        first, second, third = [*(self.codes.get(name, 0) for name in inputs), 0, 0, 0][:3]
        result = 0
        if op == "Cast":
            result = attributes["to"]
        elif op == "CastLike" and second:
            result = attributes["to"] = second
        elif op.endswith("QuantizeLinear") and op != "DynamicQuantizeLinear":
            result = third or attributes.get("output_dtype", 0)
            attributes |= {"output_dtype": result} if result else {}
        elif op == MICROSOFT + "GatherBlockQuantized":
            attributes["is_packed"] = not first
        elif op in _MOVERS.split():
            result = first
        elif op not in ("CastLike", "Shape", "Size", *DEQUANTIZERS):
            self.refuse(inputs, op)
        for name in outputs:
            self.note(name, result)

    def refuse(self, names: Sequence[str], where: str) -> None:
        if code := next((self.codes[name] for name in names if name in self.codes), None):
            name = onnx.TensorProto.DataType.Name(code)
            raise UnsupportedError(f"The dtype {name} is not supported in {where}.")
