"""An encoder, perhaps a second latent layer, a prior and a decoder, put together from settings."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from keras import ops

from scfast.models import transform
from scfast.models.conditions import Conditions, Layout, roles
from scfast.models.decoders import PenalizedDecoder
from scfast.models.interface import CountForm, Likelihood, Tensor, Weights
from scfast.models.networks import Gaussian, Normal, Pass, Stack, layer, new_layer
from scfast.models.outputs import OFFSETS, CountOutput, NormalOutput
from scfast.models.priors import NormalMixture, StandardNormal
from scfast.models.settings import Settings

# With no KL term to keep it, early noise only drowns the weaker dimensions.
_NARROW = -4.0


class Latent(NamedTuple):
    posterior: Normal
    hidden: Tensor  # the encoder's last layer
    z: Tensor  # a sample, or the mean


class Upper(NamedTuple):
    """The second latent layer: from z1 to z2, and back."""

    encoder: Gaussian
    decoder: Gaussian


def widths(s: Settings) -> tuple[int, ...]:
    """Of an encoder's layers. A decoder has them in reverse."""
    return tuple(max(round(s.n_hidden * s.taper**i), 1) for i in range(s.n_layers))


@dataclass(frozen=True)
class Autoencoder:
    """The shape of a model, without weights."""

    encoder: Gaussian
    upper: Upper | None
    prior: StandardNormal | NormalMixture
    decoder: Stack
    output: CountOutput | NormalOutput
    every: Conditions  # all the covariates
    n_labels: int  # that shape the latent; 0 if none do

    @classmethod
    def build(cls, s: Settings, n_genes: int, layout: Layout, n_labels: int = 0) -> "Autoencoder":
        role, down, d = roles(s, layout), widths(s), s.n_latent
        std = 0.0 if s.deterministic else s.posterior_std or None

        def encoder(name: str, n_inputs: int, given: Conditions) -> Gaussian:
            given = given if s.encode_covariates else Conditions()
            stack = Stack(f"{name}encoder", n_inputs, down, s.dropout, s.leak, given, s.input)
            return Gaussian(stack, f"{name}latent", d, std, _NARROW * s.adversarial)

        def decoder(name: str, given: Conditions) -> Stack:
            shape = name, d, down[::-1], s.decoder_dropout, s.leak, given
            if s.interaction_penalty and (given.categorical or given.numeric):
                return PenalizedDecoder(*shape, interaction_penalty=s.interaction_penalty)
            return Stack(*shape)

        back = Gaussian(decoder("upper_decoder", role.upper), "upper_output", d)
        inferred = s.component_posterior == "network" and s.n_components > 1
        mixture = NormalMixture(s.n_components, d, role.prior, down[-1] * inferred)
        poisson = s.likelihood in ("poisson", "zip")
        form = CountForm(poisson, s.likelihood.startswith("zi"), s.constrained)
        counts = CountOutput(n_genes, form, s.dispersion, role.batch, s.library_covariate)
        return cls(
            encoder("", n_genes, role.counts),
            Upper(encoder("upper_", d, role.upper), back) if s.hierarchical else None,
            mixture if s.n_components > 1 or role.prior else StandardNormal(d),
            decoder("decoder", role.counts),
            NormalOutput(n_genes, s.variance == "learnt") if s.likelihood == "normal" else counts,
            Conditions.of(layout, dict(layout)),
            n_labels,
        )

    @property
    def n_genes(self) -> int:
        return self.output.n_genes

    @property
    def stacks(self) -> list[Stack]:
        return [self.encoder.stack, self.decoder, *(part.stack for part in self.upper or ())]

    @property
    def penalized_decoders(self) -> list[PenalizedDecoder]:
        return [stack for stack in self.stacks if isinstance(stack, PenalizedDecoder)]

    @property
    def _offset_row_counts(self) -> dict[str, int]:
        """The kernels that follow a penalized decoder, whose last rows are its offsets."""
        layers = {"decoder": ("output", "dispersion"), "upper_decoder": ("upper_output",)}
        return {
            f"{layer_name}.kernel": decoder.feature_count
            for decoder in self.penalized_decoders
            for layer_name in layers[decoder.name]
        }

    def count_decayed_weights(self, name: str, shape: Sequence[int]) -> int:
        """The leading elements of a weight array that have weight decay."""
        if not name.endswith(".kernel"):
            return 0
        return (shape[0] - self._offset_row_counts.get(name, 0)) * shape[1]

    def initial(self, rng: np.random.Generator, summary: Weights) -> Weights:
        weights = self.encoder.initial(rng) | self.prior.initial(rng) | self.decoder.initial(rng)
        weights |= self.output.initial(rng, self.decoder.widths[-1], summary)
        for part in self.upper or ():
            weights |= part.initial(rng)
        for name in weights.keys() & self._offset_row_counts.keys():
            weights[name] = np.pad(weights[name], [(0, self._offset_row_counts[name]), (0, 0)])
        if self.n_labels:
            weights |= new_layer(rng, "classifier", self.encoder.size, np.zeros(self.n_labels))
        return weights

    def tables(self, weights: Weights) -> dict[str, Conditions]:
        """The weights that have a row for each category, and whose categories those are."""
        owners = {stack.name: stack.conditions for stack in self.stacks} | {"offsets": self.every}
        owners |= {f"{stack.name}_offsets": stack.conditions for stack in self.penalized_decoders}
        if isinstance(self.prior, NormalMixture):
            owners["prior"] = self.prior.conditions
        if isinstance(self.output, CountOutput):
            owners["dispersion"] = self.output.batch
        names = (name for name in weights if name.endswith((".categories", OFFSETS)))
        return {name: owners[name.partition(".")[0]] for name in names}

    def label_loss(self, run: Pass, z: Tensor) -> Tensor:
        """The mean cross-entropy of labelled cells. A cell's last number is its label, or -1."""
        codes = ops.cast(run.cells.numeric[:, -1:], "int32")
        chosen = ops.cast(codes == ops.arange(self.n_labels, dtype="int32"), "float32")
        chosen *= run.cells.weights[:, None]
        logs = ops.log_softmax(layer(run, "classifier", z), axis=1)
        return -ops.sum(chosen * logs) / ops.maximum(ops.sum(chosen), 1e-12)

    def measured(self, run: Pass, library: bool = False) -> Pass:
        """With the cells' libraries, if they are needed or asked for, and their scaling."""
        scaled = self.encoder.stack.input != "counts"
        if not (library or scaled or self.decoder.conditions.library):
            return run
        marks = run.statistics.get("data.mitochondrial", ops.zeros(self.n_genes, "float32"))
        total, marked = ops.unstack(run.operations.totals(run.cells, marks), axis=1)
        scaling = transform.scaling(run.statistics, total, marked) if scaled else None
        return replace(run, library=total, scaling=scaling)

    def encode(self, run: Pass, drawn: bool = False, times: int = 1) -> tuple[Pass, list[Latent]]:
        """Each latent layer from the lowest, with the pass that has each cell so many times."""
        (mean, std), hidden = self.encoder(run)
        mean, std, hidden = (ops.concatenate([x] * times, axis=0) for x in (mean, std, hidden))
        run, q = run.repeated(times), Normal(mean, std)
        layers = [Latent(q, hidden, q.sample(run.cells.keys, "z") if drawn else mean)]
        if self.upper:
            q, hidden = self.upper.encoder(run, layers[0].z)
            layers.append(Latent(q, hidden, q.sample(run.cells.keys, "z2") if drawn else q.mean))
        return run, layers

    def likelihood(self, run: Pass, z: Tensor) -> Likelihood:
        return self.output.loss(run, self.decoder(run, z))

    def divergences(self, run: Pass, layers: list[Latent]) -> list[Tensor]:
        """Each cell's KL term for each layer."""
        top = layers[-1]
        terms = [self.prior.kl(run, top.posterior, top.z, top.hidden)]
        if self.upper:
            energies = self.upper.decoder(run, top.z)[0].energies(layers[0].z)
            terms.insert(0, ops.sum(energies, axis=1) - layers[0].posterior.entropy())
        return terms

    def decoded(self, run: Pass, z: Tensor, drawn: bool = False) -> Tensor:
        """The decoder's last hidden layer, from the top latent."""
        if self.upper:
            p = self.upper.decoder(run, z)[0]
            z = p.sample(run.cells.keys, "new z1") if drawn else p.mean
        return self.decoder(run, z)

    def predict(self, run: Pass, decoded_as: Pass, drawn: bool, counts: bool) -> list[Tensor]:
        """From the posterior means or draws of them; `counts` draws from the likelihood too."""
        hidden = self.decoded(decoded_as, self.encode(run, drawn)[1][-1].z, drawn)
        return self.output.predict(decoded_as, hidden, run.library, counts)
