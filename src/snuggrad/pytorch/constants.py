"""Has PyTorch compute the nodes of a graph that depend on no argument, weight or draw."""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch._subclasses import FakeTensor

from snuggrad.pytorch.names import written_by
from snuggrad.pytorch.tensors import address_of


def constant_value(node: Any, known: dict[Any, Any], owner: Any = None) -> Any:
    """The value of `node`, or None. A graph that is still being traced has an `owner`."""
    writers: dict[int, list[Any]] = {}
    for x in node.graph.nodes if owner else ():
        for written in written_by(x):
            writers.setdefault(address_of(written.meta["val"]), []).append(x)
    wanted, stack = set(), [node]
    while stack:
        if (x := stack.pop()) in wanted or x in known:
            continue
        if not (_is_literal(x, owner) if x.op == "get_attr" else _is_pure(x.target)):
            return None
        wanted.add(x)
        stack += x.all_input_nodes
        if writers and torch.is_tensor(value := x.meta.get("val")):
            stack += writers.get(address_of(value), [])
    for x in sorted(wanted):
        if x.op == "get_attr":
            known[x] = getattr(owner, x.target).to("cpu", copy=True)
            continue
        args, kwargs = torch.fx.node.map_arg((x.args, x.kwargs), known.__getitem__)
        args = [torch.device("cpu") if isinstance(v, torch.device) else v for v in args]
        kwargs = {k: "cpu" if k == "device" else v for k, v in kwargs.items()}
        known[x] = x.target(*args, **kwargs)
    return known[node]


def _is_literal(node: Any, owner: Any) -> bool:
    x: Any = getattr(owner, node.target, None)
    is_real = torch.is_tensor(x) and not (isinstance(x, FakeTensor) or x.is_meta)
    return is_real and not x.requires_grad


def _is_pure(target: Any) -> bool:
    if getattr(target, "namespace", None) != "aten":
        return target is operator.getitem
    return torch.Tag.nondeterministic_seeded not in target.tags
