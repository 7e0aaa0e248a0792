"""Makes values that the host fills in: moves between devices, and collectives."""

from __future__ import annotations

from collections.abc import Sequence

from snuggrad.core.dtypes import DType
from snuggrad.core.index import evaluate, high
from snuggrad.core.shapes import Shape, product
from snuggrad.engine.realize import buffer_of, realize
from snuggrad.frontend.base.context import active
from snuggrad.graph import build
from snuggrad.graph.host_step import HostStep
from snuggrad.graph.node import Data, Node
from snuggrad.graph.tape import detached
from snuggrad.runtime.buffer import Buffer
from snuggrad.runtime.device import while_locked
from snuggrad.runtime.offloaded import copy_of
from snuggrad.runtime.registry import get_device


def on_host(
    step: HostStep, operands: Sequence[Node], shape: Shape, dtype: DType, device: str
) -> Node:
    """The result of `step`, off the tape. Steps run in the order of these calls, used or not."""
    operands = [detached(x) for x in operands]
    if not high(product(shape)):
        return build.constant(0, shape, dtype, device)
    if active.capture:
        active.capture.host_steps.append(build.host_step(step, operands, shape, dtype, device))
        return active.capture.host_steps[-1]
    realize(operands)
    result = Buffer(get_device(device), evaluate(product(shape), {}), dtype)
    if device != "meta":
        with result.device.lock:
            buffers = [buffer_of(x) for x in operands]
            for buffer in buffers:
                buffer.check()
            step.start(buffers, result)()
    return Node(Data(result), (), shape, dtype, device)


def moved(node: Node, device: str) -> Node:
    """The same value on another device, off the tape."""
    if active.capture:
        return build.transfer(node, device)
    ends = get_device(node.device), get_device(device)
    copy = while_locked(ends, lambda: copy_of(buffer_of(node), ends[1]))
    return Node(Data(copy), (), node.shape, node.dtype, device)
