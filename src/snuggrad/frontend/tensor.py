"""`Tensor`: a handle with the array functions as its operators and methods."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any, NoReturn, Self

import numpy as np
from numpy.typing import NDArray

from snuggrad.core.dtypes import DType, Kind, Number
from snuggrad.core.errors import DTypeError, InputError, ShapeError
from snuggrad.frontend import autograd, dlpack
from snuggrad.frontend.base.context import active, enable_grad
from snuggrad.frontend.base.handle import (
    Handle,
    exclusively,
    gradient_of,
    initialise,
    node_of,
    point_at,
    set_gradient,
    set_leaf,
    shard_of,
    sharded,
    value_of,
    wrap,
)
from snuggrad.frontend.base.operands import as_number, tensor_node
from snuggrad.frontend.ops import (
    creation,
    cumulative,
    data_dependent,
    elementwise,
    gather_scatter,
    indexing,
    linear_algebra,
    manipulation,
    norms,
    reductions,
    sorting,
)
from snuggrad.frontend.ops.dtype_info import API_VERSIONS
from snuggrad.graph import build
from snuggrad.graph.tape import Tracked

Method = Callable[[Handle, Any], "Tensor"]


def _operators(function: Callable[[Any, Any], Tensor]) -> tuple[Method, Method, Method]:
    """The plain, reflected and in-place forms of a binary operator."""

    def plain(self: Any, other: Any) -> Any:
        return function(self, other) if _is_operand(other) else NotImplemented

    def reflected(self: Handle, other: Any) -> Any:
        return function(other, self) if _is_operand(other) else NotImplemented

    def in_place(self: Any, other: Any) -> Any:
        with exclusively(self):
            return update(self, other)

    def update(self: Any, other: Any) -> Any:
        old, new = node_of(self), node_of(function(self, other))
        if new.shape != old.shape:
            raise ShapeError(
                f"A result of shape {new.shape} cannot replace a tensor of {old.shape}."
            )
        if _rank(new.dtype.kind) > _rank(old.dtype.kind):
            raise DTypeError(
                f"A {new.dtype} result cannot be written into a tensor of {old.dtype}."
            )
        point_at(self, build.cast(new, old.dtype))
        return self

    return plain, reflected, in_place


def _is_operand(value: Any) -> bool:
    return isinstance(value, Handle | np.ndarray) or as_number(value) is not None


def _rank(kind: Kind) -> int:
    return {Kind.BOOL: 0, Kind.FLOAT: 2}.get(kind, 1)


class Tensor(Handle):
    """An array on a device. Operations are lazy: nothing runs until a value is read.

    `x -= y` and `x[i] = v` change this tensor for all who hold it. A slice or a view is a value of
    its own, and does not see later writes.
    """

    __slots__ = ()
    __array_ufunc__ = None  # `array + tensor` comes here, and stays on the device

    def __init__(self, data: Any) -> None:
        initialise(self, node_of(creation.asarray(data)))

    __add__, __radd__, __iadd__ = _operators(elementwise.add)
    __sub__, __rsub__, __isub__ = _operators(elementwise.subtract)
    __mul__, __rmul__, __imul__ = _operators(elementwise.multiply)
    __truediv__, __rtruediv__, __itruediv__ = _operators(elementwise.divide)
    __floordiv__, __rfloordiv__, __ifloordiv__ = _operators(elementwise.floor_divide)
    __mod__, __rmod__, __imod__ = _operators(elementwise.remainder)
    __pow__, __rpow__, __ipow__ = _operators(elementwise.pow)
    __matmul__, __rmatmul__, __imatmul__ = _operators(linear_algebra.matmul)
    __and__, __rand__, __iand__ = _operators(elementwise.bitwise_and)
    __or__, __ror__, __ior__ = _operators(elementwise.bitwise_or)
    __xor__, __rxor__, __ixor__ = _operators(elementwise.bitwise_xor)
    __lshift__, __rlshift__, __ilshift__ = _operators(elementwise.bitwise_left_shift)
    __rshift__, __rrshift__, __irshift__ = _operators(elementwise.bitwise_right_shift)
    __lt__, __gt__, _ = _operators(elementwise.less)
    __le__, __ge__, _ = _operators(elementwise.less_equal)
    __eq__ = _operators(elementwise.equal)[0]  # type: ignore[assignment]
    __ne__ = _operators(elementwise.not_equal)[0]  # type: ignore[assignment]
    del _
    __hash__ = object.__hash__
    __neg__, __abs__, __invert__ = elementwise.negative, elementwise.abs, elementwise.bitwise_invert
    __getitem__, __setitem__ = indexing.get_item, indexing.set_item

    __dlpack__, __dlpack_device__ = dlpack.export, dlpack.device_of

    astype = creation.astype
    abs, sqrt, exp, log = elementwise.abs, elementwise.sqrt, elementwise.exp, elementwise.log
    sin, cos, tanh, clip = elementwise.sin, elementwise.cos, elementwise.tanh, elementwise.clip
    sum, prod, mean = reductions.sum, reductions.prod, reductions.mean
    var, std, any, all = reductions.var, reductions.std, reductions.any, reductions.all
    max, min, argmax, argmin = reductions.max, reductions.min, reductions.argmax, reductions.argmin
    swapaxes, squeeze = manipulation.swapaxes, manipulation.squeeze
    square, sign, round = elementwise.square, elementwise.sign, elementwise.round
    floor, ceil, pow = elementwise.floor, elementwise.ceil, elementwise.pow
    isnan, isinf, isfinite = elementwise.isnan, elementwise.isinf, elementwise.isfinite
    cumsum, cumprod = cumulative.cumulative_sum, cumulative.cumulative_prod
    argsort, topk, nonzero = sorting.argsort, sorting.topk, data_dependent.nonzero
    flatten, unsqueeze, flip = manipulation.flatten, manipulation.expand_dims, manipulation.flip
    chunk, split, broadcast_to = manipulation.chunk, manipulation.split, manipulation.broadcast_to
    take, scatter_add, index_add = (
        gather_scatter.take,
        gather_scatter.scatter_add,
        gather_scatter.index_add,
    )
    tril, triu, diagonal = creation.tril, creation.triu, linear_algebra.diagonal
    logsumexp = norms.logsumexp

    @property
    def mT(self) -> Tensor:
        return manipulation.matrix_transpose(self)

    @property
    def T(self) -> Tensor:
        if self.ndim != 2:
            raise ShapeError(f".T needs a matrix, not the shape {self.shape}. Use .mT or .permute.")
        return self.mT

    def reshape(self, *shape: Any) -> Tensor:
        """The sizes, as one tuple or one by one."""
        return manipulation.reshape(self, shape[0] if len(shape) == 1 else shape)

    def permute(self, *axes: Any) -> Tensor:
        """The new order of the axes, as one tuple or one by one."""
        is_packed = len(axes) == 1 and isinstance(axes[0], tuple | list)
        return manipulation.permute_dims(self, axes[0] if is_packed else axes)

    def transpose(self, *axes: Any) -> NoReturn:
        raise InputError(
            "NumPy and PyTorch mean different things by transpose. Use x.swapaxes(a, b) to "
            "exchange two axes, or x.permute(...) to order all of them."
        )

    def sort(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise InputError(
            "x.sort() works in place in NumPy, and gives values and positions in PyTorch. Use "
            "sg.sort(x) for the values, and sg.argsort(x) for the positions."
        )

    def repeat(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise InputError(
            "x.repeat() repeats each element in NumPy, and the whole tensor in PyTorch. Use "
            "sg.repeat(x, n, axis) for the first, and sg.tile(x, counts) for the second."
        )

    def to_device(self, device: str, /, *, stream: Any = None) -> Tensor:
        if stream is not None:
            raise InputError("Each device has one queue, so to_device takes no stream.")
        return self.to(device)

    def __complex__(self) -> complex:
        return complex(self.item())

    def __array_namespace__(self, /, *, api_version: str | None = None) -> ModuleType:
        if api_version is not None and api_version not in API_VERSIONS:
            raise InputError(
                f"The array API version {api_version!r} is not among {', '.join(API_VERSIONS)}."
            )
        return importlib.import_module("snuggrad")

    def copy(self) -> Tensor:
        """A tensor that can be written without changing this one. Nothing is copied until then."""
        return wrap(node_of(self))

    __copy__ = __pos__ = copy

    def __reduce__(self) -> tuple[Any, ...]:
        return _restore, (type(self), self.numpy(), self.device, self._leaf is not None)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        twin: Self = initialise(object.__new__(type(self)), value_of(self))
        return twin.requires_grad_(self._leaf is not None)

    def to(self, device: str | DType | None = None, dtype: DType | None = None) -> Tensor:
        """This tensor if it has that device and dtype already, and otherwise a copy that does."""
        if isinstance(device, DType):
            device, dtype = None, device
        return creation.asarray(self, dtype=dtype, device=device)

    @property
    def data(self) -> NoReturn:
        raise AttributeError(
            "A tensor has no .data. Read x.detach(), and write to x itself: `x -= y`, `x[...] = y`."
        )

    def detach(self) -> Tensor:
        """The same value, through which no gradient flows."""
        return wrap(value_of(self), view_of=self)

    @property
    def requires_grad(self) -> bool:
        with enable_grad():
            return isinstance(node_of(shard_of(self)), Tracked)

    @requires_grad.setter
    def requires_grad(self, value: bool) -> None:
        if bool(value) != self.requires_grad:
            set_leaf(self, bool(value))

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        self.requires_grad = requires_grad
        return self

    @property
    def grad(self) -> Tensor | None:
        """What `backward` has added up, until an optimizer's step consumes it."""
        return gradient_of(self)

    @grad.setter
    def grad(self, value: Tensor | None) -> None:
        if value is not None:
            given, own = tensor_node(value), value_of(self)
            if (given.shape, given.dtype, given.device) != (own.shape, own.dtype, own.device):
                raise InputError(
                    f"A gradient of {given.dtype}{list(given.shape)} on {given.device} does not "
                    f"fit a tensor of {own.dtype}{list(own.shape)} on {own.device}."
                )
            # A tensor of its own, so that adding to it changes no other.
            value = value if value is gradient_of(self) else value.copy()
        set_gradient(self, value)

    backward = autograd.backward

    def numpy(self) -> NDArray[Any]:
        """Compute the value, and copy it into a new array."""
        if active.differentiated and not active.capture:
            autograd.refuse_reading(self)
        return Handle.numpy(self)

    def _as_constant(self) -> Tensor:
        """For conversions that lose no gradient: to text, to an integer or to a truth value."""
        return self.detach() if active.differentiated else self

    def item(self) -> Number:
        if self.size != 1:
            raise ShapeError(
                f"Only a tensor of one element is a number, not one of shape {self.shape}."
            )
        number: Number = self.numpy().item()
        return number

    def tolist(self) -> Any:
        return self.numpy().tolist()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        if copy is False:
            raise InputError("A tensor cannot become a NumPy array without a copy.")
        return np.asarray(self.numpy(), dtype)

    def __bool__(self) -> bool:
        return bool(self._as_constant().item())

    def __int__(self) -> int:
        return int(self._as_constant().item())

    def __float__(self) -> float:
        return float(self.item())

    def __index__(self) -> int:
        if not self.dtype.is_integer:
            raise DTypeError(f"Only an integer tensor can stand for an index, not {self.dtype}.")
        return int(self)

    def __len__(self) -> int:
        if not self.shape:
            raise DTypeError("A tensor of no dimensions has no length.")
        return self.shape[0]

    def __iter__(self) -> Iterator[Tensor]:
        return (self[row] for row in range(len(self)))

    def __format__(self, spec: str) -> str:
        return format(self._as_constant().item(), spec) if spec else repr(self)

    def __repr__(self) -> str:
        node = self._node
        if self._born or active.capture or sharded(self):
            values = f"shape={node.shape}"
        else:
            array = self._as_constant().numpy()
            values = np.array2string(array, separator=", ", prefix=f"{type(self).__name__}(")
        return f"{type(self).__name__}({values}, dtype={node.dtype}, device={node.device!r})"


def _restore(kind: type[Tensor], array: NDArray[Any], device: str, is_leaf: bool) -> Tensor:
    tensor: Tensor = initialise(
        object.__new__(kind), value_of(creation.asarray(array, device=device))
    )
    return tensor.requires_grad_(is_leaf)


Handle._tensor_type = Tensor
