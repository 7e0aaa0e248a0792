"""Mixtures of experts: a router sends each token through a few of many MLPs."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import snuggrad as sg
from snuggrad import nn
from snuggrad.core.errors import InputError
from snuggrad.models.configs import Activation, checked, gated
from snuggrad.models.quantize import linear
from snuggrad.nn import functional as F
from snuggrad.nn.functional.grouped import Tiles
from snuggrad.nn.functional.precision import widened


@dataclass(frozen=True)
class Mixture:
    experts: int
    top_k: int
    inner: int  # each expert's intermediate size
    layers: tuple[int, ...]  # that have experts
    normalizes: bool = True  # whether a token's weights are scaled to sum to one
    jitter: float = 0.0  # of the input, in training

    def __post_init__(self) -> None:
        if self.top_k > self.experts:
            raise InputError(
                f"num_experts_per_tok is {self.top_k}, but there are {self.experts} experts."
            )

    @classmethod
    def from_json(cls, values: Mapping[str, Any], layers: int, inner: int) -> Self | None:
        def read(name: str, default: float) -> Any:
            return default if values.get(name) is None else checked(name, values[name], default)

        def experts(default: int) -> Any:
            return read("num_local_experts", read("num_experts", default))  # both are in use

        if values["model_type"] == "mixtral":
            top_k, jitter = read("num_experts_per_tok", 2), read("router_jitter_noise", 0.0)
            return cls(experts(8), top_k, inner, tuple(range(layers)), jitter=jitter)
        if values["model_type"] != "qwen3_moe":
            return None
        dense, step = values.get("mlp_only_layers") or [], read("decoder_sparse_step", 1)
        if not isinstance(dense, list) or not all(type(x) is int for x in dense):
            raise InputError(f"mlp_only_layers must be a list of layers, not {dense!r:.80}.")
        return cls(
            experts(128),
            read("num_experts_per_tok", 8),
            read("moe_intermediate_size", 768),
            tuple(n for n in range(step - 1, layers, step) if n not in dense),
            read("norm_topk_prob", False),
        )


class GroupedLinear(nn.Module):
    """A linear layer for each expert, in one weight of (experts, outputs, inputs)."""

    bias = None

    def __init__(self, experts: int, inputs: int, outputs: int, device: str | None = None) -> None:
        self.experts, self.in_features, self.out_features = experts, inputs, outputs
        self.weight: Any = nn.Parameter(sg.zeros((experts, outputs, inputs), device=device))
        nn.init.uniform_(self.weight, -1 / math.sqrt(inputs), 1 / math.sqrt(inputs))

    def forward(self, x: sg.Tensor, tiles: Tiles) -> sg.Tensor:
        """`x` is (tile, row, input)."""
        return tiles.multiply(x, lambda rows: linear(rows, self.weight, tiles.owners))


class Experts(nn.Module):
    def __init__(self, mixture: Mixture, width: int, activation: Activation) -> None:
        self.gate_proj = GroupedLinear(mixture.experts, width, mixture.inner)
        self.up_proj = GroupedLinear(mixture.experts, width, mixture.inner)
        self.down_proj = GroupedLinear(mixture.experts, mixture.inner, width)
        self.activation = activation

    def forward(self, x: sg.Tensor, tiles: Tiles) -> Any:
        gate, up = self.gate_proj(x, tiles), self.up_proj(x, tiles)
        return self.down_proj(gated(self.activation, gate, up), tiles)


class Router(nn.Linear):
    is_quantizable = False  # it is small, and a slight change in it picks other experts


class SparseMLP(nn.Module):
    def __init__(self, mixture: Mixture, width: int, activation: Activation) -> None:
        self.mixture, self.gate = mixture, Router(width, mixture.experts, bias=False)
        self.experts = Experts(mixture, width, activation)

    def forward(self, x: sg.Tensor) -> sg.Tensor:
        mixture, tokens = self.mixture, x.reshape(math.prod(x.shape[:-1]), x.shape[-1])
        if self.training and mixture.jitter:
            noise = sg.random.uniform(
                tokens.shape, -mixture.jitter, mixture.jitter, device=x.device
            )
            tokens = (tokens * (1 + noise)).astype(x.dtype)
        weights, choices = sg.topk(F.softmax(widened(self.gate(tokens)), -1), mixture.top_k)
        if mixture.normalizes:
            weights = weights / weights.sum(-1, keepdims=True)
        tiles = Tiles(choices, mixture.experts)
        results = tiles.collect(self.experts(tiles.dispatch(tokens), tiles))
        return (widened(results) * weights[..., None]).sum(1).astype(results.dtype).reshape(x.shape)
