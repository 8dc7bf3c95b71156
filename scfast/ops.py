"""The minibatch stream and the fused kernels, for your own TensorFlow or JAX model.

Call the functions inside `tf.function(jit_compile=True)` or `jax.jit`, on the framework that is
scfast's back end. `device` is where that program runs: "auto", "cpu" or "cuda".
"""

import numpy as np

from scfast.engine.runtime import get_runtime
from scfast.errors import InputError
from scfast.interop.stream import Batch, Minibatches
from scfast.models.interface import CountForm, Likelihood, Minibatch, Tensor

__all__ = ["Batch", "Minibatches", "log1p_product", "negative_binomial"]


def _cells(batch: Batch) -> Minibatch:
    from keras import ops

    indptr, indices, values, weights = map(ops.convert_to_tensor, batch[:4])
    rows = ops.convert_to_tensor(np.arange(weights.shape[0], dtype=np.uint32))
    return Minibatch(indptr, indices, values, rows, None, None, weights, None)


def _check(name: str, tensor: Tensor, *shapes: tuple[int, ...]) -> None:
    """A kernel would read past the end of an array that is too small."""
    if tuple(tensor.shape) not in shapes:
        wanted = " or ".join(map(str, shapes))
        raise InputError(f"{name} must have the shape {wanted}, not {tuple(tensor.shape)}.")


def log1p_product(batch: Batch, weights: Tensor, *, device: str = "auto") -> Tensor:
    """log1p(counts) @ weights, with a gradient for the weights, which are (genes, width)."""
    operations = get_runtime(device).operations
    _check("weights", weights, (batch.genes.shape[0], weights.shape[-1]))
    return operations.project(_cells(batch), None, weights)


def negative_binomial(
    batch: Batch,
    logits: Tensor,
    log_theta: Tensor,
    *,
    constrained: bool = True,
    device: str = "auto",
) -> Likelihood:
    """The mean negative log-likelihood, `loss`, and `each` cell's log-likelihood.

    The mean counts are the cell's library times the softmax of `logits`, or if not `constrained`,
    their exp. `log_theta` is the log dispersion, of each gene or of each cell and gene. `loss` has
    gradients for both, and `each` has none.
    """
    operations, shape = (
        get_runtime(device).operations,
        (batch.weights.shape[0], batch.genes.shape[0]),
    )
    _check("logits", logits, shape)
    _check("log_theta", log_theta, shape[1:], shape)
    log_theta = log_theta[None] if len(log_theta.shape) == 1 else log_theta
    return operations.count_loss(
        _cells(batch), CountForm(False, False, constrained), logits, log_theta
    )
