"""The name under which tuning results and exports know a kernel.

Users keep exports, so a key must come out the same on every machine and in every later release.
It is therefore written from the words below, and never from Python names or a debug printer. It
also takes in the text of index expressions, with the names of their variables, and the values of
`Op`. The samples in `tests/formats/` notice if any of those changes.
"""

from __future__ import annotations

import dataclasses
import hashlib
from typing import Any

from snuggrad.core.index import high
from snuggrad.core.operators import Op
from snuggrad.fusion import kernel as ir
from snuggrad.fusion.kernel import Kernel

# For each anchor, its stored name and those of its fields, in their order.
_ANCHORS: dict[type, tuple[str, str]] = {
    ir.Map: ("Map", "row column"),
    ir.Rows: ("Rows", "outer row column"),
    ir.Contraction: ("Contraction", "batch row column depth left right"),
    ir.Scatter: ("Scattering", "step column op"),
    ir.Scan: ("Scanning", "outer row column op"),
    ir.Merge: ("Merging", "row column width runs key"),
    ir.Draw: ("Drawing", "row column setting chunk score peak value"),
    ir.Attention: ("Attending", "batch query key feature split scale diagonal operands"),
}
_LEFT_OUT = {"zeroes_masked_rows", "dropout", "softcap"}  # the same config is best for any value
# The parts and operands of attention that are stored under another name.
_PARTS = {"row_max": "tops", "inverse_sum": "shares", "logsumexp": "log_sums", "delta": "dots"}


def kernel_key(kernel: Kernel) -> str:
    """A digest of all that it computes."""
    name, field_names = _ANCHORS[type(kernel.anchor)]
    axes = ", ".join(f"{axis} < {axis.extent}" for axis in kernel.axes)
    lines = [f"{name.lower()}({axes})"]
    lines += [f"  %{n}: {x.dtype.name} = {_value(x, kernel)}" for n, x in enumerate(kernel.values)]
    lines += [f"  ${store.operand}[{store.offset}] = %{store.value}" for store in kernel.stores]
    named = (x.name for x in dataclasses.fields(kernel.anchor) if x.name not in _LEFT_OUT)
    values = (getattr(kernel.anchor, x) for x in named)
    fields = (f"{key}={_field(x)}" for key, x in zip(field_names.split(), values, strict=True))
    operands = [(x.dtype.name, str(x.size)) for x in kernel.operands]
    bounds = [(symbol.low, symbol.high) for symbol in kernel.symbols]
    text = "\n".join(lines) + f" {name}({', '.join(fields)}) {operands} {bounds} {kernel.in_place}"
    for number, x in kernel.images.items():
        text += f" ${number} in {x.width}x{x.height}x{x.channel_bytes}"
    return hashlib.sha256(text.encode()).hexdigest()[:32]


def kernel_kind(kernel: Kernel) -> str:
    """Its anchor and the dtype of its largest operand, by which similar kernels are found."""
    largest = max(kernel.operands, key=lambda x: high(x.size))
    return f"{_ANCHORS[type(kernel.anchor)][0].lower()} {largest.dtype.name}"


def _field(value: Any) -> str:
    match value:
        case Op():
            return f"<Op.{value.upper()}: {value.value!r}>"
        case tuple():
            return repr(tuple((_PARTS.get(name, name), ref) for name, ref in value))
    return repr(value)


def _value(value: ir.Value, kernel: Kernel) -> str:
    def when(conditions: ir.Conditions) -> str:
        return "".join(f" if {condition} >= 0" for condition in conditions)

    match value, kernel.anchor:
        case ir.Literal(dtype, bits), _:
            return str(dtype.decode(bits))
        case ir.Position(_, index), _:
            return str(index)
        case ir.Holds(_, conditions), _:
            return f"true{when(conditions)}"
        case ir.Load(_, operand, offset, valid), _:
            return f"${operand}[{offset}]{when(valid)}"
        case ir.Apply(_, op, arguments), _:
            return " ".join([op.value, *(f"%{argument}" for argument in arguments)])
        case ir.Convert(_, argument), _:
            return f"convert %{argument}"
        case ir.Reinterpret(_, argument), _:
            return f"reinterpret %{argument}"
        case ir.Lookup(_, var, argument, valid), _:
            return f"let {var} = %{argument} < {var.extent}{when(valid)}"
        case ir.Reduction(_, op, argument), _:
            return f"{op.value} %{argument} over column"
        case ir.Product(), ir.Contraction(left=left, right=right):
            return f"add %{left} * %{right} over depth"
        case ir.Product(), ir.Draw():
            return "draw"
        case ir.Product(_, part), ir.Attention(scale=scale, diagonal=diagonal, operands=operands):
            named = " ".join(f"{_PARTS.get(name, name)}=%{ref}" for name, ref in operands)
            return f"{_PARTS.get(part, part)} of attention {named} {scale=} {diagonal=}"
    raise AssertionError(f"{value} has no stored form")
