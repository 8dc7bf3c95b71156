"""Random numbers as a hash of a cell's key.

A cell's noise is then the same on every back end and in any minibatch, needs no state, and fuses
into the operation that uses it.
"""

import math
import zlib

import numpy as np
from keras import ops

from scfast.models.interface import Tensor
from scfast_kernels.hashing import FIRST_MULTIPLIER, SECOND_MULTIPLIER


def _word(value: object) -> Tensor:
    return ops.convert_to_tensor(np.asarray(value, np.uint32))


def mix(x: Tensor) -> Tensor:
    """The hash of `scfast_kernels.hashing`, on tensors."""
    x = (x ^ ops.right_shift(x, _word(16))) * _word(FIRST_MULTIPLIER)
    x = (x ^ ops.right_shift(x, _word(15))) * _word(SECOND_MULTIPLIER)
    return x ^ ops.right_shift(x, _word(16))


def other_keys(keys: Tensor, number: int) -> Tensor:
    return mix(keys + _word(number * 0x9E3779B9 % 2**32))


def make_salts(name: str, width: int) -> Tensor:
    """(1, width) random words, to add to the cells' keys. Each `name` has its own."""
    return _word(np.random.default_rng(zlib.crc32(name.encode())).integers(2**32, size=(1, width)))


def compute_dropout_threshold(rate: float) -> int:
    """A unit is dropped if its random word is below this."""
    return int(rate * 2**32)


def _bits(keys: Tensor, name: str, width: int) -> Tensor:
    """(cells, width) random words; each `name` has its own stream."""
    return mix(keys[:, None] + make_salts(name, width))


def dropout(keys: Tensor, name: str, width: int, rate: float) -> Tensor:
    """Factors that are 0 at the given rate, and have a mean of 1."""
    if not rate:
        return ops.ones((keys.shape[0], width), "float32")
    kept = _bits(keys, name, width) >= _word(compute_dropout_threshold(rate))
    return ops.cast(kept, "float32") * (1 / (1 - rate))


def uniform(keys: Tensor, name: str, width: int) -> Tensor:
    """Between 0 and 1, and never either."""
    top = ops.cast(ops.right_shift(_bits(keys, name, width), _word(9)), "float32")
    return (top + 0.5) * 2.0**-23


def normal(keys: Tensor, name: str, width: int) -> Tensor:
    return math.sqrt(2) * ops.erfinv(2 * uniform(keys, name, width) - 1)
