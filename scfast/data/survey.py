"""The first pass over the counts: check every value, flag cells, and choose genes."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from threading import get_ident
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.sparse import csr_matrix

from scfast.data.ahead import ahead
from scfast.data.counts import READERS, Counts
from scfast.data.filters import FILTERED, Filters
from scfast.data.genes import Columns, Genes
from scfast.data.rows import take_columns
from scfast.data.variable_genes import Moments, group_batches
from scfast.errors import InputError
from scfast_kernels.jit import Array

N_TOP_GENES = 2000
Chunk = tuple[slice, csr_matrix]  # input rows, and their counts


@dataclass(frozen=True)
class Choice:
    """What decides the genes, and the cells that are flagged."""

    n_top_genes: int | None = N_TOP_GENES
    genes: Sequence[str] | None = None
    batch_key: str | None = None
    filters: Filters = field(default_factory=Filters)


class Survey(NamedTuple):
    genes: Genes
    quality: pd.DataFrame  # of each cell; it has no columns unless filters flag cells
    chunks: Iterable[Chunk]  # of the chosen genes
    n_values: int  # in those chunks, at least


def survey(
    counts: Counts, choice: Choice, batches: Array | None, room: int = 0, thread_count: int = 1
) -> Survey:
    """An input that fits in `room` bytes is kept, so that it is read only once."""
    (n_cells, n_genes), filters = counts.shape, choice.filters
    named = None if choice.genes is None else Genes.named(choice.genes, counts.genes)
    n_top = n_genes if named else min(choice.n_top_genes or n_genes, n_genes)
    quality = pd.DataFrame(index=range(n_cells))
    reader_count = max(thread_count, READERS)
    if n_top == n_genes and filters == Filters():  # the next pass checks the values
        genes = named or Genes.at(np.arange(n_genes), counts.genes)
        return Survey(
            genes, quality, counts.view(np.array(genes.columns), reader_count).chunks(), 0
        )

    ranked = batches is not None and n_top < n_genes
    groups = group_batches(batches) if ranked else np.zeros(n_cells, np.int16)
    weights = filters.weights(counts.genes)
    moments_by_thread = defaultdict[int, Moments](partial(Moments, int(groups.max()) + 1, n_genes))

    def accumulate_chunk(item: Chunk) -> tuple[Chunk, pd.DataFrame | None, Array]:
        """Returns `item`, its QC table, and the per-gene cell counts of its ungrouped cells."""
        rows, chunk = item
        table = filters.judge(chunk, weights) if filters.flag_cells else None
        passed = np.ones(chunk.shape[0], bool) if table is None else ~table[FILTERED].to_numpy()
        moments_by_thread[get_ident()].add(chunk, np.where(passed, groups[rows], -1))
        if filters.min_cells and (ungrouped := passed & (groups[rows] < 0)).any():
            return item, table, np.bincount(chunk[ungrouped].indices, minlength=n_genes)
        return item, table, 0

    # Sums of integers are exact in any order. Sums of fractions must keep the input's order.
    accumulator_count = 1 if counts.reading.fractional else thread_count
    unranked, tables = np.zeros(n_genes, np.int64), []
    kept: list[Chunk] = []
    all_chunks = counts.view(max_threads=reader_count).chunks()
    for item, table, cell_counts in ahead(accumulate_chunk, all_chunks, accumulator_count):
        if table is not None:
            tables.append(table)
        unranked += cell_counts
        room -= 8 * item[1].nnz
        kept = [*kept, item] if room > 0 else []
    moments = moments_by_thread.popitem()[1]
    while moments_by_thread:
        moments.merge(moments_by_thread.popitem()[1])
    if tables:
        quality = pd.concat(tables, ignore_index=True)
        if quality[FILTERED].all():
            medians = quality.iloc[:, 1:].median().round(3).to_dict()
            raise InputError(f"No cell passes the filters. The medians are {medians}.")
    eligible = moments.n_cells + unranked >= (filters.min_cells or 0)
    if not eligible.any():
        raise InputError(f"No gene is counted in {filters.min_cells:,} cells. Lower min_cells.")
    genes = named or Genes.at(moments.choose(n_top, eligible), counts.genes)
    columns, places = np.array(genes.columns), np.full(n_genes, -1, np.int32)
    places[columns] = np.arange(columns.size)

    def select_columns(item: Chunk) -> Chunk:
        return item[0], take_columns(item[1], places, columns.size)

    if kept:
        chunks: Iterable[Chunk] = ahead(select_columns, kept, thread_count)
    else:
        chunks = counts.view(columns, reader_count).chunks()
    return Survey(genes, quality, chunks, int(moments.n_cells[columns].sum()))


def choose_genes(counts: Counts, n_top: int, batches: Array | None) -> Columns:
    return np.array(survey(counts, Choice(n_top), batches).genes.columns)
