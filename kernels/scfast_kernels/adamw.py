"""The AdamW update of one weight, for both targets."""

import math

import numpy as np

from scfast_kernels.elementary import ONE
from scfast_kernels.jit import Float, scalar


@scalar
def update_element(
    weight: Float, mean: Float, square: Float, gradient: Float, coefficients: tuple[Float, ...]
) -> tuple[Float, Float, Float]:
    """The new weight and its two moments.

    `weight` has had its decay, and `learning_rate` includes the bias correction.
    """
    gradient_scale, learning_rate, beta1, beta2, epsilon = coefficients
    clipped = gradient_scale * gradient
    mean = beta1 * mean + (ONE - beta1) * clipped
    square = beta2 * square + (ONE - beta2) * clipped * clipped
    update = learning_rate * mean / (np.float32(math.sqrt(square)) + epsilon)
    return weight - update, mean, square
