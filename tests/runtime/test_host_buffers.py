"""Pinned OpenCL buffers, against a mock of NVIDIA's extension."""

import ctypes
from types import SimpleNamespace

import pytest

cl = pytest.importorskip("pyopencl")

from snuggrad.runtime.opencl import host_buffers  # noqa: E402

NVIDIA = SimpleNamespace(extensions="cl_nv_create_buffer", platform=SimpleNamespace(int_ptr=5))
CONTEXT = SimpleNamespace(int_ptr=6)


@pytest.fixture
def driver(monkeypatch):
    state = SimpleNamespace(status=0, calls=[])

    @host_buffers._Create
    def create(context, flags, own_flags, nbytes, data, status):
        state.calls.append((context, own_flags, nbytes))
        status[0] = state.status
        return 7

    def find(platform, name):
        assert (platform, name) == (5, b"clCreateBufferNV")
        return ctypes.cast(create, ctypes.c_void_p).value

    monkeypatch.setattr(host_buffers, "opencl_function", lambda *_: find)
    monkeypatch.setattr(cl, "Buffer", SimpleNamespace(from_int_ptr=lambda x, retain: (x, retain)))
    return state


def test_they_lie_on_the_host_alone(driver):
    assert host_buffers.host_buffer(CONTEXT, NVIDIA, 5 << 30) == (7, False)
    assert driver.calls == [(6, 3, 5 << 30)]


def test_a_refusal_names_the_status(driver):
    driver.status = cl.status_code.OUT_OF_HOST_MEMORY
    with pytest.raises(MemoryError, match="OUT_OF_HOST_MEMORY"):
        host_buffers.host_buffer(CONTEXT, NVIDIA, 8)
