"""Fourier transforms and the mel filter bank.

A short transform is a product with the DFT matrix. A long one is cut into short ones by the
Cooley-Tukey step, or by Bluestein's if its length has no small factor.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

import snuggrad as sg
from snuggrad import Tensor
from snuggrad.core.dtypes import DType
from snuggrad.core.errors import InputError
from snuggrad.frontend.base.context import require
from snuggrad.frontend.base.sizes import as_axis, as_size
from snuggrad.onnx.limits import check_signal
from snuggrad.onnx.table import dtype_of, rule

_LONGEST_PRODUCT = 512

Complex = tuple[Tensor, Tensor]


def _roots(steps: Any, n: Any, dtype: DType) -> Complex:
    """`exp(-2 pi i * steps / n)`, exact at the quarter turns where `n` is a number."""
    if isinstance(steps, Tensor):
        n = sg.full((), n, dtype=sg.int64)
        angle = (steps % n).astype(dtype) / n.astype(dtype) * -math.tau
        return sg.cos(angle), sg.sin(angle)
    roots = np.exp(steps % n * (-1j * math.tau / n))
    roots = np.where(4 * steps % n == 0, roots.round(), roots)
    return sg.asarray(roots.real.astype(dtype.numpy)), sg.asarray(roots.imag.astype(dtype.numpy))


def _grid(rows: Any, columns: Any) -> Any:
    arange: Any = np.arange if isinstance(rows, int) else sg.arange
    return arange(rows)[:, None] * arange(columns)


def _times(a: Complex, b: Complex) -> Complex:
    return a[0] * b[0] - a[1] * b[1], a[0] * b[1] + a[1] * b[0]


def _resized(x: Tensor, n: Any) -> Tensor:
    """The last axis, cut or padded with zeros."""
    if x.shape[-1] == n:
        return x
    if isinstance(x.shape[-1], int) and x.shape[-1] > n:
        return x[..., :n]
    return sg.pad(x, [*[(0, 0)] * (x.ndim - 1), (0, n)])[..., :n]


def _forward(real: Tensor, imag: Tensor | None, bins: Any) -> Complex:
    """The first `bins` of the transform along the last axis."""
    n = real.shape[-1]
    if not isinstance(n, int) or n <= _LONGEST_PRODUCT:
        cos, sin = _roots(_grid(n, bins), n, real.dtype)
        if imag is None:
            return real @ cos, real @ sin
        return real @ cos - imag @ sin, real @ sin + imag @ cos
    check_signal(n)
    x = real, sg.zeros_like(real) if imag is None else imag
    radix = next(r for r in range(min(math.isqrt(n), _LONGEST_PRODUCT), 0, -1) if n % r == 0)
    real, imag = _cooley_tukey(x, radix) if radix > 1 else _bluestein(x)
    return real[..., :bins], imag[..., :bins]


def _cooley_tukey(x: Complex, radix: int) -> Complex:
    *lead, n = x[0].shape
    rest = int(n) // radix
    real, imag = (part.reshape(*lead, radix, rest).mT for part in x)
    real, imag = _times(_forward(real, imag, radix), _roots(_grid(rest, radix), n, real.dtype))
    real, imag = _forward(real.mT, imag.mT, rest)
    return real.mT.reshape(*lead, n), imag.mT.reshape(*lead, n)


def _bluestein(x: Complex) -> Complex:
    """A convolution with a chirp, done by transforms whose length is a power of two."""
    n, dtype = int(x[0].shape[-1]), x[0].dtype
    size = 1 << (2 * n - 1).bit_length()
    chirp = _roots(np.arange(n) ** 2, 2 * n, dtype)
    distances = np.minimum(np.arange(size), size - np.arange(size))
    real, imag = (_resized(part, size) for part in _times(x, chirp))
    taps = _forward(*_roots(-(distances**2), 2 * n, dtype), size)
    real, imag = _times(_forward(real, imag, size), taps)
    imag, real = _forward(imag, real, n)  # with the parts swapped, it goes backwards
    return _times((real / size, imag / size), chirp)


def _parts(x: Tensor) -> tuple[Tensor, Tensor | None]:
    if x.shape[-1] not in (1, 2):
        raise InputError(f"The last axis must have the length 1 or 2, not {x.shape[-1]}.")
    wide = x.astype(x.dtype.computed_as)
    return wide[..., 0], wide[..., 1] if x.shape[-1] == 2 else None


def _scalar(value: Any) -> Any:
    return value[0] if isinstance(value, list) else value


@rule("DFT", since=20, host="dft_length axis")
def dft(
    x: Tensor, dft_length: Any = None, axis: Any = None, *, inverse: int = 0, onesided: int = 0
) -> Tensor:
    axis = as_axis(-2 if axis is None else _scalar(axis), x.ndim)
    if axis == x.ndim - 1:
        raise InputError("The last axis holds the real and imaginary parts, not the signal.")
    n = 2 * (x.shape[axis] - 1) if inverse and onesided else x.shape[axis]
    n = n if dft_length is None else _scalar(dft_length)
    if isinstance(n, int) and n < 1:
        raise InputError(f"dft_length must be positive, not {n}.")
    real, imag = _parts(sg.moveaxis(x, axis, -2))
    real, imag = _resized(real, n), None if imag is None else _resized(imag, n)
    parts: tuple[Tensor, ...]
    if inverse:
        imag = sg.zeros_like(real) if imag is None else imag
        if onesided:  # each bin also stands for its mirror image, unless it is its own
            twice, whole = 2 * sg.arange(n), sg.full((), n, dtype=sg.int64)
            copies = sg.where((twice == 0) | (twice == whole), 1, 2 * (twice < whole))
            real, imag = real * copies.astype(real.dtype), imag * copies.astype(real.dtype)
        imag, real = (part / sg.full((), n, dtype=part.dtype) for part in _forward(imag, real, n))
        parts = (real,) if onesided else (real, imag)
    else:
        parts = _forward(real, imag, n // 2 + 1 if onesided else n)
    return sg.moveaxis(sg.stack(parts, axis=-1), -2, axis).astype(x.dtype)


@rule("DFT", host="dft_length")
def dft_by_attribute(
    x: Tensor, dft_length: Any = None, *, axis: int = 1, inverse: int = 0, onesided: int = 0
) -> Tensor:
    return dft(x, dft_length, axis, inverse=inverse, onesided=onesided)


def _off_the_real_axis(spectrum: Tensor, n: int) -> Tensor:
    """Turn the DC and Nyquist bins by far less than a rounding error, so that none has phase -pi.

    PyTorch exports `atan2` in a form that gives -pi for an imaginary part of 0, though its own
    gives pi. ONNX Runtime's DC bin is off the axis in this way, unless `n` is a power of two.
    """
    real, imag = sg.unstack(spectrum, axis=-1)
    is_real = 2 * sg.arange(real.shape[-1]) % n == 0
    return sg.stack([real, sg.where(is_real, real * -(2.0**-40), imag)], axis=-1)


@rule("STFT", host="frame_step frame_length")
def stft(
    signal: Tensor,
    frame_step: Any,
    window: Tensor | None = None,
    frame_length: Any = None,
    *,
    onesided: int = 1,
) -> Tensor:
    signal = signal[..., None] if signal.ndim == 2 else signal  # as PyTorch exports it
    step, total = _scalar(frame_step), signal.shape[1]
    n = total if window is None else window.shape[0]
    n = n if frame_length is None else _scalar(frame_length)
    misfit = InputError(f"Frames of {n} samples, {step} apart, do not fit a signal of {total}.")
    for room in (step - 1, n - 1, total - n):
        require(as_size(room), lambda: misfit)
    if window is not None and window.shape != (n,):
        raise InputError(f"A window of {window.shape} does not fit frames of {n} samples.")
    places = sg.arange((total - n) // step + 1)[:, None] * step + sg.arange(n)
    frames = sg.take(signal, places, axis=1).astype(signal.dtype.computed_as)
    frames = frames if window is None else frames * window[:, None]
    spectrum = dft(frames, onesided=onesided)
    if signal.shape[-1] == 1 and isinstance(n, int) and n & (n - 1):
        spectrum = _off_the_real_axis(spectrum, n)
    return spectrum.astype(signal.dtype)


@rule("MelWeightMatrix", host="bands dft_length rate low high")
def mel_weights(
    bands: Any, dft_length: Any, rate: Any, low: Any, high: Any, *, output_datatype: int = 1
) -> Tensor:
    bands, dft_length, rate, low, high = map(_scalar, (bands, dft_length, rate, low, high))
    check_signal((bands + 2) * (dft_length // 2 + 1))
    # The mel scale is a multiple of log(1 + hertz / 700).
    mels = np.linspace(math.log1p(low / 700), math.log1p(high / 700), bands + 2, endpoint=False)
    edges = (dft_length + 1) * 700 * np.expm1(mels) // rate
    left, peak, right = edges[:-2], edges[1:-1], edges[2:]
    bins = np.arange(dft_length // 2 + 1)[:, None]
    rising = (bins - left) / np.maximum(peak - left, 1)
    falling = (right - bins) / np.maximum(right - peak, 1)
    weights = np.where(bins == peak, 1, np.where(bins < peak, rising, falling)).clip(0)
    return sg.asarray(weights.astype(dtype_of(output_datatype).numpy))
