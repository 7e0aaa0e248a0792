import dataclasses
import gc
import os
import signal
import sys

import hypothesis
import pytest

# A hidden seed would make failures come and go, and compiling takes too long for a deadline.
hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")

DRIVER = "kernels", "runtime"  # the folders that are worth a slow OpenCL compiler on every run


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="run the broad sweeps on PoCL too")
    parser.addoption("--long", action="store_true", help="also run the tests that take longest")
    parser.addoption(
        "--peers", action="store_true", help="also run tests that download models or need PyTorch"
    )
    parser.addoption(
        "--as-shipped", action="store_true", help="do not disguise a CPU's OpenCL driver as a GPU"
    )
    parser.addoption(
        "--devices", help="comma-separated devices to test, instead of all that are present"
    )


def pytest_configure(config):
    """Tests, and the processes that they start, leave the user's settings and cache alone."""
    for name in [name for name in os.environ if name.startswith("SNUGGRAD_")]:
        del os.environ[name]
    os.environ |= {"SNUGGRAD_CACHE": "0", "SNUGGRAD_DEVICE": "cpu"}
    os.environ.setdefault("OMP_NUM_THREADS", "1")  # PyTorch's spinning threads starve other workers
    signal.signal(signal.SIGINT, signal.default_int_handler)  # which a background job lacks


def pytest_collection_modifyitems(config, items):
    for item in items:
        if item.get_closest_marker("peers") and not config.getoption("--peers"):
            item.add_marker(pytest.mark.skip(reason="needs --peers"))
        is_long = any(all(x in item.name for x in m.args) for m in item.iter_markers("long"))
        if is_long and not config.getoption("--long"):
            item.add_marker(pytest.mark.skip(reason="needs --long"))


def pytest_generate_tests(metafunc):
    chosen = metafunc.config.getoption("--devices")
    names = chosen.split(",") if chosen else ["reference", "cpu", "opencl", "cuda"]
    if "device" in metafunc.fixturenames:
        metafunc.parametrize("device", names, indirect=True)
    if "compiled" in metafunc.fixturenames:
        metafunc.parametrize("compiled", [n for n in names if n != "reference"], indirect=True)


@pytest.fixture(autouse=True)
def without_earlier_garbage():
    """What an earlier test left in a cycle must not be freed while this one counts bytes.

    The survivors are frozen, since a collection of the whole heap soon takes a second.
    """
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def with_small_slabs(request):
    """A test of gigabytes would leave a large slab, which tests of kilobytes take for room."""
    from snuggrad.runtime import slabs

    with pytest.MonkeyPatch.context() as patch:
        if request.path.parent.name != "runtime":
            patch.setattr(slabs, "LARGEST_SLAB", slabs.SMALLEST_SLAB)
        yield


def _as_default(request):
    import snuggrad as sg
    from snuggrad.runtime.registry import get_device

    try:
        sg.memory.stats(request.param)
    except sg.SnuggradError as error:
        if request.config.getoption("--devices"):
            raise
        pytest.skip(str(error))
    with sg.config(device=request.param), pytest.MonkeyPatch.context() as patch:
        device = get_device()
        is_wanted = any(map(request.config.getoption, ("--long", "--slow", "--devices")))
        if device.target.is_cpu_driver and not is_wanted and request.path.parent.name not in DRIVER:
            pytest.skip("needs --long on a CPU's OpenCL driver")
        if device.target.is_cpu_driver and not request.config.getoption("--as-shipped"):
            gpu = dataclasses.replace(device.target, vector_bytes=16, vector_registers=0)
            patch.setattr(device, "_target", gpu)
        yield request.param


@pytest.fixture
def device(request):
    """Each device in turn, as the default."""
    yield from _as_default(request)


@pytest.fixture
def compiled(request):
    """Each device that runs generated kernels, as the default."""
    yield from _as_default(request)


@pytest.fixture
def offload(compiled, tmp_path):
    """The nearest tier below each such device, with plans that repeat."""
    import snuggrad as sg

    with sg.config(deterministic=True):
        yield tmp_path / "scratch" if compiled == "cpu" else True


@pytest.fixture
def disk_cache(tmp_path, monkeypatch):
    """An empty cache folder, for this process and those that it starts."""
    import snuggrad as sg

    folder = tmp_path / "cache"
    monkeypatch.setenv("SNUGGRAD_CACHE", "1")
    monkeypatch.setenv("SNUGGRAD_CACHE_DIR", str(folder))
    with sg.config(cache=True, cache_dir=folder):
        yield folder


@pytest.fixture
def fast_device(device, request):
    """Like `device`, for broad sweeps: without a CPU's OpenCL driver, which compiles slowly."""
    return _unless_slow(device, request)


@pytest.fixture
def fast_compiled(compiled, request):
    return _unless_slow(compiled, request)


def _unless_slow(device, request):
    from snuggrad.runtime import registry

    if device.startswith("opencl") and not request.config.getoption("--slow"):
        index = int(registry.get_device(device).name.partition(":")[2])
        if not registry._backend("opencl").find()[index]:
            pytest.skip("too slow to compile without a GPU")
    return device


@pytest.fixture
def command(monkeypatch, capsys):
    """Runs the command in this process. Gives its exit status, output and error output."""
    from snuggrad import cli

    monkeypatch.setattr(gc, "freeze", lambda: None)  # or an earlier run's garbage would stay

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["snuggrad", *map(str, arguments)])
        with pytest.raises(SystemExit) as ended:
            cli.main()
        return ended.value.code, *capsys.readouterr()

    return run


@pytest.fixture
def composites_built(monkeypatch):
    """The names of the GELUs and norms that are built during a test, in order."""
    from snuggrad.graph import composites

    names, gelu, standardized = [], composites.gelu, composites.standardized

    def noted_gelu(x, is_exact):
        names.append("gelu" if is_exact else "gelu_tanh")
        return gelu(x, is_exact)

    def noted_norm(x, axes, eps, centres):
        names.append("layer_norm" if centres else "rms_norm")
        return standardized(x, axes, eps, centres)

    monkeypatch.setattr(composites, "gelu", noted_gelu)
    monkeypatch.setattr(composites, "standardized", noted_norm)
    return names
