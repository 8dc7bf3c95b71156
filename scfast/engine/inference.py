"""Run a trained model over cells: their embedding, their losses, or their expected counts."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, Literal, get_args

import numpy as np
from keras import ops

from scfast.data.rows import round_up
from scfast.engine.feed import Part, Window
from scfast.engine.prediction import Changes
from scfast.engine.resident import Resident
from scfast.engine.runtime import Runtime
from scfast.models.interface import Parameters, Tensor
from scfast.models.networks import Pass
from scfast.models.phases import Family
from scfast.models.priors import NormalMixture
from scfast_kernels.jit import Array

# Expected "counts" are at the posterior mean, and "drawn counts" at a sample of the posterior. A
# "contrast" is the expected counts as they are and as changed, and the square of their difference.
# "residuals" are log1p of the counts, less that of the expected counts.
Narrow = Literal["embedding", "z1", "components", "posterior"]
Counts = Literal["counts", "drawn counts", "sample", "contrast", "residuals"]
Output = Narrow | Counts | Literal["losses", "likelihood"]
_NARROW = get_args(Narrow)
_ENTRIES_PER_CALL = {"cpu": 1 << 21, "cuda": 1 << 25}  # cells times genes
_LEAST_WIDTH = 512


def needed(output: Output, parameters: Parameters, runtime: Runtime) -> Parameters:
    """On the device. Each array costs time at every call, so an encoder gets no decoder's."""
    unused = ("decoder", "output", "dispersion", "offsets") if output in _NARROW else ()
    weights, statistics = (
        runtime.put_all({name: x for name, x in part.items() if not name.startswith(unused)})
        for part in parameters
    )
    return weights, statistics


def _changed(run: Pass, changes: Changes) -> Pass:
    cells, (codes, numeric, library, _) = run.cells, changes
    if len(codes.shape) > 1:  # each cell takes a random row
        rows = ops.cast(cells.keys % codes.shape[0], "int32")
        codes, numeric = (ops.take(x, rows, axis=0) if x.shape[1] else x for x in (codes, numeric))
    if codes.shape[-1]:
        cells = cells._replace(codes=ops.where(codes < 0, cells.codes, ops.cast(codes, "int32")))
    if numeric.shape[-1]:
        cells = cells._replace(numeric=ops.where(ops.isnan(numeric), cells.numeric, numeric))
    return replace(run, cells=cells, library=ops.where(ops.isnan(library), run.library, library))


def _output(family: Family, output: Output, run: Pass, changes: Any) -> Tensor:
    net = family.net
    if output == "losses":
        return ops.stack(family.losses(run), axis=1)
    run = net.measured(run, library=output not in _NARROW)
    if output == "z1":
        return net.encoder(run)[0].mean
    if output in _NARROW:
        top = net.encode(run)[1][-1]
        if output == "components" and isinstance(net.prior, NormalMixture):
            return ops.exp(net.prior.log_components(run, top.posterior, top.hidden))
        return ops.concatenate(list(top.posterior), axis=1) if output == "posterior" else top.z
    if output == "likelihood":
        hidden = net.decoder(run, net.encoder(run)[0].mean)
        return ops.concatenate(net.output.parameters(run, hidden, run.library), axis=1)
    if output == "residuals":
        logs = run.operations.gather(run.cells, ops.ones_like(run.library), net.n_genes)
        return logs - ops.log(1 + net.predict(run, run, False, False)[0])  # log1p is far slower
    if output == "contrast":
        z, sides = net.encode(run)[1][-1].z, (run, _changed(run, changes))
        own, other = (
            net.output.predict(s, net.decoded(s, z), run.library, False)[0] for s in sides
        )
        return ops.concatenate([own, other, ops.square(other - own)], axis=1)
    parts = net.predict(run, _changed(run, changes), output != "counts", output == "sample")
    return ops.concatenate([ops.take(part, changes.columns, axis=1) for part in parts], axis=1)


@lru_cache(maxsize=16)
def _program(family: Family, runtime: Runtime, output: Output) -> Callable[..., Any]:
    def program(
        parameters: Parameters, resident: Resident, rows: Tensor, key: Tensor, changes: Any
    ) -> Tensor:
        cells = resident.minibatch(rows, ops.ones(rows.shape, "float32"), key)
        run = Pass(*parameters, cells, runtime.operations, training=False)
        return _output(family, output, run, changes)

    return runtime.backend.jit(program, runtime.device)


@dataclass(frozen=True)
class Inference:
    """The result is the mean over `keys` of noise. With CuPy as `xp`, it stays on the GPU."""

    family: Family
    runtime: Runtime
    output: Output
    parameters: Parameters
    changes: Changes | tuple[()] = ()
    keys: Array = (0,)
    xp: Any = np  # None leaves the back end's tensors

    def _call_size(self, n_rows: int) -> int:
        net, narrow = self.family.net, self.output in _NARROW and self.runtime.device == "cpu"
        width = net.encoder.stack.widths[0] if narrow else net.n_genes * self.family.n_samples
        width = max(width, _LEAST_WIDTH)
        calls = -(-n_rows * width // _ENTRIES_PER_CALL[self.runtime.device])
        size = -(-n_rows // calls)
        step = max(round_up(size) // 8, 1)  # few distinct shapes, and little filler
        return -(-size // step) * step

    def _iter_calls(self, window: Window, most_rows: int) -> Iterator[tuple[Iterator[Tensor], int]]:
        """Each call's padded result for every key, and its number of cells."""
        size, program = self._call_size(most_rows), _program(self.family, self.runtime, self.output)
        for first in range(0, window.rows.size, size):
            own = window.rows[first : first + size]
            rows = np.full(size, window.resident.ids.shape[0] - 1, np.int32)
            rows[: own.size] = own
            given = self.parameters, window.resident, rows
            each = (program(*given, np.array(key, np.uint32), self.changes) for key in self.keys)
            yield each, own.size

    def of_window(self, window: Window, most_rows: int) -> Iterator[Array]:
        """In pieces. Their shapes follow from `most_rows`, whatever the window holds."""
        for tensors, row_count in self._iter_calls(window, most_rows):
            results = (self._array(tensor)[:row_count] for tensor in tensors)
            yield next(results) if len(self.keys) == 1 else sum(results) / len(self.keys)

    def _array(self, result: Tensor) -> Array:
        if self.xp is np:
            return np.asarray(result)
        if self.xp is None:
            return result
        return self.xp.from_dlpack(self.runtime.backend.export(result))

    def of_part(self, part: Part) -> Iterator[Array]:
        if self.xp not in (np, None) and part.packed.in_memory is not None and len(self.keys) == 1:
            # An export to CuPy waits for the device, so all calls share one.
            (window,) = part.feed.serve([part.places], part.room)
            calls = self._iter_calls(window, part.room.rows)
            padded = ops.concatenate([next(tensors) for tensors, _ in calls])
            yield self._array(padded)[: part.places.size]
            return
        for window in part.windows():
            yield from self.of_window(window, part.room.rows)
