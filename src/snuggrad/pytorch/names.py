"""What the nodes of an exported graph and their arguments are called."""

from __future__ import annotations

import inspect
from typing import Any

import torch

Missing = list[tuple[str, str]]  # what is not supported, and where it is used


def name_of(target: Any) -> str:
    """The key of an operator in the table of rules."""
    if isinstance(target, torch._ops.OpOverload):
        return str(target).removeprefix("aten.").removesuffix(".default")
    return f"python.{target.__name__}" if inspect.isroutine(target) else str(target.__name__)


def origin_of(node: Any) -> str:
    """The module that a node comes from."""
    path, kind = [("", ""), *(node.meta.get("nn_module_stack") or {}).values()][-1]
    return f"{path} ({str(kind).rpartition('.')[2]})" if path else "the model's own forward"


def arguments_of(node: Any) -> dict[str, Any]:
    """Those that a call of an operator gives, by name."""
    schema = getattr(node.target, "_schema", None)
    names = [x.name for x in schema.arguments] if schema else []
    return dict(zip(names, node.args, strict=False)) | dict(node.kwargs)


def written_by(node: Any) -> list[Any]:
    """The arguments that a call writes to."""
    given, schema = arguments_of(node), getattr(node.target, "_schema", None)
    names = [x.name for x in schema.arguments if x.is_write] if schema else []
    leaves = torch.utils._pytree.tree_leaves([given.get(name) for name in names])
    return [x for x in leaves if isinstance(x, torch.fx.Node)]
