"""Each term of each variational loss against a formula written apart from it, in float64."""

import numpy as np
import pytest
from scipy import special, stats

from model_formulas import KEYS, Case, compute
from scfast.models import noise
from scfast.models.phases import Pace

pytestmark = pytest.mark.backend


def test_noise_is_normal_and_independent():
    a, b = (compute(lambda k, name=name: noise.normal(k, name, 4), KEYS) for name in "ab")
    c = compute(lambda k: noise.normal(noise.other_keys(k, 1), "a", 4), KEYS)
    assert stats.kstest(a.ravel(), "norm").pvalue > 0.01
    assert np.abs(np.corrcoef(np.hstack([a, b, c]).T) - np.eye(12)).max() < 0.03


def test_dropout_keeps_the_mean():
    out = compute(lambda k: noise.dropout(k, "a", 8, 0.25), KEYS)
    np.testing.assert_allclose(np.unique(out), [0, 4 / 3])
    np.testing.assert_allclose(out.mean(axis=0), 1, atol=0.02)


def prior_kl(case, w, q, z, hidden):
    s, entropy = case.settings, stats.norm.entropy(scale=q[1]).sum(axis=1)
    if "prior.means" not in w:
        return -(stats.norm.logpdf(q[0]) - q[1] ** 2 / 2).sum(axis=1) - entropy
    shifts = np.zeros((len(z), s.n_components * 7)) + case.conditioned(
        w, "prior", s.prior_covariates
    )
    shifts = shifts.reshape(len(z), -1, 7)
    means, stds = w["prior.means"] + shifts[..., :3], np.exp(w["prior.log_stds"] + shifts[..., 3:6])
    shares = special.softmax(w["prior.logits"] + shifts[..., 6], axis=1)
    if "component.kernel" not in w:
        each = stats.norm.logpdf(z[:, None], means, stds).sum(axis=2)
        return -special.logsumexp(each, b=shares, axis=1) - entropy
    y = special.softmax(hidden @ w["component.kernel"] + w["component.bias"], axis=1)
    mean, std = q[0][:, None], q[1][:, None]
    each = (np.log(stds / std) + (std**2 + (mean - means) ** 2) / (2 * stds**2) - 0.5).sum(axis=2)
    return (y * each).sum(axis=1) + stats.entropy(y, shares, axis=1)


def penalties(case, q, z):
    """Over the cells that have a weight, each against the others."""
    s, n = case.settings, int((case.shares > 0).sum())
    (mean, std), z = (x[:n] for x in q), z[:n]
    logs, others = stats.norm.logpdf(z[:, None], mean, std), ~np.eye(n, dtype=bool)
    if s.objective == "dip":
        covariance = np.cov(mean.T, ddof=0) + (s.dip_variant == 2) * np.diag((std**2).mean(axis=0))
        diagonal = np.diag(covariance)
        gaps = ((diagonal - 1) ** 2).sum(), (covariance**2).sum() - (diagonal**2).sum()
        return {"diagonal_gap": gaps[0], "off_diagonal_gap": gaps[1]}
    if s.objective == "tc":
        weights = np.where(others, (1 - 1 / case.N_TRAINING) / (n - 1), 1 / case.N_TRAINING)
        joint = special.logsumexp(logs.sum(axis=2), b=weights, axis=1).mean()
        product = special.logsumexp(logs, b=weights[..., None], axis=1).sum(axis=1).mean()
        return {
            "mutual_information": np.diag(logs.sum(axis=2)).mean() - joint,
            "total_correlation": joint - product,
            "dimension_kl": product - stats.norm.logpdf(z).sum(axis=1).mean(),
        }
    if s.objective != "comp":
        return {}
    terms, codes = {}, case.codes["a"][:n]
    for i, row in enumerate(logs.sum(axis=2)):
        groups = row[(codes == codes[i]) & others[i]], row[codes != codes[i]]
        if all(map(len, groups)):
            terms[i] = np.subtract(*(special.logsumexp(g, b=1 / len(g)) for g in groups))
    assert 0 < len(terms) < n  # some cell is alone in its condition
    sums = np.bincount(codes[list(terms)], list(terms.values()))
    assert sums.min() < 0 < sums.max()
    return {"misalignment": sums.clip(0).sum() / n}


def terms(case, w, keys):
    """Each cell's reconstruction loss and KL of each layer, and the penalties, for one sample."""
    s, lower = case.settings, case.lower_covariates
    q, z, hidden = case.encode(w, keys)
    reconstruction, kls = case.reconstruction(w, z, lower), []
    if s.hierarchical:
        upper, (q1, z1) = [name for name in "abn" if name not in lower], (q, z)
        hidden = case.stack(w, "upper_encoder", z1, upper)
        q = case.normal(w, "upper_latent", hidden)
        z = q[0] + q[1] * case.noise(keys, "z2")
        p = case.normal(w, "upper_output", case.decode(w, "upper_decoder", z, upper))
        kls.append(-(stats.norm.logpdf(z1, *p) + stats.norm.entropy(scale=q1[1])).sum(axis=1))
    return reconstruction, [*kls, prior_kl(case, w, q, z, hidden)], penalties(case, q, z)


# The preset, its settings, and the weight that each layer's KL and each penalty should then have.
CASES = [
    ("scfast", {}, [1]),
    ("scfast", {"n_categories": 300, "dispersion": "gene-batch", "kl_weight": 0.7}, [0.7]),
    ("scvi", {"constrained": False, "dispersion": "gene-cell", "library_covariate": True}, [1]),
    ("scvae-cb", {"likelihood": "zip", "prior_covariates": "b,n", "taper": 0.5}, [1]),
    (
        "scvae-cm",
        {"prior_covariates": "a", "latent_covariates": "b,n", "dispersion": "gene-batch"},
        [1],
    ),
    ("scvae-ch", {"z1_covariates": "b", "z2_kl_weight": 0.6, "library_covariate": True}, [1, 0.6]),
    ("scvae-ch", {"z1_covariates": "n", "interaction_penalty": 1, "z2_kl_weight": 1}, [1, 1]),
    ("scvi", {"dispersion": "gene-cell", "interaction_penalty": 1}, [1]),
    ("scvae-chm", {"z2_kl_weight": 1, "input": "standardised", "regress_out": True}, [1, 1]),
    ("comp", {"mixing_weight": 3, "variance": "learnt", "n_categories": 9}, [1, 3]),
    ("beta-vae", {"beta": 5, "likelihood": "poisson", "constrained": False, "leak": 0.2}, [5]),
    ("dip-vae", {"dip_diagonal": 2, "dip_off_diagonal": 3, "dip_variant": 1}, [1, 2, 3]),
    ("dip-vae", {"dip_diagonal": 2, "dip_off_diagonal": 3, "dip_variant": 2}, [1, 2, 3]),
    ("beta-tcvae", {"information_weight": 2, "beta": 3, "dimension_weight": 4}, [0, 2, 3, 4]),
]


@pytest.mark.parametrize(("preset", "settings", "factors"), CASES)
def test_each_term_and_the_gradient(preset, settings, factors):
    case = Case(preset, **settings)

    def expected(w):
        reconstruction, kls, others = terms(case, w, case.keys)
        means = [case.shares @ each for each in (reconstruction, *kls)]
        figures = {"reconstruction_loss": means[0], "kl": sum(means[1:])} | others
        return means[0] + 0.5 * np.dot(factors, [*means[1:], *others.values()]), figures

    case.check(case.family.phases[0], Pace(0.5, 1), expected)


@pytest.mark.parametrize(
    ("preset", "settings"), [("scfast", {}), ("scvae-chm", {}), ("cvae", {"input": "standardised"})]
)
def test_each_cell_has_the_mean_of_its_samples(preset, settings):
    case = Case(preset, training=False, n_samples=3, **settings)
    keys = [case.keys, *(compute(lambda k, i=i: noise.other_keys(k, i), case.keys) for i in (1, 2))]
    samples = [terms(case, case.exact, each) for each in keys]
    expected = np.mean([[reconstruction, sum(kls)] for reconstruction, kls, _ in samples], axis=0)
    np.testing.assert_allclose(case.losses(), expected, rtol=1e-4)


def test_total_correlation_is_that_of_the_whole_data():
    """Posteriors whose aggregate is a normal with correlation 0.8."""
    from scfast.models.networks import Normal
    from scfast.models.penalties import kl_parts

    rng, n = np.random.default_rng(0), 4000
    mean = rng.multivariate_normal([0, 0], [[0.84, 0.8], [0.8, 0.84]], n).astype("f")
    q = Normal(mean, np.full((n, 2), 0.4, "f"))
    z, weights = q.mean + q.std * rng.standard_normal((n, 2), "f"), np.full(n, 1 / n, "f")
    parts = compute(lambda q, *a: kl_parts(q, *a, n, np.float32(n))[1], q, z, weights)
    assert parts == pytest.approx(-0.5 * np.log(1 - 0.8**2), abs=0.08)
