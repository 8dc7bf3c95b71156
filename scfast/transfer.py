"""A model's work on a query: learn its new batches, and label its cells."""

import warnings
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import pandas as pd

from scfast.batch_fit import find_misfit_batches
from scfast.data.cells import Encoded
from scfast.data.counts import Counts, View
from scfast.data.covariates import read_batches, spellings
from scfast.data.tables import make_unused_names
from scfast.engine.needs import require_adaptation_memory
from scfast.engine.outputs import Outputs
from scfast.engine.runtime import get_runtime
from scfast.errors import InputError, check_whole, listing
from scfast.labeling.predictions import MAX_NOVEL_CONFIDENCE, Predictions
from scfast.labeling.query import QueryLabeler, align_query
from scfast.labeling.reference import MAX_LABEL_COUNT
from scfast.memory import Budget
from scfast.metrics.residuals import shared_residuals
from scfast.metrics.voting import Reference
from scfast.monitor import Monitor
from scfast_kernels.jit import Array

if TYPE_CHECKING:
    from scfast.engine.inference import Output
    from scfast.model import Model

_BYTES_PER_CELL = 100  # of the table, and of the codes and masks behind it
_VOTE_CHUNK_SIZE = 1 << 16  # cells


class Embedding(NamedTuple):
    model: "Model"  # adapted to the query
    encoded: Encoded
    z: Array
    is_empty: Array


@dataclass(frozen=True)
class Transfer:
    model: "Model"
    counts: Counts
    min_overlap: float
    seed: int
    budget: Budget
    monitor: Monitor

    def __post_init__(self) -> None:
        check_whole("seed", self.seed, 0)

    @cached_property
    def _view(self) -> View:
        return self.counts.aligned(self.model.genes, self.min_overlap)

    @cached_property
    def _obs(self) -> pd.DataFrame:
        """With a column of batches, if the model has one."""
        categories = self.model.covariates.categories
        obs = self.counts.obs_with(categories)
        key = self.model.origin.batch_key
        if key is None or spellings(obs, key):
            return obs
        self.monitor.note(f"The data has no {key!r}, so each input is a new batch")
        return obs.assign(**{key: self.counts.as_new_batches(categories[key])})

    def _learn_categories(self, obs: pd.DataFrame, epochs: int | None) -> "Model":
        model = self.model
        before = model.covariates
        if (covariates := before.extended(obs)) == before:
            return model
        for name, known in before.categories.items():
            if new := covariates.categories[name][len(known) :]:
                self.monitor.note(f"Learning {listing(new, 5)} in {name}")
        runtime = get_runtime(model.device)
        from scfast.engine.adaptation import Query, adapt

        weights = adapt(
            (model.weights, model.statistics),
            model.settings,
            before,
            Query(self._view, covariates, covariates.encode(obs)),
            runtime,
            epochs,
            self.seed,
            self.budget,
            self.monitor,
        )
        return replace(model, covariates=covariates, weights=weights)

    def adapt(self, epochs: int | None) -> "Model":
        check_whole("epochs", 1 if epochs is None else epochs)
        obs = self.counts.obs_with(self.model.covariates.categories)
        misfit_names, _ = find_misfit_batches(self.model, self._view, obs, self.seed)
        if misfit_names:
            warnings.warn(
                f"The model knows {listing(misfit_names, 5)} in {self.model.origin.batch_key!r}, "
                "but these cells show another batch effect. A name has one effect in a model, "
                "and the known one is kept. Rename the batch to adapt to it.",
                stacklevel=3,
            )
        return self._learn_categories(obs, epochs)

    def _rename_misfit_batches(self) -> pd.DataFrame:
        """Cells of the reference itself keep their batch."""
        names, is_misfit = find_misfit_batches(self.model, self._view, self._obs, self.seed)
        if not names:
            return self._obs
        key = str(self.model.origin.batch_key)
        self.monitor.note(
            f"The counts of {listing(names, 5)} do not fit the reference's batches of the same "
            "names, so they are new batches"
        )
        batches = read_batches(self._obs, key)
        taken_names = [*self.model.covariates.categories[key], *batches.categories]
        new_names = make_unused_names(batches.categories, taken_names)
        renamed = pd.Categorical.from_codes(
            batches.codes + len(new_names) * is_misfit, batches.categories.append(new_names)
        )
        return self._obs.assign(**{key: renamed})

    def _stream_output(
        self, model: "Model", encoded: Encoded, kind: "Output", width: int, mask: Array = None
    ) -> Outputs:
        selected = encoded if mask is None else encoded.of(mask)
        view = replace(self._view, mask=mask)
        return Outputs(partial(model.inference, kind), view, selected, width, self.seed)

    def check_embeddable(self) -> None:
        """Raise now what `embedding` would, so that no other work is lost."""
        model = self.model
        covariates = model.covariates.extended(self._obs)
        covariates.encode(self._obs)
        get_runtime(model.device)  # the budget must include the backend
        category_count = sum(size for _, size in covariates.layout)
        require_adaptation_memory(self.budget, model.settings, self._view.shape, category_count)

    @cached_property
    def embedding(self) -> Embedding:
        """Of the query, by a copy of the model that has learnt its batches."""
        obs = self._rename_misfit_batches()
        model = self._learn_categories(obs, None)
        encoded = model.covariates.encode(obs)
        width = model.settings.n_latent
        self.budget.require(4 * len(obs) * width, f"Embedding {len(obs):,} cells")
        with self.monitor.stage("embed"):
            outputs = self._stream_output(model, encoded, "embedding", width)
            return Embedding(model, encoded, outputs.gather(), outputs.empty)

    def _vote_in_embedding(self, reference: Reference, predictions: Predictions) -> None:
        """For a model that keeps nothing of the reference's counts."""
        cause = (
            f"has over {MAX_LABEL_COUNT} labels"
            if len(np.unique(reference.codes)) > MAX_LABEL_COUNT
            else "is from an earlier scfast; train it again to add these checks"
        )
        warnings.warn(
            "Labels come from the embedding alone. They can depend on what else is in the query, "
            "and scfast cannot check for a novel type that is much of the query, or for a new "
            f"batch with a known name. The model {cause}.",
            stacklevel=4,
        )
        model, encoded, z, is_empty = self.embedding
        with self.monitor.stage("label"):
            width = len(model.var_names)
            residuals = partial(self._stream_output, model, encoded, "residuals", width)
            shared_novelty = shared_residuals(residuals, ~is_empty, self.seed)
            usable_rows = np.flatnonzero(~is_empty)
            for start in range(0, len(usable_rows), _VOTE_CHUNK_SIZE):
                rows = usable_rows[start : start + _VOTE_CHUNK_SIZE]
                votes = reference.vote(z[rows])
                novelty = np.maximum(shared_novelty[rows], votes.remoteness)
                predictions.set_labels(rows, votes.codes, votes.confidence, novelty)
                if predictions.has_probabilities:
                    codes = np.arange(len(reference.names))
                    probabilities = votes.compute_probabilities(len(codes))
                    predictions.set_probabilities(rows, codes, probabilities)

    def _get_batch_codes(self) -> Array:
        key = self.model.origin.batch_key
        batches = self.counts.as_new_batches([]) if key is None else read_batches(self._obs, key)
        return batches.codes.astype(np.int32)

    def annotate(self, has_probabilities: bool) -> pd.DataFrame:
        """The table of `Model.annotate`."""
        if (reference := self.model.reference) is None:
            raise InputError(
                "The model has no labelled cells. Train it with labels_key (--labels-key)."
            )
        cell_count = len(self.counts.obs)
        probability_bytes = 4 * len(reference.names) * has_probabilities
        self.budget.require(
            cell_count * (_BYTES_PER_CELL + probability_bytes), f"Labelling {cell_count:,} cells"
        )
        predictions = Predictions(cell_count, reference.names, has_probabilities)
        if expression := self.model.expression_reference:
            labeler = QueryLabeler(expression, align_query(expression, self._view), self.seed)
            with self.monitor.stage("label"):
                labeler.label_cells(self._get_batch_codes(), predictions, self.budget)
        else:
            self._vote_in_embedding(reference, predictions)
        table = predictions.to_table(self.counts.obs.index)
        is_novel = table["novel"][table["predicted_label"].notna()]
        if 2 * is_novel.sum() > len(is_novel):
            warnings.warn(
                f"Most of the query is unlike the reference: {is_novel.sum():,} of "
                f"{len(is_novel):,} cells are novel. Their labels are only the nearest types, with "
                f"a confidence of at most {MAX_NOVEL_CONFIDENCE}. Check the tissue and species.",
                stacklevel=3,
            )
        return table
