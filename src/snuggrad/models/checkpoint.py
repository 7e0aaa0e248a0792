"""A model in Hugging Face's layout. Its weights are read last, after all other checks."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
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
from snuggrad.models.configs import FLOATS, named_dtype
from snuggrad.models.decoder import Decoder
from snuggrad.models.families import config_of, context_of, model_of
from snuggrad.models.quantize import quantize_layers
from snuggrad.models.stored_names import arranged
from snuggrad.models.tokenizer import Tokenizer
from snuggrad.models.weights import DTYPES, find_weights, largest_first, left_in_files
from snuggrad.runtime.offloaded import tiers_of
from snuggrad.runtime.registry import get_device


def load(
    model: str | os.PathLike[str],
    dtype: DType | None = None,
    quantize: str | None = None,
    *,
    device: str | None = None,
    revision: str | None = None,
    offload: OffloadArgument = None,
) -> Decoder:
    """A language model from a folder or the Hugging Face Hub, as a module in evaluation mode.

    `dtype` is that of weights and activations, and by default the checkpoint's own. `quantize` is
    `"int8"` or `"int4"`, which quantises and freezes the matrices. `revision` is a branch, a tag
    or a commit of a model on the Hub. `offload` is that of `jit`, and holds for the weights and
    for every function that uses them. With a folder, weights are read from their own files.
    """
    with sg.config(offload=offload_or_setting(offload)):
        return Checkpoint(os.fspath(model), revision).load(dtype, get_device(device).name, quantize)


class Checkpoint:
    def __init__(self, model: str, revision: str | None = None) -> None:
        """`model` is a folder, or an id on the Hugging Face Hub."""
        self.repository = hub.Repository(model, revision)
        self._values = hub.read_json(self.repository.file(hub.CONFIG))
        self.config = config_of(model, self._values)
        self.context = context_of(self.config)
        self.dtype = named_dtype(self._values)

    @functools.cached_property
    def tokenizer(self) -> Tokenizer:
        start = self._values.get("bos_token_id")
        return Tokenizer(self.repository, start if isinstance(start, int) else None)

    @functools.cached_property
    def stop_tokens(self) -> tuple[int, ...]:
        generating = hub.read_json(self.repository.optional_file("generation_config.json"))
        stops: list[Any] = []
        for values in (generating, self._values):
            given = values.get("eos_token_id")
            stops += given if isinstance(given, list) else [] if given is None else [given]
        if not all(type(token) is int for token in stops):
            raise InputError(f"eos_token_id must be an id or a list of ids, not {stops}.")
        return tuple(dict.fromkeys(stops + self.tokenizer.end_of_turn()))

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
        model = self.blank(device)
        model.offloads = bool(offload := settings().offload)
        model.tokenizer, model.stop_tokens = self.tokenizer, self.stop_tokens
        parameters = dict(model.named_parameters())
        shapes = {name: x.shape for name, x in parameters.items()}
        weights = None
        if self.repository.has_local_weights():  # so a config that does not fit them fails early
            weights = find_weights(
                self.repository.weight_files(), shapes, model.PREFIX, model.TABLE, arranged
            )
        quantized = quantize_layers(model, quantize, model.TABLE)
        model.eval()
        if weights is None:
            files = in_background(self.repository.weight_files)
            if dtype:
                convert(model, dtype)
                meanwhile(model)
            weights = find_weights(files.result(), shapes, model.PREFIX, model.TABLE, arranged)
        stored = DTYPES[weights[model.TABLE].dtype]
        dtype = dtype or (stored if stored in FLOATS else sg.float32)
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


def convert(model: Decoder, dtype: DType) -> None:
    """Like `model.to`, but the scales of quantised weights keep their own dtype."""
    for parameter in model.parameters():
        point_at(parameter, value_of(parameter.detach().astype(dtype)))
