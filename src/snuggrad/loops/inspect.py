"""The debug printer and the verifier of the loop IR."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from typing import Any

from snuggrad.core.errors import VerificationError
from snuggrad.core.index import Expr
from snuggrad.loops import ir


def format_function(function: ir.Function) -> str:
    memories = ", ".join(f"{m.name}: {m.dtype}" for m in (*function.parameters, *function.locals))
    launch = f"group < {function.group.extent}, thread < {function.thread.extent}"
    return "\n".join([f"{function.name}({memories}) for {launch}", *_lines(function.body, "  ")])


def _lines(statements: list[ir.Statement], indent: str) -> Iterator[str]:
    for statement in statements:
        match statement:
            case ir.Define(value, expression):
                kind = f"{value.dtype}x{value.lanes}".removesuffix("x1")
                is_literal = isinstance(expression, ir.Literal)
                text = (
                    value.dtype.decode(vars(expression)["bits"])
                    if is_literal
                    else _text(expression)
                )
                yield f"{indent}{value.name}: {kind} = {text}"
            case ir.Loop(var, start, stop, _, body):
                yield f"{indent}for {var} in {start}..{stop}"
                yield from _lines(body, indent + "  ")
            case ir.When(condition, body, otherwise):
                yield f"{indent}when {condition.name}"
                yield from _lines(body, indent + "  ")
                if otherwise:
                    yield f"{indent}otherwise"
                    yield from _lines(otherwise, indent + "  ")
            case _:
                yield indent + _text(statement)


def _text(part: Any) -> str:
    if isinstance(part, ir.Value | ir.Register | ir.Memory):
        return part.name
    if isinstance(part, tuple):
        return " ".join(map(_text, part))
    if isinstance(part, ir.IntrinsicCall | ir.Lanewise):
        operands = part.arguments if isinstance(part, ir.Lanewise) else part.registers + part.inputs
        attributes = (f"{name}={value}" for name, value in part.attributes)
        return " ".join([part.intrinsic, *map(_text, operands), *attributes])
    if isinstance(part, ir.TensorMap):
        return f"tensor_map(p{part.parameter}, box={part.box})"
    if dataclasses.is_dataclass(part):
        name = [] if isinstance(part, ir.Operation) else [type(part).__name__.lower()]
        return " ".join([*name, *map(_text, vars(part).values())]).rstrip()
    return str(part)


def verify_function(function: ir.Function) -> None:
    """All is defined before it is used, types agree, and only written memory is stored to."""
    known = {function.group, function.thread, *function.parameters, *function.locals}
    _verify_block(function.body, known)


def _verify_block(statements: list[ir.Statement], outer: set[Any]) -> None:
    known = set(outer)
    for statement in statements:
        used: Any = statement
        is_sound = True
        match statement:
            case ir.Define(value, used):
                known.add(value)
                if isinstance(used, ir.Operation):
                    operands = used.arguments[-2:]
                    is_sound = len({(x.dtype, x.lanes) for x in operands}) == 1
            case ir.Declare(register, value) | ir.Assign(register, value):
                known |= {register} if isinstance(statement, ir.Declare) else set()
                is_sound = (register.dtype, register.lanes) == (value.dtype, value.lanes)
            case ir.Bind(var, _):
                known.add(var)
            case ir.Store(memory, _, value):
                is_sound = memory.is_written and memory.dtype is value.dtype
            case ir.Loop(var, start, stop, _, body):
                used = start, stop
                _verify_block(body, known | {var})
            case ir.When(used, body, otherwise):
                is_sound = used.lanes == 1
                _verify_block(body, known)
                _verify_block(otherwise, known)
        if not is_sound or not known.issuperset(_names(used)):
            raise VerificationError(f"Malformed loop code: {next(_lines([statement], ''))}")


def _names(part: Any) -> Iterator[Any]:
    if isinstance(part, ir.Value | ir.Register | ir.Memory):
        yield part
    elif isinstance(part, Expr):
        yield from (var for var in part.variables if var.name != "lane")
    elif isinstance(part, ir.TensorMap):
        return
    elif isinstance(part, tuple) or dataclasses.is_dataclass(part):
        for item in part if isinstance(part, tuple) else vars(part).values():
            yield from _names(item)
