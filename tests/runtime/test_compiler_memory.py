"""Compiling and linking for the CPU keep no memory once their kernels are gone."""

import platform

import pytest
from helpers import run_python


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="reads glibc's count of the heap")
def test_the_heap_levels_off():
    code = """
    import ctypes
    from snuggrad.runtime.cpu.compiler import LINKS_PER_LINKER, Compiler

    class Heap(ctypes.Structure):
        _fields_ = [("head", ctypes.c_int * 7), ("used", ctypes.c_int), ("rest", ctypes.c_int * 2)]

    (heap := ctypes.CDLL(None).mallinfo).restype = Heap
    compiler = Compiler()

    def kernel(n):
        return compiler.link(compiler.compile(f"define i32 @f() {{ ret i32 {n} }}"), "f")

    def used_after(count):
        for n in range(count):
            kernel(n)
        return heap().used

    used_after(LINKS_PER_LINKER)
    kept = kernel(7)
    before = used_after(LINKS_PER_LINKER)
    print((used_after(2 * LINKS_PER_LINKER) - before) / (2 * LINKS_PER_LINKER))
    assert ctypes.CFUNCTYPE(ctypes.c_int)(kept.addresses[0])() == 7
    """
    assert float(run_python(code).stdout) < 3000
