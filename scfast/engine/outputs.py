"""A model's output for the cells of an input, read and given out in chunks."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from scfast.data import packed
from scfast.data.cells import Encoded
from scfast.data.counts import View
from scfast.data.rows import Room, round_up
from scfast.engine.prediction import Sampler
from scfast.errors import InputError
from scfast.memory import Budget

if TYPE_CHECKING:
    from scfast.engine.inference import Inference

_ROWS = {"cpu": 1 << 14, "cuda": 1 << 16}  # of a window
_TRIFLE = 1 << 22  # bytes, too few to be worth measuring the free memory


class Outputs:
    """Iterate for float32 arrays of consecutive cells, in input order."""

    def __init__(
        self,
        start: Callable[[], "Inference"],
        view: View,
        covariates: Encoded,
        width: int,
        seed: int,
    ) -> None:
        self._seed = seed  # for counts that are drawn on the host
        self._start, self._view, self._covariates = start, view, covariates
        self.shape = view.shape[0], width
        self.empty = np.zeros(view.shape[0], bool)  # of the cells so far: whether it has no counts

    def __iter__(self) -> Iterator[NDArray[np.float32]]:
        draw = Sampler(self._seed)
        for chunk in self._chunks(self._start()):
            yield chunk if chunk.shape[1] == self.shape[1] else draw(chunk)

    def _chunks(self, inference: "Inference") -> Iterator[Any]:
        (n_cells, n_genes), done = self._view.shape, 0
        from scfast.engine.feed import input_windows

        n_rows = min(round_up(n_cells), _ROWS[inference.runtime.device])
        room = Room(n_rows, max(min(n_rows * n_genes, packed.WINDOW_VALUES), n_genes))
        for window, empty in input_windows(inference.runtime, self._view, self._covariates, room):
            self.empty[done : done + empty.size], done = empty, done + empty.size
            for chunk in inference.of_window(window, n_rows):
                yield chunk
            if inference.xp is None:  # a window must outlive the calls that read it
                inference.runtime.backend.wait_until_ready(chunk)

    def on_device(self) -> Any:
        """The whole result where it was computed, for any library's `from_dlpack`."""
        inference = replace(self._start(), xp=None)
        from keras import ops

        with inference.runtime.backend.use_device(inference.runtime.device):
            whole = ops.concatenate(list(self._chunks(inference)), axis=0)
        if whole.shape[1] != self.shape[1]:
            raise InputError("Sampled counts are drawn on the host, so they are not on the device.")
        return inference.runtime.backend.export(whole)

    def gather(self) -> NDArray[np.float32]:
        what, cure = "The whole result", "take it in chunks from model.stream"
        if (size := 4 * self.shape[0] * self.shape[1]) > _TRIFLE:
            Budget.choose().require(size, what, cure)
        whole, done = np.empty(self.shape, np.float32), 0
        for chunk in self:
            whole[done : done + len(chunk)] = chunk
            done += len(chunk)
        return whole
