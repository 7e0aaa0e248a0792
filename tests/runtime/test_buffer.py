import copy

import numpy as np
import pytest
from helpers import sample

import snuggrad as sg
from snuggrad.core.dtypes import ALL
from snuggrad.runtime import buffer as runtime


def filled(array, device=None):
    buffer = sg.Buffer(array.size, array.dtype, device)
    buffer.copy_in(array)
    return buffer


@pytest.mark.parametrize("size", [0, 1, 1000, 70_000])
def test_every_dtype_comes_back_as_it_went_in(device, size):
    arrays = [sample(size, dtype=dtype) for dtype in ALL]
    for array, buffer in zip(arrays, [*map(filled, arrays)], strict=True):
        assert (buffer.size, buffer.nbytes) == (size, array.nbytes)
        assert buffer.copy_out().dtype == array.dtype
        assert buffer.copy_out().tobytes() == array.tobytes()


def test_views_share_memory_and_keep_it_alive(device):
    whole = filled(np.arange(8, dtype=np.int32))
    inner = whole.view(8).view(4, 2)
    inner.copy_in(np.array([-1, -2], np.int32))
    assert whole.copy_out().tolist() == [0, 1, 2, -1, -2, 5, 6, 7]
    assert whole.view(12, 3, sg.uint8).copy_out().tolist() == [255] * 3
    assert whole.view(32).size == 0
    del whole
    other = filled(np.zeros(8, np.int32))
    assert inner.copy_out().tolist() == [-1, -2] and not other.copy_out().any()


def test_a_copy_between_overlapping_views_moves_the_old_values(device):
    whole = filled(np.arange(100_000, dtype=np.int32))
    whole.view(4).copy_in(whole.view(0, 99_999))
    np.testing.assert_array_equal(whole.copy_out()[1:], np.arange(99_999))


def test_transfers_to_and_from_the_host(device):
    array = sample(50_000)
    for there in ("cpu", "reference"):
        moved = filled(array).view(400).to(there)
        assert moved.device == there
        np.testing.assert_array_equal(moved.to(device).copy_out(), array[100:])


def test_transfers_between_two_drivers_go_through_the_host_in_pieces(compiled, monkeypatch):
    monkeypatch.setattr(runtime, "RELAY_BYTES", 3000)
    try:
        other = pytest.importorskip("snuggrad.runtime.opencl.device").open_device(0)
    except sg.SnuggradError as error:
        pytest.skip(str(error))
    array = sample(10_000)
    source = filled(array)._memory
    np.testing.assert_array_equal(source.copy(other).copy(source.device).read(), array)


def test_a_transfer_reports_a_bad_index(compiled):
    wrong = sg.asarray([1.0, 2.0])[sg.asarray([5])]
    with pytest.raises(IndexError):
        wrong.to("reference").numpy()


@pytest.mark.parametrize("size", [3, 100_000, 5_000_000])
def test_the_source_of_an_upload_may_change_at_once(device, size):
    source, tensors = np.empty(size, np.int32), []
    for number in range(4):
        source[:] = number
        tensors.append(sg.asarray(source))
    source[:] = -1
    assert all((x.numpy() == number).all() for number, x in enumerate(tensors))


def test_no_later_call_changes_what_numpy_gave(device):
    x = sg.asarray([1.0, 2.0])
    array = x.numpy()
    sg.jit(lambda x: x.__iadd__(1))(x)
    assert (array.tolist(), x.tolist()) == ([1, 2], [2, 3])
    array[:] = 0
    assert x.tolist() == [2, 3]


def test_a_tensor_on_a_buffer_shares_it(device):
    buffer = filled(np.array([1, 2], np.float32))
    x = sg.from_dlpack(buffer, copy=False)
    doubled = x * 2
    buffer.copy_in(np.array([5, 6], np.float32))
    x += 1
    assert (doubled.tolist(), x.tolist(), buffer.copy_out().tolist()) == ([2, 4], [6, 7], [6, 7])


@pytest.mark.parametrize(
    "mistake, message",
    [
        (lambda b: sg.Buffer(-1), "size must be"),
        (lambda b: sg.Buffer(2.5), "size must be"),
        (lambda b: sg.Buffer(1, "complex64"), "dtype"),
        (lambda b: sg.Buffer(1, device="tpu"), "Unknown device"),
        (lambda b: b.view(-4), "offset must be"),
        (lambda b: b.view(4, 4), "Bytes 4 to 20"),
        (lambda b: b.view(17), "Bytes 17 to 17"),
        (lambda b: b.copy_in(np.zeros(4)), "float64"),
        (lambda b: b.copy_in(sg.Buffer(5)), "4 elements"),
        (lambda b: b.copy_in([1, 2, 3, 4]), "list"),
        (lambda b: sg.jit(lambda: b.copy_out())(), "inside jit"),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises(sg.SnuggradError, match=message):
        mistake(sg.Buffer(4))


def test_a_block_never_gets_a_second_owner():
    with pytest.raises(TypeError, match="one owner"):
        copy.deepcopy(sg.Buffer(4))
