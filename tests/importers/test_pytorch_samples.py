"""A part of the sweep over PyTorch's own samples of its operators."""

import importlib

import pytest

torch = pytest.importorskip("torch")
pytest.importorskip("expecttest")  # which PyTorch's samples import
pytestmark = [pytest.mark.peers, pytest.mark.filterwarnings("ignore")]
LAYERS = "ctc_loss embedding_bag max_pool3d adaptive_max_pool2d fractional_max_pool2d"
COMPILED = """masked_scatter scatter_reduce.amax index_reduce.prod unfold var_mean cummax mode
nanmedian repeat_interleave searchsorted unique histc lgamma erfinv"""
COMPILED = COMPILED.split() + [f"nn.functional.{name}" for name in LAYERS.split()]
if torch.__version__ < "2.13":  # it exports `unique` with wrong dtypes, which is refused
    COMPILED.remove("unique")


@pytest.fixture(scope="module")
def sweep():
    return importlib.import_module("operator_sweep")  # which takes seconds


def faults(sweep, names, **options):
    rows = sweep.judged(names, **options)
    return [row for row in rows if row[1] in ("refused", "failed", "wrong")]


@pytest.mark.parametrize("first", range(4))
def test_every_third_operator(sweep, first):
    names = [name for name in sweep.OPERATORS if name not in sweep.REFUSED]
    assert not faults(sweep, names[::3][first::4], most=1)


@pytest.mark.parametrize("dtype", ["int64", "bool", "bfloat16"])
def test_other_dtypes(sweep, dtype):
    assert not faults(sweep, COMPILED, dtype=getattr(torch, dtype), most=1)


def test_compiled(sweep, fast_device):
    assert not faults(sweep, COMPILED, device=fast_device, most=1)


@pytest.mark.parametrize(
    ("name", "shown"),
    [("linalg.qr", "linalg_qr"), ("fft.rfft", "_fft_r2c"), ("as_strided.partial_views", "strided")],
)
def test_the_rest_is_refused_by_name(sweep, name, shown):
    ((_, verdict, reason, _),) = sweep.judged([name], most=3)
    assert verdict == "refused"
    assert shown in reason
