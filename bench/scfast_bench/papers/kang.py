"""scVAE-C's tables on the Kang data: integration of conditions, and counterfactuals."""

from collections.abc import Iterator
from typing import Any

from scfast_bench.papers.rows import Row, label
from scfast_bench.protocols import Kang

_SEEDS = 5
_PUBLISHED = {
    "scvae-cb": (-407.6, 1.869, 1.071),
    "scvae-cm": (-406.8, 1.876, 1.010),
    "scvae-ch": (-406.4, 1.925, 1.013),
    "scvae-chm": (-406.3, 1.930, 1.009),
    "scvi": (-415.5, 1.709, 1.038),
    "cvae": (None, 1.730, 1.061),
    "comp": (None, 1.775, 1.077),
}
_LIKELIEST = {"dispersion": "gene-cell", "interaction_penalty": 0}
_BEST_MIXED: dict[str, Any] = {
    "model": "comp",
    "likelihood": "nb",
    "dispersion": "gene-cell",
    "posterior_std": 0,
}
_BEST_MIXED |= {"n_hidden": 128, "n_layers": 2, "n_latent": 10, "n_components": 30}
_BEST_MIXED |= {"mixing_weight": 5, "kl_weight": 3, "duration": 2, "batch_size": 512}
_BEST_PREDICTING = {"n_layers": 1, "n_hidden": 256, "decoder_dropout": 0, "duration": 0.7}
_BEST_PREDICTING |= {"interaction_penalty": 0}


def _published(preset: str) -> dict[str, float]:
    pairs = zip(("ELBO", "iLISI", "cLISI"), _PUBLISHED[preset], strict=True)
    return {name: value for name, value in pairs if value is not None}


def integration() -> Iterator[Row]:
    for preset in _PUBLISHED:
        seeds = _SEEDS if preset.startswith("scvae") else 1  # the rest are the paper's comparators
        yield Row(preset, Kang().ours, {"model": preset}, seeds, _published(preset))
    yield Row(label(_LIKELIEST), Kang().ours, _LIKELIEST, _SEEDS, {"ELBO": -398.3})  # MrVI's
    yield Row("comp on counts", Kang().ours, _BEST_MIXED, _SEEDS)


def counterfactual() -> Iterator[Row]:
    best = {"r2_all": 0.925, "r2_top": 0.892}  # CoMP's, and scVAE-CB's
    yield Row(label(_BEST_PREDICTING), Kang().counterfactual, _BEST_PREDICTING, _SEEDS, best)


def paper_schedule() -> Iterator[Row]:
    for preset in ("scvae-cm", "comp"):
        keywords: dict[str, Any] = {"model": preset, "schedule": "paper"}
        yield Row(f"Kang: {preset}", Kang().ours, keywords, 1, _published(preset))
