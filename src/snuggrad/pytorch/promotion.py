"""PyTorch's promotion of operands, in which a tensor without axes counts as little as a number."""

from __future__ import annotations

from typing import Any

import torch

from snuggrad.pytorch.names import name_of
from snuggrad.pytorch.rules.common import Rule
from snuggrad.pytorch.tensors import DTYPES

_COMPARISONS = {f"{name}.Tensor" for name in ("eq", "ne", "lt", "le", "gt", "ge")}
_SCALINGS = {"mul.Tensor", "div.Tensor", "div.Tensor_mode"}
_OTHERS = {"add.Tensor", "sub.Tensor", "remainder.Tensor", "fmod.Tensor", "pow.Tensor_Tensor"}
_OTHERS |= {"atan2", "maximum", "minimum", "clamp.Tensor", "where.self", "xlogy.Tensor"}
_OTHERS |= {"bitwise_and.Tensor", "bitwise_or.Tensor", "bitwise_xor.Tensor", "special_xlog1py"}
_OTHERS |= {"fmax", "fmin", "hypot", "copysign.Tensor", "nextafter", "gcd", "lcm"}
_OTHERS |= {
    f"{name}.Tensor"
    for name in ("bitwise_left_shift", "bitwise_right_shift", "__lshift__", "__rshift__")
}


def with_promotion(rule: Rule, node: Any) -> Rule:
    """`rule`, which first converts operands of different dtypes as the call `node` would."""
    if (name := name_of(node.target)) not in _COMPARISONS | _SCALINGS | _OTHERS:
        return rule
    operands = {
        place: x.meta["val"]
        for place, x in enumerate(node.args)
        if isinstance(x, torch.fx.Node) and torch.is_tensor(x.meta.get("val"))
    }
    if name == "where.self":
        del operands[0]
    if len({x.dtype for x in operands.values()}) < 2:
        return rule
    common = torch.result_type(*operands.values()) if name in _COMPARISONS else None
    if (dtype := DTYPES.get(common or node.meta["val"].dtype)) is None:
        return rule
    dtypes = {place: dtype for place, x in operands.items() if DTYPES.get(x.dtype) is not dtype}
    if name in _SCALINGS and 1 in dtypes and not operands[1].ndim:
        dtypes[1] = dtype.computed_as  # a factor is not rounded to 16 bits

    def promoting(*args: Any, **kwargs: Any) -> Any:
        converted = (x.astype(dtypes[n]) if n in dtypes else x for n, x in enumerate(args))
        return rule(*converted, **kwargs)

    return promoting
