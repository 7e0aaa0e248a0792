"""Multi-head attention with its projections."""

from __future__ import annotations

import functools
import math
import operator

from snuggrad.core.dtypes import DType
from snuggrad.core.errors import DTypeError, InputError, ShapeError
from snuggrad.frontend import array_api as xp
from snuggrad.frontend.tensor import Tensor
from snuggrad.nn import functional as F
from snuggrad.nn import init
from snuggrad.nn.functional.attention import attention_weights
from snuggrad.nn.layers import Linear
from snuggrad.nn.module import Module, Parameter


class MultiheadAttention(Module):
    """It takes (position, batch, feature), or the batch first with `batch_first`, or no batch."""

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        dropout: float = 0.0,
        bias: bool = True,
        add_bias_kv: bool = False,
        add_zero_attn: bool = False,
        kdim: int | None = None,
        vdim: int | None = None,
        batch_first: bool = False,
        device: str | None = None,
        dtype: DType | None = None,
    ) -> None:
        if min(embed_dim, num_heads) < 1 or embed_dim % num_heads:
            raise InputError(f"{num_heads} heads do not divide an embed_dim of {embed_dim}.")
        self.embed_dim, self.num_heads, self.head_dim = embed_dim, num_heads, embed_dim // num_heads
        self.kdim, self.vdim = kdim or embed_dim, vdim or embed_dim
        self.dropout, self.add_zero_attn, self.batch_first = dropout, add_zero_attn, batch_first

        def parameter(exists: bool, *shape: int) -> Parameter | None:
            return Parameter(xp.zeros(shape, dtype=dtype, device=device)) if exists else None

        is_packed = self.kdim == self.vdim == embed_dim
        self.in_proj_weight = parameter(is_packed, 3 * embed_dim, embed_dim)
        self.q_proj_weight = parameter(not is_packed, embed_dim, embed_dim)
        self.k_proj_weight = parameter(not is_packed, embed_dim, self.kdim)
        self.v_proj_weight = parameter(not is_packed, embed_dim, self.vdim)
        self.in_proj_bias = parameter(bias, 3 * embed_dim)
        self.bias_k = parameter(add_bias_kv, 1, 1, embed_dim)
        self.bias_v = parameter(add_bias_kv, 1, 1, embed_dim)
        self.out_proj = Linear(embed_dim, embed_dim, bias, device, dtype)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        weights = self.in_proj_weight, self.q_proj_weight, self.k_proj_weight, self.v_proj_weight
        for fill, parameters in (
            (init.xavier_uniform_, weights),
            (init.zeros_, (self.in_proj_bias, self.out_proj.bias)),
            (init.xavier_normal_, (self.bias_k, self.bias_v)),
        ):
            for parameter in parameters:
                if parameter is not None:
                    fill(parameter)

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        """The result, and the weights if they are needed. They cost nothing until they are read.

        A boolean mask is true where a query may not see a key; any other is added to the scores.
        `is_causal` needs no mask. A query that may see no key has weights of zero.
        """
        self._check(query, key, value)
        q, k, v = map(self._heads, self._projected(query, key, value))
        scores = (*q.shape[:3], k.shape[2])
        masks = _fitted_masks(attn_mask, key_padding_mask, scores, has_batch=query.ndim == 3)
        if added := (self.bias_k is not None) + self.add_zero_attn:  # which every query sees
            if is_causal:
                masks.append(xp.ones(scores[2:], dtype=xp.bool, device=q.device).triu(1))
            k, v, is_causal = self._extended(k, self.bias_k), self._extended(v, self.bias_v), False
        mask = _as_bias(masks, added, q.dtype)
        dropout, weights = self.dropout if self.training else 0.0, None
        if need_weights:
            weights = F.dropout(attention_weights(q, k, mask, is_causal), dropout).astype(q.dtype)
        if dropout and weights is not None:
            heads = weights @ v
        else:
            heads = F.scaled_dot_product_attention(q, k, v, mask, dropout, is_causal)
        heads = heads.permute(0, 2, 1, 3) if self.batch_first else heads.permute(2, 0, 1, 3)
        result = self.out_proj(heads.reshape(query.shape))
        if weights is None:
            return result, None
        weights = weights.mean(1) if average_attn_weights else weights
        return result, weights if query.ndim == 3 else weights[0]

    def _check(self, query: Tensor, key: Tensor, value: Tensor) -> None:
        batch = 0 if self.batch_first else 1
        if (
            (query.ndim, key.ndim, value.ndim) not in ((2, 2, 2), (3, 3, 3))
            or [x.shape[-1] for x in (query, key, value)] != [self.embed_dim, self.kdim, self.vdim]
            or key.shape[:-1] != value.shape[:-1]
            or (query.ndim == 3 and query.shape[batch] != key.shape[batch])
        ):
            raise ShapeError(
                f"MultiheadAttention of {self.embed_dim}, {self.kdim} and {self.vdim} features, "
                f"with batch_first={self.batch_first}, cannot take query {query.shape}, "
                f"key {key.shape} and value {value.shape}."
            )

    def _projected(self, *inputs: Tensor) -> list[Tensor]:
        packed, bias = self.in_proj_weight, self.in_proj_bias
        if packed is not None and inputs[0] is inputs[1] is inputs[2]:
            return [*F.linear(inputs[0], packed, bias).chunk(3, -1)]
        separate = self.q_proj_weight, self.k_proj_weight, self.v_proj_weight
        weights = [x for x in separate if x is not None] if packed is None else packed.chunk(3)
        return [*map(F.linear, inputs, weights, [None] * 3 if bias is None else bias.chunk(3))]

    def _heads(self, x: Tensor) -> Tensor:
        """As (batch, head, position, feature)."""
        x = x[None] if x.ndim == 2 else x if self.batch_first else x.swapaxes(0, 1)
        return x.reshape(*x.shape[:2], self.num_heads, self.head_dim).swapaxes(1, 2)

    def _extended(self, x: Tensor, learned: Tensor | None) -> Tensor:
        if learned is not None:
            learned = learned.astype(x.dtype).reshape(self.num_heads, 1, self.head_dim)
            x = xp.concat([x, learned.broadcast_to((x.shape[0], *learned.shape))], axis=2)
        return F.pad(x, (0, 0, 0, 1)) if self.add_zero_attn else x


def _fitted_masks(
    pairs: Tensor | None, padding: Tensor | None, scores: tuple[int, ...], has_batch: bool
) -> list[Tensor]:
    """Those that are given, in shapes that broadcast to the `scores`."""
    (batch, heads, queries, keys), masks = scores, []
    if pairs is not None:
        wanted = (batch * heads, queries, keys)
        if pairs.shape != (wanted if pairs.ndim == 3 else wanted[1:]):
            raise ShapeError(f"attn_mask must be {wanted[1:]} or {wanted}, not {pairs.shape}.")
        masks.append(pairs.reshape(scores) if pairs.ndim == 3 else pairs)
    if padding is not None:
        if padding.shape != (shape := (batch, keys) if has_batch else (keys,)):
            raise ShapeError(f"key_padding_mask must be {shape}, not {padding.shape}.")
        masks.append(padding.reshape(batch, 1, 1, keys))
    for mask in masks:
        if mask.dtype is not xp.bool and not mask.dtype.is_float:
            raise DTypeError(f"An attention mask must be bool or floating, not {mask.dtype}.")
    return masks


def _as_bias(masks: list[Tensor], added_keys: int, dtype: DType) -> Tensor | None:
    if not masks:
        return None
    terms = (x if x.dtype.is_float else xp.where(x, -math.inf, 0.0).astype(dtype) for x in masks)
    total: Tensor = functools.reduce(operator.add, terms)
    return F.pad(total, (0, added_keys)) if added_keys else total
