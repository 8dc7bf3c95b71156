import numpy as np
import pytest
from keras import ops
from scipy import sparse

from helpers import minibatch
from layer_cases import (
    check_hidden_layer,
    check_mixture_kl,
    check_optimizer,
    close,
    normal,
    with_gradients,
)
from scfast.engine import backend
from scfast.engine.runtime import Runtime

pytestmark = pytest.mark.backend


@pytest.fixture(scope="module", params=["fused", "plain"])
def runtime(request):
    return Runtime(backend.load(), "cpu", request.param)


@pytest.mark.parametrize(
    ("n_cells", "n_genes", "width", "density"),
    [
        (1, 1, 1, 1),
        (5, 13, 3, 0.9),
        (70, 1203, 37, 0.1),
        (300, 600, 128, 0.03),
        (40, 700, 80, 0.7),
        (530, 1001, 300, 0.05),
    ],
)
def test_totals_and_first_layer(runtime, n_cells, n_genes, width, density):
    rng = np.random.default_rng(0)
    dense = (rng.random((50, n_genes)) < density) * rng.integers(1, 70_000, (50, n_genes))
    dense[3] = 0
    rows = np.append(rng.integers(50, size=n_cells - 1), 3 if n_cells > 1 else 0)
    cells = minibatch(sparse.csr_matrix(dense), rows, np.ones(n_cells))
    scales, marks = 0.5 + rng.random(n_cells, "f"), rng.random(n_genes, "f")
    x, operations = np.log1p(dense[rows] * scales[:, None]), runtime.operations
    w, g = normal(1, n_genes, width), normal(2, n_cells, width)
    totals = runtime.compile(lambda c, m: (None, operations.totals(c, m)))(cells, marks)[1]
    close(totals.T, [dense[rows].sum(axis=1), dense[rows] @ marks])
    gradients, out = with_gradients(
        runtime, lambda p, c: operations.project(*c, p["w"]), {"w": w}, g, (cells, scales)
    )
    close(out, x @ w)
    close(gradients["w"], x.T @ g)
    close(runtime.compile(lambda *c: (None, operations.gather(*c, n_genes)))(cells, scales)[1], x)


@pytest.mark.parametrize(
    "shape",
    [(1, 1, 1), (7, 5, 3), (128, 128, 2000), (531, 37, 777), (9, 300, 70), (1700, 20, 1100)],
)
def test_output_layer(runtime, shape):
    n, k, m = shape
    p, g = {"x": normal(0, n, k), "w": normal(1, k, m), "b": normal(2, m)}, normal(3, n, m)
    p["x"][0], p["x"][:, 0] = np.abs(p["x"][0]), np.abs(p["x"][:, 0])  # lists with no zeros
    gradients, out = with_gradients(
        runtime, lambda p, _: runtime.operations.dense(ops.relu(p["x"]), p["w"], p["b"]), p, g
    )
    x, w, b = (p[name].astype(np.float64) for name in "xwb")
    close(out, x.clip(0) @ w + b)
    close(gradients["x"], g @ w.T * (x > 0))
    close(gradients["w"], x.clip(0).T @ g)
    close(gradients["b"], g.sum(axis=0))


@pytest.mark.parametrize(
    "case",
    [
        (1, 3, 0, 0.2),
        (5, 7, 0.2, 0.2),
        (600, 131, 0, 0.2),
        (70, 40, 0.2, 0.2),
        (70, 40, 0, 0, False, (10, 3)),
        (70, 4, 0, 0.2, True, (), 6),
    ],
)
def test_batch_norm_relu_and_dropout(runtime, case):
    check_hidden_layer(runtime, runtime.operations, *case)


def test_mixture_kl_matches_numpy(runtime):
    check_mixture_kl(runtime, runtime.operations, 37, 5, 3)


def test_optimizer_clips_updates_and_skips(runtime):
    check_optimizer(runtime, runtime.operations, [(3,), (1001, 131)])


def test_a_buffer_of_the_wrong_type_never_reaches_a_kernel():
    runtime = Runtime(backend.load(), "cpu", "fused")
    cells = minibatch(sparse.csr_matrix(np.eye(2)), [0], [1])._replace(values=np.ones(2, np.int32))
    with pytest.raises(TypeError, match="scfast_cpu_totals takes"):
        runtime.compile(lambda c: (None, runtime.operations.totals(c, ops.ones(2))))(cells)
