"""The compiled training loop: many steps in one XLA call, each an AdamW update for every phase."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np
from keras import ops

from scfast.engine.backend import Backend
from scfast.engine.ops_plain import OptimizerEntry, PlainOps, UpdateScalars
from scfast.engine.resident import Resident
from scfast.engine.runtime import Runtime
from scfast.engine.schedule import BETA1, Rates, Steps
from scfast.models.interface import Minibatch, Parameters, State, Tensor, Weights
from scfast.models.networks import Pass
from scfast.models.phases import Family, Figures, Pace, Phase

_EPSILON = 1e-8
# A loop of unknown length would have a GPU report to the host after every step.
FIXED_LOOP = {"cpu": False, "cuda": True}


def _own(phase: Phase, weights: Weights) -> Weights:
    return {name: array for name, array in weights.items() if name.startswith(phase.parts)}


def start_state(family: Family, initial: Parameters) -> State:
    zeros = {
        f"{phase.name}/{name}": np.zeros_like(array)
        for phase in family.phases
        for name, array in _own(phase, initial[0]).items()
    }
    return State(*initial, zeros, zeros)


def _update(
    family: Family,
    phase: Phase,
    backend: Backend,
    operations: PlainOps,
    state: State,
    cells: Minibatch,
    rates: Rates,
) -> tuple[Tensor, Figures, Weights]:
    """Changes `state`. Returns whether it could, the figures, and batch norm's statistics."""

    def objective(own: Weights) -> tuple[Tensor, Any]:
        parameters = state.weights | own, state.statistics
        run = Pass(*parameters, cells, operations, training=True, annealing=rates.annealing)
        loss, figures = phase.loss(run, Pace(rates.kl_weight, rates.noise))
        return loss, (figures, run.observed)

    own = _own(phase, state.weights)
    gradients, (figures, observed) = backend.gradient(objective, own)
    keys = {name: f"{phase.name}/{name}" for name in sorted(own)}
    entries = [
        OptimizerEntry(
            own[name],
            state.means[key],
            state.squares[key],
            gradients[name],
            family.net.count_decayed_weights(name, own[name].shape),
        )
        for name, key in keys.items()
    ]
    scalars = UpdateScalars(
        clip_norm=rates.clip_norm,
        learning_rate=phase.rate * rates.learning_rate,
        decay_factor=ops.exp(-phase.rate * rates.decay),
        beta1=BETA1,
        beta2=rates.beta2,
        epsilon=_EPSILON,
        loss=sum(figures.values()),
    )
    is_applied, results = operations.update_weights(entries, scalars)
    for (name, key), result in zip(keys.items(), results, strict=True):
        state.weights[name], state.means[key], state.squares[key] = result
    return is_applied, figures, observed


def _step(
    family: Family,
    backend: Backend,
    operations: PlainOps,
    old: State,
    cells: Minibatch,
    rates: Rates,
) -> tuple[State, Tensor]:
    """The new state, and 1 with the model's figures; all 0 if an update was skipped."""
    state, finite, figures, observed = State(*map(dict, old)), True, Figures(), Weights()
    for phase in family.phases:
        done, own, seen = _update(family, phase, backend, operations, state, cells, rates)
        finite, figures, observed = ops.logical_and(done, finite), figures | own, seen | observed
    for name, value in observed.items():
        before = state.statistics[name]
        state.statistics[name] = ops.where(
            finite, before + rates.momentum * (value - before), before
        )
    row = [ops.ones((), "float32"), *(figures[name] for name in family.figures)]
    return state, ops.where(finite, ops.stack(row), 0.0)


def training_steps(
    family: Family, runtime: Runtime, operations: PlainOps
) -> Callable[..., tuple[State, Any]]:
    """(state, resident cells, steps) -> the new state, and the sum of each step's figures."""

    def program(state: State, resident: Resident, steps: Steps) -> tuple[State, Tensor]:
        positions = ops.arange(steps.rows.shape[1], dtype="uint32")
        # XLA merges kernels that read one array, so the cells' weights and keys take one launch.
        sizes_and_keys = ops.stack([ops.cast(steps.sizes, "uint32"), steps.keys], axis=1)

        def body(i: Tensor, carried: tuple[State, Tensor]) -> tuple[State, Tensor]:
            size = sizes_and_keys[i, 0]
            weights = ops.cast(positions < size, "float32") / ops.cast(size, "float32")
            cells = resident.minibatch(steps.rows[i], weights, sizes_and_keys[i, 1])
            rates = Rates(*(values[i] for values in steps.rates))
            rates = rates._replace(clip_norm=ops.where(i < steps.used, rates.clip_norm, 0.0))
            new, figures = _step(family, runtime.backend, operations, carried[0], cells, rates)
            return new, carried[1] + figures

        nothing = ops.zeros(1 + len(family.figures), "float32")
        length = steps.rows.shape[0] if FIXED_LOOP[runtime.device] else steps.used
        state, totals = runtime.backend.loop(length, body, (state, nothing))
        return state, totals

    return program


@lru_cache(maxsize=8)
def training_program(family: Family, runtime: Runtime) -> Callable[..., tuple[State, Any]]:
    return runtime.backend.jit(training_steps(family, runtime, runtime.operations), runtime.device)
