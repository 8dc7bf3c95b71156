"""Elementary functions in float32, with no branches or library calls, so that loops vectorise.

Each polynomial is a Chebyshev fit, lowest power first, good to about the rounding of float32.
Constants are typed, as a bare literal would bring float64 into the arithmetic.
"""

import numpy as np

from scfast_kernels.cuda.intrinsics import (
    approximate_exp2,
    approximate_log2,
    approximate_reciprocal,
    is_cuda_target,
)
from scfast_kernels.jit import Float, scalar

ZERO, HALF, ONE = np.float32(0), np.float32(0.5), np.float32(1)


def _typed(*values: float) -> tuple[np.float32, ...]:
    return tuple(np.float32(value) for value in values)


# (exp(r) - 1 - r) / r^2 for |r| < log(2) / 2
_EXP = _typed(0.5, 0.16666577, 0.0416664649, 0.00836318012, 0.00139336504)
# (f - log(1 + f)) / f^2 for 1 + f between sqrt(1/2) and sqrt(2)
LOG_TAIL = _typed(
    0.499999948, -0.333336598, 0.250016096, -0.199731059,
    0.165750481, -0.148064596, 0.14257795, -0.0900420208,
)  # fmt: skip
# z S(z) as a polynomial in 1 / z for z >= 1, where S is Stirling's remainder
STIRLING = _typed(
    0.0833333342, -1.82239557e-07, -0.00277252458, -5.34345939e-05,
    0.00104963809, -0.000633678723, 0.000138317742,
)  # fmt: skip
_STIRLING_SLOPE = _typed(*((power + 1) * float(c) for power, c in enumerate(STIRLING)))

_LN2, _LOG2_E = _typed(np.log(2), 1 / np.log(2))
_LN2_HIGH, _LN2_LOW = _typed(0.693359375, -2.12194440e-4)
_ROUNDER = np.float32(1.5 * 2**23 + 127)  # adding it leaves a biased exponent in the low bits
# The values of f for which LOG_TAIL holds.
_SERIES_CENTER, _SERIES_RADIUS = _typed((2**0.5 + 0.5**0.5) / 2 - 1, (2**0.5 - 0.5**0.5) / 2)
_SQRT_HALF_BITS = int(np.float32(0.5**0.5).view(np.int32))


@scalar
def _bits(x: Float) -> Float:
    return np.float32(x).view(np.int32)


@scalar
def _from_bits(bits: Float) -> Float:
    return np.int32(bits).view(np.float32)


@scalar
def _flip(bits: Float) -> Float:
    return np.int32(bits ^ ((bits >> 31) & 0x7FFFFFFF))


@scalar
def order(x: Float) -> Float:
    """An int32 that sorts as the float does."""
    return _flip(_bits(x))


@scalar
def from_order(key: Float) -> Float:
    return _from_bits(_flip(key))


@scalar
def clip(x: Float, least: Float, most: Float) -> Float:
    """NaN stays NaN."""
    return least if x < least else most if x > most else x


@scalar
def _polynomial(c: tuple[Float, ...], x: Float) -> Float:
    """Horner's rule in x^2, two terms at a time: the wait for each result is what costs."""
    last, square = len(c) - 1, x * x
    total = c[last - 1] + c[last] * x if last % 2 else c[last]
    for power in range(last - 2 - last % 2, -1, -2):
        total = total * square + (c[power] + c[power + 1] * x)
    return total


@scalar
def exp(x: Float) -> Float:
    """For x from -87 to 88."""
    shifted = x * _LOG2_E + _ROUNDER
    n = shifted - _ROUNDER
    r = x - n * _LN2_HIGH - n * _LN2_LOW
    return (ONE + r + r * r * _polynomial(_EXP, r)) * _from_bits((_bits(shifted) & 0xFF) << 23)


@scalar
def fast_exp(x: Float) -> Float:
    """`exp`, by the hardware on a GPU, where its relative error is under 3e-7 + 6e-8 |x|."""
    return approximate_exp2(x * _LOG2_E) if is_cuda_target() else exp(x)


@scalar
def reciprocal(x: Float) -> Float:
    """1 / x for normal x. On a GPU it is one instruction, and may be off by one in the last bit."""
    return approximate_reciprocal(x) if is_cuda_target() else ONE / x


@scalar
def _split(u: Float) -> tuple[Float, Float]:
    """u = 2^e (1 + f), with f near 0."""
    bits = _bits(u)
    e = np.int32(np.int32(bits - _SQRT_HALF_BITS) >> 23)
    return np.float32(e), _from_bits(bits - (e << 23)) - ONE


@scalar
def log(u: Float) -> Float:
    """For positive, normal u."""
    e, f = _split(u)
    return e * _LN2 + (f - f * f * _polynomial(LOG_TAIL, f))


@scalar
def fast_log(u: Float) -> Float:
    """`log`, by the hardware on a GPU, where it has an absolute error of 2e-7 near u = 1."""
    return _LN2 * approximate_log2(u) if is_cuda_target() else log(u)


@scalar
def log1p(t: Float) -> Float:
    e, f = _split(ONE + t)
    f = t if e == ZERO else f
    return e * _LN2 + (f - f * f * _polynomial(LOG_TAIL, f))


@scalar
def log1pmx(t: Float, u: Float) -> Float:
    """log(u) - t, where u = 1 + t. Both are given, as either may have lost the other's digits."""
    if is_cuda_target():
        series = -t * t * _polynomial(LOG_TAIL, t)
        return series if abs(t - _SERIES_CENTER) < _SERIES_RADIUS else fast_log(u) - t
    e, f = _split(u)
    f = t if e == ZERO else f
    return (e * _LN2 + (f - t)) - f * f * _polynomial(LOG_TAIL, f)


@scalar
def stirling_from_one(w: Float) -> tuple[Float, Float]:
    """As `stirling`, from w = 1 / z, for z of at least 1."""
    return w * _polynomial(STIRLING, w), -w * w * _polynomial(_STIRLING_SLOPE, w)


@scalar
def stirling(z: Float) -> tuple[Float, Float]:
    """S(z) = lgamma(z) - (z - 1/2) log(z) + z - log(2 pi) / 2 for z > 0, and its derivative."""
    inverse, small = reciprocal(z), z < ONE
    w = reciprocal(z + ONE) if small else inverse
    rest, slope = stirling_from_one(w)
    step = log(ONE + inverse)  # under 1, go by way of S(z + 1)
    rest += (z + HALF) * step - ONE if small else ZERO
    slope += step - (z + HALF) * inverse * w if small else ZERO
    return rest, slope
