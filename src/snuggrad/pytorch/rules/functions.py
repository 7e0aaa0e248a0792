"""Gives the results of a `torch.autograd.Function` the gradient that its backward computes."""

from __future__ import annotations

import itertools
from typing import Any, NoReturn

from snuggrad.core.errors import InputError
from snuggrad.frontend.tensor import Tensor
from snuggrad.pytorch.rules.common import Rule, differentiable, xp


def _refuse(*_: Any) -> NoReturn:
    raise InputError("An imported torch.autograd.Function has no second derivative.")


_first_order = differentiable(_refuse)(lambda x, *_: x)


def with_gradient(results: Any, inputs: Any, backward: Rule, others: Any) -> list[Any]:
    """`backward` takes the results' gradients, and then `others`."""
    shapes, dtypes = [x.shape for x in results], [x.dtype for x in results]
    ends = [0, *itertools.accumulate(x.size for x in results)]
    places = [n for n, x in enumerate(others) if isinstance(x, Tensor)]
    count = len(inputs)

    def apart(joined: Any) -> list[Any]:
        if len(shapes) == 1:
            return [joined]
        parts = zip(ends, ends[1:], shapes, dtypes, strict=False)
        return [joined[a:b].reshape(shape).astype(dtype) for a, b, shape, dtype in parts]

    def gradient(g: Any, _result: Any, _joined: Any, *tensors: Any) -> Any:
        given = dict(zip(places, tensors[count:], strict=True))
        operands = (given.get(n, x) for n, x in enumerate(others))
        parts = backward(*apart(g), *operands)
        pairs = zip(parts, tensors, strict=False)
        parts = [_first_order(part.astype(x.dtype), g, *tensors) for part, x in pairs]
        return None, *parts, *[None] * len(places)

    # Several results are joined, since a backward need not be linear in their gradients.
    joined = results[0] if len(results) == 1 else xp.concat([x.reshape(-1) for x in results])
    saved = (others[n] for n in places)
    return apart(differentiable(gradient)(lambda x, *_: x)(joined.detach(), *inputs, *saved))
