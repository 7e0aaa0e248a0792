"""Replays launches as one CUDA graph."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from cuda.bindings import driver as cu

from snuggrad.core.index import Var
from snuggrad.loops.ir import TensorMap
from snuggrad.runtime.cuda.driver import bindings_major, checked, destroy_with, driver_version
from snuggrad.runtime.cuda.tensor_maps import Encoder, encoder_of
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
        self.addresses[:] = [*map(_address, launch.arguments)]
        self.maps: dict[int, Any] = {}
        self.handle: Any = None
        groups, threads = zip(*(*self.source.grid, (1, 1), (1, 1))[:3], strict=True)
        self.shape = (*groups, *threads)
        self.settings = settings = cu.CUDA_KERNEL_NODE_PARAMS()
        settings.func, settings.sharedMemBytes = self.function.handle, self.source.local_bytes
        settings.gridDimX, settings.gridDimY, settings.gridDimZ = groups
        settings.blockDimX, settings.blockDimY, settings.blockDimZ = threads
        settings.kernelParams = self.table = self.pointers.ctypes.data

    def encode(self, number: int, encoder: Encoder) -> None:
        address = int(self.addresses[self.source.tensor_maps[number].parameter])
        self.maps[number] = encoded = encoder(address)
        self.pointers[len(self.addresses) + number] = encoded.getPtr()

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
        self.queue, self.nodes = queue, [_Node(launch) for launch in launches]
        self.moved: set[_Node] = set()
        self.users: dict[TensorMap, list[tuple[_Node, int]]] = {}
        for node in self.nodes:
            for number, array in enumerate(node.source.tensor_maps):
                self.users.setdefault(array, []).append((node, number))
        self.sizes = {
            symbol: launch.sizes[symbol]
            for launch in launches
            for array in launch.source.tensor_maps
            for symbol in array.symbols
        }
        self.encoders: dict[TensorMap, Encoder] = {}
        self._encode(self.users)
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
        node.addresses[argument] = _address(region)
        self.moved.add(node)
        for number, array in enumerate(node.source.tensor_maps):
            if array.parameter == argument:
                with self.queue:
                    node.encode(number, self.encoders[array])

    def resize(self, sizes: Mapping[Var, int]) -> None:
        if changed := {x: sizes[x] for x, size in self.sizes.items() if sizes[x] != size}:
            self.sizes |= changed
            self._encode(x for x in self.users if not x.symbols.isdisjoint(changed))

    def _encode(self, arrays: Iterable[TensorMap]) -> None:
        with self.queue:
            for array in arrays:
                self.encoders[array] = encoder = encoder_of(array, self.sizes)
                for node, number in self.users[array]:
                    node.encode(number, encoder)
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


def _address(region: Region) -> int:
    start: int = region.block.handle
    return start + region.offset
