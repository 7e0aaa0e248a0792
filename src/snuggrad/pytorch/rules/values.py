"""Operators that read a number out of a tensor, and assertions about values and sizes.

Under `jit` such a number stays a tensor without axes.
"""

from __future__ import annotations

import operator
from dataclasses import dataclass
from typing import Any

from snuggrad.core.errors import InputError, ShapeError
from snuggrad.frontend.base.context import active, note_check
from snuggrad.frontend.tensor import Tensor
from snuggrad.pytorch.rules.common import Rule, xp


class ModelCheck(str):
    """The message of an assertion that stands for a `raise` in the model's Python."""


@dataclass(frozen=True)
class Assertion:
    """The graph's results raise unless this boolean is true."""

    is_valid: Tensor


def _is_readable(x: Any) -> bool:
    return not active.capture and x.device != "meta"


def _item(x: Any) -> Any:
    if _is_readable(x):
        return x.item()
    x = x.detach().reshape(())
    return x.astype(xp.int64) if x.dtype.is_integer else x


def _assert_tensor(x: Any, message: str = "") -> Assertion | None:
    if isinstance(message, ModelCheck) and _is_readable(x):
        if not x:
            raise InputError(message)
        return None
    note_check(message or "An assertion of the model's.")
    return Assertion(xp.all(x))


def _assert_scalar(condition: Any, message: str) -> Assertion | None:
    if isinstance(condition, Tensor):
        note_check("A torch._check of the model's.")
        return Assertion(condition)
    if not condition:
        raise ShapeError(f"The model cannot take these sizes or values: {message}")
    return None


def _on_numbers(plain: Rule, on_tensors: Rule) -> Rule:
    return lambda *args: (on_tensors if Tensor in map(type, args) else plain)(*args)


RULES: dict[str, Rule] = {
    "_local_scalar_dense item": _item,
    "_is_all_true": lambda x: xp.all(x),
    "_is_any_true": lambda x: xp.any(x),
    "_assert_scalar": _assert_scalar,
    "_assert_async _assert_async.msg": _assert_tensor,
    "python.sym_not": _on_numbers(operator.not_, xp.logical_not),
    "python.sym_ite": _on_numbers(lambda test, a, b: a if test else b, xp.where),
}
