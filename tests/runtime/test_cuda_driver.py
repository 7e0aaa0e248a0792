"""The CUDA back end against a mock of the driver, under the bindings that are installed."""

import inspect
import re

import numpy as np
import pytest

from snuggrad.core.dtypes import float16
from snuggrad.core.errors import DeviceError
from snuggrad.core.index import symbol
from snuggrad.generators.source import Source
from snuggrad.loops.ir import TensorMap
from snuggrad.runtime.device import Launch, NoDevice, Region

cu = pytest.importorskip("cuda.bindings.driver")

from snuggrad.runtime.cuda import device as backend  # noqa: E402
from snuggrad.runtime.cuda.driver import bindings_major  # noqa: E402

OK = cu.CUresult.CUDA_SUCCESS
THEIRS = "another library's context"
NEEDS_NO_CONTEXT = r"cu(Init|Driver|Device|CtxPush|CtxPop)"


class Driver:
    """It holds each call to the real signature, and to the right context."""

    def __init__(self, monkeypatch):
        self.version, self.cards, self.status = cu.CUDA_VERSION, [86, 86], OK
        self.contexts, self.calls = [THEIRS], []
        for name in [x for x in dir(cu) if re.match("cu[A-Z]", x)]:
            monkeypatch.setattr(cu, name, self.mock(name, getattr(cu, name)))

    def mock(self, name, real):
        def call(*arguments):
            inspect.signature(real).bind(*arguments)
            assert re.match(NEEDS_NO_CONTEXT, name) or self.contexts[-1] != THEIRS, name
            self.calls.append((name, len(arguments)))
            if name == "cuInit":
                return (self.status,)
            return OK, getattr(self, name, lambda *_: 1 << 20)(*arguments)

        return call

    def cuDriverGetVersion(self):
        return self.version

    def cuDeviceGetCount(self):
        return len(self.cards)

    def cuDeviceGet(self, index):
        return index

    def cuDeviceGetName(self, length, index):
        return b"Card\0"

    def cuDeviceTotalMem(self, index):
        return 1 << 30

    def cuDeviceGetAttribute(self, attribute, index):
        major, minor = divmod(self.cards[index], 10)
        values = {"MAJOR": major, "MINOR": minor, "SUPPORTED": 0, "Z": 64}
        return values.get(attribute.name.rpartition("_")[2], 1024)

    def cuCtxPushCurrent(self, context):
        self.contexts.append(context)

    def cuCtxPopCurrent(self):
        self.contexts.pop()


@pytest.fixture
def driver(monkeypatch):
    # Finalisers would outlive the mock.
    for module in ("device", "replay"):
        monkeypatch.setattr(f"snuggrad.runtime.cuda.{module}.destroy_with", lambda *_: None)
    return Driver(monkeypatch)


def work(device):
    source, data = Source("k", "", 1, 32, 0), np.zeros(8, np.uint8)
    block, loaded = device.take(8), device.load(source, b"")
    device.copy_in(block, data)
    replay = device.record([Launch(source, loaded, [Region(block, 0)])] * 3)
    for _ in range(3):
        replay.rebind(0, 0, Region(block, 4))
        replay.run()
    replay.time()
    device.copy(block, block, 8)
    device.copy_aside(block, data, is_upload=True)
    device.mark()()
    device.hand_over(None)
    device.copy_out(block, data)
    device.free(device.allocate(8))


def test_a_new_size_encodes_only_the_tensor_maps_that_have_it(driver):
    encoded, device = [], backend.open_device(0)
    driver.cuTensorMapEncodeTiled = lambda *x: encoded.append(int(x[3][1])) or cu.CUtensorMap()
    rows, position = symbol("rows", 0, 99), symbol("position", 0, 99)
    maps = tuple(TensorMap(0, float16, 0, (64, n), (64,), (64, 64)) for n in (rows, 7))
    source = Source("k", "", 1, 32, 0, maps)
    arguments = [Region(device.take(8), 0)]
    replay = device.record([Launch(source, device.load(source, b""), arguments, sizes={rows: 5})])
    for sizes in ((5, 1), (5, 2), (0, 2), (9, 2)):
        replay.resize(dict(zip((rows, position), sizes, strict=True)))
    assert encoded == [5, 7, 9]


def test_the_threads_context_is_restored(driver, monkeypatch):
    work(device := backend.open_device(1))
    assert driver.contexts == [THEIRS]
    assert {"cuLaunchKernel", "cuGraphLaunch"} <= dict(driver.calls).keys()
    assert "cuCtxSetCurrent" not in dict(driver.calls)
    monkeypatch.setattr(cu, "cuStreamSynchronize", lambda _: (cu.CUresult.CUDA_ERROR_UNKNOWN,))
    with pytest.raises(DeviceError):
        device.synchronize()
    assert driver.contexts == [THEIRS]


def test_graph_edges_suit_the_bindings_and_the_driver(driver):
    def edges():
        driver.calls.clear()
        work(backend.open_device(0))
        return {x for x in driver.calls if "Dependencies" in x[0]}

    suffix = "_v2" if bindings_major() == 12 else ""
    assert edges() == {(f"cuGraphAddDependencies{suffix}", 5)}
    if bindings_major() == 12:
        driver.version = 12020
        assert edges() == {("cuGraphAddDependencies", 4)}


def test_each_gpus_architecture_is_checked(driver):
    driver.cards = [61, 89]
    assert backend.find.__wrapped__() == [True, True]
    with pytest.raises(DeviceError, match=r"cuda:0 \(Card\) cannot be used: it is sm_61"):
        backend.identify(0)
    assert "sm_89" in backend.identify(1)


def test_a_block_has_a_limit_along_each_axis(driver):
    assert backend.open_device(0).max_group_sizes == (1024, 1024, 64)


def test_no_gpu_is_told_apart_from_one_that_does_not_work(driver, monkeypatch):
    driver.status = cu.CUresult.CUDA_ERROR_NO_DEVICE
    with pytest.raises(NoDevice):
        backend.find.__wrapped__()
    driver.status = cu.CUresult.CUDA_ERROR_SYSTEM_DRIVER_MISMATCH
    with pytest.raises(DeviceError, match="DRIVER_MISMATCH") as raised:
        backend.find.__wrapped__()
    assert not isinstance(raised.value, NoDevice)
    driver.status, driver.version = OK, 12040
    monkeypatch.setattr(cu, "CUDA_VERSION", 13000)
    with pytest.raises(DeviceError, match=r"this one is for 12\.4.*`cuda12` extra"):
        backend.find.__wrapped__()
