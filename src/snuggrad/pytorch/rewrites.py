"""Replaces calls whose rule needs to know more than their arguments. Those that remain are refused.

`as_strided` needs the layout that PyTorch gives a tensor.
"""

from __future__ import annotations

from typing import Any

import torch
from torch._prims_common import is_non_overlapping_and_dense_or_false

from snuggrad.pytorch.names import arguments_of
from snuggrad.pytorch.stand_ins import declared
from snuggrad.pytorch.tensors import address_of

aten = torch.ops.aten
_STRIDED = declared(
    "strided(Tensor x, int[] order, SymInt[] size, SymInt[] stride, SymInt offset) -> Tensor",
    lambda x, order, size, stride, offset: x.new_empty(size),
)


def rewrite_operators(module: Any) -> None:
    for graph in (part.graph for part in module.modules()):
        for node in list(graph.nodes):
            if node.target in (aten.as_strided.default, aten.as_strided_copy.default):
                _read_memory(node)


def _read_memory(node: Any) -> None:
    given = arguments_of(node)
    base, offset = given["self"], given.get("storage_offset")
    address, own = address_of(base.meta["val"]), base.meta["val"].storage_offset()
    while base.op == "call_function" and _is_at(viewed := base.args[0], address):
        base = viewed
    if offset is not None and base.op == "placeholder":
        return  # it counts from the start of the caller's storage, which is not known
    x, offset = base.meta["val"], own if offset is None else offset
    is_whole = is_non_overlapping_and_dense_or_false(x) and x.storage_offset() == 0
    if is_whole and not isinstance(offset, torch.SymInt):
        node.target, node.kwargs = _STRIDED, {}
        node.args = base, list(x.dim_order()), given["size"], given["stride"], offset


def _is_at(node: Any, address: int) -> bool:
    x = node.meta.get("val") if isinstance(node, torch.fx.Node) else None
    return bool(torch.is_tensor(x) and address_of(x) == address)
