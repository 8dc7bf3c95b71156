"""scfast's VAE with an NB likelihood, in PyTorch. It imports nothing of scfast.

Parameters have the names and shapes of scfast's weights, so the two losses can be compared.
"""

import math
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch.nn import functional

Tensor = Any
_BATCH_NORM_EPSILON = 1e-3
_BATCH_NORM_MOMENTUM = 0.02
_INITIAL_SHIFT = -0.5
_OFFSET_FEATURE_SCALE = 3.0
_MIN_POSTERIOR_STD = 1e-4
_MIN_PRIOR_LOG_STD = math.log(1e-3)


class Minibatch(NamedTuple):
    counts: Tensor  # dense, of any numeric dtype
    batch_codes: Tensor
    libraries: Tensor
    log_factorials: Tensor  # each cell's sum of log(count!), which is computed once


def compute_log_gamma(x: Tensor) -> Tensor:
    """Stirling's series at x + 3, within 3e-7.

    The gradient of `torch.lgamma` is `digamma`, which Inductor cannot fuse into a GPU kernel.
    """
    shifted = x + 3
    inverse = 1 / shifted
    series = inverse * (1 / 12 + inverse**2 * (inverse**2 / 1260 - 1 / 360))
    stirling = (shifted - 0.5) * shifted.log() - shifted + 0.5 * math.log(2 * math.pi) + series
    return stirling - (x * (x + 1) * (x + 2)).log()


def _initialise_kernel(input_width: int, output_width: int) -> Tensor:
    return (2 * torch.rand(input_width, output_width) - 1) / math.sqrt(input_width)


class Vae:
    """`settings` holds the fields of scfast's `Settings`. `batch_count` is 0 with no batch key."""

    def __init__(self, settings: dict[str, Any], gene_totals: Tensor, batch_count: int) -> None:
        self.settings = settings
        self.batch_count = batch_count
        gene_count = len(gene_totals)
        width = settings["n_hidden"]
        latent_size = settings["n_latent"]
        weights = {
            "latent.kernel": _initialise_kernel(width, 2 * latent_size),
            "latent.bias": torch.zeros(2 * latent_size),
            "output.kernel": _initialise_kernel(width, gene_count),
            "output.bias": ((gene_totals + 0.5) / (gene_totals + 0.5).mean()).log(),
            "output.log_theta": torch.zeros(gene_count),
        }
        self.has_offsets = bool(batch_count and settings["interaction_penalty"])
        if self.has_offsets:
            offsets = torch.zeros(batch_count, gene_count)
            weights["output.kernel"] = torch.cat([weights["output.kernel"], offsets])
        statistics = {}
        for network, input_width in (("encoder", gene_count), ("decoder", latent_size)):
            for index, shape in enumerate(pairwise([input_width] + [width] * settings["n_layers"])):
                weights[f"{network}.{index}.kernel"] = _initialise_kernel(*shape)
                weights[f"{network}.{index}.scale"] = torch.ones(width)
                weights[f"{network}.{index}.shift"] = torch.full((width,), _INITIAL_SHIFT)
                statistics[f"{network}.{index}.mean"] = torch.zeros(width)
                statistics[f"{network}.{index}.variance"] = torch.ones(width)
            if batch_count and (network == "decoder" or settings["encode_covariates"]):
                weights[f"{network}.categories"] = torch.zeros(batch_count, width)
        if (component_count := settings["n_components"]) > 1:
            weights["prior.means"] = torch.randn(component_count, latent_size)
            weights["prior.log_stds"] = torch.zeros(component_count, latent_size)
            weights["prior.logits"] = torch.zeros(component_count)
        device = gene_totals.device
        self.weights = {name: torch.nn.Parameter(x.to(device)) for name, x in weights.items()}
        self.statistics = {name: x.to(device) for name, x in statistics.items()}

    def _apply_mlp(self, network: str, x: Tensor, one_hot: Tensor, dropout_rate: float) -> Tensor:
        for index in range(self.settings["n_layers"]):
            layer = f"{network}.{index}"
            x = x @ self.weights[f"{layer}.kernel"]
            if index == 0 and f"{network}.categories" in self.weights:
                x = torch.addmm(x, one_hot, self.weights[f"{network}.categories"])
            x = functional.batch_norm(
                x,
                self.statistics[f"{layer}.mean"],
                self.statistics[f"{layer}.variance"],
                self.weights[f"{layer}.scale"],
                self.weights[f"{layer}.shift"],
                training=True,
                momentum=_BATCH_NORM_MOMENTUM,
                eps=_BATCH_NORM_EPSILON,
            )
            x = functional.dropout(x.relu(), dropout_rate)
        return x

    def _compute_kl(self, mean: Tensor, std: Tensor, z: Tensor) -> Tensor:
        if "prior.means" not in self.weights:
            return (0.5 * (mean.square() + std.square() - 1) - std.log()).sum(1)
        log_stds = self.weights["prior.log_stds"].clamp(min=_MIN_PRIOR_LOG_STD)
        standardised = (z[:, None] - self.weights["prior.means"]) * (-log_stds).exp()
        log_joint = self.weights["prior.logits"].log_softmax(0) - log_stds.sum(1)
        log_prior = (log_joint - 0.5 * standardised.square().sum(2)).logsumexp(1)
        return -(std.log() + 0.5).sum(1) - log_prior

    def _compute_log_likelihood(self, cells: Minibatch, logits: Tensor) -> Tensor:
        counts = cells.counts.float()
        log_theta = self.weights["output.log_theta"]
        theta = log_theta.exp()
        log_odds = logits.log_softmax(1) + cells.libraries.log()[:, None] - log_theta
        terms = counts * log_odds - (counts + theta) * functional.softplus(log_odds)
        terms = terms + compute_log_gamma(counts + theta)
        return terms.sum(1) - compute_log_gamma(theta).sum() - cells.log_factorials

    def compute_loss(
        self, cells: Minibatch, noise: Tensor, swap_draws: Tensor, kl_weight: Tensor
    ) -> Tensor:
        """The mean negative ELBO, with the interaction penalty at its initial strength.

        `noise` is standard normal and `swap_draws` uniform, each with a row for each cell.
        """
        weights = self.weights
        categories = torch.arange(self.batch_count, device=noise.device)
        one_hot = (cells.batch_codes[:, None] == categories).float()
        inputs = cells.counts.float().log1p()
        hidden = self._apply_mlp("encoder", inputs, one_hot, self.settings["dropout"])
        posterior = torch.addmm(weights["latent.bias"], hidden, weights["latent.kernel"])
        mean, raw_std = posterior.chunk(2, dim=1)
        std = functional.softplus(raw_std) + _MIN_POSTERIOR_STD
        z = mean + std * noise
        odds = self.settings["interaction_penalty"]
        swapped = torch.where(swap_draws * (1 + odds) < odds, one_hot.roll(1, 0), one_hot)
        hidden = self._apply_mlp("decoder", z, swapped, self.settings["decoder_dropout"])
        if self.has_offsets:
            hidden = torch.cat([hidden, _OFFSET_FEATURE_SCALE * one_hot], dim=1)
        logits = torch.addmm(weights["output.bias"], hidden, weights["output.kernel"])
        kl = self._compute_kl(mean, std, z)
        return (kl_weight * kl - self._compute_log_likelihood(cells, logits)).mean()
