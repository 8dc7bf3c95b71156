"""Which of an input's features are genes to use, and what they and its cells are called."""

from pathlib import Path

import numpy as np
import pandas as pd

from scfast.data.formats.source import Reading, Source
from scfast.data.genes import Columns, GeneList
from scfast.data.tables import as_text, find_column
from scfast.errors import InputError, listing

_GENES = "Gene Expression"
_OTHERS = "Antibody Capture", "CRISPR Guide Capture", "Multiplexing Capture", "Peaks", "Custom"


def renamed(table: pd.DataFrame, column: str | None, source: Source, option: str) -> pd.DataFrame:
    if column is None:
        return table
    if column not in table:
        raise InputError(
            f"{option} is {column!r}, but {source.name} has only {listing(table.columns, 60)}."
        )
    return table.set_axis(pd.Index(np.asarray(as_text(table[column]))).astype(str))


def _of_genome(source: Source, var: pd.DataFrame, kept: Columns, genome: str | None) -> Columns:
    if "genome" in var:
        genomes = as_text(var["genome"].iloc[kept])
    elif genome is None or genome == Path(source.name).parent.name:
        return kept
    else:  # Cell Ranger's lists have it as a prefix, if there are several
        genomes = as_text(pd.Series(var.index[kept]).str.extract(r"^(.+?)_", expand=False))
    if genome is None:
        if len(genomes.categories) > 1:
            source.notes.append(
                f"The genes of {listing(genomes.categories)} are all used; --genome (genome=) "
                "keeps one genome"
            )
        return kept
    if genome not in genomes.categories:
        raise InputError(
            f"{source.name} has no genome {genome!r}; it has {listing(genomes.categories)}."
        )
    return np.asarray(kept[genomes == genome])


def gene_columns(source: Source, matrix: str, reading: Reading) -> tuple[GeneList, Columns]:
    var = renamed(source.matrices[matrix].var, reading.gene_names, source, "gene_names")
    kept = np.arange(len(var))
    if key := find_column(var, ("feature_types", "feature_type")):
        types = pd.Series(as_text(var[key]))
        # Some files use the column for biotypes, such as protein_coding.
        if types.isin([_GENES, *_OTHERS]).any():
            other = (types.notna() & (types != _GENES)).to_numpy()
            sizes = types[other].astype(str).value_counts(sort=False)
            text = ", ".join(f"{n:,} {kind}" for kind, n in sizes.items())
            if other.all():
                raise InputError(f"{source.name} has no gene expression, only {text} features.")
            if other.any():
                source.notes.append(f"{text} features are left out")
            kept = kept[~other]
    kept = _of_genome(source, var, kept, reading.genome)
    return GeneList.of(var.iloc[kept]), kept
