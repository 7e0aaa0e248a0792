"""Convolution as implicit GEMM: the im2col matrix is a view, and is never materialised.

Here the layout is channels-last (NHWC): an image is (batch, *space, channels), and weights are
(outputs, *taps, channels // groups). The left operand has a row for each pixel, and an element
along K for each tap of the filter and each channel.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from snuggrad.core.decisions import Site
from snuggrad.core.index import Size, ceil_divide, high, variables
from snuggrad.core.operators import Op
from snuggrad.core.shapes import Shape, product, with_size
from snuggrad.core.target import Target
from snuggrad.fusion.im2col import RUN
from snuggrad.fusion.layout import ALIGNED, MIN_SIDE, is_contiguous_along
from snuggrad.fusion.weight_packing import bytes_behind
from snuggrad.graph import build
from snuggrad.graph.build import narrow, permute, reshape
from snuggrad.graph.decompose import slice_along, spaced
from snuggrad.graph.node import Geometry, Node

NARROW_GROUP = 16  # channels, of which a direct convolution takes no more in a group
FEW_CHANNELS = 15  # too few to fill a vector
# An indirect GEMM reads windows best as its left operand. With this many pixels, that repays
# transposing the result.
MANY_PIXELS = 4096


def convolve(image: Node, weights: Node, geometry: Geometry, target: Target) -> Node:
    dtype, (outputs, *taps, _) = image.dtype, weights.shape
    if (narrow_image := bytes_behind(image)) and (narrow_weights := bytes_behind(weights)):
        image, weights = narrow_image, narrow_weights  # so that any copy is of bytes
    groups, k_axis = geometry.groups, _KAxis.of(image, weights.shape, geometry, target)
    patches = k_axis.patches(image)
    shape = (*patches.shape[: len(taps) + 1], outputs)
    pixels, each = product(shape[:-1]), outputs // groups
    if _is_depthwise(weights.shape, groups):
        weights = permute(reshape(weights, (groups, each, product(taps))), (2, 0, 1))
        patches = reshape(patches, (pixels, product(taps), groups, 1))
        patches, weights = (build.cast(x, dtype) for x in (patches, _contiguous_along(weights, 1)))
        return reshape(_summed_products(patches, weights, axis=1), shape)
    if _has_narrow_groups(weights, groups, target) and _decided(
        "DirectGroups", True, image, weights.shape, geometry, target
    ):
        patches = reshape(patches, (pixels, k_axis.runs, groups, k_axis.run))
        patches = reshape(
            permute(patches, (0, 1, 3, 2)), (pixels, k_axis.runs * k_axis.run, groups)
        )
        weights = _contiguous_along(
            permute(reshape(weights, (outputs, patches.shape[1])), (1, 0)), 1
        )
        return reshape(_summed_products(_repeated(patches, 2, each), weights, axis=1), shape)
    left = permute(reshape(patches, (pixels, k_axis.runs, groups, k_axis.run)), (2, 0, 1, 3))
    right = reshape(k_axis.padded(weights), (groups, each, k_axis.runs * k_axis.run))
    if right.dtype is dtype and not is_contiguous_along(right, 1):
        right = _contiguous_along(right, 2)
    left, right = (
        build.cast(reshape(left, (groups, pixels, right.shape[2])), dtype),
        build.cast(right, dtype),
    )
    return reshape(permute(build.matmul(left, permute(right, (0, 2, 1))), (1, 0, 2)), shape)


def stays_channels_first(image: Node, weights: Node, geometry: Geometry, target: Target) -> bool:
    """Whether a direct convolution of an NCHW image takes less time than two transpositions."""
    (outputs, channels, *taps), step = weights.shape, geometry.steps[-1]
    if not (
        high(channels) <= NARROW_GROUP
        and image.dtype.is_float
        and step <= 2
        and not any(map(variables, image.shape[2:-1]))
        and is_contiguous_along(image, -1)
    ):
        return False
    default = (
        target.capabilities.uses_thread_pool
        and geometry.groups > 1
        and high(outputs // geometry.groups) <= NARROW_GROUP
        and high(image.shape[-1]) >= step * target.vector_bytes * 3 // 16
    )
    if not (target.capabilities.uses_thread_pool or geometry.groups > 1):
        return False  # nothing beats a GPU's GEMM
    return _decided("ChannelsFirst", default, image, (outputs, *taps, channels), geometry, target)


def _decided(
    family: str, default: bool, image: Node, weights: Shape, geometry: Geometry, target: Target
) -> bool:
    if not target.decisions:
        return default
    steps = f"steps {geometry.steps} dilations {geometry.dilations} groups {geometry.groups}"
    sizes = tuple(max(high(x), 1) for x in (*image.shape, *weights))
    site = Site(family, f"{image.dtype.name} {steps}", sizes)
    passes = 8 if target.capabilities.uses_thread_pool else 1  # a GPU's defaults are seldom beaten
    return target.decisions.decide(site, default, passes * image.nbytes)


def convolve_channels_first(image: Node, weights: Node, geometry: Geometry) -> Node:
    """A sum of products, with vectors along the last axis. All three are in the user's layout."""
    (batch, *_), (outputs, channels, *taps), rank = image.shape, weights.shape, len(geometry.steps)
    groups, depth = geometry.groups, channels * product(taps)
    for n in reversed(range(rank)):
        image = build.pad(image, 2 + n, *geometry.padding[n], 0)
        image = build.windows(image, 2 + n, taps[n], geometry.steps[n], geometry.dilations[n])
    *space, width = image.shape[2::2]
    image = reshape(image, (batch, groups, channels, *image.shape[2:]))
    last = 2 * rank + 1  # the axis along a line of the result
    image = permute(image, (0, 1, *range(3, last, 2), 2, *range(4, last + 2, 2), last))
    image = reshape(image, (batch, groups, product(space), depth, width))
    image, weights = (
        _repeated(image, 1, outputs // groups),
        reshape(weights, (outputs, 1, depth, 1)),
    )
    return reshape(_summed_products(image, weights, axis=3), (batch, outputs, *space, width))


def weights_gradient(
    image: Node, result: Node, geometry: Geometry, taps: Shape, target: Target
) -> Node:
    groups, pixels = geometry.groups, product(result.shape[:-1])
    shape = (result.shape[-1], *taps, image.shape[-1] // groups)
    k_axis, each = _KAxis.of(image, shape, geometry, target), shape[0] // groups
    patches, result = k_axis.patches(image), _contiguous_along(result, -1)
    if _is_depthwise(shape, groups):
        patches = reshape(patches, (pixels, product(taps), groups, 1))
        total = _summed_products(patches, reshape(result, (pixels, 1, groups, each)), axis=0)
        return reshape(permute(total, (0, 2, 3, 1)), shape)
    right = permute(reshape(patches, (pixels, k_axis.runs, groups, k_axis.run)), (2, 0, 1, 3))
    right = reshape(right, (groups, pixels, k_axis.runs * k_axis.run))
    left = permute(reshape(result, (pixels, groups, each)), (1, 2, 0))
    is_transposed = target.capabilities.has_indirect_gemm and (
        high(pixels) >= MANY_PIXELS or high(shape[-1]) <= FEW_CHANNELS
    )
    if _decided("TransposeGradient", is_transposed, image, shape, geometry, target):
        transposed = build.matmul(permute(right, (0, 2, 1)), permute(left, (0, 2, 1)))
        return k_axis.unpadded(permute(transposed, (0, 2, 1)), shape)
    return k_axis.unpadded(build.matmul(left, right), shape)


def image_gradient(
    result: Node, weights: Node, geometry: Geometry, space: Shape, target: Target
) -> Node:
    """The data gradient (a transposed convolution): correlate with the flipped weights.

    With a step, position `q * step + phase` meets only the taps `j * step + phase`, at the result's
    `q - j`. So each phase is a convolution of its own, and no product is spent on a zero.
    """
    groups, (outputs, *taps, channels) = geometry.groups, weights.shape
    result = _contiguous_along(result, -1)
    weights = reshape(weights, (groups, outputs // groups, product(taps), channels))
    if (
        target.capabilities.has_private_cache
        and set(geometry.steps) == {1}
        and not is_contiguous_along(weights, 3)
    ):
        # This copy only moves elements among near neighbours. It is mirrored so that it is not the
        # forward pass's, which would have to be kept until now.
        weights = _mirrored(build.elementwise(Op.COPY, _mirrored(weights, 2)), 2)
    weights = reshape(permute(weights, (0, 3, 2, 1)), (groups, channels, *taps, outputs // groups))
    plain = replace(geometry, steps=(1,) * len(taps), padding=((0, 0),) * len(taps))

    def spread(result: Node, weights: Node, n: int) -> Node:
        """Axes from `n` on are yet to be done. The phases of earlier ones count as channels."""
        if n == len(taps):
            weights = reshape(weights, (product(weights.shape[:2]), *weights.shape[2:]))
            return convolve(result, weights, plain, target)
        size, step, dilation = high(taps[n]), geometry.steps[n], geometry.dilations[n]
        before, axis = geometry.padding[n][0], 1 + n
        if step == 1 or dilation > 1:
            reach = (size - 1) * dilation
            result = spaced(result, axis, step, reach - before, space[n] + reach)
            return spread(result, _mirrored(weights, 2 + n), n + 1)
        skipped, before = divmod(before, step)
        count, (fewer, fuller) = ceil_divide(before + space[n], step), divmod(size, step)
        parts = []
        for first, phases, length in ((0, fuller, fewer + 1), (fuller, step - fuller, fewer)):
            if phases and length:
                padded = spaced(result, axis, 1, length - 1 - skipped, count + length - 1)
                part = spread(
                    padded, _of_phases(weights, 2 + n, step, first, phases, length), n + 1
                )
                parts.append(reshape(part, (*part.shape[:-1], groups, weights.shape[1], phases)))
        image = build.concat(parts, len(taps) + 3)
        return _interleaved(image, axis, step, before, space[n])

    return spread(result, weights, 0)


@dataclass(frozen=True)
class _KAxis:
    """The K axis of one group's GEMM, as runs that are contiguous in the image.

    An image with few channels is padded in a copy, so that a run is a whole row of taps. TMA
    fetches `RUN` elements at a time, so on Hopper the runs are padded with zeros.
    """

    geometry: Geometry
    taps: Shape
    channels: Size  # with those that are added in a copy
    merges_last_tap: bool
    run: Size

    @classmethod
    def of(cls, image: Node, weights: Shape, geometry: Geometry, target: Target) -> _KAxis:
        outputs, *taps, channels = weights
        if geometry.groups > 1 or (product(taps) == 1 and set(geometry.steps) == {1}):
            return cls(geometry, tuple(taps), channels, False, channels)
        uses_tma = (
            target.has_wgmma and image.dtype.is_half and not any(map(variables, image.shape[1:]))
        )
        uses_tma &= high(outputs) >= MIN_SIDE
        few = RUN // 2 if uses_tma else FEW_CHANNELS
        merges_last_tap = high(channels) <= few and geometry.dilations[-1] == 1
        if uses_tma:
            channels += -channels % (
                ALIGNED // math.gcd(ALIGNED, geometry.steps[-1] ** merges_last_tap)
            )
        run = channels * (taps[-1] if merges_last_tap else 1)
        return cls(
            geometry, tuple(taps), channels, merges_last_tap, run + -run % RUN if uses_tma else run
        )

    @property
    def runs(self) -> Size:
        return product(self.taps[:-1] if self.merges_last_tap else self.taps)

    def patches(self, image: Node) -> Node:
        """The im2col view: (batch, *space of the result, runs, a run of each group)."""
        geometry, rank = self.geometry, len(self.taps)
        added = self.channels * geometry.groups - image.shape[-1]
        if added != 0 and not self.merges_last_tap:
            image = build.elementwise(Op.COPY, build.pad(image, rank + 1, 0, added, 0))
        elif not self.merges_last_tap:
            image = _contiguous_along(image, -1)
        for axis, margin in enumerate(geometry.padding, 1):
            image = build.pad(image, axis, *margin, 0)
        if self.merges_last_tap:
            width = image.shape[rank]
            image = build.pad(image, rank, 0, -width % ALIGNED if isinstance(width, int) else 0, 0)
            image = build.elementwise(Op.COPY, build.pad(image, rank + 1, 0, added, 0))
            image = narrow(image, rank, 0, width)
        for n in reversed(range(rank)):
            image = build.windows(
                image, 1 + n, self.taps[n], geometry.steps[n], geometry.dilations[n]
            )
        image = permute(
            image, (0, *range(1, 2 * rank, 2), *range(2, 2 * rank + 1, 2), 2 * rank + 1)
        )
        return self._in_runs(image, rank + 1, geometry.groups)

    def padded(self, weights: Node) -> Node:
        axis = len(weights.shape) - 1
        return self._in_runs(
            build.pad(weights, axis, 0, self.channels - weights.shape[-1], 0), 1, 1
        )

    def unpadded(self, weights: Node, shape: Shape) -> Node:
        used = self.channels * (self.taps[-1] if self.merges_last_tap else 1)
        weights = narrow(reshape(weights, (shape[0], self.runs, self.run)), 2, 0, used)
        return narrow(reshape(weights, (*shape[:-1], self.channels)), len(shape) - 1, 0, shape[-1])

    def _in_runs(self, x: Node, axis: int, groups: int) -> Node:
        used = groups * self.channels * (self.taps[-1] if self.merges_last_tap else 1)
        x = reshape(x, (*x.shape[:axis], self.runs, used))
        return build.pad(x, axis + 1, 0, groups * self.run - used, 0)


def _is_depthwise(weights: Shape, groups: int) -> bool:
    """Then K is short, and it is better to vectorise across the groups."""
    return groups > 1 and weights[-1] == 1


def _has_narrow_groups(weights: Node, groups: int, target: Target) -> bool:
    """Then a CPU's vector holds several groups, and a shuffle brings each lane its channel."""
    each, channels, lanes = weights.shape[0] // groups, weights.shape[-1], target.vector_bytes // 4
    is_direct = target.capabilities.uses_thread_pool and groups > 1 and weights.dtype.is_float
    return is_direct and all(lanes % high(n) == 0 and high(n) < lanes for n in (each, channels))


def _repeated(x: Node, axis: int, count: Size) -> Node:
    """Each element `count` times along `axis`. A bare broadcast would be made a GEMM again."""
    size = x.shape[axis]
    spread = build.broadcast(
        reshape(x, with_size(x.shape, axis, size, 1)), with_size(x.shape, axis, size, count)
    )
    return reshape(spread, with_size(x.shape, axis, size * count))


def _summed_products(a: Node, b: Node, axis: int) -> Node:
    wide = (build.cast(x, a.dtype.computed_as) for x in (a, b))
    return build.cast(build.reduce(Op.ADD, build.elementwise(Op.MULTIPLY, *wide), [axis]), a.dtype)


def _contiguous_along(x: Node, axis: int) -> Node:
    """`x`, copied unless it is contiguous along `axis`. It is read many times, so that pays."""
    return x if is_contiguous_along(x, axis) else build.elementwise(Op.COPY, x)


def _mirrored(x: Node, axis: int) -> Node:
    return slice_along(x, axis, x.shape[axis] - 1, -1, x.shape[axis])


def _of_phases(weights: Node, axis: int, step: int, first: int, phases: int, length: int) -> Node:
    """The flipped taps of some phases, with each phase as a further channel."""
    taps = narrow(weights, axis, first, (length - 1) * step + phases)
    taps = slice_along(build.windows(taps, axis, phases, step), axis, length - 1, -1, length)
    rest = [a for a in range(2, len(taps.shape)) if a != axis + 1]
    shape = with_size(with_size(weights.shape, axis, length), 1, weights.shape[1] * phases)
    return reshape(permute(taps, (0, 1, axis + 1, *rest)), shape)


def _interleaved(image: Node, axis: int, step: int, start: int, length: Size) -> Node:
    """Spread the last axis, of phases, along `axis`. Phases that no tap reaches are zero."""
    last = len(image.shape) - 1
    image = build.pad(image, last, 0, step - image.shape[last], 0)
    moved = permute(image, (*range(axis + 1), last, *range(axis + 1, last)))
    shape = (*image.shape[:-3], product(image.shape[-3:-1]))
    return narrow(reshape(moved, with_size(shape, axis, shape[axis] * step)), axis, start, length)
