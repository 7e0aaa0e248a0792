"""Blank models: an architecture from its config alone, with random weights."""

from __future__ import annotations

import math
import os
from collections.abc import Mapping
from typing import Any

import snuggrad as sg
from snuggrad import nn
from snuggrad.core.dtypes import DType, as_dtype
from snuggrad.core.errors import DTypeError, InputError
from snuggrad.models.checkpoint import Checkpoint, layout_of, pack_layers
from snuggrad.models.configs import FLOATS, named_dtype
from snuggrad.models.decoder import Decoder
from snuggrad.models.families import config_of, model_of
from snuggrad.models.quantize import KINDS, OWN_KINDS, Quantized
from snuggrad.runtime.registry import get_device

_STD = 0.02
_CODES = "codes", "highs"


def blank(
    model: str | os.PathLike[str] | Mapping[str, Any],
    dtype: DType | None = None,
    quantize: str | None = None,
    *,
    device: str | None = None,
    revision: str | None = None,
) -> Decoder:
    """The model that `load` would give, but with random weights and no tokenizer.

    `model` is a name as for `load`, or the values of a `config.json`. The weights are lazy, so
    they take no memory until they are used. On the device `"meta"` they never do.
    """
    if isinstance(model, Mapping):
        if revision is not None:
            raise InputError("A revision is for a model on the Hub, not for a config's values.")
        source, values = None, dict(model)
        config, stored = config_of("this model", values), named_dtype(values)
    else:
        source = Checkpoint(os.fspath(model), revision).source
        values, config, stored = dict(source.values), source.config, source.dtype
    dtype = (stored or sg.float32) if dtype is None else as_dtype(dtype)
    if dtype not in FLOATS:
        raise DTypeError(f"dtype may be float32, bfloat16 or float16, not {dtype}.")
    with sg.config(device=get_device(device).name):
        made = model_of(config)
        weights = dict(made.named_parameters())
        nn.init.normal_(weights[made.TABLE], std=_STD)  # at 1, a tied head's logits are huge
    kinds = source.kinds(layout_of(made)) if source else {}
    kept, quantized = pack_layers(made, values, kinds, quantize)
    for key, matrix in (kept | quantized).items() if made.device != "meta" else ():
        if matrix.kind in OWN_KINDS:
            matrix.assign(weights[key].detach())
        else:
            _randomize(matrix)
    return made.to(dtype).eval()


def _randomize(matrix: Quantized) -> None:
    """GGUF's kinds are never made from floats here, so they get uniform codes under one scale."""
    parts, device = KINDS[matrix.kind].parts, matrix.device
    levels = 2 ** sum(8 * x.length // x.weights for name, x in parts.items() if name in _CODES)
    scale = _STD * math.sqrt(12) / levels
    constants = {"scales": scale, "leasts": -scale * (levels - 1) / 2}
    matrix.load_state_dict(
        {
            name: sg.random.randint(0, 256, x.shape, device=device).astype(x.dtype)
            if name in _CODES
            else sg.full(x.shape, constants.get(name, 1), dtype=x.dtype, device=device)
            for name, x in matrix.state_dict().items()
        }
    )
