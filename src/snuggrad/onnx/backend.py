"""The interface of `onnx.backend`, through which ONNX's own tests run a model."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from onnx import ModelProto
from onnx.backend import base
from onnx.helper import tensor_dtype_to_np_dtype

from snuggrad.core.errors import SnuggradError
from snuggrad.onnx.loading import load
from snuggrad.onnx.model import Model
from snuggrad.onnx.narrow import NARROW
from snuggrad.runtime.registry import get_device

_NARROW_CODES = {tensor_dtype_to_np_dtype(code): code for code in NARROW}


class Prepared(base.BackendRep):  # type: ignore[misc]
    """Arrays of the narrow types are converted here, to and from the dtypes that hold them."""

    def __init__(self, model: Model, output_codes: Sequence[int] = ()) -> None:
        self.model, self._codes = model, dict(zip(model.outputs, output_codes, strict=False))

    def run(self, inputs: Any, **kwargs: Any) -> Any:
        """From a list or a dict of arrays, to a tuple of arrays that can also be read by name."""
        if isinstance(inputs, Mapping):
            results = self.model(**{name: _held(x) for name, x in inputs.items()})
        else:
            results = self.model(
                *map(_held, [inputs] if isinstance(inputs, np.ndarray) else inputs)
            )
        named = base.namedtupledict("Outputs", list(results))
        return named(*(_array(x, self._codes.get(name, 0)) for name, x in results.items()))


def _held(x: Any) -> Any:
    code = _NARROW_CODES.get(x.dtype) if isinstance(x, np.ndarray) else None
    return x.astype(NARROW[code].holder.numpy) if code else x


def _array(x: Any, code: int) -> Any:
    if x is None or isinstance(x, list):
        return x and [each.numpy() for each in x]
    return x.numpy().astype(tensor_dtype_to_np_dtype(code)) if code in NARROW else x.numpy()


class Backend(base.Backend):  # type: ignore[misc]
    """A device is ONNX's "CPU" or "CUDA:1", or any of snuggrad's, such as "opencl"."""

    @classmethod
    def prepare(cls, model: Any, device: str = "CPU", **kwargs: Any) -> Prepared:
        """Keywords that `load` has are passed on. ONNX's test runner adds others of its own."""
        options = {k: v for k, v in kwargs.items() if k in ("dims", "dtype", "memory", "tune")}
        outputs = model.graph.output if isinstance(model, ModelProto) else ()
        codes = [x.type.tensor_type.elem_type for x in outputs]
        return Prepared(load(model, device=device.lower(), **options), codes)

    @classmethod
    def run_node(cls, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError("Put the node in a model, and use run_model.")

    @classmethod
    def supports_device(cls, device: str) -> bool:
        try:
            get_device(device.lower())
        except SnuggradError:
            return False
        return True
