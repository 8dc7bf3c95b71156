"""Priors on the latent. Each gives the KL divergence to it from a diagonal normal posterior."""

import math
from dataclasses import dataclass

import numpy as np
from keras import ops

from scfast.models import noise
from scfast.models.conditions import Conditions
from scfast.models.interface import MixtureParameters, Tensor, Weights
from scfast.models.networks import Normal, Pass, add_covariate_effects, layer, new_tables

MIN_LOG_STD = math.log(1e-3)  # of a mixture's components


def _constrain_parameters(prior: MixtureParameters) -> tuple[Tensor, Tensor, Tensor]:
    """The means, the clipped log stds and the log weights."""
    log_stds = ops.maximum(prior.log_stds, MIN_LOG_STD)
    return prior.means, log_stds, ops.log_softmax(prior.logits, axis=-1)


def _compute_log_joint(prior: MixtureParameters, z: Tensor, std: Tensor = None) -> Tensor:
    """log p(z, component) less its 2 pi, or the mean of that over a normal about z."""
    means, log_stds, log_weights = _constrain_parameters(prior)
    squares = ops.square(z[:, None, :] - means)
    squares = squares if std is None else squares + ops.square(std)[:, None, :]
    offsets = log_weights - ops.sum(log_stds, axis=-1)
    return offsets - 0.5 * ops.sum(squares * ops.exp(-2 * log_stds), axis=2)


def compute_mixture_kl(z: Tensor, posterior_std: Tensor, prior: MixtureParameters) -> Tensor:
    """Each cell's KL divergence, with the component summed out and the prior scored at `z`."""
    entropy = Normal(z, posterior_std).entropy()
    return -entropy - ops.logsumexp(_compute_log_joint(prior, z), axis=1)


@dataclass(frozen=True)
class StandardNormal:
    n_latent: int

    def initial(self, _rng: np.random.Generator) -> Weights:
        return {}

    def kl(self, _run: Pass, q: Normal, _z: Tensor, _hidden: Tensor) -> Tensor:
        return ops.sum(0.5 * (q.mean * q.mean + q.std * q.std - 1) - ops.log(q.std), axis=1)

    def sample(self, run: Pass) -> Tensor:
        return noise.normal(run.cells.keys, "prior", self.n_latent)


@dataclass(frozen=True)
class NormalMixture:
    """Diagonal normals, whose parameters covariates may shift. One of them is a conditional prior.

    The component is summed out, unless a layer on `n_hidden` units of the encoder infers it.
    """

    n_components: int
    n_latent: int
    conditions: Conditions
    n_hidden: int

    def initial(self, rng: np.random.Generator) -> Weights:
        k, shape = self.n_components, (self.n_components, self.n_latent)
        weights = {
            "prior.means": rng.normal(size=shape) * (k > 1),
            "prior.log_stds": np.zeros(shape),
            "prior.logits": np.zeros(k),
        }
        if self.n_hidden:
            weights["component.kernel"] = np.zeros((self.n_hidden, k))
            weights["component.bias"] = np.zeros(k)
        return weights | new_tables("prior", self.conditions, k * (2 * self.n_latent + 1))

    def _parameters(self, run: Pass) -> MixtureParameters:
        """For each cell if there are conditions, and otherwise for all."""
        means, log_stds, logits = (
            run.weights[f"prior.{n}"] for n in ("means", "log_stds", "logits")
        )
        if self.conditions:
            shifts, d = add_covariate_effects(run, "prior", self.conditions), self.n_latent
            shifts = ops.reshape(shifts, (-1, self.n_components, 2 * d + 1))
            means, log_stds = means + shifts[..., :d], log_stds + shifts[..., d:-1]
            logits += shifts[..., -1]
        return MixtureParameters(means, log_stds, logits)

    def log_components(self, run: Pass, q: Normal, hidden: Tensor) -> Tensor:
        """The posterior of the component. With no network it is the best that ignores z."""
        if self.n_hidden:
            return ops.log_softmax(layer(run, "component", hidden), axis=1)
        return ops.log_softmax(_compute_log_joint(self._parameters(run), *q), axis=1)

    def kl(self, run: Pass, q: Normal, z: Tensor, hidden: Tensor) -> Tensor:
        """Exact with a network. Without one, the prior is scored at the sample `z`."""
        prior = self._parameters(run)
        if not self.n_hidden:
            compute_kl = compute_mixture_kl if self.conditions else run.operations.mixture_kl
            return compute_kl(z, q.std, prior)
        log_q = self.log_components(run, q, hidden)
        return (
            ops.sum(ops.exp(log_q) * (log_q - _compute_log_joint(prior, *q)), axis=1) - q.entropy()
        )

    def sample(self, run: Pass) -> Tensor:
        """Of a prior with no conditions."""
        means, log_stds, log_weights = _constrain_parameters(self._parameters(run))
        keys = run.cells.keys
        gumbel = -ops.log(-ops.log(noise.uniform(keys, "component", self.n_components)))
        chosen = ops.argmax(log_weights + gumbel, axis=1)
        picked = Normal(
            ops.take(means, chosen, axis=0), ops.exp(ops.take(log_stds, chosen, axis=0))
        )
        return picked.sample(keys, "prior")
