import gc
import weakref

import numpy as np
import pytest
from helpers import sample

import snuggrad as sg
from snuggrad.core.dtypes import ALL


@pytest.fixture(params=["cpu", "reference"])
def host(request):
    with sg.config(device=request.param):
        yield request.param


@pytest.fixture(params=["imported", "exported"])
def pair(request, host):
    """A tensor and an array on the same memory."""
    if request.param == "imported":
        array = np.array([1, 2, 3], np.float32)
        return sg.from_dlpack(array, device=host), array
    tensor = sg.asarray([0.0, 1.0, 2.0]) + 1
    return tensor, np.from_dlpack(tensor)


def increment(x):
    x += 1


@pytest.mark.parametrize("shape", [(), (0, 3), (2, 3)])
def test_every_dtype_goes_both_ways(shape):
    for dtype in ALL:
        array = np.asarray(sample(*shape, dtype=dtype))
        there = sg.asarray(array)
        if dtype is not sg.bfloat16:  # which NumPy's DLPack lacks
            there = np.from_dlpack(there)
        back = sg.from_dlpack(there, copy=False)
        assert (back.shape, back.dtype, back.numpy().tobytes()) == (shape, dtype, array.tobytes())


def test_what_was_made_before_a_foreign_write_keeps_its_value(pair):
    x, array = pair
    made = [x * 1, x.copy(), x.reshape(3, 1), x[:], sg.Tensor(x), sg.concat([x])]
    made.append(sg.zeros(3))
    made[-1][...] = x
    array[0] = 9
    assert x.tolist() == [9, 2, 3]
    assert [y.numpy().ravel().tolist() for y in made] == [[1, 2, 3]] * len(made)


def test_what_was_pending_at_an_export_keeps_its_value(host):
    x = sg.asarray([1.0, 2.0])
    doubled, twin = x * 2, x.copy()
    np.from_dlpack(x)[:] = 0
    assert (x.tolist(), doubled.tolist(), twin.tolist()) == ([0, 0], [2, 4], [1, 2])


@pytest.mark.parametrize("write", [increment, sg.jit(increment)], ids=["plain", "jit"])
def test_writes_reach_the_other_library(pair, write):
    x, array = pair
    before = x.copy()
    write(x), write(x)
    x[0] = 0
    assert (array.tolist(), before.tolist()) == ([0, 4, 5], [1, 2, 3])
    after = x * 1
    array[1] = 7
    assert (x.tolist(), after.tolist()) == ([0, 7, 5], [0, 4, 5])


def test_a_write_spares_what_a_gradient_needs(pair):
    x, _ = pair
    w = sg.asarray([1.0, 1.0, 1.0], requires_grad=True)
    loss = (w * x).sum()
    x += 10
    loss.backward()
    assert w.grad.tolist() == [1, 2, 3]
    with pytest.raises(BufferError, match="detach"):
        np.from_dlpack(w)


def test_jit_refuses_to_write_memory_that_it_reaches_twice():
    @sg.jit
    def add_reversed(x, y):
        x += y[::-1]

    array = np.arange(6, dtype=np.float32)
    with pytest.raises(sg.SnuggradError, match="shares through DLPack"):
        add_reversed(sg.from_dlpack(array[:3]), sg.from_dlpack(array[2:5]))
    add_reversed(sg.from_dlpack(array[:3]), sg.from_dlpack(array[3:]))
    assert array.tolist() == [5, 5, 5, 3, 4, 5]


def test_an_export_keeps_its_storage_alive_and_out_of_the_cache():
    gc.collect()
    sg.memory.release_cache()  # the arena of an earlier test counts as used
    before = sg.memory.stats().used_bytes
    array = np.from_dlpack(sg.asarray(np.ones(100_000, np.uint8)))
    sg.asarray(np.zeros(100_000, np.uint8))
    sg.memory.release_cache()
    assert array.all() and sg.memory.stats().used_bytes >= before + 100_000
    del array
    sg.asarray(np.ones(100_000, np.uint8)).__dlpack__()  # a capsule that nobody takes
    assert sg.memory.stats().used_bytes <= before


def test_an_import_holds_its_source_for_just_as_long_as_it_lives():
    array = np.ones(4)
    source, x = weakref.ref(array), sg.from_dlpack(array)
    del array
    assert source() is not None and x.tolist() == [1] * 4
    del x
    assert source() is None


def test_a_tensor_is_lazy_again_when_the_consumer_lets_go():
    x = sg.asarray([1.0])
    array, before = np.from_dlpack(x), sg.counters().launches
    x + 1
    del array
    x + 1
    assert sg.counters().launches == before + 1


def awkward_arrays():
    read_only = sample(4)
    read_only.flags.writeable = False
    unaligned = np.zeros(17, np.uint8)[1:].view(np.float32)
    return [read_only, unaligned, sample(4, 6).T, sample(4, 6)[::-1, 1::2], unaligned[::2]]


@pytest.mark.parametrize("array", awkward_arrays())
def test_what_cannot_be_shared_is_copied_or_refused(array):
    with pytest.raises(BufferError, match="must be copied"):
        sg.from_dlpack(array, copy=False)
    x, before = sg.from_dlpack(array), array.copy()
    np.testing.assert_array_equal(x.numpy(), array)
    sg.jit(increment)(x)
    np.testing.assert_array_equal(array, before)


def test_copies_on_request_from_every_device(device):
    array = np.ones(3, np.float32)
    x = sg.from_dlpack(array, device=device, copy=True)
    back = np.from_dlpack(x, device="cpu", copy=True)
    array[:], back[0] = 0, 5
    assert (x.tolist(), back.tolist()) == ([1, 1, 1], [5, 1, 1])
    sg.from_dlpack(x)[1] = 7
    assert x.tolist() == [1, 7, 1]


def test_mistakes_are_named():
    with pytest.raises(TypeError, match="list does not offer"):
        sg.from_dlpack([1])
    with pytest.raises(TypeError, match="complex64"):
        sg.from_dlpack(np.ones(2, np.complex64))
    with pytest.raises(sg.SnuggradError, match="inside jit"):
        sg.jit(lambda x: np.from_dlpack(x))(sg.ones(2))


@pytest.fixture
def torch(compiled):
    torch = pytest.importorskip("torch")
    if compiled.startswith("opencl"):
        pytest.skip("DLPack is for the CPU and CUDA")
    with torch.device(compiled):
        yield torch


@pytest.mark.peers
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int64"])
def test_pytorch_both_ways(torch, dtype):
    theirs = torch.arange(6).to(getattr(torch, dtype)).reshape(2, 3)
    ours = sg.from_dlpack(theirs, copy=False)
    assert torch.from_dlpack(ours).data_ptr() == theirs.data_ptr()
    ours += 1
    theirs *= 2
    assert ours.tolist() == theirs.tolist() == [[2, 4, 6], [8, 10, 12]]
    assert torch.from_dlpack(ours + 1).tolist() == (theirs + 1).tolist()
    for awkward in (theirs.T, theirs[1], theirs[:1].expand(4, 3), theirs[:0]):
        assert sg.from_dlpack(awkward).tolist() == awkward.tolist()


@pytest.fixture
def cuda(compiled):
    if not compiled.startswith("cuda"):
        pytest.skip("needs CUDA")


@pytest.mark.peers
def test_streams_wait_for_each_other(cuda, torch):
    slow, one = sg.jit(lambda x: x @ x / 4096), sg.jit(lambda x: x * 1)
    one(slow(sg.asarray(np.zeros((4096, 4096), np.float32)))).numpy()  # compiled before the race
    with torch.cuda.stream(torch.cuda.Stream()):
        x = sg.asarray(np.ones((4096, 4096), np.float32))
        for _ in range(20):
            x = slow(x)
        assert (torch.from_dlpack(sg.jit(lambda x: x + 1)(x)) == 2).all()
        theirs = torch.zeros(4096, 4096)
        torch.cuda._sleep(10**9)
        theirs += 3
        assert (one(sg.from_dlpack(theirs)).numpy() == 3).all()


@pytest.mark.peers
def test_memory_is_not_reused_while_the_consumer_still_reads_it(cuda, torch):
    with torch.cuda.stream(torch.cuda.Stream()):
        theirs = torch.from_dlpack(sg.asarray(np.ones(1 << 20, np.float32)))
        theirs.sum().item()
        torch.cuda._sleep(10**9)
        total = theirs.sum()
        del theirs
        sg.asarray(np.zeros(1 << 20, np.float32))
        assert total.item() == 1 << 20


@pytest.mark.peers
def test_cupy_both_ways(cuda):
    cupy = pytest.importorskip("cupy")
    theirs = cupy.asarray(np.arange(6, dtype=np.float32))
    ours = sg.from_dlpack(theirs, copy=False)
    assert cupy.from_dlpack(ours).data.ptr == theirs.data.ptr
    assert cupy.from_dlpack(ours * 2).get().tolist() == [0, 2, 4, 6, 8, 10]
