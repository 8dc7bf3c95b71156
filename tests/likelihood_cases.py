"""Check any implementation of the likelihoods against a reference, which is a module."""

import itertools

import numpy as np
from scipy import sparse

from helpers import minibatch
from scfast.models.interface import CountForm, Scaling

COUNTS = [0, 0.25, 1, 2, 17, 1e3, 1e6]
MEANS = [1e-8, 1e-3, 0.7, 20, 1.01e3, 1e6]
DISPERSIONS = [1e-4, 1e-2, 0.9, 1.1, 30, 1e4, 1e8]
FORMS = [CountForm(*flags) for flags in itertools.product([False, True], repeat=3)]
BIAS_SHAPES = [(1100, 2000), (300, 3000), (140, 9000)]  # a CUDA block then takes several cells
NB, ZINB = CountForm(False, False, True), CountForm(False, True, True)


def _runner(runtime, loss):
    def program(parameters, cells, *more):
        return runtime.backend.gradient(
            lambda p: tuple(loss(cells, *more, p["a"], p["b"])), parameters
        )

    compiled = runtime.compile(program)

    def run(x, centre, spread, weights, *more):
        # Stored in reverse, so that a kernel which ignores `rows` fails.
        cells = minibatch(sparse.csr_matrix(x[::-1]), np.arange(len(x))[::-1], weights)
        gradients, log_prob = compiled({"a": centre, "b": spread}, cells, *more)
        return log_prob, np.asarray(gradients["a"]), np.asarray(gradients["b"])

    return run


def implementation(runtime, operations, form):
    def loss(cells, logits, log_theta):
        total, each = operations.count_loss(cells, form, logits, log_theta)
        return total + 0 * log_theta[0, 0], each  # a Poisson twin would give it no gradient

    return _runner(runtime, loss)


def check_extremes(reference, run, form, autodiff=False):
    """Each cell has the gene on trial, and another that makes up its library."""
    for x, mu, theta in itertools.product(COUNTS, MEANS, [1] if form.poisson else DISPERSIONS):
        ballast = max(np.ceil(2 * mu - x), 1)
        logits = [mu / (x + ballast - mu), 1] if form.constrained else [mu, ballast]
        logits = [*np.log(logits), *[-1.5, 0.5] * form.inflated]
        case = [np.array(a, "f") for a in ([[x, ballast]], [logits], np.log([[theta, 1]]), [1])]
        expected = reference.counts(form, *case)
        # No float32 method holds a mean to better than a few parts in a million, so allow for
        # what such a change does to the true answer.
        moved = case[1].astype(np.float64)
        moved[0, : 1 if form.constrained else 2] += 2e-6
        nearby = reference.counts(form, case[0], moved, *case[2:])
        # Automatic differentiation rounds gradients at the size of the counts; the kernels do not.
        slack = [0, *[3e-7 * (x + mu) * autodiff] * 2]
        for got, want, near, more in zip(run(*case), expected, nearby, slack, strict=True):
            allowed = 1e-5 * (1 + np.abs(want).max()) + np.abs(near - want).max() + more
            assert (np.abs(got - want) <= allowed).all(), (x, mu, theta, got, want)


def _ordinary(n_cells, n_genes):
    rng = np.random.default_rng(n_genes)
    x = rng.negative_binomial(0.15, 0.2, (n_cells, n_genes)).astype(np.float32)
    x[:, -1] += 1
    x[0] += 1  # one row is full
    return rng, x, rng.random(n_cells, np.float32) * (np.arange(n_cells) != 1)


def _assert_close(results, expected):
    for got, want in zip(results, expected, strict=True):
        np.testing.assert_allclose(got, want, rtol=2e-5, atol=2e-5 * (1 + np.abs(want).max()))


def check_ordinary(reference, run, form, n_cells, n_genes):
    """With dispersions that the cells share, and with their own."""
    rng, x, weights = _ordinary(n_cells, n_genes)
    logits = rng.normal(0, 2, (n_cells, n_genes * (1 + form.inflated))).astype(np.float32)
    for n_rows in {1, 1 if form.poisson else n_cells}:
        case = x, logits, rng.normal(0, 2, (n_rows, n_genes)).clip(-9).astype("f"), weights
        _assert_close(run(*case), reference.counts(form, *case))


def check_bias_gradient(reference, runtime, operations, form, cell_count, gene_count):
    """The kernel of the output layer is 0, so that a GPU's TF32 product rounds nothing."""
    rng, counts, weights = _ordinary(cell_count, gene_count)
    bias = rng.normal(0, 2, gene_count * (1 + form.inflated)).astype(np.float32)
    log_theta = rng.normal(0, 2, (1, gene_count)).clip(-9).astype(np.float32)
    layer = np.ones((cell_count, 2), np.float32), np.zeros((2, bias.size), np.float32)

    def compute_loss(cells, hidden, kernel, bias, log_theta):
        return operations.count_layer_loss(cells, form, hidden, kernel, bias, log_theta)

    results = _runner(runtime, compute_loss)(counts, bias, log_theta, weights, *layer)
    logits = np.tile(bias, (cell_count, 1))
    log_prob, grad_logits, grad_log_theta = reference.counts(
        form, counts, logits, log_theta, weights
    )
    _assert_close(results, [log_prob, grad_logits.sum(axis=0), grad_log_theta])


def check_normal(reference, runtime, operations, n_cells, n_genes):
    rng, x, weights = _ordinary(n_cells, n_genes)
    shapes = n_cells, n_genes, (n_cells, 3), (3, n_genes), x.shape, n_genes
    *parts, means, log_std = (rng.random(shape, np.float32) for shape in shapes)
    s = Scaling(*parts)
    values = np.log1p(x * s.by_cell[:, None].astype(float)) * s.by_gene - s.factors @ s.centres
    results = _runner(runtime, operations.normal_loss)(x, means, log_std - 1, weights, s)
    _assert_close(results, reference.normal(values, means, log_std - 1, weights))
