"""The likelihoods in plain `keras.ops`: the twins of the fused kernels.

They use the kernels' forms (see `scfast_kernels.negative_binomial`), and leave the gradients to
the back end.
"""

import math

from keras import ops

from scfast.models.interface import CountForm, Tensor
from scfast_kernels import counts, normal
from scfast_kernels.elementary import LOG_TAIL, STIRLING


def _polynomial(coefficients: tuple[Tensor, ...], x: Tensor) -> Tensor:
    total: Tensor = float(coefficients[-1])
    for coefficient in coefficients[-2::-1]:
        total = total * x + float(coefficient)
    return total


def _log1pmx(t: Tensor, log_u: Tensor) -> Tensor:
    near = ops.abs(t) < 0.25
    small = ops.where(near, t, 0.0)
    return ops.where(near, -small * small * _polynomial(LOG_TAIL, small), log_u - t)


def _stirling(z: Tensor) -> Tensor:
    w, low = 1 / ops.where(z < 1, z + 1, z), ops.minimum(z, 1.0)
    step = ops.where(z < 1, (low + 0.5) * ops.log1p(1 / low) - 1, 0.0)
    return w * _polynomial(STIRLING, w) + step


def negative_binomial(x: Tensor, log_mu: Tensor, theta: Tensor) -> Tensor:
    mu, count = ops.exp(log_mu), ops.where(x > 0, x, 1.0)
    n, inverse = count + theta, 1 / (theta + mu)
    d, log_ratio = (count - mu) * inverse, ops.log(n * inverse)
    positive = (
        theta * _log1pmx(d, log_ratio)
        + count * _log1pmx(-theta * d / count, log_ratio + log_mu - ops.log(count))
        + 0.5 * ops.log(theta / (2 * math.pi * n * count))
        + (_stirling(n) - _stirling(theta) - _stirling(count))
    )
    return ops.where(x > 0, positive, -theta * ops.log1p(mu / theta))


def poisson(x: Tensor, log_mu: Tensor) -> Tensor:
    mu, count = ops.exp(log_mu), ops.where(x > 0, x, 1.0)
    deviance = count * _log1pmx((mu - count) / count, log_mu - ops.log(count))
    return ops.where(x > 0, deviance - 0.5 * ops.log(2 * math.pi * count) - _stirling(count), -mu)


def _bounded(x: Tensor, least: Tensor, most: Tensor) -> Tensor:
    """Unlike a clip, it passes the gradient on."""
    return x + ops.stop_gradient(ops.relu(float(least) - x) - ops.relu(x - float(most)))


def bounded_log_theta(log_theta: Tensor) -> Tensor:
    return _bounded(log_theta, counts.LEAST_LOG_THETA, counts.MOST_LOG_THETA)


def bounded_log_std(log_std: Tensor) -> Tensor:
    return _bounded(log_std, normal.LEAST_LOG_STD, normal.MOST_LOG_STD)


def log_rates(logits: Tensor, constrained: bool) -> Tensor:
    """Log shares of the library if `constrained`, and else log means."""
    logs = ops.log_softmax(logits, axis=1) if constrained else logits
    return _bounded(logs, counts.LEAST_LOGIT, counts.MOST_LOGIT)


def normal_log_prob(x: Tensor, means: Tensor, log_std: Tensor) -> Tensor:
    log_std = bounded_log_std(log_std)
    squares = ops.square((x - means) * ops.exp(-log_std))
    return -ops.sum(0.5 * squares + log_std + float(normal.HALF_LOG_TWO_PI), axis=1)


def count_log_prob(x: Tensor, form: CountForm, logits: Tensor, log_theta: Tensor) -> Tensor:
    """Each cell's log-likelihood."""
    n_genes = x.shape[1]
    library = ops.sum(x, axis=1) if form.constrained else ops.ones(x.shape[0], "float32")
    log_mu = log_rates(logits[:, :n_genes], form.constrained)
    log_mu += ops.log(ops.where(library > 0, library, 1.0))[:, None]
    if form.poisson:
        log_prob = poisson(x, log_mu)
    else:
        log_prob = negative_binomial(x, log_mu, ops.exp(bounded_log_theta(log_theta)))
    if form.inflated:
        gate = logits[:, n_genes:]
        # log(exp(gate) + P(0)), from the larger of the two so that nothing cancels
        zero = ops.where(
            gate > log_prob,
            gate + ops.softplus(log_prob - gate),
            log_prob + ops.softplus(gate - log_prob),
        )
        log_prob = ops.where(x > 0, log_prob, zero) - ops.softplus(gate)
    return ops.where(library > 0, ops.sum(log_prob, axis=1), 0.0)
