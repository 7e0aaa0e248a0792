"""Launches every CUDA family on ragged shapes, with each buffer allocated to the byte.

    compute-sanitizer --tool memcheck --error-exitcode 1 python tests/support/sanitize.py

Names of families may follow. Run it with `--tool racecheck` too.
The allocator's slabs would hide an access past a buffer.
"""

import random
import sys
from concurrent.futures import ThreadPoolExecutor

import attention_cases
import convolution_cases
import kernel_cases
import matmul_cases
import numpy as np
from cuda.bindings import driver as cu
from helpers import plan_of, sample
from random_kernels import random_cases, random_config

import snuggrad as sg
from snuggrad.generators.families import FAMILIES, generate
from snuggrad.runtime.allocator import Block
from snuggrad.runtime.cuda.driver import checked
from snuggrad.runtime.device import Launch, Region
from snuggrad.runtime.registry import get_device
from snuggrad.search.inputs import arguments_of, scratch_data, sizes_in

KERNELS = 8  # of each family, each with its default and with a random config


def programs(rng):
    for dtype in (sg.float32, sg.bfloat16):
        cases = [*random_cases(rng), *((*case, None) for case in kernel_cases.CASES.values())]
        for name in ("strided", "few channels", "ragged channels"):
            *shapes, options = convolution_cases.FETCHED[name]
            function = convolution_cases.with_gradients(convolution_cases.convolution(options))
            cases.append((function, shapes, None))
        for function, *shapes in matmul_cases.PRODUCTS.values() if dtype.is_half else ():
            halved = [matmul_cases.at_share(shape, 0.5) for shape in shapes]
            cases.append((function, halved, matmul_cases.dynamic_of(shapes)))
        for function, shapes, dynamic in cases:
            yield function, [sample(*shape, dtype=dtype) for shape in shapes], dynamic
        for case in attention_cases.CASES.values():
            yield attention_cases.with_gradients(case), attention_cases.inputs_of(case, dtype), None
        arrays = attention_cases.padded_inputs(3, 70, 300, dtype)
        yield attention_cases.padded, arrays, attention_cases.padded_dims()
        arrays = attention_cases.paged_inputs([400, 70], 70, 16, 45, dtype=dtype)
        yield attention_cases.paged, arrays, None


def launches(families, target):
    rng = random.Random(0)
    plans = (plan_of(f, *x, target=target, dynamic=dynamic) for f, x, dynamic in programs(rng))
    kernels = list(dict.fromkeys(call.kernel for plan in plans for call in plan.calls))
    for family in families:
        own = [kernel for kernel in kernels if family.applies(kernel, target)]
        for kernel in rng.sample(own, min(KERNELS, len(own))):
            yield kernel, family.default(kernel, target)
            yield kernel, random_config(family, kernel, target, rng)


def run(device, kernel, source, loaded):
    blocks, numbers = [], np.random.default_rng(0)
    for argument in arguments_of(kernel):
        data = np.resize(scratch_data(argument, numbers), argument.size).view(np.uint8)
        with device.queue:
            blocks.append(Block(int(checked(cu.cuMemAlloc(len(data)))), len(data)))
        device.copy_in(blocks[-1], data)
    regions, sizes = [Region(block, 0) for block in blocks], sizes_in(arguments_of(kernel))
    device.record([Launch(source, loaded, regions, sizes=sizes)]).run()
    device.synchronize()
    with device.queue:
        for block in blocks:
            checked(cu.cuMemFree(block.handle))


def main():
    sg.set_defaults(device="cuda", tf32=True)
    device, names = get_device(), sys.argv[1:]
    families = [family for family in FAMILIES if family.__name__ in names or not names]
    pairs = list(launches(families, device.target))
    sources = [generate(kernel, config, device.target) for kernel, config in pairs]
    with ThreadPoolExecutor() as pool:
        compiled = list(pool.map(device.compile, sources))
    for (kernel, config), source, loaded in zip(pairs, sources, compiled, strict=True):
        print(source.name, config, flush=True)
        run(device, kernel, source, loaded)


if __name__ == "__main__":
    main()
