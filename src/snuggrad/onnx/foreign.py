"""Checks a node of ONNX Runtime's, for which onnx has no schema, against its rule's signature."""

from __future__ import annotations

import inspect
from typing import Any

from onnx import AttributeProto

from snuggrad.core.errors import InputError
from snuggrad.onnx.table import Rule, UnsupportedError

# ONNX Runtime adds these to the standard domain, in any opset.
ADDED = ("LayerNormalization", "SimplifiedLayerNormalization")

# An attribute has one type in all the operators that have it. Any other is an INT.
_TYPES = {
    AttributeProto.FLOAT: "alpha beta epsilon mask_filter_value scale softcap "
    "activation_alpha activation_beta activation_gamma",
    AttributeProto.FLOATS: "activation_params",
    AttributeProto.INTS: "dilations kernel_shape pads qkv_hidden_sizes strides",
    AttributeProto.STRING: "activation auto_pad",
}
_TYPE_OF = {name: kind for kind, names in _TYPES.items() for name in names.split()}


def checked_inputs(rule: Rule, proto: Any, label: str) -> list[str]:
    """Its inputs, without those at the end that are left out and that the rule does not take."""
    given, inputs = {x.name: x.type for x in proto.attribute}, dict(enumerate(proto.input))
    for name in given.keys() & set(rule.parameters):
        if given[name] != _TYPE_OF.get(name, AttributeProto.INT):
            raise InputError(f"{label} is malformed: its attribute {name} has the wrong type.")
    for n, x in enumerate(inspect.signature(rule.function).parameters.values()):
        is_needed = x.default is x.empty
        if x.kind is x.KEYWORD_ONLY:
            if is_needed and x.name not in given:
                raise InputError(f"{label} is malformed: its attribute {x.name} is missing.")
        elif x.name in given:
            raise InputError(f"{label} is malformed: {x.name} is not an attribute.")
        elif x.kind is x.VAR_POSITIONAL:
            inputs.clear()
        elif x.kind is x.POSITIONAL_OR_KEYWORD and x.name != "sums":  # which only `load` adds
            value, may_be_empty = inputs.pop(n, None), x.annotation in ("Maybe", "Tensor | None")
            if is_needed and not (value or (value == "" and may_be_empty)):
                raise InputError(f"{label} is malformed: its input {n + 1} is missing.")
    if extra := [n for n, name in inputs.items() if name]:
        raise UnsupportedError(f"Input {extra[0] + 1} of {proto.op_type} is not supported.")
    return list(proto.input[: len(proto.input) - len(inputs)])
