"""Log-normalised and standardised values of a minibatch, from the statistics of training cells."""

from keras import ops

from scfast.models.interface import Scaling, Tensor, Weights

_TINY = 1e-6


def library_score(statistics: Weights, library: Tensor) -> Tensor:
    mean, std = statistics["data.log_library"][0], statistics["data.log_library"][1]
    return (ops.log1p(library) - mean) / std


def scaling(statistics: Weights, library: Tensor, mitochondrial: Tensor) -> Scaling:
    size = ops.maximum(library, _TINY)
    raw = ops.stack([ops.ones_like(library), library, mitochondrial / size], axis=1)
    factors = (raw - statistics["data.factors"][0]) / statistics["data.factors"][1]
    by_cell = statistics["data.median_library"] / size
    return Scaling(by_cell, statistics["data.by_gene"], factors, statistics["data.centres"])


def centres_of(s: Scaling) -> Tensor:
    """Not as a product, which a GPU would round to TF32."""
    return sum(s.factors[:, i, None] * s.centres[i] for i in range(s.centres.shape[0]))


def undone(values: Tensor, s: Scaling) -> Tensor:
    """As counts at the median library."""
    logs = ops.divide_no_nan(values + centres_of(s), s.by_gene)
    return ops.expm1(ops.clip(logs, 0.0, 25.0))
