"""A model's settings, and what each may be."""

import math
from dataclasses import dataclass, fields
from numbers import Real

from scfast.errors import InputError, check_choice, check_flag, check_whole

LIKELIHOODS = "nb", "zinb", "poisson", "zip", "normal"
Names = tuple[str, ...]
_CHOICES = {
    "objective": ("elbo", "beta", "dip", "tc", "comp", "adversarial"),
    "component_posterior": ("summed", "network"),
    "input": ("counts", "log-normalised", "standardised"),
    "likelihood": LIKELIHOODS,
    "dispersion": ("gene", "gene-batch", "gene-cell"),
    "variance": ("unit", "learnt"),
    "schedule": ("fast", "paper"),
}
FORMAT_1_SETTINGS = {"interaction_penalty": 0.0}  # implied by files that do not store them
_SHARES = "dropout", "decoder_dropout", "kl_warmup", "leak", "label_flipping", "label_smoothing"
_POSITIVE = "taper", "learning_rate", "adversary_rate", "clip_norm", "duration"


@dataclass(frozen=True)
class Settings:
    """The defaults are the `scfast` model. `docs/settings.md` explains each one."""

    objective: str = "elbo"  # this and the next are a preset's own
    hierarchical: bool = False

    n_hidden: int = 128
    n_layers: int = 2
    taper: float = 1.0
    leak: float = 0.0
    dropout: float = 0.0
    decoder_dropout: float = 0.05
    n_latent: int = 10
    n_components: int = 30
    component_posterior: str = "summed"
    posterior_std: float = 0.0
    n_samples: int = 1

    input: str = "counts"
    regress_out: bool = False
    likelihood: str = "nb"
    constrained: bool = True
    dispersion: str = "gene"
    variance: str = "unit"

    encode_covariates: bool = True
    library_covariate: bool = False
    latent_covariates: Names | None = None
    z1_covariates: Names = ()
    prior_covariates: Names = ()
    interaction_penalty: float = 0.4

    kl_weight: float = 1.0
    z2_kl_weight: float = 1.0
    beta: float = 1.0
    information_weight: float = 1.0
    dimension_weight: float = 1.0
    dip_variant: int = 2
    dip_diagonal: float = 10.0
    dip_off_diagonal: float = 10.0
    mixing_weight: float = 1.0
    supervised: bool = False
    label_weight: float = 10.0

    deterministic: bool = False
    joint_generator: bool = False
    adversary_rate: float = 0.1
    adversary_stride: int = 1
    label_flipping: float = 0.0
    label_smoothing: float = 0.0
    label_noise: float = 0.0
    instance_noise: float = 0.0

    schedule: str = "fast"
    duration: float = 1.0
    learning_rate: float = 1e-2
    weight_decay: float = 2.0
    clip_norm: float = 100.0
    kl_warmup: float = 0.4

    def __post_init__(self) -> None:
        for field in fields(self):
            name, value = field.name, getattr(self, field.name)
            if field.type is int:
                check_whole(name, value)
            elif field.type is bool:
                check_flag(name, value)
            elif field.type is float:
                _check_number(name, value)
            elif field.type is str:
                check_choice(name, value, _CHOICES[name])
            elif value is not None or field.type is Names:
                object.__setattr__(self, name, _names(name, value))
        if self.dip_variant > 2:
            raise InputError(f"dip_variant must be 1 or 2, not {self.dip_variant}.")
        if self.taper > 1:
            raise InputError(f"taper must be at most 1, not {self.taper}.")
        if (self.likelihood, self.input) == ("normal", "counts"):
            raise InputError("The normal likelihood needs input log-normalised or standardised.")

    @property
    def adversarial(self) -> bool:
        return self.objective == "adversarial"

    @property
    def losses(self) -> Names:
        """Those that each cell has."""
        rest = ("discriminator", "generator") if self.adversarial else ("kl",)
        return "reconstruction", *rest

    @property
    def headline(self) -> str:
        """The loss by which a run is reported."""
        return "reconstruction" if self.adversarial else "elbo"

    @property
    def outputs_per_gene(self) -> int:
        own = self.dispersion != "gene" and self.likelihood in ("nb", "zinb")
        return 1 + self.likelihood.startswith("zi") + own


def _names(name: str, value: object) -> Names:
    """From a list, or text with commas as `--set` gives it."""
    names = [part.strip() for part in value.split(",")] if isinstance(value, str) else value
    if not (isinstance(names, list | tuple) and all(isinstance(each, str) for each in names)):
        raise InputError(f"{name} must be a list of covariates' names, not {value!r}.")
    return tuple(filter(None, names))


def _check_number(name: str, value: object) -> None:
    number = float(value) if isinstance(value, Real) and not isinstance(value, bool) else math.nan
    if name in _SHARES:
        valid, rule = 0 <= number < 1, "a share, from 0 to under 1"
    elif name in _POSITIVE:
        valid, rule = 0 < number < math.inf, "a number above 0"
    else:
        valid, rule = 0 <= number < math.inf, "a number of at least 0"
    if not valid:
        raise InputError(f"{name} must be {rule}, not {value!r}.")
