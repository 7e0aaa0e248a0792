"""LLVM's code leaves resident memory, and works afterwards."""

import sys
from pathlib import Path

import pytest

from snuggrad.runtime.cpu.compiler import Compiler

SOURCE = "define i32 @same(i32 %x) {\n  ret i32 %x\n}"


def resident_file_kib():
    return int(Path("/proc/self/status").read_text().split("RssFile:")[1].split()[0])


@pytest.mark.skipif(sys.platform != "linux", reason="it needs /proc")
def test_the_compiler_gives_its_pages_back():
    compiler = Compiler()
    binary, before = compiler.compile(SOURCE), resident_file_kib()
    compiler.release_pages()
    assert resident_file_kib() < before - 20_000
    assert compiler.compile(SOURCE) == binary
