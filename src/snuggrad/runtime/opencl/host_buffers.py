"""OpenCL buffers in pinned host memory."""

from __future__ import annotations

import ctypes
from ctypes import CFUNCTYPE, POINTER, c_char_p, c_int, c_size_t, c_uint64, c_void_p
from typing import Any

import pyopencl as cl

from snuggrad.core.system import opencl_function
from snuggrad.runtime.opencl.discovery import has_extension

LOCATION_HOST_NV, PINNED_NV = 1, 2
_Create = CFUNCTYPE(c_void_p, c_void_p, c_uint64, c_uint64, c_size_t, c_void_p, POINTER(c_int))


def host_buffer(context: Any, device: Any, nbytes: int) -> Any:
    """NVIDIA's driver gives an `ALLOC_HOST_PTR` buffer a twin on the card, but not these."""
    if not has_extension(device, "cl_nv_create_buffer"):
        return cl.Buffer(context, cl.mem_flags.ALLOC_HOST_PTR, nbytes)
    find = opencl_function("clGetExtensionFunctionAddressForPlatform", cl._cl.__file__)
    find.argtypes, find.restype = (c_void_p, c_char_p), c_void_p
    create, status = _Create(find(device.platform.int_ptr, b"clCreateBufferNV")), c_int()
    flags = cl.mem_flags.READ_WRITE, LOCATION_HOST_NV | PINNED_NV
    handle = create(context.int_ptr, *flags, nbytes, None, ctypes.byref(status))
    if status.value:
        raise MemoryError(f"Its driver reported {cl.status_code.to_string(status.value, '%d')}.")
    return cl.Buffer.from_int_ptr(handle, retain=False)
