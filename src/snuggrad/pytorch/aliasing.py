"""Finds writes to weights or buffers that share memory, since the imported ones share none."""

from __future__ import annotations

from typing import Any

import torch

from snuggrad.core.errors import InputError
from snuggrad.pytorch.names import written_by
from snuggrad.pytorch.tensors import address_of


def refuse_shared_writes(program: Any, state: dict[str, Any], ties_too: bool = False) -> None:
    """Tied tensors stay tied, so they count only once PyTorch has failed over them."""
    state = {path: x for path, x in state.items() if x.layout == torch.strided}
    for path in _written_paths(program) & state.keys():
        for other, x in state.items():
            if other != path and _overlap(state[path], x, ties_too):
                raise InputError(
                    f"The model writes to {path}, which shares its memory with {other}. Register "
                    "one tensor, and take the view in forward."
                )


def _written_paths(program: Any) -> set[str]:
    written = {
        address_of(x.meta["val"])
        for module in program.graph_module.modules()
        for node in module.graph.nodes
        for x in written_by(node)
    }
    signature, inputs = program.graph_signature, program.graph.find_nodes(op="placeholder")
    return {*signature.buffers_to_mutate.values()} | {
        spec.target
        for spec, node in zip(signature.input_specs, inputs, strict=True)
        if torch.is_tensor(x := node.meta.get("val"))
        and x.layout == torch.strided
        and address_of(x) in written
    }


def _overlap(a: Any, b: Any, ties_too: bool) -> bool:
    if address_of(a) != address_of(b):
        return False
    if (a.storage_offset(), a.shape, a.stride()) == (b.storage_offset(), b.shape, b.stride()):
        return ties_too
    (start, end), (other_start, other_end) = _extent(a), _extent(b)
    return start < other_end and other_start < end


def _extent(x: Any) -> tuple[int, int]:
    last = sum((size - 1) * step for size, step in zip(x.shape, x.stride(), strict=True))
    return x.storage_offset() * x.itemsize, (x.storage_offset() + last + 1) * x.itemsize
