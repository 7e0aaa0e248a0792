"""The back end of `torch.compile(model, backend="snuggrad")`.

    Dynamo's graph -> parts -> ATen operators -> one graph with its gradients -> two programs

`splitting` cuts the graph around what only PyTorch can run. `recorder` reduces a part to the
operators that have rules, and `joint` applies those and takes the gradients. `passes` chooses what
the forward pass saves. `programs` runs both passes on PyTorch's memory, as one node of autograd.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from snuggrad.pytorch.backend.options import Options
from snuggrad.pytorch.backend.splitting import compiled

__all__ = ["compile_graph"]


def compile_graph(
    module: Any,
    example_inputs: Sequence[Any],
    *,
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    """What `torch.compile` calls for each graph. `options` takes `tune`, `memory` and `strict`."""
    return compiled(module, Options.of(options or {}, mode))
