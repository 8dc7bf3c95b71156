"""The named models, with their papers' schedules, and which settings each can use."""

from collections.abc import Iterator, Mapping
from dataclasses import fields, replace
from typing import Any, NamedTuple

import numpy as np

from scfast.errors import InputError, listing
from scfast.models.settings import Settings

_OWN = "objective", "hierarchical"
_Values = Mapping[str, Any]


class Paper(NamedTuple):
    settings: _Values
    options: _Values  # of `train`, where the caller gives none


class Preset(NamedTuple):
    settings: Settings
    paper: Paper | None = None


def _paper(options: _Values, **settings: Any) -> Paper:
    plain = {"learning_rate": 1e-3, "weight_decay": 0.0, "clip_norm": 1e9, "kl_warmup": 0.0}
    return Paper(plain | {"duration": 1.0} | settings, options)


def _both(rate: float) -> dict[str, float]:
    return {"dropout": rate, "decoder_dropout": rate}


_STOPPED = {"epochs": 400, "stop_on": "elbo", "patience": 10, "stop_interval": 1}
_SCVAE = _paper(
    _STOPPED | {"batch_size": 64},
    **_both(0.1),
    n_hidden=100,
    dispersion="gene-cell",
    component_posterior="network",
    z2_kl_weight=1.0,
    clip_norm=3.0,
    kl_warmup=50 / 400,
)
_COMPARATOR = _paper(_STOPPED | {"batch_size": 128}, **_both(0.0))
_SCAAE = _paper(
    {"epochs": 200, "batch_size": 64},
    **_both(0.1),
    n_hidden=256,
    n_layers=2,
    taper=0.5,
    n_latent=32,
    leak=0.2,
    label_smoothing=0.0,
    regress_out=True,
    learning_rate=1e-4,
    adversary_rate=0.1,
    adversary_stride=1,
)


def _disentangling(**settings: Any) -> Paper:
    """Its loss is a mean of squares over 300 genes, which is 1/150 of a unit normal's."""
    network = {"n_hidden": 400, "n_layers": 1, "n_latent": 128} | _both(0.0)
    data = {"likelihood": "normal", "input": "log-normalised", "kl_weight": 150 * 1e-5}
    return _paper({"epochs": 50, "batch_size": 128}, **network, **data, **settings)


_PLAIN = Settings(n_components=1, interaction_penalty=0.0)
_MIXTURE = replace(_PLAIN, n_components=15, component_posterior="network")
_CVAE = replace(
    _PLAIN,
    n_hidden=512,
    n_layers=1,
    n_latent=40,
    likelihood="normal",
    input="log-normalised",
    duration=0.25,
)
PRESETS = {
    "scfast": Preset(Settings()),
    "scvi": Preset(
        replace(
            _PLAIN,
            n_layers=1,
            likelihood="zinb",
            encode_covariates=False,
            dropout=0.1,
            decoder_dropout=0.0,
        ),
        _paper(_STOPPED | {"batch_size": 128}, kl_warmup=399 / 400),
    ),
    "scvae-cb": Preset(_PLAIN, _SCVAE),
    "scvae-cm": Preset(_MIXTURE, _SCVAE),
    "scvae-ch": Preset(replace(_PLAIN, hierarchical=True, z2_kl_weight=0.4), _SCVAE),
    "scvae-chm": Preset(replace(_MIXTURE, hierarchical=True, z2_kl_weight=0.5), _SCVAE),
    "cvae": Preset(_CVAE, _COMPARATOR),
    "comp": Preset(replace(_CVAE, objective="comp", posterior_std=0.1), _COMPARATOR),
    "scaae": Preset(
        replace(
            _PLAIN,
            objective="adversarial",
            n_layers=1,
            n_latent=16,
            likelihood="normal",
            input="standardised",
            label_smoothing=0.1,
            adversary_stride=4,
            dropout=0.3,
            decoder_dropout=0.1,
            kl_warmup=0.0,
            learning_rate=3e-3,
            weight_decay=0.0,
            duration=0.12,
        ),
        _SCAAE,
    ),
    "vae": Preset(_PLAIN, _disentangling()),
    "beta-vae": Preset(replace(_PLAIN, objective="beta", beta=2.0), _disentangling(beta=1000.0)),
    "dip-vae": Preset(
        replace(_PLAIN, objective="dip"),
        _disentangling(dip_diagonal=150 * 1.0, dip_off_diagonal=150 * 1.5),
    ),
    "beta-tcvae": Preset(
        replace(_PLAIN, objective="tc", beta=6.0, n_layers=1, duration=0.5),
        _disentangling(beta=1.0),
    ),
}


def _unusable(s: Settings) -> Iterator[tuple[str, str]]:
    """Settings that would do nothing, each group with what it is for."""
    adversary = "deterministic joint_generator adversary_rate adversary_stride instance_noise "
    adversary += "label_flipping label_smoothing label_noise"
    factorised = s.objective in ("dip", "tc")
    for names, usable, purpose in (
        ("taper", s.n_layers > 1, "more than one layer"),
        ("regress_out", s.input == "standardised", "standardised input"),
        ("constrained", s.likelihood != "normal", "count likelihoods"),
        ("dispersion", s.likelihood in ("nb", "zinb"), "the likelihoods nb and zinb"),
        ("variance", s.likelihood == "normal", "the normal likelihood"),
        ("z1_covariates z2_kl_weight", s.hierarchical, "hierarchical models"),
        ("n_components", not factorised or s.n_components == 1, "models that take any prior"),
        ("prior_covariates", not (factorised or s.adversarial), "models that learn their prior"),
        ("component_posterior", s.n_components > 1 and not s.adversarial, "learnt mixture priors"),
        ("posterior_std n_samples", not s.deterministic, "encoders that are not deterministic"),
        ("kl_weight kl_warmup", not s.adversarial, "variational models"),
        ("beta", s.objective in ("beta", "tc"), "beta-vae and beta-tcvae"),
        ("information_weight dimension_weight", s.objective == "tc", "beta-tcvae"),
        ("dip_variant dip_diagonal dip_off_diagonal", s.objective == "dip", "dip-vae"),
        ("mixing_weight", s.objective == "comp", "comp"),
        ("label_weight", s.supervised, "supervised models"),
        (adversary, s.adversarial, "scaae"),
        ("duration", s.schedule == "fast", "the fast schedule"),
    ):
        if not usable:
            yield from ((name, purpose) for name in names.split())


def _implied(base: Settings, given: _Values) -> _Values:
    """The input follows the likelihood, and the reverse, unless both are given."""
    if "likelihood" in given and (given["likelihood"] == "normal") != (base.likelihood == "normal"):
        return {"input": "log-normalised" if base.input == "counts" else "counts"}
    return {"likelihood": "nb"} if given.get("input") == "counts" != base.input else {}


def resolve(preset: str, overrides: _Values) -> Settings:
    if preset not in PRESETS:
        raise InputError(f"There is no model {preset!r}. The models are {listing(PRESETS)}.")
    known = [field.name for field in fields(Settings) if field.name not in _OWN]
    if unknown := [name for name in overrides if name not in known]:
        raise InputError(
            f"Unknown setting {listing(unknown)}. The settings are {listing(known, len(known))}."
        )
    given = {k: v.item() if isinstance(v, np.generic) else v for k, v in overrides.items()}
    base, paper = PRESETS[preset]
    if given.get("schedule") == "paper":
        if paper is None:
            raise InputError(f"The model {preset!r} is from no paper, so it has no such schedule.")
        base = replace(base, **paper.settings)
    settings = replace(base, **{**_implied(base, given), **given})
    for name, purpose in _unusable(settings):
        if name in given:
            raise InputError(f"This {preset!r} model cannot use {name}, which is for {purpose}.")
    return settings
