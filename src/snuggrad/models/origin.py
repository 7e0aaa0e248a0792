"""What a model remembers of its checkpoint, and how its precision is told."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from snuggrad import nn
from snuggrad.core.dtypes import DType
from snuggrad.models.quantize import Quantized


@dataclass(frozen=True)
class Origin:
    values: Mapping[str, Any]  # of its config.json
    converted: Mapping[str, str]  # the stored type of each quantised tensor that was not kept so


def precision_of(model: nn.Module, dtype: DType, origin: Origin | None) -> str:
    """Such as "bfloat16, Q4_K/Q6_K weights; 30 Q3_K tensors converted to bfloat16"."""
    kinds = {name: x.kind for name, x in model.named_modules() if isinstance(x, Quantized)}
    packed = "/".join(kind for kind, _ in Counter(kinds.values()).most_common())
    text = f"{dtype}, {packed} weights" if packed else str(dtype)
    if origin and (converted := origin.converted):
        counts = ", ".join(f"{n} {kind}" for kind, n in Counter(converted.values()).most_common())
        results = "/".join(sorted({kinds.get(name, str(dtype)) for name in converted}))
        text += f"; {counts} tensor{'s' * (len(converted) > 1)} converted to {results}"
    return text
