"""Replays launches as one CUDA graph."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
from cuda.bindings import driver as cu

from snuggrad.loops.ir import TensorMap
from snuggrad.runtime.cuda.driver import bindings_major, checked, destroy_with, driver_version
from snuggrad.runtime.device import Launch, Region, Replay


class Queue:
    """A stream in the device's primary context, which other CUDA libraries share.

    `with queue as stream` makes the context current, and then restores the thread's own. Other
    libraries take their device from that.
    """

    def __init__(self, index: int) -> None:
        self.context = checked(cu.cuDevicePrimaryCtxRetain(checked(cu.cuDeviceGet(index))))
        self.stream: Any = None
        with self:
            # A blocking stream: it synchronises with the default one, which PyTorch and CuPy use.
            self.stream = checked(cu.cuStreamCreate(cu.CUstream_flags.CU_STREAM_DEFAULT.value))

    def __enter__(self) -> Any:
        checked(cu.cuCtxPushCurrent(self.context))
        return self.stream

    def __exit__(self, *error: object) -> None:
        cu.cuCtxPopCurrent()


class _Node:
    """One launch, with its arguments laid out as the driver reads them."""

    def __init__(self, launch: Launch) -> None:
        self.function, self.source = launch.loaded, launch.source
        self.addresses = np.zeros(len(launch.arguments), np.int64)
        self.pointers = self.addresses.ctypes.data + 8 * np.arange(
            len(self.addresses) + len(self.source.tensor_maps)
        )
        self.maps: dict[int, Any] = {}
        for argument, region in enumerate(launch.arguments):
            self.move(argument, region)
        self.handle: Any = None
        groups, threads = zip(*(*self.source.grid, (1, 1), (1, 1))[:3], strict=True)
        self.shape = (*groups, *threads)
        self.settings = settings = cu.CUDA_KERNEL_NODE_PARAMS()
        settings.func, settings.sharedMemBytes = self.function.handle, self.source.local_bytes
        settings.gridDimX, settings.gridDimY, settings.gridDimZ = groups
        settings.blockDimX, settings.blockDimY, settings.blockDimZ = threads
        settings.kernelParams = self.table = self.pointers.ctypes.data

    def move(self, argument: int, region: Region) -> None:
        self.addresses[argument] = _address(region)
        for number, array in enumerate(self.source.tensor_maps, len(self.addresses)):
            if array.parameter == argument:
                self.maps[number] = _encoded(array, _address(region))
                self.pointers[number] = self.maps[number].getPtr()

    def launch(self, stream: Any) -> None:
        source = self.source
        checked(
            cu.cuLaunchKernel(
                self.function.handle, *self.shape, source.local_bytes, stream, self.table, 0
            )
        )


class GraphReplay(Replay):
    """A graph pays off only when there are several launches and they run again."""

    def __init__(self, queue: Queue, launches: Sequence[Launch]) -> None:
        with queue:
            self.queue, self.nodes = queue, [_Node(launch) for launch in launches]
        self.moved: set[_Node] = set()
        self.graph: Any = None
        self.has_run = False

    def run(self) -> None:
        with self.queue as stream:
            if len(self.nodes) > 2 and self.has_run:
                checked(cu.cuGraphLaunch(self._current_graph(), stream))
            else:
                for node in self.nodes:
                    node.launch(stream)
        self.has_run = True

    def rebind(self, launch: int, argument: int, region: Region) -> None:
        node = self.nodes[launch]
        with self.queue if node.maps else contextlib.nullcontext():  # only they need the driver
            node.move(argument, region)
        self.moved.add(node)

    def time(self) -> float:
        with self.queue as stream:
            graph = self._current_graph()
            start, end = (checked(cu.cuEventCreate(0)) for _ in range(2))
            try:
                checked(cu.cuEventRecord(start, stream))
                checked(cu.cuGraphLaunch(graph, stream))
                checked(cu.cuEventRecord(end, stream))
                checked(cu.cuEventSynchronize(end))
                return 1e-3 * float(checked(cu.cuEventElapsedTime(start, end)))
            finally:
                cu.cuEventDestroy(start)
                cu.cuEventDestroy(end)

    def _current_graph(self) -> Any:
        if self.graph is None:
            template = checked(cu.cuGraphCreate(0))
            destroy_with(self, cu.cuGraphDestroy, template, self.queue.context)
            for node in self.nodes:
                node.handle = checked(cu.cuGraphAddKernelNode(template, [], 0, node.settings))
            for before, node in itertools.pairwise(self.nodes):
                _add_edge(template, before.handle, node.handle, node.source.is_dependent_launch)
            self.graph = checked(cu.cuGraphInstantiate(template, 0))
            destroy_with(self, cu.cuGraphExecDestroy, self.graph, self.queue.context)
        else:
            for node in self.moved:
                checked(cu.cuGraphExecKernelNodeSetParams(self.graph, node.handle, node.settings))
        self.moved.clear()
        return self.graph


def _add_edge(graph: Any, before: Any, after: Any, is_dependent_launch: bool) -> None:
    """Edges carry data from CUDA 12.3 on. Before that, a dependent launch just starts later."""
    if driver_version() < (12, 3):
        checked(cu.cuGraphAddDependencies(graph, [before], [after], 1))
        return
    edge = cu.CUgraphEdgeData()
    if is_dependent_launch:
        edge.type = int(cu.CUgraphDependencyType.CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC)
        edge.from_port = cu.CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC
    add = cu.cuGraphAddDependencies_v2 if bindings_major() == 12 else cu.cuGraphAddDependencies
    checked(add(graph, [before], [after], [edge], 1))


def _encoded(array: TensorMap, address: int) -> Any:
    itemsize = array.dtype.itemsize
    where = (
        cu.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT16,
        len(array.sizes),
        address + array.start * itemsize,
        [cu.cuuint64_t(size) for size in array.sizes],
        [cu.cuuint64_t(stride * itemsize) for stride in array.strides],
    )
    steps = (1, *array.steps, 1) if array.steps else (1,) * len(array.sizes)
    how = (
        [cu.cuuint32_t(step) for step in steps],
        cu.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        cu.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
        cu.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
        cu.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )
    if array.steps:
        corners = list(array.firsts), list(array.overhangs)
        return checked(cu.cuTensorMapEncodeIm2col(*where, *corners, *array.box, *how))
    return checked(cu.cuTensorMapEncodeTiled(*where, [cu.cuuint32_t(n) for n in array.box], *how))


def _address(region: Region) -> int:
    start: int = region.block.handle
    return start + region.offset
