"""Teach a finished model new batches, and leave it as it was for every known one."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from scfast.data.cells import Cells, Encoded
from scfast.data.counts import View
from scfast.data.covariates import Covariates
from scfast.data.preparation import pack_view
from scfast.data.tables import sample_by_code
from scfast.engine.checkpoint import Progress
from scfast.engine.feed import Feed, Part
from scfast.engine.fit import Trainer
from scfast.engine.needs import ADAPTATION_BATCH_SIZE, require_adaptation_memory
from scfast.engine.runtime import Runtime
from scfast.engine.schedule import Schedule
from scfast.engine.spread import Spread
from scfast.engine.step import start_state
from scfast.engine.team import Team
from scfast.engine.validation import Validator
from scfast.errors import InputError
from scfast.memory import Budget
from scfast.models.adapted import FIRST, MOVE, ORDER, UNIT, Adapted, Table, with_new_rows
from scfast.models.autoencoder import Autoencoder
from scfast.models.interface import Parameters, Weights
from scfast.models.outputs import OFFSETS
from scfast.models.settings import Settings
from scfast.monitor import Monitor
from scfast_kernels.jit import Array

_MOST_CELLS, _CELLS_EACH = 200_000, (50, 5000)  # in all; and the bounds for one category
_STEPS, _LEAST_EPOCHS, _RATE = 300, 5, 0.1
_ABSENT = -20.0  # a missing gene's offset, at which its zeros teach nothing


class Query(NamedTuple):
    view: View
    covariates: Covariates  # with the new categories
    encoded: Encoded


def _is_new(before: Covariates, after: Covariates) -> Array:
    """For each code."""
    sizes = ((len(before.categories[name]), len(all_)) for name, all_ in after.categories.items())
    return np.concatenate([np.arange(total) >= known for known, total in sizes])


def _sample(query: Query, new: Array, available_bytes: int, rng: np.random.Generator) -> Cells:
    """Enough cells of each new category. They are streamed unless they fit in memory."""
    most = int(np.clip(_MOST_CELLS // new.sum(), *_CELLS_EACH))
    chosen = np.zeros(query.view.shape[0], bool)
    for codes in query.encoded.codes.T:
        chosen |= sample_by_code(np.where(new[codes], codes, -1), most, rng)
    packed = pack_view(replace(query.view, mask=chosen))
    packed = packed.loaded() if 8 * packed.n_values <= available_bytes else packed.spilled()
    return Cells(packed, query.encoded.of(chosen))


def _absent(query: Query, n_codes: int) -> Array:
    """(categories, genes): whether the gene is missing from every input that has the category."""
    present, start = np.zeros((n_codes, query.view.shape[1]), bool), 0
    for part, columns in zip(query.view.parts, query.view.columns, strict=True):
        rows = slice(start, start := start + len(part.source.obs))
        present[np.unique(query.encoded.codes[rows])] |= columns >= 0
    return ~present


def _start(given: Parameters, net: Autoencoder, before: Covariates, query: Query) -> Parameters:
    """The new rows' moves, and all that stays fixed."""
    old, new = ([len(known) for known in c.categories.values()] for c in (before, query.covariates))
    moves, fixed = {}, {OFFSETS: np.zeros((sum(old), net.n_genes), np.float32)} | given[0]
    for decoder in net.penalized_decoders:  # a new category has no one-hot feature of its own
        known_count = sum(old[column] for column in decoder.conditions.categorical)
        if known_count and decoder.table_name not in fixed:
            fixed[decoder.table_name] = np.eye(known_count, dtype=np.float32)
    for name, conditions in net.tables(fixed).items():
        sizes = ([each[column] for column in conditions.categorical] for each in (old, new))
        first, order = Table.of(fixed[name], *sizes)
        if name == OFFSETS:
            absent = _absent(query, sum(new))[_is_new(before, query.covariates)]
            first = np.float32(_ABSENT * net.output.takes_counts) * absent
        variance = given[1].get(f"{name.partition('.')[0]}.0.variance", np.ones(1, np.float32))
        if first.size:
            moves[MOVE + name] = np.zeros_like(first)
            fixed |= {FIRST + name: first, UNIT + name: np.sqrt(variance), ORDER + name: order}
    return moves, fixed


def adapt(
    parameters: Parameters,
    settings: Settings,
    before: Covariates,
    query: Query,
    runtime: Runtime,
    epochs: int | None,
    seed: int,
    budget: Budget,
    monitor: Monitor,
) -> Weights:
    is_new = _is_new(before, query.covariates)
    needed_bytes = require_adaptation_memory(budget, settings, query.view.shape, len(is_new))
    with monitor.stage("load cells"):
        cells = _sample(query, is_new, budget.room - needed_bytes, np.random.default_rng(seed))
        feed, places = Feed(runtime, cells), np.flatnonzero(~cells.counts.empty[cells.counts.rows])
    if not places.size:
        raise InputError("No cell of the new batches has a count in the model's genes.")
    net = Autoencoder.build(settings, query.view.shape[1], query.covariates.layout)
    family = Adapted(net, 1, not settings.adversarial)
    rows, fixed = _start(parameters, net, before, query)
    pace = replace(settings, schedule="fast", learning_rate=_RATE, kl_warmup=0.0, clip_norm=100.0)
    epochs = epochs or max(_STEPS // -(-places.size // ADAPTATION_BATCH_SIZE), _LEAST_EPOCHS)
    schedule = Schedule.choose(places.size, pace, epochs, ADAPTATION_BATCH_SIZE)
    team = Team(runtime, Spread())
    train, validator = Part(feed, places), Validator(family, pace, team, Part(feed, places[:0]))
    schedule = replace(schedule, block=train.packed.block, window=train.room.rows)
    start = Progress(start_state(family, (rows, fixed | parameters[1])))
    rows = Trainer(family, team, train, validator, schedule, seed, monitor).fit(start).weights
    return {name: np.asarray(array) for name, array in with_new_rows(rows, fixed).items()}
