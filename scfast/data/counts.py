"""`Counts`: one or more inputs as a single lazy matrix of cells by genes."""

import os
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy.sparse import csr_matrix

from scfast.data import metadata
from scfast.data.ahead import ahead
from scfast.data.disk import Scratch
from scfast.data.features import gene_columns, renamed
from scfast.data.formats import open_source
from scfast.data.formats.source import Reading, Source, blaming, stamps
from scfast.data.genes import Columns, GeneList, Genes, shared_genes
from scfast.data.input_names import FILE, file_names
from scfast.data.matrix import MatrixError, NotCountsError, canonical
from scfast.data.rows import gathered, take_columns
from scfast.data.tables import make_unused_names, stack_tables
from scfast.errors import InputError, listing
from scfast.memory import Budget

MOST_CELLS, MOST_GENES = 2**31 - 1, 2**24
READERS = 6  # threads that one consumer of their chunks can keep busy


class _Part:
    """One matrix of one input."""

    def __init__(self, source: Source, matrix: str, reading: Reading) -> None:
        self.source, self._matrix, self._fractional = source, matrix, reading.fractional
        self.genes, self._stored_at = gene_columns(source, matrix, reading)
        self.stamps = stamps(source.files)
        shape = len(source.obs), len(self.genes)
        if not (0 < shape[1] <= MOST_GENES and shape[0] <= MOST_CELLS):
            raise InputError(
                f"{source.name} has {shape[0]:,} cells and {shape[1]:,} genes. scfast takes from "
                f"1 to {MOST_GENES:,} genes, and up to {MOST_CELLS:,} cells."
            )

    def _read(
        self, name: str, fractional: bool, columns: Columns | None, max_threads: int = READERS
    ) -> Iterator[csr_matrix]:
        stored = self.source.matrices[name]
        n_genes, places, width = len(stored.var), None, 0
        if columns is not None:
            places, width = np.full(n_genes, -1, np.int32), columns.size
            places[self._stored_at[columns[columns >= 0]]] = np.flatnonzero(columns >= 0)
            if width == n_genes and np.array_equal(places, np.arange(n_genes)):
                places = None
        with blaming(self.source.name), stored.open() as matrix:
            if tuple(matrix.shape) != (len(self.source.obs), n_genes):
                raise MatrixError("is corrupt: its shape does not match its cells and genes")

            def read(span: tuple[int, int]) -> csr_matrix:
                chunk = canonical(matrix.rows(*span), n_genes, span[0], fractional)
                return chunk if places is None else take_columns(chunk, places, width)

            with closing(ahead(read, matrix.spans(), max_threads)) as chunks:
                yield from chunks

    def _holds_counts(self, name: str) -> bool:
        try:
            return sum(chunk.nnz for chunk in self._read(name, False, None)) > 0
        except InputError:
            return False

    def _cure(self, fractions: bool) -> str:
        others = [name for name in self.source.matrices if name != self._matrix]
        if good := [name for name in others if self._holds_counts(name)]:
            return f"Counts are in {listing(good)}: use --layer {good[0]} (layer={good[0]!r})."
        cure = "It has no other matrix of whole counts to name with --layer."
        estimates = " For estimated counts, as from alevin or kallisto, use --fractional"
        return cure + (estimates + " (fractional=True)." if fractions else "")

    def _check_unchanged(self) -> None:
        now = stamps(self.source.files)  # a new owner or link changes ctime, and does no harm
        if any(now.get(name, [])[:2] != before[:2] for name, before in self.stamps.items()):
            raise InputError(f"{self.source.name} has changed since it was opened. Start again.")

    def chunks(self, columns: Columns, max_threads: int) -> Iterator[csr_matrix]:
        subject = f"Matrix {self._matrix!r} of {self.source.name}"
        self._check_unchanged()
        try:
            yield from self._read(self._matrix, self._fractional, columns, max_threads)
        except NotCountsError as error:
            cure = self._cure("fractions" in str(error))
            raise InputError(f"{subject} {error}. scfast needs raw counts. {cure}") from None
        except MatrixError as error:
            raise InputError(f"{subject} {error}.") from None
        self._check_unchanged()


@dataclass(frozen=True)
class View:
    """Cells, on some genes: their columns in each input, or -1 where they count as 0."""

    parts: Sequence[_Part]
    columns: Sequence[Columns]
    mask: Any = None  # of the cells, if not all are wanted
    max_threads: int = READERS

    @property
    def shape(self) -> tuple[int, int]:
        n_cells = sum(len(part.source.obs) for part in self.parts)
        return n_cells if self.mask is None else int(self.mask.sum()), self.columns[0].size

    def chunks(self) -> Iterator[tuple[slice, csr_matrix]]:
        """Each chunk's rows and counts, in input order. The matrices must not be changed."""
        start = read = 0
        for part, columns in zip(self.parts, self.columns, strict=True):
            for chunk in part.chunks(columns, self.max_threads):
                rows = slice(read, read := read + chunk.shape[0])
                whole = self.mask is None or self.mask[rows].all()
                if (own := chunk if whole else chunk[self.mask[rows]]).shape[0]:
                    yield slice(start, start := start + own.shape[0]), own


def _matrix_name(source: Source, layer: str | None, lenient: bool) -> str:
    name = "X" if layer is None or (lenient and not source.has_layers) else layer
    if name not in source.matrices:
        raise InputError(
            f"{source.name} has no matrix {name!r}. Name the one that holds the counts with "
            f"--layer (layer=); it has {listing(source.matrices)}."
        )
    return name


class Counts:
    """Raw counts, read in chunks and checked as they are read. Made by `open_counts`."""

    def __init__(self, sources: Sequence[Source], reading: Reading, inherited: bool) -> None:
        """A layer that is `inherited` from a model is not asked of formats that have none."""
        self.sources, self.reading, layer = sources, reading, reading.layer
        lenient = inherited or any(layer in source.matrices for source in sources)
        self._parts = [_Part(s, _matrix_name(s, layer, lenient), reading) for s in sources]
        tables = reading.metadata
        tables = [] if tables is None else tables if isinstance(tables, list | tuple) else [tables]
        paths = [
            Path(t).expanduser().absolute() for t in tables if isinstance(t, str | os.PathLike)
        ]
        self.files = [*(file for source in sources for file in source.files), *paths]
        self.protected = [*self.files, *(file for source in sources for file in source.origins)]
        self.stamps = {k: v for part in self._parts for k, v in part.stamps.items()} | stamps(paths)
        self.on_disk = len(paths) == len(tables) and all(source.files for source in sources)
        self.obs: pd.DataFrame = self._cells(tables)
        if not 0 < len(self.obs) <= MOST_CELLS:
            raise InputError(
                f"The data has {len(self.obs):,} cells; scfast takes 1 to {MOST_CELLS:,}."
            )
        notes = Counter(note for source in sources for note in source.notes)
        for note, n in notes.items():
            first = next(source.name for source in sources if note in source.notes)
            warnings.warn(f"{note} ({first}{f' and {n - 1:,} more' * (n > 1)}).", stacklevel=1)
        for source in sources:
            source.notes.clear()

    def _cells(self, tables: Sequence[Any]) -> pd.DataFrame:
        sources = self.sources
        if len(tables) not in (0, 1, len(sources)):
            raise InputError(
                f"There are {len(tables)} metadata tables for {len(sources)} inputs. Give one for "
                "all, or one for each."
            )
        each = [renamed(s.obs, self.reading.cell_names, s, "cell_names") for s in sources]
        if len(tables) == len(sources):
            return self._stacked(
                [metadata.join(*pair, None) for pair in zip(each, tables, strict=True)]
            )
        obs = self._stacked(each)
        return metadata.join(obs, tables[0], self._file_column()) if tables else obs

    def _file_column(self, known: Iterable[str] = ()) -> pd.Categorical:
        sizes = [len(source.obs) for source in self.sources]
        return pd.Categorical(file_names(self.sources, set(known))).repeat(sizes)

    def as_new_batches(self, known: Sequence[str]) -> pd.Categorical:
        """A name for each cell's input, and none that is `known`."""
        files = self._file_column()
        return files.rename_categories(make_unused_names(files.categories, known))

    def _stacked(self, tables: list[pd.DataFrame]) -> pd.DataFrame:
        if len(tables) > 1:
            names = file_names(self.sources)
            own = [set(table[FILE].unique()) for table in tables if FILE in table]
            if len(set().union(*own)) < sum(map(len, own)):
                warnings.warn(
                    f"The inputs have a column {FILE!r} of their own, which is kept. It "
                    "does not tell them apart.",
                    stacklevel=1,
                )
            tables = [
                table if FILE in table else table.assign(**{FILE: _same(name, table)})
                for table, name in zip(tables, names, strict=True)
            ]
        return stack_tables(tables)

    def obs_with(self, columns: Iterable[str | None]) -> pd.DataFrame:
        """A single input has no column for its name, unless that is one of those wanted.

        The columns may come with a model's categories, by which inputs are then named.
        """
        if FILE not in columns:
            return self.obs
        known = columns[FILE] if isinstance(columns, Mapping) else ()
        ours = FILE not in self.obs or (
            known and np.array_equal(self.obs[FILE], self._file_column())
        )
        return self.obs.assign(**{FILE: self._file_column(known)}) if ours else self.obs

    @cached_property
    def _shared(self) -> tuple[GeneList, list[Columns]]:
        return shared_genes([part.genes for part in self._parts])

    @property
    def genes(self) -> GeneList:
        """Those that all the inputs have."""
        return self._shared[0]

    @property
    def var_names(self) -> pd.Index:
        return self.genes.names

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.obs), len(self.genes)

    def summary(self) -> str:
        """With a name of each kind, so that a transposed table shows."""
        names = listing([self.obs.index[0], self.var_names[0]])
        return f"{self.shape[0]:,} cells x {self.shape[1]:,} genes, starting with {names}"

    def __repr__(self) -> str:
        return f"Counts({self.summary()})"

    def view(self, columns: Columns | None = None, max_threads: int = READERS) -> View:
        each = self._shared[1]
        if columns is not None:
            if np.unique(present := columns[columns >= 0]).size < present.size:
                raise InputError("A gene is asked for more than once.")
            each = [np.append(own, -1)[columns] for own in each]
        return View(self._parts, each, max_threads=max_threads)

    def aligned(self, genes: Genes, min_overlap: float) -> View:
        """The same cells on a model's genes. What one input lacks is not taken from the others."""
        return View(self._parts, [genes.locate(part.genes, min_overlap) for part in self._parts])

    def chunks(self) -> Iterator[tuple[slice, csr_matrix]]:
        """Each chunk's rows and counts, in input order. The matrices must not be changed."""
        return self.view().chunks()

    def to_csr(self, columns: Any = None) -> csr_matrix:
        """All the counts in memory, or those of some `columns`."""
        view = self.view(None if columns is None else np.asarray(columns))
        return csr_matrix(gathered(view.chunks(), len(self.obs), Budget.choose().room), view.shape)


def _same(name: str, table: pd.DataFrame) -> pd.Categorical:
    return pd.Categorical.from_codes(np.zeros(len(table), np.int8), [name])


def open_as(data: Any, reading: Reading, model_layer: str | None = None) -> Counts:
    """`model_layer` is read unless the caller names another."""
    if isinstance(data, Counts):
        given = {name: v for name, v in vars(reading).items() if v is not None and v is not False}
        if late := given.keys() - {"layer", "fractional"}:
            raise InputError(f"The data is open already. Give {listing(late)} to open_counts.")
        reading, sources = replace(data.reading, **given), data.sources
        before = data.reading.layer, data.reading.fractional
        if (reading.layer or model_layer, reading.fractional) == before:
            return data
    else:
        items, scratch = data if isinstance(data, list | tuple) and data else [data], Scratch()
        sources = [open_source(item, reading, scratch) for item in items]
        paths = Counter(os.path.realpath(source.name) for source in sources if source.files)
        if twice := [path for path, n in paths.items() if n > 1]:
            warnings.warn(
                f"{twice[0]} is given more than once, and so are its cells.", stacklevel=1
            )
    inherited = reading.layer is None
    return Counts(sources, replace(reading, layer=reading.layer or model_layer), inherited)


def open_counts(
    data: Any,
    layer: str | None = None,
    *,
    fractional: bool = False,
    metadata: Any = None,
    genome: str | None = None,
    orientation: str | None = None,
    cell_names: str | None = None,
    gene_names: str | None = None,
) -> Counts:
    """Open counts without reading them.

    Parameters
    ----------
    data
        An AnnData or a path, or a list of them, which are stacked in order on the genes that they
        share. A path is to h5ad, zarr, a 10x, STARsolo or kallisto folder, 10x HDF5, loom, CSV,
        TSV or a packed store.
    layer
        The matrix that holds the counts: a layer's name, "raw", or by default "X".
    fractional
        Accept estimated counts that are not whole numbers.
    metadata
        A table of cells (a path or a DataFrame) to join to `obs` by name, or one for each input.
    genome
        The genome to keep, where an input has several.
    orientation
        "cells-by-genes" or "genes-by-cells", for a table whose names do not show which it is.
    cell_names, gene_names
        A column of `obs` or `var`, or a loom attribute, to take the names from.
    """
    options = dict(locals())
    return open_as(options.pop("data"), Reading(**options))
