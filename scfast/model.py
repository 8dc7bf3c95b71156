"""A trained model."""

from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from scfast.console import make_monitor
from scfast.data.counts import Counts, open_as
from scfast.data.covariates import Covariates
from scfast.data.formats.source import Reading
from scfast.data.genes import Genes
from scfast.devices import check_device
from scfast.engine.outputs import Outputs
from scfast.engine.prediction import Prediction
from scfast.engine.runtime import Runtime, get_runtime
from scfast.engine.workload import Workload
from scfast.errors import InputError, check_choice, listing
from scfast.files import PathLike
from scfast.labeling.reference import ExpressionReference
from scfast.memory import Budget
from scfast.metrics.voting import Reference
from scfast.models.conditions import decoded, roles
from scfast.models.interface import Weights
from scfast.models.settings import Settings
from scfast.storage import Origin, read_model, write_model
from scfast.transfer import Transfer
from scfast_kernels.jit import Array

if TYPE_CHECKING:
    from scfast.engine.inference import Inference, Output

MIN_OVERLAP = 0.8
_OUTPUTS = "embedding", "z1", "components", "posterior", "likelihood", "losses", "counts"
_COUNT_PARAMETERS = "mean", "dispersion", "zero_probability"


@dataclass(repr=False, eq=False)
class Model:
    """Made by `scfast.train` or `scfast.load`.

    Methods take what `open_counts` takes, and read the layer that training read; to read another,
    pass `open_counts(data, layer)`. Genes are matched by id or name. Missing ones count as zero, as
    long as the data has `min_overlap` of them.
    """

    settings: Settings
    origin: Origin
    genes: Genes
    covariates: Covariates
    weights: Weights
    statistics: Weights
    history: pd.DataFrame
    device: str = "auto"
    reference: Reference | None = None  # the labelled cells' embedding
    expression_reference: ExpressionReference | None = None  # and what is kept of their counts

    @property
    def var_names(self) -> pd.Index:
        return pd.Index(self.genes.names)

    def __repr__(self) -> str:
        return (
            f"Model({self.origin.preset!r}, {len(self.genes.names):,} genes, "
            f"{self.settings.n_latent} latent dimensions, covariates: {self.covariates})"
        )

    def embed(
        self, data: Any, level: str | None = None, *, min_overlap: float = MIN_OVERLAP
    ) -> NDArray[np.float32]:
        """Posterior means, (cells, n_latent), in input order.

        A hierarchical model has the levels "z1" and "z2", which is integrated and is the default.
        """
        return self.stream(data, self.level(level), min_overlap).gather()

    def level(self, name: str | None) -> str:
        """The output of `stream` for this latent layer."""
        if name is not None and not self.settings.hierarchical:
            raise InputError(f"The model {self.origin.preset!r} has one latent layer, so no level.")
        check_choice("level", "z2" if name is None else name, ("z1", "z2"))
        return "z1" if name == "z1" else "embedding"

    def components(self, data: Any, *, min_overlap: float = MIN_OVERLAP) -> NDArray[np.float32]:
        """For a mixture prior, each cell's probability of each component: (cells, n_components)."""
        return self.stream(data, "components", min_overlap).gather()

    def posterior(self, data: Any, *, min_overlap: float = MIN_OVERLAP) -> dict[str, Array]:
        """The "mean" and "std" of each cell's diagonal normal posterior: (cells, n_latent)."""
        both = self.stream(data, "posterior", min_overlap).gather()
        return dict(zip(("mean", "std"), np.hsplit(both, 2), strict=True))

    @property
    def _parameters(self) -> Sequence[str]:
        return ("mean", "std") if self.settings.likelihood == "normal" else _COUNT_PARAMETERS

    def likelihood(self, data: Any, *, min_overlap: float = MIN_OVERLAP) -> dict[str, Array]:
        """The distribution of each cell's counts at its posterior mean: (cells, genes).

        It has the "mean" and "dispersion" of a negative binomial, infinite for a Poisson, and the
        "zero_probability" of an extra zero. A normal one has the "mean" and "std" of scaled values.
        """
        whole, names = self.stream(data, "likelihood", min_overlap).gather(), self._parameters
        return dict(zip(names, np.hsplit(whole, len(names)), strict=True))

    def open(self, data: Any) -> Counts:
        """The counts, from the layer that training read."""
        return open_as(data, Reading(fractional=self.origin.fractional), self.origin.layer)

    def adapt(
        self,
        data: Any,
        *,
        epochs: int | None = None,
        min_overlap: float = MIN_OVERLAP,
        seed: int = 0,
        max_memory: int | str | None = None,
        progress: bool = False,
    ) -> "Model":
        """A model that also knows the new batches in `data`, and all its other new categories.

        Nothing else changes, so cells of known batches keep exactly their embedding. With nothing
        new, the result is this model.
        """
        if not self.covariates.categories:
            raise InputError(
                "The model has no batches, so it cannot learn one. Train it with batch_key "
                "(--batch-key); a column with one value will do."
            )
        budget = Budget.choose(max_memory)
        with closing(make_monitor(progress)) as monitor:
            return Transfer(self, self.open(data), min_overlap, seed, budget, monitor).adapt(epochs)

    def annotate(
        self,
        data: Any,
        *,
        probabilities: bool = False,
        min_overlap: float = MIN_OVERLAP,
        seed: int = 0,
        max_memory: int | str | None = None,
        progress: bool = False,
    ) -> pd.DataFrame:
        """Label cells with the types of the reference, and flag those of a type that it lacks.

        Parameters
        ----------
        data
            The query. With no column of batches, each input is one.
        probabilities
            Add a column `probability_<label>` for each label.
        max_memory
            A limit such as "4GB". By default, what is available.

        Returns
        -------
        A row for each cell: its `predicted_label`; the `confidence`, which is the probability that
        the label is right; its `novelty`; and whether it is `novel`, which is a novelty above 1
        and limits the confidence to 0.5. If most cells are novel, there is also a warning.
        """
        budget = Budget.choose(max_memory)
        with closing(make_monitor(progress)) as monitor:
            transfer = Transfer(self, self.open(data), min_overlap, seed, budget, monitor)
            return transfer.annotate(probabilities)

    def elbo(self, data: Any, *, min_overlap: float = MIN_OVERLAP) -> NDArray[np.float32]:
        """Each cell's ELBO with KL weight 1 and all constants, from repeatable samples."""
        if self.settings.adversarial:
            raise InputError(
                "An adversarial model has no ELBO. model.stream(data, 'losses') gives each cell's "
                f"losses: {listing(self.settings.losses)}."
            )
        losses = self.stream(data, "losses", min_overlap).gather()
        return -losses[:, 0] - losses[:, 1]

    def predict(
        self,
        data: Any,
        covariates: Mapping[str, Any] | None = None,
        *,
        genes: Sequence[str] | None = None,
        library_size: float | None = None,
        draws: int = 0,
        sample: bool = False,
        seed: int = 0,
        min_overlap: float = MIN_OVERLAP,
    ) -> NDArray[np.float32]:
        """Denoised or counterfactual counts, (cells, genes).

        Parameters
        ----------
        covariates
            Cells are encoded as they are, and decoded with these, such as
            `{"condition": "stimulated"}`.
        genes
            Some of the model's genes, in the order wanted. By default, all.
        library_size
            Predict each cell at this library, over all the model's genes, in place of its own. The
            result sums to it exactly only for a constrained likelihood with no extra zeros.
        draws
            Average the expected counts over so many samples of the posterior. With 0, they are
            those at its mean.
        sample
            Draw once from the posterior, and then draw counts from the likelihood.
        """
        options = {"genes": genes, "library_size": library_size, "draws": draws, "seed": seed}
        return self.stream(
            data, "counts", min_overlap, covariates, sample=sample, **options
        ).gather()

    def _width(self, output: str, asked: Prediction) -> int:
        s = self.settings
        if output == "z1":
            self.level(output)
        if output == "components" and s.n_components == 1:
            raise InputError("The model's prior is not a mixture, so it has no components.")
        widths = {"components": s.n_components, "losses": len(s.losses)}
        widths |= {
            "posterior": 2 * s.n_latent,
            "likelihood": len(self._parameters) * len(self.var_names),
        }
        return (
            asked.columns(self.genes).size if output == "counts" else widths.get(output, s.n_latent)
        )

    def covariates_for(self, output: str) -> Covariates:
        """Those that the data must have for this output of `stream`: all of them, or none."""
        role = roles(self.settings, self.covariates.layout)
        encoders = [role.counts] if output == "z1" else [role.counts, role.upper]
        encoded = any(each.n_categories or each.numeric for each in encoders)
        decodes = output not in ("embedding", "z1", "posterior")
        return (
            self.covariates
            if decodes or (self.settings.encode_covariates and encoded)
            else Covariates({}, {})
        )

    def stream(
        self,
        data: Any,
        output: str = "embedding",
        min_overlap: float = MIN_OVERLAP,
        covariates: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> Outputs:
        """An output as chunks of cells, in bounded memory; or whole, by its `on_device()`.

        It is "embedding", "z1", "components", "posterior", "likelihood", "losses" or "counts".
        Parameters lie side by side, and counts take the options of `predict`.
        Names are checked now, and values as they are read.
        """
        check_choice("output", output, _OUTPUTS)
        asked = Prediction(covariates or None, **options)
        if output != "counts" and (covariates or options):
            raise InputError(f"The options of predict would do nothing to the {output}.")
        width, layout = self._width(output, asked), self.covariates.layout
        if idle := (dict(layout).keys() - decoded(self.settings, layout)) & {*(covariates or ())}:
            raise InputError(f"No decoder takes {listing(idle)}, so a change would do nothing.")
        counts = self.open(data)
        view = counts.aligned(self.genes, min_overlap)
        known = self.covariates_for(output)
        encoded = known.encode(counts.obs_with(known.categories))
        kind: Any = "sample" if asked.sample else "drawn counts" if asked.draws else output
        more = (asked.changes(known, self.genes), asked.keys) if output == "counts" else ()
        return Outputs(partial(self.inference, kind, *more), view, encoded, width, asked.seed)

    def get_runtime(self) -> Runtime:
        """Of the model's device, with the kernels that this model uses tested."""
        sizes = len(self.genes.names), self.covariates.layout, self.origin.batch_size
        return get_runtime(self.device, (Workload(self.settings, *sizes),))

    def inference(self, output: "Output", *more: Any) -> "Inference":
        runtime = self.get_runtime()
        from scfast.engine.inference import Inference, needed
        from scfast.models.assembly import assemble

        family = assemble(self.settings, len(self.genes.names), self.covariates.layout)
        parameters = needed(output, (self.weights, self.statistics), runtime)
        return Inference(family, runtime, output, parameters, *more)

    def save(self, path: PathLike, *, overwrite: bool = False) -> None:
        """Write a folder of JSON and plain arrays. `overwrite` replaces a model, and only that."""
        write_model(Path(path).expanduser(), vars(self), overwrite)


def load(path: PathLike, *, device: str = "auto") -> Model:
    """Open a model folder, or the model of a run, on either back end."""
    check_device(device)
    return Model(**read_model(Path(path).expanduser()), device=device)
