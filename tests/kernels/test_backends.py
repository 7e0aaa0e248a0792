"""Back ends are entries in two tables, and intrinsics are known by name until they are printed."""

import dataclasses
import re
from pathlib import Path

import pytest
from helpers import CUDA_TARGET, plan_of

import snuggrad as sg
from snuggrad.core.capabilities import BACKENDS
from snuggrad.core.errors import CompileError, VerificationError
from snuggrad.generators.families import build_function, default_configs, generate
from snuggrad.loops import intrinsics, ir
from snuggrad.loops.builder import Builder
from snuggrad.loops.inspect import format_function, verify_function
from snuggrad.loops.printers import PRINTERS, print_function
from snuggrad.loops.ptx import _TEXTS


def matmul_kernel(target, dtype):
    matrices = [sg.zeros((256, 256), dtype=dtype, device="meta") for _ in range(2)]
    (call,) = plan_of(sg.matmul, *matrices, target=target).calls
    return call.kernel


def test_the_tables_are_complete():
    assert BACKENDS.keys() == PRINTERS.keys()
    assert _TEXTS.keys() == set(ir.Intrinsic)


@pytest.mark.parametrize("package", ["fusion", "generators", "loops", "planning"])
def test_the_compiler_asks_for_capabilities_and_not_for_a_kind_of_device(package):
    files = list((Path(sg.__file__).parent / package).rglob("*.py"))
    assert files
    assert not [x for x in files if re.search(r"\.is_cpu|target\.language", x.read_text("utf-8"))]


def test_a_new_back_end_needs_only_its_capabilities_and_a_printer(monkeypatch):
    target = dataclasses.replace(CUDA_TARGET, language="listing", subgroup=1)
    monkeypatch.setitem(BACKENDS, "listing", BACKENDS["opencl"])
    kernel = matmul_kernel(target, sg.float32)
    config = default_configs(kernel, target)[0]
    with pytest.raises(CompileError, match="listing back end has no printer"):
        generate(kernel, config, target)
    monkeypatch.setitem(PRINTERS, "listing", format_function)
    assert generate(kernel, config, target).text.startswith("contraction_256x256x256(")


@pytest.mark.parametrize(
    ("architecture", "names"),
    [("sm_80", ["copy_async", "ldmatrix", "mma"]), ("sm_90", ["tma_load", "wgmma"])],
)
def test_loop_code_names_its_intrinsics_and_has_no_ptx(architecture, names):
    target = dataclasses.replace(CUDA_TARGET, architecture=architecture)
    kernel = matmul_kernel(target, sg.bfloat16)
    text = format_function(build_function(kernel, default_configs(kernel, target)[0], target))
    assert set(names) <= {line.split()[0] for line in text.splitlines()}
    assert "element=bfloat16" in text
    assert ".sync" not in text


@pytest.mark.parametrize("backend", sorted(PRINTERS.keys() - {"cuda"}))
@pytest.mark.parametrize("name", ["sync_warp", "exp2"])
def test_a_missing_intrinsic_is_refused_by_name(backend, name):
    code = Builder(CUDA_TARGET)
    getattr(intrinsics, name)(code, *([code.literal(1, sg.float32)] if name == "exp2" else []))
    function = code.finish("example")
    assert "asm" in print_function(function, CUDA_TARGET)
    with pytest.raises(CompileError, match=f"example uses the intrinsic `{name}`"):
        PRINTERS[backend](function)


def test_the_verifier_names_an_intrinsic_whose_operand_is_undefined():
    code = Builder(CUDA_TARGET)
    intrinsics.wgmma_wait(code, 0, finished=[ir.Register("stray", sg.float32, 4)])
    with pytest.raises(VerificationError, match="wgmma_wait stray pending=0"):
        verify_function(code.finish("example"))
