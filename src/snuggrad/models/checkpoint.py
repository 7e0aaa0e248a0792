"""Loads a model from any format. Its weights are read last, after all other checks."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from typing import Any

import snuggrad as sg
from snuggrad.core.background import in_background
from snuggrad.core.dtypes import DType, as_dtype
from snuggrad.core.errors import DTypeError, InputError
from snuggrad.core.settings import offload_or_setting, settings
from snuggrad.core.tiers import OffloadArgument, Tier
from snuggrad.frontend.base.handle import point_at, value_of
from snuggrad.frontend.base.operands import allocated
from snuggrad.graph.node import Data, Node
from snuggrad.models import hub
from snuggrad.models.configs import FLOATS
from snuggrad.models.decoder import Decoder
from snuggrad.models.families import context_of, model_of
from snuggrad.models.gguf.names import find_gguf
from snuggrad.models.origin import Origin
from snuggrad.models.quantize import KINDS, Quantized, quantize_layers
from snuggrad.models.safetensors_source import SafetensorsSource
from snuggrad.models.saved import SavedSource, is_saved
from snuggrad.models.source import Layout, Source
from snuggrad.models.tokenizer import Tokenizer
from snuggrad.models.weights import for_each, largest_first, left_in_files
from snuggrad.runtime.offloaded import collect_if_crowded, tiers_of
from snuggrad.runtime.registry import get_device

MAX_PACKING_THREADS = 8  # each holds a tensor twice


def load(
    model: str | os.PathLike[str],
    dtype: DType | None = None,
    quantize: str | None = None,
    *,
    device: str | None = None,
    revision: str | None = None,
    offload: OffloadArgument = None,
) -> Decoder:
    """A language model from a folder, a GGUF file or the Hub, as a module in evaluation mode.

    A GGUF file on the Hub is "owner/repo/file.gguf" or "owner/repo:Q4_K_M".
    `dtype` is that of weights and activations, and by default the checkpoint's own. `quantize` is
    `"int8"` or `"int4"`, which quantises and freezes the matrices. `revision` is a branch, a tag
    or a commit of a model on the Hub. `offload` is that of `jit`, and holds for the weights and
    for every function that uses them. With a folder, weights are read from their own files.
    """
    with sg.config(offload=offload_or_setting(offload)):
        return Checkpoint(os.fspath(model), revision).load(dtype, get_device(device).name, quantize)


class Checkpoint:
    def __init__(self, model: str, revision: str | None = None) -> None:
        """`model` is a folder, a GGUF file, or the name of either on the Hugging Face Hub."""
        self.source = _source_of(model, revision)
        self.config, self.dtype = self.source.config, self.source.dtype
        self.context = context_of(self.config)

    @property
    def tokenizer(self) -> Tokenizer:
        return self.source.tokenizer

    @property
    def stop_tokens(self) -> tuple[int, ...]:
        return self.source.stop_tokens

    def blank(self, device: str) -> Decoder:
        """The model in float32. Its initial weights are lazy, so they are never computed."""
        with sg.config(device=device):
            return model_of(self.config)

    def load(
        self,
        dtype: DType | None,
        device: str,
        quantize: str | None = None,
        meanwhile: Callable[[Decoder], None] = lambda model: None,
    ) -> Decoder:
        """`meanwhile` is called while the weights download and again while they load.

        It may compile the model, but not run it.
        """
        if dtype is not None and as_dtype(dtype) not in FLOATS:
            raise DTypeError(f"dtype may be float32, bfloat16 or float16, not {dtype}.")
        dtype = self.dtype if dtype is None else as_dtype(dtype)
        model, source = self.blank(device), self.source
        model.offloads = bool(offload := settings().offload)
        model.tokenizer, model.stop_tokens = self.tokenizer, self.stop_tokens
        parameters, layout = dict(model.named_parameters()), layout_of(model)
        collect_if_crowded(get_device(device), sum(value_of(x).nbytes for x in parameters.values()))
        # If they are here, a config that does not fit the weights fails early.
        weights = source.weights(layout) if source.is_local else None
        kept, quantized = pack_layers(model, source.values, source.kinds(layout), quantize)
        model.eval()
        if weights is None:
            downloading = in_background(lambda: source.weights(layout))
            if dtype:
                model.to(dtype)
                meanwhile(model)
            weights = downloading.result()
        stored = weights[model.TABLE].floats
        dtype = dtype or (stored if stored and stored in FLOATS else sg.float32)
        # With offloading, memory is scarce, and the order decides which weights stay on the device.
        threads = 1 if offload else min(get_device("cpu").target.cores, MAX_PACKING_THREADS)
        stored_packed = {name: weights.pop(name) for name in kept}
        for_each(stored_packed, lambda name, weight: source.fill(kept[name], weight), threads)
        for name, weight in largest_first({name: weights.pop(name) for name in quantized}):
            quantized[name].quantize(weight.read())
        if Tier.DISK in tiers_of(get_device(device), offload):
            for name, buffer in left_in_files(weights, dtype, get_device(device), offload).items():
                shape = weights.pop(name).shape
                point_at(parameters[name], Node(Data(buffer), (), shape, dtype, device))
        buffers = {}
        for name, weight in weights.items():
            node, buffers[name] = allocated(weight.shape, dtype, device)
            point_at(parameters[name], node)

        def read() -> None:
            for name, weight in largest_first(weights):
                weight.read_into(buffers[name])

        reading = in_background(read)
        meanwhile(model)
        reading.result()
        return model


def _source_of(model: str, revision: str | None) -> Source:
    if found := find_gguf(model, revision):
        from snuggrad.models.gguf.source import GgufSource  # the gguf package is slow to import

        return GgufSource(*found)
    repository = hub.Repository(model, revision)
    values = hub.read_json(repository.file(hub.CONFIG))
    return (SavedSource if is_saved(values) else SafetensorsSource)(repository, values)


def layout_of(model: Decoder) -> Layout:
    shapes = {name: x.shape for name, x in model.named_parameters()}
    return Layout(shapes, model.PREFIX, model.TABLE)


def pack_layers(
    model: Decoder, values: Mapping[str, Any], kinds: Mapping[str, str], quantize: str | None
) -> tuple[dict[str, Quantized], dict[str, Quantized]]:
    """The empty matrices that keep their stored `kinds`, and those of the rest for `quantize`."""
    kept = quantize_layers(model, {k: x for k, x in kinds.items() if x in KINDS}, model.TABLE)
    quantized = quantize_layers(model, quantize, model.TABLE)
    if quantize is not None and not quantized:
        raise InputError(
            f"The model is quantised already, so quantize={str(quantize)!r} would have no effect. "
            "Leave it out, or load the model's unquantised weights."
        )
    model.origin = Origin(values, {name: x for name, x in kinds.items() if name not in kept})
    return kept, quantized
