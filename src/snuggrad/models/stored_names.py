"""From the tensors that a safetensors checkpoint stores to the parameters that a model has.

A multimodal checkpoint keeps its language model under a prefix. Experts are stored one by one, or
stacked with their gate and up projections fused. The models stack each projection by itself.
"""

from __future__ import annotations

import dataclasses
import math
import re
from collections.abc import Iterable, Iterator

from snuggrad.core.errors import InputError
from snuggrad.models.weights import DTYPES, Stored

_VISION = re.compile(r"(model\.)?(vision_tower|multi_modal_projector)\.")
_RENAMED = {
    r"^language_model\.(?=model\.|lm_head\.)": "",
    r"^(model\.)?language_model\.": "model.",
    r"\.block_sparse_moe\.": ".mlp.",
    r"(?<=\.experts\.)(\d+)\.w1\.": r"\1.gate_proj.",
    r"(?<=\.experts\.)(\d+)\.w2\.": r"\1.down_proj.",
    r"(?<=\.experts\.)(\d+)\.w3\.": r"\1.up_proj.",
    r"(?<=\.experts\.down_proj)$": ".weight",
}
_EXPERT = re.compile(r"(.*\.experts)\.(0|[1-9][0-9]{0,8})(\..*)")
_FUSED = ".experts.gate_up_proj"


def arranged(tensors: Iterable[Stored]) -> Iterator[tuple[str, Stored]]:
    """Each tensor under its name in the model. Those of a vision encoder are left out."""
    stacks: dict[str, list[tuple[int, Stored]]] = {}
    for stored in tensors:
        if _VISION.match(name := stored.key):
            continue
        for pattern, replacement in _RENAMED.items():
            name = re.sub(pattern, replacement, name)
        if expert := _EXPERT.fullmatch(name):
            stacks.setdefault(expert[1] + expert[3], []).append((int(expert[2]), stored))
        elif name.endswith(_FUSED) and len(stored.shape) == 3 and stored.shape[1] % 2 == 0:
            for half, projection in enumerate(("gate_proj", "up_proj")):
                yield name.replace("gate_up_proj", projection) + ".weight", _half(stored, half)
        else:
            yield name, stored
    for name, experts in stacks.items():
        yield name, _stack(name, sorted(experts, key=lambda x: x[0]))


def _stack(name: str, experts: list[tuple[int, Stored]]) -> Stored:
    first = experts[0][1]
    for place, (number, x) in enumerate(experts):
        if number < place:
            raise InputError(f"{x.key} is both in {experts[number][1].path} and in {x.path}.")
        if number > place:
            raise InputError(f"{x.path} has {x.key}, but there is no expert {place} of {name}.")
        if (x.shape, x.dtype) != (first.shape, first.dtype):
            raise InputError(
                f"{x.key} in {x.path} is {x.dtype} of {x.shape}, but {first.key} is {first.dtype} "
                f"of {first.shape}. A layer's experts must be alike."
            )
    parts = tuple(x for _, x in experts)
    return dataclasses.replace(first, shape=(len(parts), *first.shape), parts=parts)


def _half(fused: Stored, half: int) -> Stored:
    """The first or the second half of each expert's rows."""
    experts, rows, columns = fused.shape
    shape = rows // 2, columns
    if fused.dtype not in DTYPES or not math.prod(fused.shape):
        return dataclasses.replace(fused, shape=(experts, *shape))  # which the loader refuses
    nbytes = math.prod(shape) * DTYPES[fused.dtype].itemsize
    parts = tuple(
        dataclasses.replace(fused, shape=shape, start=fused.start + (2 * n + half) * nbytes)
        for n in range(experts)
    )
    return dataclasses.replace(fused, shape=(experts, *shape), parts=parts)
