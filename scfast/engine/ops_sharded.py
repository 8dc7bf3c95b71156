"""Operations on a minibatch that is spread over devices.

XLA splits the plain operations itself, so batch norm and the penalties see the whole minibatch.
Those that read the counts run on each device, which holds only its own cells.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.sharding import PartitionSpec

from scfast.engine.ops_plain import PlainOps, get_scales
from scfast.engine.resident import Resident
from scfast.errors import InputError
from scfast.models.interface import CountForm, Likelihood, Minibatch, Scaling, Tensor

AXIS = "cells"
WHOLE, BY_ROW, BY_COLUMN = PartitionSpec(), PartitionSpec(AXIS), PartitionSpec(None, AXIS)


class ShardedResident(Resident):
    """Each device's arrays, end to end. A row number is one of its own device's."""

    def minibatch(self, rows: Tensor, weights: Tensor, key: Tensor) -> Minibatch:
        specs = BY_ROW, BY_ROW, BY_ROW, WHOLE
        each = jax.shard_map(Resident.minibatch, in_specs=specs, out_specs=BY_ROW, check_vma=False)
        return Minibatch(*each(self, rows, weights, key))


def _on_each(
    function: Callable[..., Sequence[Tensor]],
    cells: Minibatch,
    by_cell: Sequence[Tensor],
    shared: Sequence[Tensor],
    times: int = 1,
) -> list[Tensor]:
    """`function(cells, *by_cell, *shared)`, whose results are joined by row.

    The rows are the minibatch so many `times` over, and a device takes its cells from each.
    """
    n_cells, n_devices = cells.rows.shape[0] // times, jax.sharding.get_abstract_mesh().size
    if n_cells % n_devices:
        raise InputError(
            f"{n_cells:,} cells of a minibatch cannot be shared evenly among {n_devices} devices. "
            "Give a batch size that is a multiple of that times adversary_stride."
        )

    def folded(arrays: Sequence[Tensor]) -> list[Tensor]:
        return [x.reshape(times, -1, *x.shape[1:]) for x in arrays]

    def flat(arrays: Sequence[Tensor]) -> list[Tensor]:
        return [x.reshape(-1, *x.shape[2:]) for x in arrays]

    def local(csr: Any, own: list[Tensor], shared: Any) -> list[Tensor]:
        rows, weights, *rest = flat(own)
        return folded(function(Minibatch(*csr, rows, None, None, weights, None), *rest, *shared))  # type: ignore[call-arg]

    specs = BY_ROW, BY_COLUMN, WHOLE
    each = jax.shard_map(local, in_specs=specs, out_specs=BY_COLUMN, check_vma=False)
    return flat(each(cells[:3], folded([cells.rows, cells.weights, *by_cell]), shared))


class ShardedOps(PlainOps):
    def __init__(self, inner: PlainOps, n_samples: int) -> None:
        self._inner, self._times = inner, n_samples

    def totals(self, cells: Minibatch, marks: Tensor) -> Tensor:
        return _on_each(lambda *given: [self._inner.totals(*given)], cells, [], [marks])[0]

    def project(self, cells: Minibatch, scales: Tensor | None, weights: Tensor) -> Tensor:
        scales = get_scales(cells, scales)
        return _on_each(lambda *given: [self._inner.project(*given)], cells, [scales], [weights])[0]

    def _likelihood(self, loss: Callable[..., Likelihood], *given: Any) -> Likelihood:
        def local(*own: Any) -> list[Tensor]:
            total, each = loss(*own)
            return [jax.numpy.full(self._times, total / self._times), each]

        parts, each = _on_each(local, *given, times=self._times)  # type: ignore[misc]
        return Likelihood(parts.sum(), each)

    def count_loss(
        self, cells: Minibatch, form: CountForm, logits: Tensor, log_theta: Tensor
    ) -> Likelihood:
        def loss(cells: Minibatch, *parameters: Tensor) -> Likelihood:
            return self._inner.count_loss(cells, form, *parameters)

        if log_theta.shape[0] > 1:
            return self._likelihood(loss, cells, [logits, log_theta], [])
        return self._likelihood(loss, cells, [logits], [log_theta])

    def normal_loss(
        self, cells: Minibatch, scaling: Scaling, means: Tensor, log_std: Tensor
    ) -> Likelihood:
        def loss(cells: Minibatch, *given: Tensor) -> Likelihood:
            by_cell, factors, means, by_gene, centres, log_std = given
            own = Scaling(by_cell, by_gene, factors, centres)
            return self._inner.normal_loss(cells, own, means, log_std)

        by_cell, shared = [scaling.by_cell, scaling.factors], [scaling.by_gene, scaling.centres]
        return self._likelihood(loss, cells, [*by_cell, means], [*shared, log_std])
