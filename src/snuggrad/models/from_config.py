"""Blank models: an architecture from its config alone, with random weights."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

import snuggrad as sg
from snuggrad import nn
from snuggrad.core.dtypes import DType, as_dtype
from snuggrad.core.errors import DTypeError, InputError
from snuggrad.models import hub
from snuggrad.models.checkpoint import convert
from snuggrad.models.configs import FLOATS, named_dtype
from snuggrad.models.decoder import Decoder
from snuggrad.models.families import config_of, model_of
from snuggrad.models.quantize import quantize_layers
from snuggrad.runtime.registry import get_device


def blank(
    model: str | os.PathLike[str] | Mapping[str, Any],
    dtype: DType | None = None,
    quantize: str | None = None,
    *,
    device: str | None = None,
    revision: str | None = None,
) -> Decoder:
    """The model that `load` would give, but with random weights and no tokenizer.

    `model` is a folder, an id on the Hub, or the values of a `config.json`. The weights are lazy,
    so they take no memory until they are used. On the device `"meta"` they never do.
    """
    if isinstance(model, Mapping):
        if revision is not None:
            raise InputError("A revision is for a model on the Hub, not for a config's values.")
        name, values = "this model", model
    else:
        name = os.fspath(model)
        values = hub.read_json(hub.Repository(name, revision).file(hub.CONFIG))
    config = config_of(name, values)
    dtype = (named_dtype(values) or sg.float32) if dtype is None else as_dtype(dtype)
    if dtype not in FLOATS:
        raise DTypeError(f"dtype may be float32, bfloat16 or float16, not {dtype}.")
    with sg.config(device=get_device(device).name):
        made = model_of(config)
        weights = dict(made.named_parameters())
        nn.init.normal_(weights[made.TABLE], std=0.02)  # at 1, a tied head's logits are huge
    for key, quantized in quantize_layers(made, quantize, made.TABLE).items():
        if made.device != "meta":
            quantized.assign(weights[key].detach())
    convert(made, dtype)
    return made.eval()
