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


def _arrays(values):
    return [
        onnx.numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else np.asarray(x)
        for x in values
    ]


def check(case, device):
    """With the tolerances of ONNX's own runner."""
    prepared = Backend.prepare(case.model, device)
    for inputs, outputs in case.data_sets:
        for got, wanted in zip(prepared.run(_arrays(inputs)), _arrays(outputs), strict=True):
            assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype)
            rtol = case.rtol
            if wanted.dtype.name == "bfloat16":
                got, wanted, rtol = got.astype("f"), wanted.astype("f"), max(rtol, 2**-6)
            elif wanted.dtype.kind == "V" or wanted.dtype.name.startswith("float8"):
                got, wanted = got.astype("f"), wanted.astype("f")
            np.testing.assert_allclose(got, wanted, rtol=rtol, atol=case.atol)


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
