"""Code for processors and systems that are not at hand. `.ci/platform` also runs some of them."""

import dataclasses
import re

import numpy as np
import pytest
from helpers import plan_of, sample

import snuggrad as sg
from snuggrad.generators.families import default_configs, generate
from snuggrad.runtime.cpu import pool
from snuggrad.runtime.cpu.compiler import Compiler, Processor
from snuggrad.runtime.cpu.device import describe
from snuggrad.runtime.registry import get_device

APPLE = Processor("arm64-apple-darwin23", "apple-m1", "")
NEHALEM = Processor("x86_64-linux-gnu", "nehalem", "+sse2,+sse4.2,-avx,-fma,-f16c")
SANDY_BRIDGE = Processor("x86_64-linux-gnu", "sandybridge", "+sse2,+avx,-fma,-f16c")


def layer_for(processor):
    """The source of a product, an exponential and conversions of float16."""
    target, x = describe(processor), sample(32, 32, dtype=sg.float16)
    (call,) = plan_of(lambda a, b: sg.exp(a @ b), x, x.T.copy(), target=target).calls
    return generate(call.kernel, default_configs(call.kernel, target)[0], target).text


@pytest.mark.parametrize("processor", [NEHALEM, SANDY_BRIDGE], ids=lambda x: x.name)
def test_older_x86_calls_no_helpers(processor):
    assembly = Compiler(processor).assembly(layer_for(processor))
    assert "mulps" in assembly and not re.search(r"^\s*call", assembly, re.MULTILINE)


def test_kernels_and_the_pool_compile_to_mach_o():
    compiler = Compiler(APPLE)
    for text in (layer_for(APPLE), pool.source_for(APPLE.triple)):
        assert compiler.compile(text)[:8] == bytes.fromhex("cffaedfe0c000001")  # for 64-bit Arm


def test_the_pool_orders_memory_on_arm():
    """An emulator on x86 reorders nothing, so the instructions are read."""
    assembly = Compiler(APPLE).assembly(pool.source_for(APPLE.triple))
    work, run = (set(re.findall(r"^\t(\w+)", x, re.MULTILINE)) for x in assembly.split("_run:"))
    assert {"casa", "ldaddl", "isb"} <= work  # it acquires a task, and releases what that wrote
    assert run & {"stlr", "stlur"} and run & {"ldar", "ldapr", "ldapur"}


def test_float16_converts_with_integers_as_it_does_in_numpy(monkeypatch):
    device = get_device("cpu")
    target = dataclasses.replace(device.target, converts_float16=False)
    monkeypatch.setattr(device, "_target", target)
    halves = np.arange(1 << 16).astype(np.uint16).view(np.float16)
    with np.errstate(all="ignore"):
        wide = halves.astype(np.float32)
        ties = np.float32([*(wide[:-1] + wide[1:]) / 2, 65520, -65520, 1e5, 3e38, 1e-45])
        near = np.concat([wide, ties, np.nextafter(ties, 0), np.nextafter(ties, 2 * ties)])
        for given, dtype in ((halves, sg.float32), (near, sg.float16)):
            ours = sg.asarray(given, device="cpu").astype(dtype).numpy()
            np.testing.assert_array_equal(ours, theirs := given.astype(dtype.numpy))
            np.testing.assert_array_equal(np.signbit(ours), np.signbit(theirs))
