"""Runs ONNX models. It needs the extra `onnx`."""

import importlib.util

if importlib.util.find_spec("onnx") is None:
    raise ModuleNotFoundError("ONNX files need `pip install 'snuggrad[onnx]'`.", name="onnx")

from snuggrad.onnx.backend import Backend
from snuggrad.onnx.loading import load
from snuggrad.onnx.model import Model
from snuggrad.onnx.table import UnsupportedError

__all__ = ["Backend", "Model", "UnsupportedError", "load"]
