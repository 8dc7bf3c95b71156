"""The last layer of a decoder: the distribution that it gives to a cell's counts."""

from dataclasses import dataclass

import numpy as np
from keras import ops

from scfast.models import noise, transform
from scfast.models.conditions import Conditions
from scfast.models.interface import CountForm, Likelihood, Scaling, Tensor, Weights
from scfast.models.likelihood import bounded_log_std, bounded_log_theta, log_rates
from scfast.models.networks import Pass, add_covariate_effects, layer, new_layer, new_tables

_FIRST_GATE = -3.0  # few extra zeros
OFFSETS = "offsets.lookup"  # of each gene, by category; only an adapted model has them


def _last_layer(run: Pass, hidden: Tensor) -> Tensor:
    out = layer(run, "output", hidden)
    if OFFSETS not in run.weights:
        return out
    offsets = ops.sum(ops.take(run.weights[OFFSETS], run.cells.codes, axis=0), axis=1)
    return out + ops.pad(offsets, [[0, 0], [0, out.shape[1] - offsets.shape[1]]])


@dataclass(frozen=True)
class CountOutput:
    n_genes: int
    form: CountForm
    dispersion: str
    batch: Conditions
    knows_library: bool  # as a covariate
    takes_counts = True

    def initial(self, rng: np.random.Generator, n_hidden: int, summary: Weights) -> Weights:
        """It starts at the mean cell."""
        totals, zeros = summary["totals"] + 0.5, np.zeros(self.n_genes)
        bias = np.log(totals / (totals.mean() if self.form.constrained else summary["n_summed"]))
        bias = np.concatenate([bias, zeros + _FIRST_GATE]) if self.form.inflated else bias
        weights = new_layer(rng, "output", n_hidden, bias)
        if self.form.poisson:
            return weights
        if self.dispersion == "gene-cell":
            first = np.zeros((n_hidden, self.n_genes))
            return weights | {"dispersion.kernel": first, "dispersion.bias": zeros}
        if self.dispersion == "gene-batch":
            weights |= new_tables("dispersion", self.batch, self.n_genes)
        return weights | {"output.log_theta": zeros}

    def _log_theta(self, run: Pass, hidden: Tensor) -> Tensor:
        if self.form.poisson:
            return ops.zeros((1, self.n_genes), "float32")
        if self.dispersion == "gene-cell":
            return layer(run, "dispersion", hidden)
        by_batch = self.batch if self.dispersion == "gene-batch" else Conditions()
        shared = run.weights["output.log_theta"][None, :]
        return add_covariate_effects(run, "dispersion", by_batch, shared)

    def loss(self, run: Pass, hidden: Tensor) -> Likelihood:
        log_theta = self._log_theta(run, hidden)
        if OFFSETS in run.weights:
            logits = _last_layer(run, hidden)
            return run.operations.count_loss(run.cells, self.form, logits, log_theta)
        weights = run.weights["output.kernel"], run.weights["output.bias"]
        return run.operations.count_layer_loss(run.cells, self.form, hidden, *weights, log_theta)

    def parameters(self, run: Pass, hidden: Tensor, own_library: Tensor) -> list[Tensor]:
        """The mean at the library of `run`, theta (infinite for a Poisson), and P(extra zero)."""
        logits = _last_layer(run, hidden)
        mu = ops.exp(log_rates(logits[:, : self.n_genes], self.form.constrained))
        if self.form.constrained:
            mu *= run.library[:, None]
        elif not self.knows_library:
            mu *= ops.where(own_library > 0, run.library / own_library, 1.0)[:, None]
        theta = ops.exp(bounded_log_theta(self._log_theta(run, hidden)))
        theta = ops.broadcast_to(theta * np.inf if self.form.poisson else theta, mu.shape)
        gate = ops.sigmoid(logits[:, self.n_genes :]) if self.form.inflated else 0 * mu
        return [mu, theta, gate]

    def predict(self, run: Pass, hidden: Tensor, own_library: Tensor, drawn: bool) -> list[Tensor]:
        """Expected counts or, for a draw, the parameters from which the host makes it."""
        mu, theta, gate = self.parameters(run, hidden, own_library)
        return [mu, theta, gate] if drawn else [mu * (1 - gate)]


@dataclass(frozen=True)
class NormalOutput:
    n_genes: int
    learnt_variance: bool
    takes_counts = False

    def initial(self, rng: np.random.Generator, n_hidden: int, summary: Weights) -> Weights:
        spread = {"output.log_std": np.zeros(self.n_genes)} if self.learnt_variance else {}
        return new_layer(rng, "output", n_hidden, summary["means"]) | spread

    def _parts(self, run: Pass, hidden: Tensor) -> tuple[Scaling, Tensor, Tensor]:
        assert run.scaling
        log_std = run.weights.get("output.log_std", ops.zeros(self.n_genes, "float32"))
        return run.scaling, _last_layer(run, hidden), log_std

    def loss(self, run: Pass, hidden: Tensor) -> Likelihood:
        return run.operations.normal_loss(run.cells, *self._parts(run, hidden))

    def parameters(self, run: Pass, hidden: Tensor, _own_library: Tensor) -> list[Tensor]:
        """The mean and standard deviation of the scaled values."""
        _, means, log_std = self._parts(run, hidden)
        return [means, ops.broadcast_to(ops.exp(bounded_log_std(log_std)), means.shape)]

    def predict(self, run: Pass, hidden: Tensor, _own_library: Tensor, drawn: bool) -> list[Tensor]:
        """The mean or a draw, taken back to the scale of counts."""
        scaling, values, log_std = self._parts(run, hidden)
        if drawn:
            values += ops.exp(bounded_log_std(log_std)) * noise.normal(
                run.cells.keys, "x", self.n_genes
            )
        size = run.library / run.statistics["data.median_library"]
        return [transform.undone(values, scaling) * size[:, None]]
