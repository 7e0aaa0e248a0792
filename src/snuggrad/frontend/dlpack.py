"""Shares the memory of tensors and buffers with other libraries, through DLPack."""

from __future__ import annotations

import weakref
from typing import TYPE_CHECKING, Any

from snuggrad.core.dtypes import int64
from snuggrad.core.errors import CaptureError, DTypeError
from snuggrad.core.signals import uninterrupted
from snuggrad.engine.external_memory import is_shared
from snuggrad.engine.realize import buffer_of
from snuggrad.frontend.base.context import active
from snuggrad.frontend.base.handle import Handle, sharded, value_of, wrap
from snuggrad.frontend.base.ownership import take_ownership
from snuggrad.frontend.ops import creation
from snuggrad.graph.node import Data, Node
from snuggrad.runtime import dlpack
from snuggrad.runtime.buffer import Borrowed, Buffer, Loan
from snuggrad.runtime.device import Device
from snuggrad.runtime.dlpack import Foreign, SharingError
from snuggrad.runtime.host import HostDevice
from snuggrad.runtime.registry import get_device

if TYPE_CHECKING:
    from snuggrad.frontend.tensor import Tensor

_loans: weakref.WeakValueDictionary[int, Loan] = weakref.WeakValueDictionary()  # by their buffers


class Lender:
    """The base of `sg.Buffer`, whose memory a tensor can share on every device."""

    __slots__ = ("_memory",)
    _memory: Buffer


def from_dlpack(x: Any, /, *, device: str | None = None, copy: bool | None = None) -> Tensor:
    """A tensor on the memory of another library's array, or of a `Buffer`.

    Each sees the other's writes. What is read-only, not contiguous, badly aligned or on another
    device is copied instead, unless `copy` is False.
    """
    refuse_capture("from_dlpack")
    if isinstance(x, Handle) and copy:
        return creation.asarray(x, device=device, copy=True)
    wanted = None if device is None else get_device(device)
    foreign = _borrowed(x, wanted)
    home = foreign.span.device
    obstacle = _obstacle(foreign, wanted or home)
    if obstacle and copy is False:
        raise SharingError(f"This array must be copied, since it {obstacle}, but copy is False.")
    if foreign.strides:
        return creation.to(_gathered(foreign), (wanted or home).name)
    if obstacle or copy:
        return _tensor(foreign.span.copy(wanted), foreign.shape)
    tensor = _tensor(foreign.span, foreign.shape)
    tensor._node.reads_shared = True
    return tensor


def device_of(x: Any) -> tuple[int, int]:
    """`__dlpack_device__`."""
    device = get_device(x.device)
    if device.name.startswith("opencl"):
        return dlpack.OPENCL, int(device.name.partition(":")[2])
    if device.dlpack is None:
        raise SharingError(f"There is no memory on {device.name} to share.")
    return device.dlpack


def export(
    x: Any,
    /,
    *,
    stream: int | None = None,
    max_version: tuple[int, int] | None = None,
    dl_device: tuple[int, int] | None = None,
    copy: bool | None = None,
) -> Any:
    """`__dlpack__`. Until the consumer lets go, each side sees the writes of the other."""
    refuse_capture("DLPack")
    if getattr(x, "requires_grad", False):
        raise SharingError("A tensor that requires a gradient cannot be shared. Use x.detach().")
    device = get_device(x.device)
    if dl_device is not None and tuple(dl_device) != device_of(x):
        if dl_device[0] != dlpack.HOST or copy is False:
            raise SharingError(f"Memory on {device.name} can leave it only as a copy to the host.")
        device, copy = get_device("cpu"), True
    if device.dlpack is None:
        raise SharingError(f"Memory on {device.name} cannot be shared. Move it with .to('cpu').")
    if isinstance(x, Lender):
        shape, loan = (x._memory.size,), Loan(device, x._memory.copy(device) if copy else x._memory)
    else:
        shape, loan = (
            x.shape,
            Loan(device, buffer_of(value_of(x)).copy(device)) if copy else _lent(x),
        )
    assert isinstance(loan.memory, Buffer)
    with device.lock:
        loan.memory.check()
        device.hand_over(stream)
    return dlpack.lend(loan, shape, max_version, bool(copy))


def refuse_capture(what: str) -> None:
    if active.capture:
        raise CaptureError(f"{what} cannot be used inside jit: a replay would not do it again.")


def _lent(tensor: Handle) -> Loan:
    """Make `tensor` the only value in its buffer, and shared for as long as the loan lasts."""
    if sharded(tensor):
        raise SharingError("A sharded tensor has no memory of its own to share. Use x.detach().")
    buffer = buffer_of(tensor._node)
    with buffer.device.lock:
        if (loan := _loans.get(id(buffer))) is None:
            loan = _loans[id(buffer)] = Loan(buffer.device, buffer)
        if not is_shared(tensor._node):
            uninterrupted(lambda: take_ownership(tensor))
            tensor._node.reads_shared = True
            weakref.finalize(loan, _returned, weakref.ref(tensor), id(buffer))
    return loan


def _returned(lender: weakref.ref[Handle], buffer: int) -> None:
    """Nothing else can write to the tensor any more, so operations on it are lazy again."""
    node = getattr(lender(), "_node", None)
    if node and isinstance(node.op, Data) and id(node.op.buffer) == buffer:
        node.reads_shared, node.op.buffer.is_fixed = False, type(node.op.buffer) is Borrowed


def _borrowed(x: Any, wanted: Device | None) -> Foreign:
    if isinstance(x, Lender):
        return Foreign(x._memory.view(0, x._memory.size, x._memory.dtype), (x._memory.size,))
    if isinstance(x, Handle) and get_device(x.device).dlpack is None:
        loan, own = _lent(x), buffer_of(x._node)
        return Foreign(Borrowed(own.device, own.block.handle, own.size, own.dtype, loan), x.shape)
    if not hasattr(x, "__dlpack_device__"):
        raise DTypeError(f"A {type(x).__name__} does not offer DLPack. Use sg.asarray.")
    match x.__dlpack_device__():
        case (dlpack.HOST | dlpack.PINNED, _):
            if wanted is None and isinstance(x, Handle):
                wanted = get_device(x.device)
            return dlpack.borrow(x, wanted if isinstance(wanted, HostDevice) else get_device("cpu"))
        case (dlpack.CUDA | dlpack.MANAGED, number):
            return dlpack.borrow(x, get_device(f"cuda:{number}"))
    raise SharingError("Only arrays on the CPU or on CUDA can be shared. Move this one first.")


def _obstacle(foreign: Foreign, wanted: Device) -> str | None:
    if wanted is not foreign.span.device:
        return f"is not on {wanted.name}"
    if foreign.strides:
        return "is not contiguous"
    if not _is_aligned(foreign.span):
        return "is not aligned as kernels need it"
    return None if foreign.is_writable else "is read-only"


def _is_aligned(buffer: Buffer) -> bool:
    device = buffer.device
    needed = buffer.dtype.itemsize if isinstance(device, HostDevice) else device.target.alignment
    return device.locate(buffer.block.handle)[1] % needed == 0


def _gathered(foreign: Foreign) -> Tensor:
    span = foreign.span if _is_aligned(foreign.span) else foreign.span.copy()
    index = creation.full((), foreign.first, dtype=int64, device=span.device.name)
    for size, stride in zip(foreign.shape, foreign.strides, strict=True):
        index = index[..., None] + stride * creation.arange(size, device=span.device.name)
    result: Tensor = _tensor(span, (span.size,))[index]
    creation.realize(result)
    return result


def _tensor(buffer: Buffer, shape: tuple[int, ...]) -> Tensor:
    return wrap(Node(Data(buffer), (), shape, buffer.dtype, buffer.device.name))
