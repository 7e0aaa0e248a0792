"""ONNX's own node tests. Run this file to write the list of those that pass."""

import functools
import warnings
from pathlib import Path

import numpy as np
import onnx
from onnx.backend.test.loader import load_model_tests

from snuggrad.onnx import Backend, UnsupportedError

PASSES = Path(__file__).with_name("onnx_passes.txt")


@functools.cache
def cases():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # making them overflows and divides by zero on purpose
        return {case.name: case for case in load_model_tests(kind="node")}


def _arrays(x):
    if x is None or isinstance(x, list | tuple):
        return x and [_arrays(each) for each in x]
    return onnx.numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else np.asarray(x)


def _compare(got, wanted, case):
    """With the tolerances of ONNX's own runner."""
    if wanted is None:
        assert got is None
    elif isinstance(wanted, list):
        assert isinstance(got, list | tuple)
        for pair in zip(got, wanted, strict=True):
            _compare(*pair, case)
    else:
        assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype)
        rtol = max(case.rtol, 2**-6) if wanted.dtype.name == "bfloat16" else case.rtol
        if wanted.dtype.type.__module__ == "ml_dtypes":
            got, wanted = got.astype("f"), wanted.astype("f")
        np.testing.assert_allclose(got, wanted, rtol=rtol, atol=case.atol)


def check(case, device):
    prepared = Backend.prepare(case.model, device)
    for inputs, outputs in case.data_sets:
        _compare(prepared.run(_arrays(inputs)), _arrays(outputs), case)


def sweep(names, device):
    """The names that pass, and the errors of those that neither pass nor are refused."""
    passed, failed = [], {}
    for name in names:
        try:
            check(cases()[name], device)
            passed.append(name)
        except UnsupportedError:
            pass
        except Exception as error:
            failed[name] = error
    return passed, failed


if __name__ == "__main__":
    passed, failed = sweep(sorted(cases()), "reference")
    PASSES.write_text("".join(f"{name}\n" for name in passed))
    for name, error in failed.items():
        print(name, type(error).__name__, " ".join(str(error).split())[:230])
    print(f"{len(passed)} pass and {len(failed)} fail, of {len(cases())}")
