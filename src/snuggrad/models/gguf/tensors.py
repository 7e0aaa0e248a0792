"""Maps a GGUF file's tensors to a model's parameters, and undoes what the converter did to them."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from gguf.quants import dequantize
from numpy.typing import NDArray

from snuggrad.core.dtypes import DType
from snuggrad.core.errors import InputError
from snuggrad.models.families import Config
from snuggrad.models.gguf.header import TensorInfo, printable
from snuggrad.models.gpt2 import GPT2Config
from snuggrad.models.weights import CONVERTED_AT_ONCE, DTYPES, receive_array
from snuggrad.runtime.buffer import Buffer

ROPE_TENSORS = "rope_freqs.weight", "rope_factors_short.weight", "rope_factors_long.weight"
MAX_DIVISORS = 1 << 13

# By the name of a module, or of one within a layer.
_NAMES = {
    "model.embed_tokens": "token_embd",
    "model.norm": "output_norm",
    "lm_head": "output",
    "input_layernorm": "attn_norm",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.qkv_proj": "attn_qkv",
    "self_attn.o_proj": "attn_output",
    "self_attn.q_norm": "attn_q_norm",
    "self_attn.k_norm": "attn_k_norm",
    "post_attention_layernorm": "ffn_norm",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.gate_up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
    "mlp.gate": "ffn_gate_inp",
    "mlp.experts.gate_proj": "ffn_gate_exps",
    "mlp.experts.up_proj": "ffn_up_exps",
    "mlp.experts.down_proj": "ffn_down_exps",
}
_GEMMA_NAMES = _NAMES | {
    "post_attention_layernorm": "post_attention_norm",
    "pre_feedforward_layernorm": "ffn_norm",
    "post_feedforward_layernorm": "post_ffw_norm",
}
_GPT2_NAMES = {
    "wte": "token_embd",
    "wpe": "position_embd",
    "ln_f": "output_norm",
    "lm_head": "output",
    "ln_1": "attn_norm",
    "attn.c_attn": "attn_qkv",
    "attn.c_proj": "attn_output",
    "ln_2": "ffn_norm",
    "mlp.c_fc": "ffn_up",
    "mlp.c_proj": "ffn_down",
}
_ROTATED = "attn_q", "attn_k"
_PARAMETER = re.compile(r"(?:(?:model\.layers|h)\.(?P<layer>\d+)\.)?(?P<module>.*)\.(?P<kind>\w+)")


@dataclass(frozen=True)
class GgufWeight:
    info: TensorInfo
    interleaved: int = 0  # the size of a head, if the rows of its two halves alternate
    is_transposed: bool = False
    shift: float = 0.0  # what the converter added

    @property
    def shape(self) -> tuple[int, ...]:
        return self.info.shape[::-1] if self.is_transposed else self.info.shape

    @property
    def floats(self) -> DType | None:
        return DTYPES.get(self.info.type.name)

    def blocks(self) -> NDArray[np.uint8]:
        """The bytes of each row of a matrix, with the rows in the model's order."""
        return self._in_order(self._raw())

    def read(self, dtype: DType | None = None) -> NDArray[Any]:
        """By default in the file's own floats, or else in float32."""
        raw, own = self._raw().reshape(-1, self.info.row_bytes), self.floats
        if own and dtype in (own, None) and not self.shift:
            values = raw.view(own.numpy)
        else:
            values = np.empty((len(raw), self.info.shape[-1]), dtype.numpy if dtype else np.float32)
            step = max(CONVERTED_AT_ONCE // values.shape[1], 1)
            for start in range(0, len(raw), step):
                with np.errstate(all="ignore"):  # what is not finite shows in the model's scores
                    floats = _floats(raw[start : start + step], self.info)
                    values[start : start + step] = floats - self.shift if self.shift else floats
        values = self._in_order(values.reshape(self.info.shape))
        return values.T if self.is_transposed else values

    def read_into(self, buffer: Buffer) -> None:
        receive_array(buffer, self.read(buffer.dtype))

    def place(self, dtype: DType) -> tuple[Path, int] | None:
        is_changed = self.interleaved or self.is_transposed or self.shift
        if is_changed or self.floats is not dtype:
            return None
        return self.info.file.path(), self.info.start

    def _raw(self) -> NDArray[np.uint8]:
        info = self.info
        raw = np.frombuffer(info.file.read(info.start, info.nbytes), np.uint8)
        return raw.reshape(*info.shape[:-1], info.row_bytes)

    def _in_order(self, rows: NDArray[Any]) -> NDArray[Any]:
        """llama.cpp's RoPE pairs neighbouring features, and ours pairs a head's two halves."""
        if not self.interleaved:
            return rows
        pairs = rows.reshape(-1, self.interleaved // 2, 2, *rows.shape[1:])
        return pairs.swapaxes(1, 2).reshape(rows.shape)


def matched(
    tensors: Mapping[str, TensorInfo], shapes: Mapping[str, tuple[int, ...]], config: Config
) -> dict[str, GgufWeight]:
    """The tensor for each parameter. All of the file's must have a use."""
    unused = {name: x for name, x in tensors.items() if name not in ROPE_TENSORS}
    file, weights = tensors["token_embd.weight"].file, {}
    is_gpt2 = isinstance(config, GPT2Config)
    family = "gpt2" if isinstance(config, GPT2Config) else config.model_type
    names = {"gpt2": _GPT2_NAMES, "gemma3_text": _GEMMA_NAMES}.get(family, _NAMES)
    for name, shape in shapes.items():
        parts = _PARAMETER.fullmatch(name)
        assert parts
        layer, module = parts["layer"], names[parts["module"]]
        key = f"{f'blk.{layer}.' if layer else ''}{module}.{parts['kind']}"
        if not (info := unused.pop(key, None)):
            raise InputError(f"{file} has no tensor {key}.")
        is_interleaved = family in ("llama", "mistral", "mixtral") and module in _ROTATED
        weights[name] = weight = GgufWeight(
            info,
            interleaved=getattr(config, "features", 0) if is_interleaved else 0,
            is_transposed=is_gpt2 and bool(layer) and len(shape) == 2,
            shift=float(family == "gemma3_text" and module.endswith("norm")),
        )
        if weight.shape != shape:
            raise InputError(
                f"{key} in {info.file} has the shape {weight.shape}, but the metadata implies "
                f"{shape}."
            )
        _floats(np.zeros((1, info.row_bytes), np.uint8), info)  # so a type is refused early
    for key, info in unused.items():
        raise InputError(f"{info.file} has {printable(key)}, for which its metadata gives no use.")
    return weights


def divisors_in(info: TensorInfo) -> list[float]:
    """Those of RoPE's frequencies."""
    if len(info.shape) == 1 and info.shape[0] <= MAX_DIVISORS:
        divisors: list[float] = GgufWeight(info).read().astype(np.float64).tolist()
        if all(0 < x < math.inf for x in divisors):
            return divisors
    raise InputError(f"{info.name} in {info.file} must be a short list of positive numbers.")


def _floats(rows: NDArray[np.uint8], info: TensorInfo) -> NDArray[Any]:
    if own := DTYPES.get(info.type.name):
        return rows.view(own.numpy).astype(np.float32)
    try:
        return dequantize(rows, info.type)
    except NotImplementedError:
        raise InputError(
            f"{info.name} in {info.file} has the type {info.type.name}, which is not supported."
        ) from None
