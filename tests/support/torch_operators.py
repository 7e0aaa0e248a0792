"""Calls of PyTorch's operators on two matrices of 4 x 6. Importing this needs torch."""

import torch
from torch.nn import functional as F

aten = torch.ops.aten
TWICE = torch.tensor([2, 0, 2, 1])
LABELS = torch.tensor([[3, 0, -1, 1, 1, 1], [-1] * 6, [0, 1, 2, 3, 4, 5], [5, -1, 0, 0, 0, 0]])

_UNARY = """abs acos acosh asin asinh atan atanh ceil cos cosh deg2rad erf exp expm1 floor frac log
log10 log1p log2 logit nan_to_num nansum neg rad2deg reciprocal round rsqrt sigmoid sign sin sinc
sinh sqrt square tan tanh trunc rot90 var t sum mean max min norm"""
_ACTIVATIONS = """celu elu gelu glu hardshrink hardsigmoid hardswish hardtanh leaky_relu logsigmoid
mish normalize relu relu6 selu silu softplus softshrink softsign tanhshrink"""
_BINARY = """add atan2 block_diag clamp_max clamp_min div fmod logaddexp maximum minimum mul pow
remainder rsub sub xlogy fmax fmin copysign hypot"""
_LOSSES = """binary_cross_entropy_with_logits cosine_similarity huber_loss l1_loss mse_loss
pairwise_distance smooth_l1_loss"""

CALLS = {
    **{name: lambda x, y, name=name: getattr(torch, name)(x) for name in _UNARY.split()},
    **{name: lambda x, y, name=name: getattr(F, name)(x) for name in _ACTIVATIONS.split()},
    **{name: getattr(torch, name) for name in _BINARY.split()},
    **{name: getattr(F, name) for name in _LOSSES.split()},
    "clamp": lambda x, y: x.clamp(y, y.flip(0)) + x.clamp(0, 1) + x.clamp_min(0) + x.clamp_max(1),
    "trunc division": lambda x, y: x.div(y, rounding_mode="trunc"),
    "fmod by a number": lambda x, y: x.fmod(3),
    "powers": lambda x, y: x**0.5 + y**0 + 2**y,
    "logit with eps": lambda x, y: x.logit(0.1),
    "xlogy of numbers": lambda x, y: torch.xlogy(2, x) + torch.xlogy(y, 0.5),
    "xlog1py": torch.special.xlog1py,
    "entr": lambda x, y: torch.special.entr(x),
    "threshold": lambda x, y: F.threshold(x, 1, 5),
    "prelu": lambda x, y: F.prelu(x, y[0]),
    "lerp": lambda x, y: x.lerp(y, 0.25) + x.lerp(y, x.flip(0).tanh()),
    "addcmul": lambda x, y: x.addcmul(x, y) + x.addcdiv(y, y.exp()),
    "masked_fill": lambda x, y: x.masked_fill(y > 0, y[0, 0]) + y.masked_fill(x > 0, 2),
    "amax over two axes": lambda x, y: x.view(2, 4, 3).amax((0, 2)) + y.view(2, 4, 3).amin((0, 2)),
    "max along": lambda x, y: x.max(1).values + y.min(1).values,
    "sort": lambda x, y: x.sort(dim=1, stable=True).values,
    "std": lambda x, y: x.std(1, keepdim=True) + y.std(0, correction=0),
    "logsumexp": lambda x, y: x.logsumexp(1),
    "products": lambda x, y: x.prod(1, keepdim=True) + y.cumprod(1) + x.cumsum(1),
    "norms": lambda x, y: torch.stack([x.norm(p, 1) for p in (0.5, 1, 2, 3, torch.inf)]),
    "renorm": lambda x, y: x.renorm(2, 0, 1),
    "weight norm": lambda x, y: torch._weight_norm(x, y[:, :1]),
    "distances": lambda x, y: aten._euclidean_dist(x, x),
    "softmax": lambda x, y: x.softmax(1) + y.log_softmax(1),
    "safe softmax": lambda x, y: aten._safe_softmax(x, 1),
    "attention": lambda x, y: F.scaled_dot_product_attention(*[y[None].tanh()] * 3, x[:, :4] > 0),
    "no axes": lambda x, y: x[0, 0].cumsum(0) + y[0, 0].softmax(0) + x[0, 1].max(0).values,
    "products of vectors": lambda x, y: x.mv(y[0]) + x[0].dot(y[0]) + x[1].vdot(y[1]),
    "addr": lambda x, y: x.addr(y[:, 0], y[0]) + x[None].baddbmm(y[None, :, :4], x[None], beta=0),
    "cross": lambda x, y: torch.linalg.cross(x[:, :3], y[:, :3]),
    "layer norm": lambda x, y: F.layer_norm(x, (6,), y[0], y[1]) + F.rms_norm(x, (6,)),
    "max pool": lambda x, y: F.max_pool2d(x[None], 2, 1),
    "padded max pool": lambda x, y: F.max_pool2d(x[None], 3, 1, 1) + F.max_pool1d(y, 3, 1, 1),
    "adaptive pools": lambda x, y: F.adaptive_max_pool2d(x[None], 3) + F.avg_pool2d(y[None], 4, 1),
    "conv_transpose3d": lambda x, y: F.conv_transpose3d(
        x.view(1, 2, 2, 2, 3), y.tanh().view(2, 1, 2, 3, 2), None, 2, 1, 1
    ),
    "3-D max pools": lambda x, y: (
        F.max_pool3d(x.view(1, 2, 4, 3), 2, 1)
        + F.adaptive_max_pool3d(y.view(1, 2, 4, 3), (1, 3, 2))
    ),
    "3-D average pools": lambda x, y: (
        F.avg_pool3d(x.view(1, 2, 4, 3), 2, 1)
        + F.adaptive_avg_pool3d(y.view(1, 2, 4, 3), (1, 3, 2))
    ),
    "diagonal": lambda x, y: (
        x.diagonal(1) + y.view(2, 3, 4).diagonal(-1, 2, 1).sum() + x[:, :4].trace()
    ),
    "outer": lambda x, y: x[0].outer(y[0]),
    "pads": lambda x, y: F.pad(x, (2, 1), "reflect") + F.pad(y, (1, 2), "replicate"),
    "unfold and fold": lambda x, y: F.fold(F.unfold(x[None, None], 2), (4, 6), 2),
    "shuffles": lambda x, y: F.pixel_unshuffle(F.pixel_shuffle(x.view(4, 2, 3), 2).roll(1), 2),
    "diag_embed": lambda x, y: x.diag_embed(),
    "take": lambda x, y: x.take(TWICE - 1),
    "index_put": lambda x, y: x.index_put((TWICE,), y.detach()[:1] + (y - y.detach()).nan_to_num()),
    "index_copy": lambda x, y: x.index_copy(0, TWICE, y[:1].expand(4, 6)),
    "index_add": lambda x, y: x.index_add(0, TWICE, y, alpha=2),
    "index_fill": lambda x, y: x.index_fill(0, TWICE, y[0, 0]) + y.index_fill(1, TWICE - 1, 2),
    "scatter": lambda x, y: x.scatter(1, TWICE[None], y[:1, :1].expand(1, 4)),
    "max_unpool": lambda x, y: F.max_unpool1d(x[:1, :1].expand(1, 4), TWICE[None], 2),
    "binary_cross_entropy": lambda x, y: F.binary_cross_entropy(x.sigmoid(), (y > 0).float()),
    "soft_margin_loss": lambda x, y: F.soft_margin_loss(x, y.detach().sign()),
    "kl_div": lambda x, y: F.kl_div(x, y.abs(), reduction="none"),
    "cross_entropy": lambda x, y: F.cross_entropy(x, TWICE, ignore_index=1),
    "nll_loss": lambda x, y: F.nll_loss(x, TWICE, ignore_index=1) + F.nll_loss(y[0], TWICE[0]),
    "nll_loss2d": lambda x, y: F.nll_loss(x.view(1, 6, 2, 2), TWICE.view(1, 2, 2)),
    "multi_margin_loss": lambda x, y: (
        F.multi_margin_loss(x, TWICE) + F.multi_margin_loss(y, TWICE, 2, 0.5, torch.arange(6.0))
    ),
    "multilabel_margin_loss": lambda x, y: F.multilabel_margin_loss(x, LABELS, reduction="none"),
    **{
        f"scatter_reduce {how} {keeps}": lambda x, y, how=how, keeps=keeps: x.scatter_reduce(
            0, TWICE[:, None].expand(4, 6), y, how, include_self=keeps
        )
        for how in ("prod", "amax")
        for keeps in (False, True)
    },
    "running extremes": lambda x, y: x.cummax(1).values + y.cummin(0).values,
    "medians": lambda x, y: x.median() + y.median(1).values,
    "pool indices": lambda x, y: x + F.max_pool2d(y[None], 3, 1, 1, return_indices=True)[1][0],
    "largest of bags": lambda x, y: F.embedding_bag(TWICE.view(2, 2), x, mode="max"),
    "farthest": lambda x, y: torch.cdist(x.tanh(), y.tanh(), torch.inf),
}

# Of a matrix and four indices, none of which may be negative or 6.
LOOKUPS = {
    "index_select": lambda x, i: x.index_select(1, i),
    "gather": lambda x, i: x.gather(1, i[:, None]),
    "scatter": lambda x, i: x.scatter(1, i[:, None], x),
    "scatter of a number": lambda x, i: x.scatter(1, i[:, None], 1.0),
    "scatter_add": lambda x, i: x.scatter_add(1, i[:, None], x),
    "index_add": lambda x, i: x.index_add(1, i, x[:, :4]),
    "index_copy": lambda x, i: x.index_copy(1, i, x[:, :4]),
    "scatter_reduce": lambda x, i: x.scatter_reduce(1, i[:, None], x, "amax"),
    "index_reduce": lambda x, i: x.index_reduce(1, i, x[:, :4], "mean"),
    "embedding_bag": lambda x, i: F.embedding_bag(i[None], x.T),
    "embedding": lambda x, i: F.embedding(i, x.T),
    "one_hot": lambda x, i: F.one_hot(i, 6),
    "max_unpool": lambda x, i: F.max_unpool1d(x[:2, :2], i.view(2, 2), 3),
    "nll_loss": F.nll_loss,
    "cross_entropy": F.cross_entropy,
    "multi_margin_loss": F.multi_margin_loss,
    "binary_cross_entropy": lambda x, i: F.binary_cross_entropy(i / 5, x[:, 0].sigmoid()),
    "an assertion": lambda x, i: (torch._assert_async(((i >= 0) & (i < 6)).all()), x * 2)[1],
}
