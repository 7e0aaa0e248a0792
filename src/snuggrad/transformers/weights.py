"""Keeps each weight in one library at a time, and moves it when the other one needs it.

While snuggrad has a weight, PyTorch's tensor has no memory, and is of a class that fetches the
values as soon as anything uses them. So callbacks and transformers' own code see the true model.
"""

from __future__ import annotations

import contextlib
import copy
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils import _pytree as pytree

from snuggrad import memory
from snuggrad.core.errors import DTypeError, InputError
from snuggrad.core.signals import uninterrupted
from snuggrad.core.system import page_out, release_library_pages
from snuggrad.engine.realize import with_buffer
from snuggrad.frontend import array_api as xp
from snuggrad.frontend.base.handle import point_at, value_of
from snuggrad.frontend.tensor import Tensor
from snuggrad.pytorch.tensors import DTYPES, TORCH_DTYPES, from_tensor, identity_of
from snuggrad.runtime.buffer import Buffer
from snuggrad.runtime.host import host_bytes
from snuggrad.runtime.registry import get_device

LARGE_BYTES = 1 << 20  # after moving this much, the allocators give back what they have freed

# What can be done to a tensor without its values.
_FIELDS = ["shape", "dtype", "device", "ndim", "layout", "requires_grad", "grad", "grad_fn"]
_FIELDS += ["is_leaf", "is_meta", "is_cpu", "is_cuda", "is_sparse", "itemsize", "nbytes"]
_METHODS = "size", "dim", "numel", "nelement", "element_size", "is_floating_point", "is_complex"
_WITHOUT_VALUES = {
    *(getattr(torch.Tensor, name).__get__ for name in _FIELDS),
    *(getattr(torch.Tensor, name) for name in (*_METHODS, "requires_grad_", "__len__")),
    torch.Tensor.grad.__set__,
    torch.Tensor.requires_grad.__set__,
}
_CONSTRUCTORS = torch.tensor, torch.as_tensor, torch.asarray, torch.Tensor.new_tensor

_taken: dict[int, Link] = {}  # by the id of PyTorch's tensor


class _Absent:
    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _WITHOUT_VALUES:
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **(kwargs or {}))
        _fetch(args, kwargs)
        return func(*args, **(kwargs or {}))

    def __deepcopy__(self, memo: Any) -> Any:
        _fetch(self)
        return copy.deepcopy(self, memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        _fetch(self)
        return self.__reduce_ex__(protocol)


class Fetching(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """PyTorch's constructors, such as `torch.tensor`, ask only a mode, and not their arguments."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _CONSTRUCTORS:
            _fetch(args, kwargs)
        return func(*args, **(kwargs or {}))


def _fetch(*arguments: Any) -> None:
    for x in pytree.tree_leaves(arguments):
        if isinstance(x, _Absent):
            _taken[id(x)].give_back()


_ABSENT = {x: type(x.__name__, (_Absent, x), {}) for x in (torch.Tensor, torch.nn.Parameter)}


class Link:
    """A tensor of PyTorch's and one of ours, of which one at a time has the values."""

    def __init__(self, name: str, theirs: Any, ours: Tensor) -> None:
        self.name, self.theirs, self.ours, self._kind = name, theirs, ours, type(theirs)

    @classmethod
    def showing(cls, name: str, ours: Tensor) -> Link:
        """A new tensor of PyTorch's, for values that snuggrad has."""
        link = cls(name, _placeholder(ours), ours)
        link._leave_placeholder()
        return link

    @property
    def is_taken(self) -> bool:
        return _taken.get(id(self.theirs)) is self

    def take(self) -> None:
        if not self.is_taken:
            point_at(self.ours, value_of(moved_in(self.theirs, self.name, self.ours.device)))
            uninterrupted(self._leave_placeholder)
            _trim(self.ours)

    def give_back(self) -> None:
        if self.is_taken:
            uninterrupted(self._fill, moved_out(self.ours))
            empty(self.ours)

    def drop(self) -> None:
        """Leave the values with snuggrad for good."""
        uninterrupted(self._fill, _placeholder(self.ours))

    @contextlib.contextmanager
    def traceable(self) -> Iterator[None]:
        """In the block PyTorch's tensor is a plain one, whose memory must not be touched."""
        if not self.is_taken:
            yield
            return
        try:
            self._fill(torch.empty(self.ours.shape, dtype=self.theirs.dtype))
            yield
        finally:
            uninterrupted(self._leave_placeholder)

    def _leave_placeholder(self) -> None:
        with torch._C.DisableTorchFunctionSubclass():
            self.theirs.data = _placeholder(self.ours)
        _taken[id(self.theirs)], self.theirs.__class__ = self, _ABSENT[self._kind]

    def _fill(self, values: Any) -> None:
        self.theirs.__class__ = self._kind
        self.theirs.data = values
        _taken.pop(id(self.theirs), None)


class Weights:
    """The parameters and buffers of a module."""

    def __init__(self, device: str) -> None:
        self.device = device
        self.links: dict[int, Link] = {}  # by the id of PyTorch's tensor
        self._homes: dict[Link, Any] = {}  # of those that were not found on the host

    def follow(self, module: Any) -> None:
        """Link the tensors that the module has now. It moves no values into snuggrad."""
        links, is_new, homes = {}, False, len(self._homes)
        for name, x in (*module.named_parameters(), *module.named_buffers()):
            link = self.links.get(id(x))
            if not link or not (link.is_taken or _is_like(link.ours, x)):
                link, is_new = self._linked(name.partition(".")[2], x), True
            if not link.is_taken and not (x.is_cpu or x.is_meta):
                self._homes[link], x.data = x.device, x.data.cpu()
            if link.ours.requires_grad != x.requires_grad:
                link.ours.requires_grad = x.requires_grad
            links[id(x)] = link
        for key in self.links.keys() - links.keys():
            self.links[key].give_back()
        self.links = links
        if is_new:
            self._refuse_shared_memory()
        if len(self._homes) > homes:
            torch.cuda.empty_cache()

    def take(self) -> None:
        for link in self.links.values():
            link.take()

    def give_back(self) -> None:
        """All of them, each to the device where it was found, also if one cannot be read."""
        memory.release_cache(self.device)
        with contextlib.ExitStack() as stack:
            stack.callback(self._send_home)
            for link in self.links.values():
                stack.callback(link.give_back)

    def _send_home(self) -> None:
        while self._homes:
            link, device = self._homes.popitem()
            link.theirs.data = link.theirs.data.to(device)

    def _linked(self, name: str, x: Any) -> Link:
        _fetch(x)  # another trainer may have it
        if type(x) not in _ABSENT or x.dtype not in DTYPES or x.layout != torch.strided:
            raise DTypeError(
                f"{name} is a {type(x).__name__} of {x.dtype} and {x.layout}. The Trainer takes "
                "plain tensors, and no quantised or sharded ones."
            )
        return Link(name, x, xp.zeros(tuple(x.shape), dtype=DTYPES[x.dtype], device=self.device))

    def _refuse_shared_memory(self) -> None:
        seen: dict[Any, Link] = {}
        for link in self.links.values():
            if not link.is_taken and link.ours.size:
                other = seen.setdefault(identity_of(link.theirs), link)
                if other is not link and (link.ours.requires_grad or other.ours.requires_grad):
                    raise InputError(
                        f"{other.name} and {link.name} are two tensors on the same memory. To tie "
                        "them, assign one Parameter to both."
                    )


class PagingOut(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """While a checkpoint is loaded, what has been copied from its file leaves the memory."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func is torch.Tensor.copy_ and _is_foreign(args[1]):
            _page_out(args[1])
        return result


def moved_in(x: Any, name: str, device: str) -> Tensor:
    """A copy of a tensor that PyTorch is about to drop."""
    is_foreign, ours = _is_foreign(x), from_tensor(x, name, device)
    if is_foreign:
        _page_out(x)
    return ours


def moved_out(x: Tensor) -> Any:
    """A copy on the host, in PyTorch's own memory."""
    theirs = torch.empty(x.shape, dtype=TORCH_DTYPES[x.dtype], device="cpu")

    def read(buffer: Buffer) -> None:
        buffer.read_bytes(0, host_bytes(theirs.data_ptr(), theirs.nbytes))
        buffer.check()

    if x.size:
        with_buffer(value_of(x), read)
    return theirs


def empty(x: Tensor) -> None:
    """Give it zeros that take no memory."""
    point_at(x, value_of(xp.zeros(x.shape, dtype=x.dtype, device=x.device)))
    _trim(x)


def _trim(moved: Tensor) -> None:
    if moved.size * moved.dtype.itemsize >= LARGE_BYTES:
        with (device := get_device(moved.device)).lock:
            device.allocator.trim()
        release_library_pages("libtorch_cpu")  # and with them the heap that PyTorch has freed


def _is_like(ours: Tensor, theirs: Any) -> bool:
    return (ours.shape, ours.dtype) == (theirs.shape, DTYPES.get(theirs.dtype))


def _placeholder(like: Tensor) -> Any:
    """Code that gets past `_Absent`, as a C extension may, reads NaN."""
    value = math.nan if like.dtype.is_float else 0
    return torch.full((), value, dtype=TORCH_DTYPES[like.dtype], device="cpu").expand(like.shape)


def _is_foreign(x: Any) -> bool:
    """Whether its memory is not PyTorch's, such as a part of a checkpoint's mapped file."""
    return torch.is_tensor(x) and x.is_cpu and not x.untyped_storage().resizable()


def _page_out(x: Any) -> None:
    """A file stays mapped until its last tensor goes."""
    if x.is_contiguous():
        page_out(x.data_ptr(), x.nbytes)
