"""A category is homogeneous if it holds one population, and for no other reason."""

import numpy as np
import pytest
from scipy import sparse

from scfast.data.cells import Cells, Encoded
from scfast.data.disk import Scratch
from scfast.data.homogeneity import estimate_homogeneity
from scfast.data.packed import pack

CELL_COUNT = 2400
TYPES = np.arange(CELL_COUNT) % 5
BATCHES = np.arange(CELL_COUNT) // 600


def estimate(types, *columns, depths=1000.0):
    rng = np.random.default_rng(0)
    profiles = np.exp(rng.normal(size=300) + rng.normal(size=(5, 300)))
    means = (profiles / profiles.sum(axis=1, keepdims=True))[types] * np.reshape(depths, (-1, 1))
    counts = sparse.csr_matrix(rng.poisson(means))
    packed = pack([(slice(None), counts)], counts.shape, Scratch()).loaded()
    codes = np.stack(columns, axis=1).astype(np.int32)
    cells = Cells(packed, Encoded(codes, np.empty((CELL_COUNT, 0), np.float32)))
    return estimate_homogeneity(cells, np.arange(CELL_COUNT, dtype=np.int32), codes.max() + 1)


def test_only_the_sorted_category_of_two_covariates_is_homogeneous():
    lanes = 4 + np.arange(CELL_COUNT) % 2
    assert estimate(np.where(BATCHES == 2, 3, TYPES), BATCHES, lanes).tolist() == [0, 0, 1, 0, 0, 0]


@pytest.mark.parametrize("depth_ratio", [0.1, 10])
def test_library_size_does_not_make_a_category_homogeneous(depth_ratio):
    depths = np.where(BATCHES == 1, 1000 * depth_ratio, 1000)
    assert not estimate(TYPES, BATCHES, depths=depths).any()


def test_batches_of_the_same_single_population_are_not_homogeneous():
    assert not estimate(0 * TYPES, BATCHES).any()


@pytest.mark.parametrize("category_size", [1, 2, 8])
def test_small_random_categories_are_rarely_homogeneous(category_size):
    batches = np.random.default_rng(1).permutation(CELL_COUNT) // category_size
    assert estimate(TYPES, batches).mean() < 0.02
