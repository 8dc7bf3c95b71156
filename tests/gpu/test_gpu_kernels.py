"""The kernels inside XLA, on a real GPU."""

import pytest

import layer_cases
import likelihood_cases as cases
import scipy_likelihoods

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("form", cases.FORMS)
def test_likelihoods_match_scipy(runtime, form):
    run = cases.implementation(runtime, runtime.operations, form)
    if form.constrained != form.inflated:
        cases.check_extremes(scipy_likelihoods, run, form)
    for shape in [(37, 2003), *[(3, 60_000)] * (form in (cases.NB, cases.ZINB))]:
        cases.check_ordinary(scipy_likelihoods, run, form, *shape)


@pytest.mark.parametrize("shape", [(1, 1), (37, 2003)])
def test_the_normal_matches_scipy(runtime, shape):
    cases.check_normal(scipy_likelihoods, runtime, runtime.operations, *shape)


def test_inputs(runtime):
    layer_cases.check_inputs(runtime, runtime.operations, 2003)


@pytest.mark.parametrize("form", [cases.NB, cases.ZINB])
@pytest.mark.parametrize("shape", cases.BIAS_SHAPES)
def test_bias_gradient_with_several_cells_in_a_block(runtime, form, shape):
    cases.check_bias_gradient(scipy_likelihoods, runtime, runtime.operations, form, *shape)


@pytest.mark.parametrize("case", layer_cases.HIDDEN_LAYER_CASES)
def test_batch_norm_relu_and_dropout(runtime, case):
    with runtime.backend.disable_tf32():  # its rounding would hide an error of the kernel
        layer_cases.check_hidden_layer(runtime, runtime.operations, *case)


@pytest.mark.parametrize("shape", layer_cases.MIXTURE_SHAPES)
def test_mixture_kl_matches_numpy(runtime, shape):
    layer_cases.check_mixture_kl(runtime, runtime.operations, *shape)


@pytest.mark.parametrize("shapes", layer_cases.OPTIMIZER_SHAPES)
def test_optimizer_clips_updates_and_skips(runtime, shapes):
    layer_cases.check_optimizer(runtime, runtime.operations, shapes)
