"""ONNX's node tests: all on the reference device, and a sample where kernels are compiled."""

import random
import re

import onnx
import pytest
from onnx_cases import PASSES, cases, check, sweep
from packaging.version import Version

LISTED = PASSES.read_text().split()

# Neither passed nor refused. docs/onnx.md says why.
DIFFERENT = (
    "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True",
    "test_bernoulli",
    "test_dft_inverse",
)


# Before onnx 1.24 these expect other values: from an output size that is not rounded, and from
# floats that wrap around a narrow integer's range.
REVISED = re.compile(
    r"test_resize_downsample_scales_(linear|cubic)_align_corners$"
    r"|test_cast(like)?_FLOAT(16)?_to_U?INT[24]"
)


def current(names):
    is_old = Version(onnx.__version__) < Version("1.24")
    return [name for name in names if not (is_old and REVISED.match(name))]


@pytest.mark.long
def test_every_case_passes_or_is_refused():
    names = set(current(cases()))
    known = [name for name in LISTED if name in names]  # another release has other cases
    passed, failed = sweep(sorted(names), "reference")
    assert len(known) > 1000
    assert {name: failed.get(name, "refused") for name in set(known) - set(passed)} == {}
    assert {name: x for name, x in failed.items() if not name.startswith(DIFFERENT)} == {}


def test_a_sample_on_compiled_devices(compiled):
    known = [name for name in current(LISTED) if name in cases()]
    for name in random.Random(0).sample(known, 70)[: 4 if compiled == "opencl" else None]:
        try:
            check(cases()[name], compiled)
        except Exception as error:
            pytest.fail(f"{name}: {error}")
