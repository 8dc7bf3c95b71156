"""Softmax, library size and count likelihood, with all gradients, in one visit to each cell."""

from functools import cache

import numpy as np

from scfast_kernels.counts import (
    dispersion,
    free_mean,
    gate_terms,
    inflated_zero,
    positive,
    softmax_term,
    zero,
)
from scfast_kernels.cpu.inputs import fetch_row, row_range
from scfast_kernels.cpu.kernel import CpuKernel, share
from scfast_kernels.elementary import ONE, ZERO, from_order, order
from scfast_kernels.jit import INDEX, MATRIX, VECTOR, Array, Float, loop

_LANES = 8


@loop
def _exponentiate(logits: Array) -> Float:
    """Replace logits by the terms of their softmax, and return the sum of those."""
    top = order(logits[0])
    for g in range(logits.size):  # a maximum vectorises on integers, and not on floats
        top = max(top, order(logits[g]))
    largest, total = from_order(top), ZERO
    for g in range(logits.size):
        term = softmax_term(logits[g], largest)
        logits[g] = term
        total += term
    return total


@loop
def _zeros(
    poisson: bool,
    terms: Array,
    scale: Float,
    theta: Array,
    weight: Float,
    d_mu: Array,
    d_theta: Array,
) -> tuple[Float, Float]:
    log_prob, pull = ZERO, ZERO
    for g in range(terms.size):
        value, by_mu, by_theta = zero(poisson, terms[g] * scale, theta[g])
        log_prob += value
        pull += by_mu
        d_mu[g] = by_mu
        d_theta[g] += weight * by_theta
    return log_prob, pull


@loop
def _inflated_zeros(
    poisson: bool,
    terms: Array,
    scale: Float,
    theta: Array,
    weight: Float,
    d_mu: Array,
    d_theta: Array,
    gates: Array,
) -> tuple[Float, Float]:
    log_prob, pull = ZERO, ZERO
    for g in range(terms.size):
        mu = terms[g] * scale
        value, by_mu, by_theta, by_gate = inflated_zero(poisson, mu, theta[g], gates[g])
        log_prob += value
        pull += by_mu
        d_mu[g] = by_mu
        d_theta[g] += weight * by_theta
        gates[g] = weight * by_gate
    return log_prob, pull


@loop
def _positives(
    poisson: bool, x: Array, terms: Array, scale: Float, theta: Array, log_prob: Array, d_mu: Array
) -> None:
    """Each `theta` gives way to its gradient."""
    tiny = False
    for i in range(x.size):
        tiny |= x[i] < ONE
    if tiny:  # two loops, so that whole counts do not pay for fractions
        for i in range(x.size):
            mu = terms[i] * scale
            log_prob[i], d_mu[i], theta[i] = positive(poisson, x[i], mu, theta[i], tiny)
    else:
        for i in range(x.size):
            mu = terms[i] * scale
            log_prob[i], d_mu[i], theta[i] = positive(poisson, x[i], mu, theta[i], tiny)


@loop
def _open_gates(gates: Array) -> Float:
    """Each gate gives way to its gradient."""
    log_prob = ZERO
    for i in range(gates.size):
        value, gates[i] = gate_terms(gates[i])
        log_prob += value
    return log_prob


@loop
def _total(values: Array) -> Float:
    total = ZERO
    for i in range(values.size):
        total += values[i]
    return total


@loop
def _cell(
    form: tuple[bool, bool, bool],
    genes: Array,
    counts: Array,
    theta: Array,
    weight: Float,
    row: Array,
    d_theta: Array,
    work: Array,
) -> Float:
    """One cell's log-likelihood. `row` goes from logits to `weight` times their gradient."""
    (poisson, inflated, constrained), size = form, genes.size
    terms, gates = row[: theta.size], row[theta.size :]
    if constrained:
        inverse = ONE / _exponentiate(terms)
        scale = _total(counts) * inverse
    else:
        inverse, scale = ZERO, ONE
        for g in range(terms.size):
            terms[g] = free_mean(terms[g])

    # The expressed genes are packed together, in whole SIMD vectors. A term of 0 then hides them
    # from the pass that takes every count for a zero.
    d_mu, x, x_terms, x_theta = work[0], work[1], work[2], work[3]
    x_log_prob, x_d_mu, x_gates = work[4], work[5], work[6]
    padded = -(-size // _LANES) * _LANES
    for i in range(size):
        g = genes[i]
        x[i], x_terms[i], x_theta[i], terms[g] = counts[i], terms[g], theta[g], ZERO
    for i in range(size, padded):
        x[i], x_terms[i], x_theta[i] = ONE, ONE, ONE
    _positives(poisson, x[:padded], x_terms, scale, x_theta, x_log_prob, x_d_mu)

    if inflated:
        for i in range(size):
            x_gates[i] = gates[genes[i]]
        log_prob, pull = _inflated_zeros(poisson, terms, scale, theta, weight, d_mu, d_theta, gates)
        log_prob += _open_gates(x_gates[:size])
        for i in range(size):
            gates[genes[i]] = weight * x_gates[i]
    else:
        log_prob, pull = _zeros(poisson, terms, scale, theta, weight, d_mu, d_theta)

    # Through the softmax, each logit loses its share of the pull on all the means.
    pull = (pull + _total(x_d_mu[:size])) * inverse
    for g in range(terms.size):
        terms[g] = weight * (d_mu[g] - terms[g] * pull)
    for i in range(size):
        g = genes[i]
        terms[g] = weight * (x_d_mu[i] - x_terms[i] * pull)
        d_theta[g] += weight * x_theta[i]
    return log_prob + _total(x_log_prob[:size])


@cache
def count_likelihood(poisson: bool, inflated: bool, constrained: bool) -> CpuKernel:
    """Each form is a kernel of its own, so that a run compiles only what it uses."""

    def body(
        task: int,
        tasks: int,
        indptr: Array,
        indices: Array,
        values: Array,
        rows: Array,
        _logits: Array,
        log_theta: Array,
        weights: Array,
        log_prob: Array,
        d_logits: Array,
        d_log_theta: Array,
    ) -> None:
        """Each cell's log-likelihood, and the gradients of their sum under `weights`.

        A row of logits has one for each gene and, if zero-inflated, then a gate for each gene.
        `d_logits` must share their memory. `log_theta` has a row for each cell, and so has its
        gradient, which may share its memory; or it has one row, and the gradient has a term for
        each task.
        """
        n_genes, shared = log_theta.shape[1], log_theta.shape[0] == 1
        work, form = np.empty((8, n_genes + _LANES), np.float32), (poisson, inflated, constrained)
        theta, (first, last) = work[7][:n_genes], share(rows.size, task, tasks)
        for cell in range(first, last):
            d_theta = d_log_theta[task if shared else cell]
            if cell == first or not shared:
                logs = log_theta[0 if shared else cell]
                for g in range(n_genes):
                    theta[g] = dispersion(logs[g])
                d_theta.fill(0)
            fetch_row(indptr, indices, values, rows, cell + 1)
            start, stop = row_range(indptr, rows[cell])
            genes, x, row = indices[start:stop], values[start:stop], d_logits[cell]
            log_prob[cell] = _cell(form, genes, x, theta, weights[cell], row, d_theta, work)

    body.__name__ = "c" * constrained + "zi" * inflated + ("poisson" if poisson else "nb")
    body.__qualname__ = body.__name__ = f"{body.__name__}_likelihood"
    buffers = INDEX, INDEX, VECTOR, INDEX, MATRIX, MATRIX, VECTOR, VECTOR, MATRIX, MATRIX
    return CpuKernel(body, buffers)
