"""`train`: from data and options to a trained model."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pandas as pd

from scfast.console import make_monitor
from scfast.data.counts import Counts
from scfast.data.filters import FILTERED, mitochondrial
from scfast.data.genes import GeneList, Genes
from scfast.data.homogeneity import estimate_homogeneity
from scfast.data.labels import representatives
from scfast.data.split import split
from scfast.data.summary import gene_totals, scales
from scfast.engine.callbacks import Callback, EpochEnd
from scfast.engine.checkpoint import Progress
from scfast.engine.runtime import Runtime, start_first_selftest, verify_kernels
from scfast.engine.schedule import Schedule
from scfast.engine.stopping import Stopping
from scfast.engine.team import Team, joined
from scfast.engine.workload import ALL_WORKLOADS, Workload
from scfast.errors import InputError
from scfast.files import PathLike, check_output
from scfast.labeling.reference import build_expression_reference
from scfast.loading import Loaded, Loader
from scfast.metrics.voting import Reference
from scfast.model import Model
from scfast.models.settings import Settings
from scfast.monitor import Monitor
from scfast.options import Options, planned
from scfast.resuming import data_identity, inherit_changed_defaults, plan_identity, taken_up
from scfast.storage import Origin
from scfast_kernels.jit import Array

if TYPE_CHECKING:
    from scfast.engine.feed import Part
    from scfast.engine.inference import Output
    from scfast.engine.validation import Validator


class Training(NamedTuple):
    """A model, with what a run's files and benchmarks need besides."""

    model: Model
    counts: Counts
    obs: pd.DataFrame
    loaded: Loaded
    runtime: Runtime
    train: "Part"
    validator: "Validator"
    epoch_seconds: list[float]
    stopping: Stopping | None
    labels: Any

    def of_all(
        self, output: "Output", reduce: Callable[[Array], Array] | None = None, xp: Any = np
    ) -> Array:
        """For every cell in input order, from the packed counts. With CuPy as `xp`, on the GPU."""
        from scfast.engine.feed import Part

        rows = xp.asarray(self.train.packed.rows)
        cells = Part(self.train.feed, np.arange(rows.size, dtype=np.int32))
        chunks = replace(self.model.inference(output), xp=xp).of_part(cells)
        start = 0
        whole = None
        for chunk in map(reduce, chunks) if reduce else chunks:
            whole = xp.empty((rows.size, *chunk.shape[1:]), chunk.dtype) if whole is None else whole
            whole[rows[start : start + len(chunk)]] = chunk
            start += len(chunk)
        return whole


def _parts(runtime: Runtime, loaded: Loaded, held: Any, rng: np.random.Generator) -> list["Part"]:
    from scfast.engine.feed import Feed, Part

    feed = Feed(runtime, loaded.cells)
    parts = [Part(feed, places) for places in split(loaded.cells, loaded.usable, held, rng)]
    if loaded.others:
        packed = loaded.others.counts
        parts[1] = Part(Feed(runtime, loaded.others), np.flatnonzero(~packed.empty[packed.rows]))
    return parts


def _summary(train: "Part", genes: Genes, s: Settings, category_count: int) -> dict[str, Any]:
    """The totals are over a window of cells, which is all of them or a random sample."""
    summary = gene_totals(train.packed.chunks(train.places[: train.room.rows]))
    if s.input != "counts" or s.library_covariate:
        marks = mitochondrial(GeneList.of(genes.var))
        summary |= scales(partial(train.packed.chunks, train.places), marks, s.input, s.regress_out)
    if s.interaction_penalty and category_count:
        cells = train.feed.cells
        summary["homogeneity"] = estimate_homogeneity(cells, train.places, category_count)
    return summary | {"n_cells": train.places.size}


def _get_packed_codes(labels: pd.Series, loaded: Loaded) -> Array:
    """In the order of packing, with -1 for a cell that is not usable."""
    return np.where(loaded.usable, labels.cat.codes, -1)[loaded.cells.counts.rows].astype(np.int32)


def _reference(model: Model, labels: pd.Series, train: "Part", loaded: Loaded) -> Reference | None:
    from scfast.engine.feed import Part

    codes = _get_packed_codes(labels, loaded)
    if (places := representatives(codes)).size < 2:
        return None
    z = np.concatenate(list(model.inference("embedding").of_part(Part(train.feed, places))))
    unseen = ~(model.settings.supervised & np.isin(places, train.places))
    return Reference(list(labels.cat.categories), z, codes[places], unseen)


def _note_left_out(loaded: Loaded, monitor: Monitor) -> None:
    filtered = np.sum(loaded.quality.get(FILTERED, 0))
    causes = {
        "that fail the filters": filtered,
        "with no counts": (~loaded.usable).sum() - filtered,
    }
    if text := " and ".join(f"{n:,} cells {cause}" for cause, n in causes.items() if n):
        monitor.note(f"Left out of training: {text}")


def _predict_workload(loader: Loader, options: Options, settings: Settings) -> Workload:
    """Before any count is read, so as if no cell or gene were filtered out."""
    training_count = max(round(len(loader.obs) * (1 - np.mean(loader.held))), 1)
    batch_size = Schedule.choose(training_count, settings, None, options.batch_size).batch_size
    return Workload(settings, loader.gene_count, loader.covariates.layout, batch_size)


class _Plan(NamedTuple):
    options: Options
    settings: Settings
    stopping: Stopping | None
    checkpoint: Path | None
    resume: bool
    split_seed: int | None
    callbacks: Sequence[Callback]


def run_training(
    data: Any,
    options: Options,
    monitor: Monitor,
    checkpoint: Path | None = None,
    *,
    resume: bool = True,
    clustering: bool = False,
    split_seed: int | None = None,
    callbacks: Sequence[Callback] = (),
) -> Training:
    """Names are checked first, as that is instant; then the device and memory; then every value.

    `clustering` says that there must be memory for it afterwards. Runs with one `split_seed`
    hold out the same cells.
    """
    if checkpoint and resume:
        options = inherit_changed_defaults(options, checkpoint)
    o, settings = planned(options)
    stopping = Stopping.read(o, settings)
    with monitor.stage("open"):
        loader = Loader(data, o, settings, stopping, monitor)
    with ExitStack() as stack:
        # With little memory, the budget must be measured with the backend in it, before any work.
        can_overlap = loader.has_spare_memory(clustering)
        if can_overlap:
            stack.enter_context(loader.read_in_background())
        with monitor.stage("start back end"):
            if can_overlap and o.device != "cpu" and o.spread.size == o.n_devices == 1:
                start_first_selftest(_predict_workload(loader, o, settings))
            team = stack.enter_context(joined(o.spread, o.device))
            import_module("scfast.engine.fit")
            monitor.note(f"Device: {team}")
        plan = _Plan(o, settings, stopping, checkpoint, resume, split_seed, callbacks)
        return _train(plan, loader, loader.load(team.runtime.device, clustering), team, monitor)


def _train(plan: _Plan, loader: Loader, loaded: Loaded, team: Team, monitor: Monitor) -> Training:
    from scfast.engine.fit import Trainer, on_host
    from scfast.engine.step import start_state
    from scfast.engine.validation import Validator
    from scfast.models.assembly import assemble

    o, settings, runtime = plan.options, plan.settings, team.runtime
    split_seed = o.seed if plan.split_seed is None else plan.split_seed
    split_rng = np.random.default_rng(split_seed).spawn(1)[0]
    weight_rng = np.random.default_rng(o.seed).spawn(2)[1]
    with monitor.stage("load cells"):
        train, validation = parts = _parts(runtime, loaded, loader.held, split_rng)
        category_count = sum(size for _, size in loader.covariates.layout)
        summary = _summary(train, loaded.genes, settings, category_count)
    _note_left_out(loaded, monitor)

    schedule = Schedule.choose(train.places.size, settings, o.epochs, o.batch_size)
    size = o.spread.even_batch(schedule.batch_size, o.batch_size is not None)
    schedule = replace(schedule, batch_size=size, block=train.packed.block, window=train.room.rows)
    monitor.note(
        f"Model: {o.model}, {len(loaded.genes.names):,} genes, {schedule.epochs:,} epochs of "
        f"{train.places.size:,} cells in minibatches of {schedule.batch_size:,}"
    )
    with monitor.stage("test kernels"):
        workload = Workload(settings, len(loaded.genes.names), loader.covariates.layout, size)
        runtime = verify_kernels(runtime, (workload,) if team.n_devices == 1 else ALL_WORKLOADS)
        team = replace(team, runtime=runtime)
    family = assemble(settings, len(loaded.genes.names), loader.covariates.layout, loader.n_labels)
    start = Progress(start_state(family, family.initial(weight_rng, summary)))
    stopping = plan.stopping and plan.stopping.within(schedule)
    identity = data_identity(loader, loaded, parts) | plan_identity(schedule, stopping, o.seed)
    start, saver = taken_up(plan.checkpoint, plan.resume, identity, start, team)
    if done := len(start.history) * schedule.steps_per_epoch + start.epoch.tried:
        monitor.note(f"Resuming after step {done:,} of {schedule.total_steps:,}")
    validator = Validator(family, settings, team, validation)
    if stopping:
        with monitor.stage("prepare checks"):
            validator.prepare(stopping, loader.checked, o.seed, loaded.spare)
    origin = Origin(
        preset=o.model,
        layer=loaded.reading.layer,
        fractional=bool(loaded.reading.fractional),
        batch_key=o.batch_key,
        labels_key=o.labels_key,
        seed=int(o.seed),
        batch_size=schedule.batch_size,
    )
    make = partial(Model, settings, origin, loaded.genes, loader.covariates, device=o.device)

    def on_epoch(now: Progress) -> bool:
        def model() -> Model:
            return make(*on_host(now.state[:2]), pd.DataFrame(now.history))

        event = EpochEnd(len(now.history), schedule.epochs, dict(now.history[-1]), model)
        answers = [callback(event) for callback in plan.callbacks]
        return any(isinstance(answer, bool | np.bool_) and answer for answer in answers)

    expression_reference = None
    if loader.labels is not None:  # it reads the input, which may change during a long run
        with monitor.stage("fit classifier"):
            codes = _get_packed_codes(loader.labels, loaded)
            expression_reference = build_expression_reference(
                loader.counts, loaded.genes, loaded.cells.counts, codes
            )
    hook = on_epoch if plan.callbacks else None
    trainer = Trainer(family, team, train, validator, schedule, o.seed, monitor, saver, hook)
    fitted = trainer.fit(start)
    model = make(fitted.weights, fitted.statistics, fitted.history)
    if loader.labels is not None:
        with monitor.stage("embed"):
            model.reference = _reference(model, loader.labels, train, loaded)
        model.expression_reference = expression_reference
    return Training(
        model=model,
        counts=loader.counts,
        obs=loader.obs,
        loaded=loaded,
        runtime=runtime,
        train=train,
        validator=validator,
        epoch_seconds=fitted.epoch_seconds,
        stopping=stopping,
        labels=loader.labels,
    )


def train(
    data: Any,
    model: str = "scfast",
    *,
    batch_key: str | None = None,
    covariates: Sequence[str] = (),
    categorical: Sequence[str] = (),
    labels_key: str | None = None,
    unlabelled: Any = None,
    layer: str | None = None,
    fractional: bool = False,
    metadata: Any = None,
    genome: str | None = None,
    orientation: str | None = None,
    cell_names: str | None = None,
    gene_names: str | None = None,
    min_genes: int | None = None,
    max_genes: int | None = None,
    min_counts: int | None = None,
    max_counts: int | None = None,
    max_mito: float | None = None,
    min_cells: int | None = None,
    n_top_genes: int | None = 2000,
    genes: Sequence[str] | None = None,
    genes_by_batch: bool = True,
    validation: Any = 0.1,
    epochs: int | None = None,
    batch_size: int | None = None,
    stop_on: str | None = None,
    patience: int | None = None,
    stop_delay: int | None = None,
    stop_interval: int | None = None,
    stop_neighbors: Sequence[int] | None = None,
    stop_resolutions: Sequence[float | str] | None = None,
    stop_algorithm: str | None = None,
    stop_space: str | None = None,
    seed: int = 0,
    device: str = "auto",
    n_devices: int = 1,
    slurm: bool = False,
    coordinator: str | None = None,
    n_processes: int | None = None,
    process_id: int | None = None,
    max_memory: int | str | None = None,
    stream: bool = False,
    checkpoint: PathLike | None = None,
    callbacks: Sequence[Callback] = (),
    progress: bool = False,
    **settings: Any,
) -> Model:
    """Train a model on raw counts.

    Parameters
    ----------
    data, layer, fractional, metadata, genome, orientation, cell_names, gene_names
        As for `open_counts`.
    model
        The preset: "scfast", "scvi", "scvae-cb", "scvae-cm", "scvae-ch", "scvae-chm", "cvae",
        "comp", "scaae", "vae", "beta-vae", "dip-vae" or "beta-tcvae".
    batch_key
        The `obs` column of batches, which is always categorical.
    covariates, categorical
        More columns to correct for. Those in `covariates` are numeric if their dtype is, but
        for whole numbers under a name such as donor or sample_id.
    labels_key, unlabelled
        The column of cell types, and any value in it that stands for none. It serves scores and
        `annotate`. Training learns from it only with `supervised=True`.
    min_genes, max_genes, min_counts, max_counts, max_mito
        Leave a cell out of training if its genes, counts or mitochondrial share are past these.
    min_cells
        Choose only among genes that are counted in this many of the other cells.
    n_top_genes, genes, genes_by_batch
        How many genes to choose by `seurat_v3` (None keeps all), or their names. The choice is
        made within batches unless `genes_by_batch` is false.
    validation
        Cells held out for the history and for stopping: a share, a mask, or a separate data set.
    epochs, batch_size
        Chosen from the number of cells unless given.
    stop_on
        Stop when this no longer improves on the validation cells, and keep the best model:
        "elbo", "reconstruction", "kl", "ari", "ami", "silhouette", "calinski-harabasz" or
        "davies-bouldin". The losses of scaae are "reconstruction", "discriminator" and
        "generator". With None, the schedule runs to its end.
    patience, stop_delay, stop_interval
        The checks with no progress that end training (4), the epochs before the first check (at
        least the KL warm-up), and the epochs between checks (a twentieth of the run).
    stop_neighbors, stop_resolutions, stop_algorithm, stop_space
        The grid of a check (15; "auto" by default, or numbers), "leiden" or "louvain", and
        where the scores that need no labels are taken: "genes" or "latent".
    device
        "auto", "cpu" or "cuda".
    n_devices
        Share each minibatch among so many of this process's GPUs. It needs JAX.
    slurm, coordinator, n_processes, process_id
        Share it among processes too: the tasks of `srun`, or so many that meet at the first one's
        "HOST:PORT". Each makes the same call, and each gets the model.
    max_memory
        Bytes, or a size such as "8GB". By default, nine tenths of what this process can have.
    stream
        Train from a store on disk even if the counts fit in memory. The model is the same.
    checkpoint
        A file in which to save progress. If it is there already, training goes on from it.
    callbacks
        Functions to call with an `EpochEnd` after each epoch. One that returns True ends training.
    progress
        Show notes and a progress bar on standard error.
    **settings
        Overrides of the preset, such as `n_hidden`, `n_layers`, `n_latent` and `likelihood`.
    """
    given = dict(locals())
    options = Options(**{name: given[name] for name in Options.__dataclass_fields__})
    if not (isinstance(callbacks, Sequence) and all(map(callable, callbacks))):
        raise InputError("callbacks must be a list of functions.")
    path = None if checkpoint is None else Path(checkpoint).expanduser()
    if path:
        check_output(path, overwrite=True)
    with closing(make_monitor(progress and options.spread.rank == 0)) as monitor:
        return run_training(data, options, monitor, path, callbacks=callbacks).model
