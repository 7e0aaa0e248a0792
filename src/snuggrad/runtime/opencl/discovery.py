"""Finds the OpenCL devices, and reads from each what it is and what it can do."""

from __future__ import annotations

import dataclasses
import functools
import re
import shutil
from typing import Any

import pyopencl as cl

from snuggrad.core.target import Target
from snuggrad.runtime.device import NoDevice

# Every Intel device offers this size, and it divides those of AMD, Qualcomm and Arm's newer GPUs.
SUBGROUP = 16


def is_gpu(device: Any) -> bool:
    return bool(device.type & cl.device_type.GPU)


def _listed(query: Any) -> list[Any]:
    """OpenCL reports an empty list of platforms or devices as an error."""
    try:
        return list(query())
    except cl.Error:
        return []


@functools.cache
def all_devices() -> list[Any]:
    """Those of every platform, GPUs first."""
    # A driver that is registered twice is listed twice, with the same handles for its devices.
    platforms = _listed(cl.get_platforms)
    devices = list({d.int_ptr: d for p in platforms for d in _listed(p.get_devices)}.values())
    if not devices:
        raise NoDevice(
            "opencl has no device. Install your GPU's OpenCL driver, "
            "or the `pocl` extra for the CPU."
        )
    return sorted(devices, key=lambda device: not is_gpu(device))


def version_of(text: str) -> tuple[int, int]:
    """From a text such as `OpenCL 1.2 CUDA` or `OpenCL C 3.0`."""
    found = re.search(r"(\d+)\.(\d+)", text)
    return (int(found[1]), int(found[2])) if found else (0, 0)


def has_extension(device: Any, name: str) -> bool:
    return name in device.extensions.split()


def is_pocl(device: Any) -> bool:
    return bool(device.platform.name == "Portable Computing Language")


def obstacle(device: Any) -> str | None:
    """Why it could run no kernel of ours, if that shows without trying one."""
    if not device.available:
        return "its driver reports it as unavailable"
    if not device.compiler_available:
        return "its driver has no compiler"
    if version_of(device.version) < (1, 2) or version_of(device.opencl_c_version) < (1, 2):
        versions = f"{device.version.strip()} and {device.opencl_c_version.strip()}"
        return f"it has {versions}, and both must be 1.2 or newer"
    if not device.endian_little:
        return "it is big-endian"
    if device.profile != "FULL_PROFILE" and not has_extension(device, "cles_khr_int64"):
        return "it has no 64-bit integers"
    if is_pocl(device) and not is_gpu(device) and version_of(device.driver_version) < (4, 0):
        if re.search(r"x86_64.*-generic$", device.version.strip()):
            return (
                f"PoCL {device.driver_version} is older than this processor, and cannot compile "
                "for it. Install a newer PoCL, such as conda-forge's, or use `cpu`"
            )
        if not shutil.which("ld"):  # it would abort the process at the first launch
            return "PoCL links its kernels with `ld`, which is not on the PATH. Install binutils"
    return None


def describe(device: Any) -> Target:
    # PoCL makes shuffles out of barriers, so they gain nothing and cannot stand under a condition.
    has_shuffles = (
        has_extension(device, "cl_khr_subgroup_shuffle")
        and version_of(device.version) >= (2, 1)  # from which a kernel tells its subgroups' size
        and not is_pocl(device)
    )
    # A kernel may be allowed fewer threads than the device has, but rarely under 256.
    max_threads = min(device.max_work_group_size, device.max_work_item_sizes[0], 256)
    target = Target(
        language="opencl",
        name=device.name.strip(),
        architecture=device.version.strip(),
        cores=device.max_compute_units,
        memory_bytes=device.global_mem_size,
        max_buffer_bytes=device.max_mem_alloc_size,
        cache_bytes=device.global_mem_cache_size,
        local_bytes=min(device.local_mem_size, 64 << 10) - 64,  # drivers keep a few bytes
        max_threads=max_threads,
        subgroup=SUBGROUP if has_shuffles and max_threads >= SUBGROUP else 1,
        max_operands=min(device.max_parameter_size // 16, 48),
        alignment=max(device.mem_base_addr_align // 8, 64),
        image_width=device.image2d_max_width if device.image_support else 0,
        image_height=device.image2d_max_height if device.image_support else 0,
        has_float64=has_extension(device, "cl_khr_fp64"),
    )
    if is_gpu(device) or not device.type & cl.device_type.CPU:
        return target
    # What a CPU's driver says of its vectors is not what it compiles for. AVX2 and NEON have these.
    return dataclasses.replace(
        target, vector_bytes=32, vector_registers=16, core_cache_bytes=1 << 19
    )
