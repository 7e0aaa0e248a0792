"""Reads ONNX's protocol buffers into plain graphs, and refuses those that could not run."""

from __future__ import annotations

import contextlib
import struct
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import onnx

from snuggrad.core.errors import InputError
from snuggrad.onnx import rules  # noqa: F401  (which fills the table)
from snuggrad.onnx.file import read_packed, read_tensor
from snuggrad.onnx.foreign import ADDED, checked_inputs
from snuggrad.onnx.narrow import NARROW
from snuggrad.onnx.narrow_types import NarrowTypes
from snuggrad.onnx.table import OWN, UnsupportedError, dtype_of, find_rule, holder_of
from snuggrad.onnx.values import MAX_ON_HOST, Constant, Port, stored
from snuggrad.random import new_stream

OLDEST_OPSET, NEWEST_OPSET = 11, 29


@dataclass(frozen=True)
class OnnxNode:
    op: str
    opset: int
    inputs: tuple[str, ...]  # one that is left out has the name ""
    outputs: tuple[str, ...]
    attributes: Mapping[str, Any]
    label: str
    source: bytes | None = None  # kept if it has no rule, to be expanded into its function

    @property
    def reads(self) -> set[str]:
        """Its inputs, and what its branches or its body take from around them."""
        inner = [x.free for x in self.attributes.values() if isinstance(x, OnnxGraph)]
        return set(self.inputs).union(*inner) - {""}


@dataclass(frozen=True)
class OnnxGraph:
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    nodes: tuple[OnnxNode, ...]
    constants: dict[str, Any]  # each a `Constant` as it is read, and a `Value` once it is placed
    # For a constant that lies in another order than the file's, the view that undoes that.
    views: Mapping[str, Callable[[Any], Any]] = field(default_factory=dict)

    @property
    def free(self) -> set[str]:
        """The names that are used before anything here defines them."""
        known, found = {*self.inputs, *self.constants}, set()
        for node in self.nodes:
            found |= node.reads - known
            known.update(node.outputs)
        return found | (set(self.outputs) - known)


@dataclass
class Reader:
    """It notes all that is unsupported as it goes, so that one error can list it."""

    opset: int
    path: Path | None = None
    missing: set[str] = field(default_factory=set)
    narrow: NarrowTypes = field(default_factory=NarrowTypes)

    def require_supported(self) -> None:
        if self.missing:
            raise UnsupportedError("\n  ".join(["This model cannot run:", *sorted(self.missing)]))

    def ports(self, infos: Sequence[Any]) -> dict[str, Port]:
        found = {}
        for info in infos:
            with self._noting():
                inner = info.type
                if is_optional := inner.HasField("optional_type"):
                    inner = inner.optional_type.elem_type
                if is_sequence := inner.HasField("sequence_type"):
                    inner = inner.sequence_type.elem_type
                if (kind := inner.WhichOneof("value")) != "tensor_type":
                    raise UnsupportedError(f"The {kind} of {info.name!r} is not supported.")
                tensor = inner.tensor_type
                shape = tuple(map(_size, tensor.shape.dim)) if tensor.HasField("shape") else None
                dtype = (dtype_of if is_sequence or is_optional else holder_of)(tensor.elem_type)
                found[info.name] = Port(shape, dtype, is_sequence, is_optional)
        return found

    def graph(self, proto: Any) -> OnnxGraph:
        """Its constants are not read yet."""
        if proto.sparse_initializer:
            self.missing.add("Sparse initializers are not supported.")
        tensors, others = {x.name: x for x in proto.initializer}, []
        for node in proto.node:
            match node.op_type, node.domain, [x.name for x in node.attribute], list(node.output):
                case "Constant", "" | "ai.onnx", ["value"], [name]:
                    tensors[name] = node.attribute[0].t
                case _:
                    others.append(node)
        constants: dict[str, Constant] = {}
        unpacking = []
        for info in proto.input:
            self.narrow.note(info.name, info.type.tensor_type.elem_type)
        for name, tensor in tensors.items():
            self.narrow.note(name, tensor.data_type)
            with self._noting():
                if tensor.data_type in NARROW:
                    unpacking.append(self._unpacking(name, tensor))
                    name, x = unpacking[-1].inputs[0], read_packed(tensor, self.path)
                else:
                    x = read_tensor(tensor, self.path)
                constants[name] = x if x.size > MAX_ON_HOST else x[...]
        inputs = tuple(x.name for x in proto.input if x.name not in tensors)
        nodes = (*unpacking, *self.nodes(others))
        return OnnxGraph(inputs, tuple(x.name for x in proto.output), nodes, constants)

    def _unpacking(self, name: str, tensor: Any) -> OnnxNode:
        attributes = {"code": tensor.data_type, "shape": tuple(tensor.dims)}
        packed, label = f"{name}\0packed", f"The tensor {name!r}"
        return OnnxNode(OWN + "Unpack", self.opset, (packed,), (name,), attributes, label)

    def nodes(self, protos: Sequence[Any]) -> tuple[OnnxNode, ...]:
        found = []
        for proto in protos:
            with self._noting():
                found.append(self._node(proto))
        return tuple(found)

    @contextlib.contextmanager
    def _noting(self) -> Iterator[None]:
        try:
            yield
        except UnsupportedError as error:
            self.missing.add(str(error))

    def _node(self, proto: Any) -> OnnxNode:
        is_standard = proto.domain in ("", "ai.onnx")
        op = proto.op_type if is_standard else f"{proto.domain}.{proto.op_type}"
        rule = None if op.startswith(OWN) else find_rule(op, self.opset)
        is_foreign = not is_standard or (op in ADDED and not onnx.defs.has(op, self.opset))
        schema = None if rule and is_foreign else self._schema(proto)
        if (
            rule is None
            and schema
            and not (schema.has_function or schema.has_context_dependent_function)
        ):
            raise UnsupportedError(f"The operator {op} is not supported.")
        label = f"{op} {proto.name or next(iter(proto.output), '')!r}"
        inputs = list(proto.input)
        if rule and not schema:
            inputs = checked_inputs(rule, proto, label)
        else:
            context = onnx.checker.C.CheckerContext()
            context.ir_version = onnx.IR_VERSION
            context.opset_imports = {proto.domain: self.opset}
            try:
                if op != "Constant":  # the checker would look for its external data
                    onnx.checker.check_node(_without_bodies(proto), context)
            except onnx.checker.ValidationError as error:
                raise InputError(f"{label} is malformed: {str(error).splitlines()[0]}") from None
        attributes = {x.name: self._attribute(x) for x in proto.attribute}
        for name in attributes:
            if rule and name not in rule.parameters:
                self.missing.add(f"The attribute {name} of {op} is not supported.")
        if rule and rule.draws and "seed" in attributes:
            attributes["seed"] = new_stream(int.from_bytes(struct.pack(">d", attributes["seed"])))
        if op in ("Loop", "Scan"):
            body = next(x.g for x in proto.attribute if x.name == "body")
            ports = Reader(self.opset).ports(body.output)  # a type may be left out here
            attributes["declared"] = tuple(ports.get(x.name) for x in body.output)
        if op == "Cast":
            holder_of(attributes["to"])
        self.narrow.follow(op, proto.input, proto.output, attributes)
        outputs = list(proto.output)
        while outputs and not outputs[-1]:
            outputs.pop()
        source = None if rule else proto.SerializeToString()
        return OnnxNode(op, self.opset, tuple(inputs), tuple(outputs), attributes, label, source)

    def _schema(self, proto: Any) -> Any:
        op = proto.op_type
        if proto.domain not in ("", "ai.onnx"):
            raise UnsupportedError(f"The operator {proto.domain}.{op} is not supported.")
        if not onnx.defs.has(op, self.opset):
            raise UnsupportedError(f"The operator {op} is not supported in opset {self.opset}.")
        return onnx.defs.get_schema(op, self.opset)

    def _attribute(self, proto: Any) -> Any:
        match value := onnx.helper.get_attribute_value(proto):
            case bytes():
                return value.decode(errors="replace")
            case [bytes(), *_]:
                return [x.decode(errors="replace") for x in value]
            case onnx.TensorProto():
                return stored(read_tensor(value, self.path)[...])
            case onnx.GraphProto():
                body = self.graph(value)
                self.narrow.refuse(body.outputs, "the results of a subgraph")
                body.constants.update({name: stored(x[...]) for name, x in body.constants.items()})
                return body
        return value


def _without_bodies(proto: Any) -> Any:
    """Their nodes are checked in turn, with the names around them."""
    if not any(x.HasField("g") for x in proto.attribute):
        return proto
    empty = onnx.GraphProto(name="body")
    attributes = [
        onnx.helper.make_attribute(x.name, empty) if x.HasField("g") else x for x in proto.attribute
    ]
    node = onnx.helper.make_node(proto.op_type, proto.input, proto.output, domain=proto.domain)
    node.attribute.extend(attributes)
    return node


def _size(dim: Any) -> int | str | None:
    is_number = dim.HasField("dim_value") and dim.dim_value >= 0
    size: int | str | None = dim.dim_value if is_number else dim.dim_param or None
    return size


def opset_of(imports: Sequence[Any], default: int) -> int:
    opset: int = next((x.version for x in imports if x.domain in ("", "ai.onnx")), default)
    if opset > NEWEST_OPSET:
        raise UnsupportedError(f"Opset {opset} is not supported: the newest is {NEWEST_OPSET}.")
    return opset


def expanded(node: OnnxNode, values: Sequence[Any]) -> OnnxGraph:
    """The function that defines an operator, for inputs of these dtypes and shapes."""
    schema, proto = onnx.defs.get_schema(node.op, node.opset), onnx.NodeProto()
    proto.ParseFromString(node.source)
    if versions := [n for n in schema.context_dependent_function_opset_versions if n <= node.opset]:
        types = [_type_of(x).SerializeToString() for x in values]
        body = schema.get_context_dependent_function_with_opset_version(
            max(versions), node.source, types
        )
    else:
        versions = schema.function_opset_versions
        version = max((n for n in versions if n <= node.opset), default=min(versions, default=0))
        body = schema.get_function_with_opset_version(version)
    function = onnx.FunctionProto.FromString(body)
    if not function.node:
        raise UnsupportedError("These attributes and inputs are not supported.")
    given = {name: x.default_value for name, x in schema.attributes.items() if x.default_value.type}
    _bind_attributes(function.node, given | {x.name: x for x in proto.attribute})
    reader = Reader(opset_of(function.opset_import, node.opset))
    nodes = reader.nodes(function.node)
    reader.require_supported()
    wanted = [
        inner if outer else "" for inner, outer in zip(function.output, node.outputs, strict=False)
    ]
    return OnnxGraph(tuple(function.input), tuple(wanted), nodes, {})


def _bind_attributes(nodes: Sequence[Any], given: Mapping[str, Any]) -> None:
    for node in nodes:
        for attribute in list(node.attribute):
            if attribute.ref_attr_name in given:
                name = attribute.name
                attribute.CopyFrom(given[attribute.ref_attr_name])
                attribute.name = name
            elif attribute.ref_attr_name:
                node.attribute.remove(attribute)
            else:
                _bind_attributes(attribute.g.node, given)


def _type_of(value: Any) -> Any:
    if value is None:
        return onnx.TypeProto()
    code = onnx.helper.np_dtype_to_tensor_dtype(value.dtype.numpy)
    shape = [n if isinstance(n, int) else None for n in value.shape]
    return onnx.helper.make_tensor_type_proto(code, shape)
