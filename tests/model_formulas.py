"""A small model with random weights, and its networks written again in NumPy in float64."""

import numpy as np
import pytest
from keras import ops
from scipy import sparse, special, stats

from helpers import minibatch
from scfast.data.summary import gene_totals, scales
from scfast.engine.runtime import get_runtime
from scfast.models import noise
from scfast.models.assembly import assemble
from scfast.models.networks import Pass
from scfast.models.presets import resolve

KEYS = np.random.default_rng(0).integers(2**32, size=20_000, dtype=np.uint32)


def compute(function, *arguments):
    return get_runtime("cpu").compile(lambda *a: (None, function(*a)))(*arguments)[1]


def scaled(x, settings, mitochondrial):
    library = x.sum(axis=1)
    if settings.input == "counts":
        return np.log1p(x)
    logs = np.log1p(x / library[:, None] * np.median(library))
    if settings.input == "log-normalised":
        return logs
    factors = [np.ones(len(x)), *[library, x @ mitochondrial / library] * settings.regress_out]
    rest = logs - np.transpose(factors) @ np.linalg.lstsq(np.transpose(factors), logs)[0]
    return rest / rest.std(axis=0, ddof=1)


class Case:
    """20 cells, the last two of them filler, with categories a and b and a number n."""

    N_TRAINING = 500
    ANNEALING = 0.8

    def __init__(self, preset, training=True, n_categories=3, **settings):
        rng, self.training, self._noise = np.random.default_rng(0), training, {}
        small = {"n_hidden": 12, "n_latent": 3, "dropout": 0, "decoder_dropout": 0}
        self.settings = s = resolve(preset, small | settings)
        self.sizes = {"a": n_categories, "b": 2}
        self.family = assemble(s, 30, (*self.sizes.items(), ("n", 0)))
        self.x, marks = rng.poisson(0.8, (20, 30)).astype(float), np.arange(30) < 4
        self.values, chunks = scaled(self.x, s, marks), [sparse.csr_matrix(self.x)]
        summary = gene_totals(chunks) | scales(lambda: chunks, marks, s.input, s.regress_out)
        summary["homogeneity"] = self.homogeneity = np.resize([0, 0.7, 0.1], n_categories + 2)
        weights, statistics = self.family.initial(rng, summary | {"n_cells": self.N_TRAINING})
        self.weights, self.statistics = (
            {
                name: a if "data." in name else (a + rng.uniform(-0.3, 0.3, a.shape)).astype("f")
                for name, a in part.items()
            }
            for part in (weights, statistics)
        )
        if s.objective == "comp":  # so that some conditions lie apart, and others do not
            self.weights["encoder.categories"][::2] *= 10
        self.exact = {name: array.astype(float) for name, array in self.weights.items()}
        self.codes = {name: rng.integers(size, size=20) for name, size in self.sizes.items()}
        self.numeric, self.keys = rng.random((20, 1), "f"), KEYS[:20]
        self.shares = (np.arange(20) < 18) / 18
        codes = np.int32([self.codes["a"], self.codes["b"] + n_categories]).T.copy()
        cells = minibatch(chunks[0], range(20), self.shares)
        self.cells = cells._replace(codes=codes, numeric=self.numeric, keys=self.keys)
        self.lower_covariates = s.z1_covariates if s.hierarchical else s.latent_covariates or "abn"

    def noise(self, keys, name, width=3, kind=noise.normal):
        if (key := (keys.tobytes(), name)) not in self._noise:
            self._noise[key] = compute(lambda k: kind(k, name, width), keys).astype(float)
        return self._noise[key]

    def encode_covariates(self, covariates, rows):
        """One-hot and numeric columns, taken from the cells at `rows`."""
        sizes = {name: size for name, size in self.sizes.items() if name in covariates}
        one_hot = [np.eye(size)[self.codes[name][rows]] for name, size in sizes.items()]
        return one_hot, [self.numeric[rows]] * ("n" in covariates)

    def decode(self, w, name, z, covariates):
        """The decoder's last hidden layer, with the features of an interaction penalty."""
        if not (self.settings.interaction_penalty and covariates):
            return self.stack(w, name, z, covariates)
        hidden_rows = offset_rows = np.arange(20)
        if self.training:
            draws = self.noise(self.keys, f"{name} swaps", 1, noise.uniform)[:, 0]
            odds = self.settings.interaction_penalty * self.ANNEALING**2
            starts = {"a": 0, "b": self.sizes["a"]}
            rates = [self.homogeneity[self.codes[c] + starts[c]] for c in starts if c in covariates]
            is_offset_swapped = draws < np.max([0 * draws, *rates], axis=0) * self.ANNEALING**0.5
            is_hidden_swapped = is_offset_swapped | (draws < odds / (1 + odds))
            assert 0 < is_hidden_swapped.sum() < 20
            hidden_rows = hidden_rows - is_hidden_swapped
            offset_rows = offset_rows - is_offset_swapped
        one_hot, numbers = self.encode_covariates(covariates, offset_rows)
        if (table := w.get(f"{name}_offsets.categories")) is not None:
            one_hot = [np.hstack(one_hot) @ table]
        hidden = self.stack(w, name, z, covariates, hidden_rows)
        return np.hstack([hidden, *(3 * x for x in one_hot), *numbers])

    def conditioned(self, w, name, covariates, library=False, rows=slice(None)):
        hot, numbers = self.encode_covariates(covariates, rows)
        numbers += [stats.zscore(np.log1p(self.x.sum(axis=1)))[:, None]] * library
        parts = {"categories": hot, "numeric": numbers}
        return sum(np.hstack(x) @ w[f"{name}.{kind}"] for kind, x in parts.items() if x)

    def stack(self, w, name, x, covariates, rows=slice(None)):
        s = self.settings
        for i in range(s.n_layers):
            layer = f"{name}.{i}"
            x = x @ w[f"{layer}.kernel"]
            if i == 0 and (s.encode_covariates or "encoder" not in name):
                library = s.library_covariate and name in ("encoder", "decoder")
                x = x + self.conditioned(w, name, covariates, library, rows)
            mean, variance = (self.statistics[f"{layer}.{kind}"] for kind in ("mean", "variance"))
            if self.training:
                mean, variance = x.mean(axis=0), x.var(axis=0)
            x = (x - mean) / np.sqrt(variance + 1e-3) * w[f"{layer}.scale"] + w[f"{layer}.shift"]
            x = np.maximum(x, s.leak * x)
        return x

    def normal(self, w, name, hidden):
        out = hidden @ w[f"{name}.kernel"] + w[f"{name}.bias"]
        if self.settings.posterior_std or self.settings.deterministic:
            return out, np.full(out.shape, self.settings.posterior_std)
        return out[:, :3], np.logaddexp(0, out[:, 3:]) + 1e-4

    def encode(self, w, keys):
        hidden = self.stack(w, "encoder", self.values, self.lower_covariates)
        q = self.normal(w, "latent", hidden)
        return q, q[0] + q[1] * self.noise(keys, "z"), hidden

    def reconstruction(self, w, z, covariates):
        s, x, hidden = self.settings, self.x, self.decode(w, "decoder", z, covariates)
        logits, gates = np.split(hidden @ w["output.kernel"] + w["output.bias"], [30], axis=1)
        if s.likelihood == "normal":
            std = np.exp(w["output.log_std"]) if s.variance == "learnt" else 1
            return -stats.norm.logpdf(self.values, logits, std).sum(axis=1)
        mu = (
            special.softmax(logits, axis=1) * x.sum(1)[:, None] if s.constrained else np.exp(logits)
        )
        if s.likelihood in ("poisson", "zip"):
            log_prob = stats.poisson.logpmf(x, mu)
        else:
            if s.dispersion == "gene-cell":
                theta = np.exp(hidden @ w["dispersion.kernel"] + w["dispersion.bias"])
            else:
                by_batch = self.conditioned(w, "dispersion", "a" * (s.dispersion == "gene-batch"))
                theta = np.exp(w["output.log_theta"] + by_batch)
            log_prob = stats.nbinom.logpmf(x, theta, theta / (theta + mu))
        if s.likelihood.startswith("zi"):
            extra = special.expit(gates)
            log_prob = np.log(extra * (x == 0) + (1 - extra) * np.exp(log_prob))
        return -log_prob.sum(axis=1)

    def _pass(self, weights, statistics, cells):
        operations = get_runtime("cpu").operations
        return Pass(weights, statistics, cells, operations, self.training, annealing=self.ANNEALING)

    def losses(self):
        def program(*given):
            return ops.stack(self.family.losses(self._pass(*given)))

        return compute(program, self.weights, self.statistics, self.cells)

    def check(self, phase, pace, expected):
        """The phase's figures, and its gradient against finite differences of the formula."""
        runtime, rng = get_runtime("cpu"), np.random.default_rng(1)

        def program(weights, *rest):
            own = {name: w for name, w in weights.items() if name.startswith(phase.parts)}
            return runtime.backend.gradient(
                lambda w: phase.loss(self._pass(weights | w, *rest), pace), own
            )

        gradients, figures = runtime.backend.jit(program, "cpu")(
            self.weights, self.statistics, self.cells
        )
        figures = {name: float(value) for name, value in figures.items()}
        assert figures == pytest.approx(expected(self.exact)[1], rel=1e-4, abs=1e-5)
        for name, gradient in gradients.items():
            step = 1e-7 * rng.normal(size=self.exact[name].shape)
            up, down = (
                expected(self.exact | {name: self.exact[name] + s})[0] for s in (step, -step)
            )
            slope = np.sum(np.asarray(gradient) * step) / 1e-7
            assert slope == pytest.approx((up - down) / 2e-7, rel=3e-3, abs=1e-3), name
        return set(gradients)
