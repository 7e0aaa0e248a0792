"""Builds the C of an export, and calls its library as a C program would."""

import ctypes
import enum
import functools
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from ctypes import POINTER, byref, c_char_p, c_int, c_int64, c_size_t, c_void_p

import numpy as np
import pytest

from snuggrad.core.index import evaluate
from snuggrad.export.layout import Layout
from snuggrad.export.manifest import read_manifest

STRICT = "-std=c11", "-O1", "-Wall", "-Wextra", "-Wshadow", "-Werror"
HAS_ALL_TOOLS = "C_EXPORT_PLATFORM" in os.environ  # under .ci/platform, where a skip is a fault
on_posix = pytest.mark.skipif(sys.platform == "win32", reason="an export does not run on Windows")
Code = enum.IntEnum(
    "Code",
    "OK BAD_ARGUMENT BAD_SIZE BAD_INDEX BAD_WEIGHTS UNSUPPORTED NO_MEMORY BUSY DEVICE_FAILED "
    "NOT_FINITE",
    start=0,
)


def needs(program):
    if not (found := shutil.which(program)):
        assert not (HAS_ALL_TOOLS and "aarch64" in program), program
        pytest.skip(f"needs {program}")
    return found


def c_compiler():
    return shlex.split(os.environ.get("CC", "")) or [needs("cc")]


def run(*command, check=True, **options):
    done = subprocess.run(
        [*map(str, command)], capture_output=True, text=True, timeout=120, **options
    )
    assert not (check and done.returncode), done.stderr
    return done


def build(folder, main=None, *flags, compiler=None):
    """A program of the example, or of the text `main`. Any warning is an error."""
    if main:
        (folder / "main.c").write_text(main)
    sources = folder / ("main.c" if main else "example.c"), *folder.glob("sg_*.c")
    code = [*folder.glob("*.o")]
    libraries = ["-lm", "-pthread"] if code else ["-lOpenCL"]
    program = folder / "program"
    run(*(compiler or c_compiler()), *STRICT, "-o", program, *sources, *code, *flags, *libraries)
    return program


@functools.cache
def has_opencl_in_c():
    """Whether a C program finds OpenCL's header, its loader and a driver."""
    text = (
        "#include <CL/cl.h>\nint main() { cl_uint n = 0; clGetPlatformIDs(0, 0, &n); return !n; }"
    )
    with tempfile.TemporaryDirectory() as folder:
        program = os.path.join(folder, "probe")
        command = *c_compiler(), "-xc", "-", "-o", program, "-lOpenCL"
        if run(*command, input=text, check=HAS_ALL_TOOLS).returncode:
            return False
        return not run(program, check=HAS_ALL_TOOLS).returncode


class Status(ctypes.Structure):
    _fields_ = ("code", c_int), ("message", c_char_p)


class Options(ctypes.Structure):
    _fields_ = (
        *(("weights_path", c_char_p), ("weights", c_void_p), ("weights_bytes", c_size_t)),
        *(("arena", c_void_p), ("arena_bytes", c_size_t)),
        *(("threads", c_int), ("device", c_char_p)),
    )


class Refused(Exception):
    def __init__(self, status):
        super().__init__(f"{Code(status.code).name}: {status.message.decode()}")


def refused(code, words=""):
    return pytest.raises(Refused, match=f"^{code.name}: .*{words}")


class Instance:
    """By default its arena is its caller's, at an odd address and full of NaNs."""

    def __init__(self, folder, **options):
        c_compiler()
        self.bundle, _ = read_manifest(folder / "export.json")
        self.layout, self.handle = Layout(self.bundle), c_void_p()
        (path,) = folder.glob("lib*")
        self.library = ctypes.CDLL(path)
        self.arena = np.full(self.layout.arena_bytes + 1, 255, np.uint8)
        usual = {"arena": self.arena[1:].ctypes.data, "arena_bytes": self.layout.arena_bytes}
        usual["weights_path"] = os.fsencode(folder / "weights.bin")
        self.options = Options(**usual | options)
        self._checked("create", byref(self.handle), byref(self.options))

    def __del__(self):
        if getattr(self, "handle", None):
            self.library[f"{self.bundle.name}_destroy"](self.handle)

    def _checked(self, name, *arguments):
        function = self.library[f"{self.bundle.name}_{name}"]
        function.restype = Status
        if (status := function(*arguments)).code:
            raise Refused(status)

    def call(self, name, *arguments):
        """An array is a pointer, and an integer an int64_t."""
        own = (
            c_void_p(x.ctypes.data)
            if isinstance(x, np.ndarray)
            else (c_int64(x) if isinstance(x, int) else x)
            for x in arguments
        )
        self._checked(name, self.handle, *own)

    def __call__(self, *arrays, function="run", **sizes):
        """Gives the results in a list. It checks that nothing is written past their ends."""
        (own,) = (x for x in self.bundle.functions if x.name == function)
        values = {x: sizes[x.text] for x, _ in own.sizes}
        rooms = [np.full(max(evaluate(x.nbytes, values), 0) + 64, 77, "u1") for x in own.results]
        self.call(function, *arrays, *rooms, *values.values())
        assert all((x[-64:] == 77).all() for x in rooms)
        return [
            room[:-64].view(x.dtype.numpy).reshape([evaluate(n, values) for n in x.shape])
            for room, x in zip(rooms, own.results, strict=True)
        ]

    def state(self):
        self.call("read_state", data := np.full(self.layout.state_bytes, 1, np.uint8))
        return data

    def generate(self, ids, max_tokens):
        room, length = np.array([*ids, *[0] * max_tokens], np.int64), c_int64(len(ids))
        self.call("generate", room, POINTER(c_int64)(length), len(room))
        return room[len(ids) : length.value].tolist()


def assert_same_bits(actual, expected):
    for ours, theirs in zip(actual, expected, strict=True):
        ours, theirs = (x if isinstance(x, np.ndarray) else x.numpy() for x in (ours, theirs))
        np.testing.assert_array_equal(ours, theirs, strict=True)
        assert ours.tobytes() == theirs.tobytes()
