"""The interface of `onnx.backend`, through which ONNX's own tests run a model."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from onnx.backend import base

from snuggrad.core.errors import SnuggradError
from snuggrad.onnx.model import Model, load
from snuggrad.runtime.registry import get_device


class Prepared(base.BackendRep):  # type: ignore[misc]
    def __init__(self, model: Model) -> None:
        self.model = model

    def run(self, inputs: Any, **kwargs: Any) -> Any:
        """From a list or a dict of arrays, to a tuple of arrays that can also be read by name."""
        if isinstance(inputs, Mapping):
            results = self.model(**inputs)
        else:
            results = self.model(*([inputs] if isinstance(inputs, np.ndarray) else inputs))
        named = base.namedtupledict("Outputs", list(results))
        return named(*(x.numpy() for x in results.values()))


class Backend(base.Backend):  # type: ignore[misc]
    """A device is ONNX's "CPU" or "CUDA:1", or any of snuggrad's, such as "opencl"."""

    @classmethod
    def prepare(cls, model: Any, device: str = "CPU", **kwargs: Any) -> Prepared:
        """Keywords that `load` has are passed on. ONNX's test runner adds others of its own."""
        options = {k: v for k, v in kwargs.items() if k in ("dims", "dtype", "memory", "tune")}
        return Prepared(load(model, device=device.lower(), **options))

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
