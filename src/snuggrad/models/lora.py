"""LoRA: low-rank adapters over frozen linear layers, plain or quantised."""

from __future__ import annotations

import math
import os
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

import snuggrad as sg
from snuggrad import nn
from snuggrad.core.errors import InputError
from snuggrad.models.experts import GroupedLinear, Router
from snuggrad.models.gpt2 import Affine
from snuggrad.models.quantize import Quantized, QuantizedLinear, linear
from snuggrad.models.weights import HEAD
from snuggrad.nn import functional as F
from snuggrad.nn.functional.grouped import Tiles

Linear = nn.Linear | Affine | QuantizedLinear | GroupedLinear
_A, _B = ".lora_A.weight", ".lora_B.weight"


class LoRA(nn.Module):
    """`base(x) + alpha / rank * lora_B(lora_A(x))`, where `lora_B` starts at zero.

    The adapters are kept in float32, and multiply in the dtype of the activations. Over a stack
    of experts, each has adapters of its own.
    """

    def __init__(self, base: Linear, rank: int, alpha: float, dropout: float) -> None:
        self.base, self.rank, self.alpha, self.dropout = base, rank, alpha, dropout
        self.in_features, self.out_features = _features(base)
        self.lora_A = _like(base, self.in_features, rank)
        self.lora_B = _like(base, rank, self.out_features)
        nn.init.zeros_(self.lora_B.weight)
        self.train(base.training)

    def forward(self, x: sg.Tensor, tiles: Tiles | None = None) -> sg.Tensor:
        y: sg.Tensor = self.base(x, tiles) if tiles else self.base(x)
        a, b = (part.weight.astype(x.dtype) for part in (self.lora_A, self.lora_B))
        owners = tiles.owners if tiles else None
        low = linear(F.dropout(x, self.dropout, self.training), a, owners)
        return y + linear(low * (self.alpha / self.rank), b, owners)


def _like(base: Linear, inputs: int, outputs: int) -> nn.Linear | GroupedLinear:
    if isinstance(base, GroupedLinear):
        return GroupedLinear(base.experts, inputs, outputs, base.weight.device)
    return nn.Linear(inputs, outputs, False, base.weight.device)


def add_lora(
    model: nn.Module,
    rank: int = 8,
    alpha: float | None = None,
    targets: str | Iterable[str] | None = None,
    *,
    dropout: float = 0.0,
) -> dict[str, nn.Parameter]:
    """Freeze `model`, and give adapters to its linear layers. Returns the adapters by name.

    A target is a layer's name or its last parts, such as `"q_proj"`. By default every linear layer
    but `lm_head` and the routers of experts is one. The adapters' product is scaled by
    `alpha / rank`, or by 1.
    """
    _check(rank, alpha := rank if alpha is None else alpha, dropout)
    _refuse_adapted(model)
    layers = _targeted(model, targets)
    _install(model, [LoRA(x, int(rank), float(alpha), float(dropout)) for x in layers])
    return _adapters(model)


def save_lora(model: nn.Module, path: str | os.PathLike[str]) -> None:
    """Write the adapters alone, with their `alpha` and dropout, as `sg.save` does."""
    layers = _adapted(model)
    options = {name: {"alpha": x.alpha, "dropout": x.dropout} for name, x in layers.items()}
    sg.save({**_adapters(model), "lora": options}, path)


def load_lora(model: nn.Module, path: str | os.PathLike[str]) -> dict[str, nn.Parameter]:
    """Like `add_lora`, but with the adapters that `save_lora` wrote. An error changes nothing."""
    _refuse_adapted(model)
    saved, layers, adapted = sg.load(path, "cpu"), _linear_layers(model), []
    options = saved.get("lora") if isinstance(saved, dict) else None
    if not isinstance(options, dict) or not options:
        raise InputError(f"{path} was not written by save_lora.")
    for name, own in options.items():
        if name not in layers:
            raise InputError(f"{path} adapts {name}, which is no linear layer of this model.")
        match own, saved.get(name + _A), saved.get(name + _B):
            case {"alpha": alpha, "dropout": dropout}, sg.Tensor(ndim=2 | 3) as a, sg.Tensor() as b:
                _check(rank := a.shape[-2], alpha, dropout)
            case _:
                raise InputError(f"{path} does not have all of the adapter of {name}.")
        inputs, outputs = _features(base := layers[name])
        stack = (base.experts,) if isinstance(base, GroupedLinear) else ()
        if (a.shape, b.shape) != ((*stack, rank, inputs), (*stack, outputs, rank)):
            raise InputError(
                f"{path} has adapters of {a.shape} and {b.shape} for {name}, which has {inputs} "
                f"inputs and {outputs} outputs"
                + "".join(f" for each of {n} experts" for n in stack)
                + "."
            )
        adapted.append(layer := LoRA(base, rank, alpha, dropout))
        layer.lora_A.load_state_dict({"weight": a})
        layer.lora_B.load_state_dict({"weight": b})
    _install(model, adapted)
    return _adapters(model)


def merge_lora(model: nn.Module) -> None:
    """Add each adapter's product to its layer's weight, and remove the adapter.

    A quantised layer becomes a plain one, since quantising again would round most of the product
    away. A tied weight is untied. The model stays frozen.
    """
    layers = _adapted(model)
    adapters = {id(x) for x in _adapters(model).values()}
    dtype = next((x.dtype for x in model.parameters() if id(x) not in adapters), sg.float32)
    places = _places(model, layers.values())
    for name in list(layers):  # one at a time, so that the model is never held twice
        layer = layers.pop(name)
        merged = _merged(layer, dtype)
        for holder, key in places[id(layer)]:
            holder[key] = merged


def _merged(layer: LoRA, dtype: Any) -> Linear:
    """`dtype` is for a quantised layer, which has none of its own."""
    base = layer.base
    plain: Linear
    if isinstance(base, QuantizedLinear):
        weight, is_transposed = base.weight.dequantized(), base.weight.is_transposed
        plain = (Affine if is_transposed else nn.Linear)(*_features(base)).train(base.training)
    elif isinstance(base.weight, Quantized):  # a stack of experts
        weight, is_transposed, plain = base.weight.dequantized(), False, base
    else:
        is_transposed, plain, dtype = isinstance(base, Affine), base, base.weight.dtype
        weight = base.weight.T if is_transposed else base.weight
    wide = sg.result_type(weight.dtype, sg.float32)
    with sg.no_grad():
        product = layer.lora_B.weight.astype(wide) @ layer.lora_A.weight.astype(wide)
        total = (weight.astype(wide) + product * (layer.alpha / layer.rank)).astype(dtype)
        total = total.T if is_transposed else total
    merged = nn.Parameter(total, requires_grad=False)
    if merged.device != "meta":
        sg.realize(merged)
    vars(plain).update(weight=merged, bias=base.bias)
    return plain


def _check(rank: Any, alpha: Any, dropout: Any) -> None:
    number = int | float | np.integer | np.floating
    if isinstance(rank, bool) or not isinstance(rank, int | np.integer) or rank < 1:
        raise InputError(f"LoRA's rank must be a positive integer, not {rank!r}.")
    if not isinstance(alpha, number) or not 0 < alpha < math.inf:
        raise InputError(f"LoRA's alpha must be a positive number, not {alpha!r}.")
    if not isinstance(dropout, number) or not 0 <= dropout < 1:
        raise InputError(f"LoRA's dropout must be at least 0 and below 1, not {dropout!r}.")


def _features(layer: Linear) -> tuple[int, int]:
    """Its inputs and outputs."""
    if isinstance(layer, Affine):
        return layer.weight.shape[0], layer.weight.shape[1]
    return layer.in_features, layer.out_features


def _linear_layers(model: nn.Module) -> dict[str, Linear]:
    """Not a subclass with a `forward` of its own, into whose weight nothing can be merged."""
    plain = nn.Linear.forward, Affine.forward, QuantizedLinear.forward, GroupedLinear.forward
    return {
        name: x
        for name, x in model.named_modules()
        if name and isinstance(x, Linear) and type(x).forward in plain
    }


def _targeted(model: nn.Module, targets: str | Iterable[str] | None) -> list[Linear]:
    layers = _linear_layers(model)
    if targets is None:
        names = [x for x in layers if f"{x}.weight" != HEAD and not isinstance(layers[x], Router)]
    else:
        ends = [f".{x}" for x in ([targets] if isinstance(targets, str) else targets)]
        names = [name for name in layers if f".{name}".endswith(tuple(ends))]
        for end in ends:
            if not any(f".{name}".endswith(end) for name in names):
                known = ", ".join(dict.fromkeys(name.rpartition(".")[2] for name in layers))
                raise InputError(f"No linear layer is called {end[1:]!r}. There are: {known}.")
    if not names:
        raise InputError(f"No linear layer inside this {type(model).__name__} is a target.")
    return [layers[name] for name in names]


def _refuse_adapted(model: nn.Module) -> None:
    if any(isinstance(x, LoRA) for x in model.modules()):
        raise InputError("The model has adapters already. Merge them first, with merge_lora.")


def _adapted(model: nn.Module) -> dict[str, LoRA]:
    if layers := {name: x for name, x in model.named_modules() if isinstance(x, LoRA)}:
        return layers
    raise InputError("The model has no adapters. Add them with add_lora or load_lora.")


def _adapters(model: nn.Module) -> dict[str, nn.Parameter]:
    return {
        name + end: part.weight
        for name, x in _adapted(model).items()
        for end, part in ((_A, x.lora_A), (_B, x.lora_B))
    }


def _install(model: nn.Module, adapted: list[LoRA]) -> None:
    places = _places(model, [x.base for x in adapted])
    model.requires_grad_(False)
    for layer in adapted:
        for holder, key in places[id(layer.base)]:
            holder[key] = layer


def _places(model: nn.Module, layers: Iterable[nn.Module]) -> Mapping[int, list[tuple[Any, Any]]]:
    """By the id of each layer, every list or dict of attributes that holds it, and its key."""
    places: dict[int, list[tuple[Any, Any]]] = {id(x): [] for x in layers}
    holders: list[Any] = [vars(x) for x in model.modules()]
    seen = set(map(id, holders))
    for holder in holders:
        for key, x in holder.items() if isinstance(holder, dict) else enumerate(holder):
            if id(x) in places:
                if isinstance(holder, tuple):
                    raise InputError("A layer in a tuple cannot be replaced. Use nn.ModuleList.")
                places[id(x)].append((holder, key))
            elif isinstance(x, list | tuple | dict) and id(x) not in seen:
                seen.add(id(x))
                holders.append(x)
    return places
