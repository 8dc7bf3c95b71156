"""Which genes of a (samples, genes) matrix are tested, and what counts as no change."""

import numpy as np

from scfast_kernels.jit import Array

_MIN_COUNT = 1.5  # at the median library size
_MIN_TOTAL_COUNT = 15
_MAX_REQUIRED_SAMPLES = 10
_MIN_REFERENCE_COUNT = 5  # expected, for a gene to count toward a size factor
_MIN_REFERENCE_GENES = 50
_MAX_REFERENCE_GENES = 2000
_BIWEIGHT_CUTOFF = 3.0
_BIWEIGHT_ITERATIONS = 30
_STD_PER_MAD = 1.4826


def select_expressed_genes(counts: Array, smaller_group_size: int) -> Array:
    """A mask of the genes that enough samples express to make up the smaller group.

    It does not depend on which samples those are, so it does not bias the test.
    """
    libraries = counts.sum(axis=1, keepdims=True) + 1
    expressing_counts = (counts > _MIN_COUNT * libraries / np.median(libraries)).sum(axis=0)
    is_expressed = expressing_counts >= min(smaller_group_size, _MAX_REQUIRED_SAMPLES)
    return is_expressed & (counts.sum(axis=0) >= _MIN_TOTAL_COUNT)


def compute_size_factors(counts: Array) -> Array:
    """Each sample's median ratio to the geometric mean of the samples, scaled to a mean of 1.

    A sample uses the genes that are abundant enough for its depth, so zeros need no special case.
    """
    libraries = counts.sum(axis=1) + 1
    abundances = (1 / libraries) @ counts / len(counts)
    genes = np.argsort(-abundances, kind="stable")[:_MAX_REFERENCE_GENES]
    log_fractions = np.log((counts[:, genes] + 0.5) / libraries[:, None])
    is_usable = libraries[:, None] * abundances[genes] >= _MIN_REFERENCE_COUNT
    is_usable[:, :_MIN_REFERENCE_GENES] = True
    reference = (log_fractions * is_usable).sum(axis=0) / np.maximum(is_usable.sum(axis=0), 1)
    log_ratios = np.nanmedian(np.where(is_usable, log_fractions - reference, np.nan), axis=1)
    size_factors = libraries * np.exp(log_ratios)
    return size_factors / size_factors.mean()


def estimate_null_effect(effects: Array, errors: Array) -> float:
    """The effect of the unchanged genes, by Tukey's biweight.

    A median ratio is biased when most changes have one sign, and many samples would make that bias
    significant in every other gene.
    """
    center = float(np.median(effects))
    scale = max(_STD_PER_MAD * np.median(abs(effects - center) / errors), 1)
    # A few abundant genes must not outweigh all the others.
    precisions = 1 / np.maximum(errors, np.median(errors)) ** 2
    for _ in range(_BIWEIGHT_ITERATIONS):
        distances = (effects - center) / (_BIWEIGHT_CUTOFF * scale * errors)
        center = float(np.average(effects, weights=precisions * (1 - distances**2).clip(0) ** 2))
    return center
