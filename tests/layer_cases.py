"""Check any implementation of the layers against NumPy in float64."""

import numpy as np
from keras import ops
from scipy import sparse

from helpers import minibatch
from scfast.engine.ops_plain import OptimizerEntry, UpdateScalars
from scfast.models import noise
from scfast.models.interface import Dropout, MixtureParameters

# These cover small, padded and large launches of the CUDA kernels.
HIDDEN_LAYER_CASES = [
    (1, 3, 0, 0.2),
    (600, 131, 0, 0.2),
    (4100, 40, 0.2, 0.2),
    (1024, 128, 0, 0.05, False, (10, 8)),
    (1024, 5, 0, 0.05, True, (), 8),
    (1500, 20, 0, 0, True, (3, 60, 2)),
    (17_000, 9, 0, 0.1, False, (70, 5)),
]
MIXTURE_SHAPES = [(1, 1, 1), (1027, 30, 10), (300, 70, 50)]
OPTIMIZER_SHAPES = [[(1,)], [(3,), (2000, 700), (1024,), (5, 205)]]


def normal(seed, *shape):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def close(got, want):
    np.testing.assert_allclose(got, want, rtol=1e-4, atol=1e-5 * (1 + np.abs(want).max()))


def with_gradients(runtime, function, weights, cotangent, cells=()):
    def program(weights, cells):
        def loss(w):
            out = function(w, cells)
            return ops.sum(out * cotangent), out

        return runtime.backend.gradient(loss, weights)

    return runtime.compile(program)(weights, cells)


def check_inputs(runtime, operations, n_genes):
    dense = np.random.default_rng(0).poisson(0.7, (6, n_genes)) * (np.arange(6) != 4)[:, None]
    cells = minibatch(sparse.csr_matrix(dense), [2, 0, 1, 4, 2], np.ones(5))
    x, scales = dense[cells.rows], np.float32([1, 2, 0.5, 3, 4])
    marks = np.arange(n_genes, dtype="f")
    gather = runtime.compile(lambda c, s: (None, operations.gather(c, s, n_genes)))
    np.testing.assert_allclose(gather(cells, scales)[1], np.log1p(x * scales[:, None]), rtol=1e-6)
    unscaled = runtime.compile(lambda c: (None, operations.gather(c, None, n_genes)))
    np.testing.assert_allclose(unscaled(cells)[1], np.log1p(x), rtol=1e-6)
    totals = runtime.compile(lambda c, m: (None, operations.totals(c, m)))(cells, marks)[1]
    np.testing.assert_array_equal(totals.T, [x.sum(axis=1), x @ marks])


def check_gradients(gradients, compute_exact, parameters, cotangent):
    """Compare with complex-step derivatives: at 5 entries of each array, and along all of them."""
    rng = np.random.default_rng(0)
    for name, array in parameters.items():
        indices = np.unique(np.linspace(0, array.size - 1, 5).astype(int))
        directions = [np.arange(array.size).reshape(array.shape) == index for index in indices]
        directions.append(rng.normal(size=array.shape) / np.sqrt(array.size))
        outputs = (compute_exact(parameters | {name: array + 1e-20j * d}) for d in directions)
        expected = np.array([(cotangent * output.imag).sum() / 1e-20 for output in outputs])
        close([(np.asarray(gradients[name]) * d).sum() for d in directions], expected)


def check_hidden_layer(
    runtime,
    operations,
    cell_count,
    unit_count,
    slope,
    rate,
    has_addend=True,
    widths=(),
    feature_count=0,
):
    """`widths` are those of the inputs whose products with a kernel are added."""
    parameters = {"scale": normal(1, unit_count), "shift": normal(2, unit_count)}
    if has_addend:
        parameters["addend"] = 3 + normal(0, cell_count, unit_count)
    for index, width in enumerate(widths):
        parameters[f"input {index}"] = normal(10 + index, cell_count, width)
        parameters[f"kernel {index}"] = normal(20 + index, width, unit_count)
    if feature_count:
        parameters["features"] = normal(5, cell_count, feature_count)
    keys = np.random.default_rng(3).integers(2**32, size=cell_count, dtype=np.uint32)
    cotangent = normal(4, cell_count, unit_count + feature_count)
    compute_mask = runtime.compile(lambda keys: (None, noise.dropout(keys, "a", unit_count, rate)))
    mask = compute_mask(keys)[1]

    def list_products(arrays):
        return [(arrays[f"input {i}"], arrays[f"kernel {i}"]) for i in range(len(widths))]

    def run_layer(arrays, keys):
        terms = arrays.get("addend"), list_products(arrays)
        affine = arrays["scale"], arrays["shift"]
        dropout = Dropout(keys, "a", rate)
        return operations.hidden_layer(*terms, *affine, slope, dropout, arrays.get("features"))

    def compute_preactivation(arrays):
        return arrays.get("addend", 0) + sum(x @ kernel for x, kernel in list_products(arrays))

    def compute_exact(arrays):
        centered = compute_preactivation(arrays) - compute_preactivation(arrays).mean(axis=0)
        value = centered / np.sqrt(np.mean(centered**2, axis=0) + 1e-3)
        value = value * arrays["scale"] + arrays["shift"]
        value = np.where(value.real > 0, value, slope * value) * mask
        return np.hstack([value, arrays["features"]]) if feature_count else value

    gradients, output = with_gradients(
        runtime, lambda *arguments: run_layer(*arguments)[0], parameters, cotangent, keys
    )
    compute_moments = runtime.compile(lambda *given: (None, ops.stack(run_layer(*given)[1:])))
    moments = compute_moments(parameters, keys)[1]
    parameters = {name: array.astype(float) for name, array in parameters.items()}
    preactivation = compute_preactivation(parameters)
    close(output, compute_exact(parameters))
    close(moments, [preactivation.mean(axis=0), preactivation.var(axis=0)])
    check_gradients(gradients, compute_exact, parameters, cotangent)


def check_mixture_kl(runtime, operations, cell_count, component_count, dimension_count):
    parameters = {
        "z": 2 * normal(0, cell_count, dimension_count),
        "std": np.exp(normal(1, cell_count, dimension_count)),
        "means": normal(2, component_count, dimension_count),
        "log_stds": 0.5 * normal(3, component_count, dimension_count),
        "logits": normal(4, component_count),
    }
    if component_count > 1:  # one log std is clipped, and its component explains the first cell
        parameters["log_stds"][0, 0] = -9
        parameters["z"][0] = parameters["means"][0]
    cotangent = normal(5, cell_count)

    def run_operation(arrays, _):
        prior = MixtureParameters(arrays["means"], arrays["log_stds"], arrays["logits"])
        return operations.mixture_kl(arrays["z"], arrays["std"], prior)

    def compute_exact(arrays):
        is_clipped = arrays["log_stds"].real < np.log(1e-3)
        log_stds = np.where(is_clipped, np.log(1e-3), arrays["log_stds"])
        residuals = (arrays["z"][:, None] - arrays["means"]) / np.exp(log_stds)
        joint = arrays["logits"] - (log_stds + residuals**2 / 2).sum(axis=2)
        largest = joint.real.max(axis=1)
        log_prior = largest + np.log(np.exp(joint - largest[:, None]).sum(axis=1))
        log_prior = log_prior - np.log(np.exp(arrays["logits"]).sum())
        return -log_prior - (np.log(arrays["std"]) + 0.5).sum(axis=1)

    gradients, kl = with_gradients(runtime, run_operation, parameters, cotangent)
    parameters = {name: array.astype(float) for name, array in parameters.items()}
    close(kl, compute_exact(parameters))
    check_gradients(gradients, compute_exact, parameters, cotangent)


def check_optimizer(runtime, operations, shapes):
    """Arrays of two dimensions have weight decay, except in their last row."""
    arrays = [
        [normal(4 * index + seed, *shape) ** (2 if seed == 2 else 1) for seed in range(4)]
        for index, shape in enumerate(shapes)
    ]
    norm = np.sqrt(sum(np.sum(gradient.astype(float) ** 2) for *_, gradient in arrays))
    sizes = [(shape[0] - 1) * shape[1] if len(shape) == 2 else 0 for shape in shapes]

    def take_step(arrays, clip_norm, loss):
        entries = [OptimizerEntry(*each, size) for each, size in zip(arrays, sizes, strict=True)]
        scalars = UpdateScalars(clip_norm, 0.01, 0.98, 0.9, 0.99, 1e-8, loss)
        is_applied, results = operations.update_weights(entries, scalars)
        return results, is_applied

    step = runtime.compile(take_step)
    for clip_norm, scale in [(norm / 2, 0.5), (2 * norm, 1)]:
        results, is_applied = step(arrays, np.array(clip_norm, "f"), np.array(1, "f"))
        assert is_applied
        for result, (weights, mean, square, gradient) in zip(results, arrays, strict=True):
            mean = 0.9 * mean + 0.1 * scale * gradient
            square = 0.99 * square + 0.01 * (scale * gradient) ** 2
            decay_factors = np.ones(weights.shape)
            decay_factors[:-1] = 0.98 if weights.ndim == 2 else 1
            weights = decay_factors * weights - 0.01 * mean / np.sqrt(square)
            for actual, expected in zip(result, (weights, mean, square), strict=True):
                close(actual, expected)

    with_nan = [*arrays[:-1], [*arrays[-1][:3], arrays[-1][3] * np.nan]]
    for inputs, clip_norm, loss in [(arrays, 0, 1), (arrays, 1, np.inf), (with_nan, 1, 1)]:
        results, is_applied = step(inputs, np.array(clip_norm, "f"), np.array(loss, "f"))
        assert not is_applied
        for result, before in zip(results, arrays, strict=True):
            np.testing.assert_array_equal(result, before[:3])
