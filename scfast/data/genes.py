"""Lists of genes, and finding one in another by id or by name."""

import hashlib
import json
import re
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import product

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from scfast.data.tables import find_column
from scfast.errors import InputError, listing

Columns = NDArray[np.intp]
ENSEMBL = re.compile(r"ENS[A-Z]{0,4}[GT]\d{11}|FBgn\d{7}|WBGene\d{8}")
_IDS = "gene_ids", "gene_id", "ensembl_id", "ensembl_gene_id", "feature_id", "Accession"
_SYMBOLS = "feature_name", "gene_symbols", "gene_symbol", "gene_name", "gene_names", "symbol"
_NEARLY = 0.9  # ids are preferred to names that match a few more genes


@dataclass(frozen=True)
class GeneList:
    names: pd.Index  # the var_names
    ids: pd.Index | None = None
    symbols: pd.Index | None = None

    @classmethod
    def of(cls, var: pd.DataFrame) -> "GeneList":
        names = pd.Index(var.index.astype(str).to_numpy(object, na_value="nan"))

        def other(candidates: Sequence[str]) -> pd.Index | None:
            if (key := find_column(var, candidates)) is None:
                return None
            text = var[key].astype(str).to_numpy(object)
            return pd.Index(np.where(var[key].isna().to_numpy() | (text == ""), names, text))

        ids = other(_IDS)
        if ids is not None and ids.has_duplicates:
            ids = None
        return cls(names, ids, other(_SYMBOLS))

    def __len__(self) -> int:
        return len(self.names)

    def __getitem__(self, columns: Columns) -> "GeneList":
        others = (None if keys is None else keys[columns] for keys in (self.ids, self.symbols))
        return GeneList(self.names[columns], *others)

    def agrees(self, other: "GeneList") -> bool:
        """Whether these are the same genes in the same order, even if names repeat."""
        pairs = (self.ids, other.ids), (self.symbols, other.symbols), (self.names, other.names)
        first = next(a.equals(b) for a, b in pairs if a is not None and b is not None)
        return bool(first and self.names.equals(other.names))

    @cached_property
    def _numbered(self) -> bool:
        """Whether the names may be mere row numbers, as in CELLxGENE's Census, beside real ones."""
        return len(self._keys) > 1 and bool(self.names.str.isdigit().all())

    @cached_property
    def _keys(self) -> list[pd.Index]:
        """Most trusted first. An Ensembl id is the same gene in any version."""
        present = (keys for keys in (self.ids, self.names, self.symbols) if keys is not None)
        return [keys.str.replace(r"^(ENS\w+)\.\d+$", r"\1", regex=True) for keys in present]

    def find(self, wanted: "GeneList", *, skip_repeated: bool = False) -> Columns:
        """The column of each wanted gene, or -1. A repeated name is an error, or is skipped."""
        pairs = list(product(wanted._keys, self._keys))
        if wanted._numbered and self._numbered:
            pairs = [(a, b) for a, b in pairs if not a.equals(wanted.names)] or pairs
        found = [int(keys.isin(own).sum()) for keys, own in pairs]
        least = _NEARLY * max(found)
        keys, own = next(pair for pair, n in zip(pairs, found, strict=True) if n >= least)
        repeated = own.duplicated(keep=False)
        unclear = keys.isin(own[repeated]) | (keys.duplicated() & keys.isin(own))
        if unclear.any() and not skip_repeated:
            raise InputError(
                f"The gene names {listing(keys[unclear].unique())} are repeated, so they cannot "
                "be matched. Give the genes unique names, or ids in a column gene_ids."
            )
        columns = np.append(np.flatnonzero(~repeated), -1)
        return np.where(unclear, -1, columns[own[~repeated].get_indexer(keys)])


def shared_genes(lists: Sequence[GeneList]) -> tuple[GeneList, list[Columns]]:
    """The genes that all have, as the first gives them, and their columns in each."""
    first = lists[0]
    each = [np.arange(len(first)) if own.agrees(first) else own.find(first) for own in lists]
    shared = np.flatnonzero(np.all([columns >= 0 for columns in each], axis=0))
    if shared.size < min(map(len, lists)) / 2:
        raise InputError(
            f"The inputs share only {shared.size:,} genes. Do they name them alike? They start "
            f"with {listing(dict.fromkeys(own.names[0] for own in lists))}."
        )
    if shared.size < max(map(len, lists)):
        warnings.warn(
            f"Only the {shared.size:,} genes that all inputs have are used.", stacklevel=1
        )
    return first[shared], [columns[shared] for columns in each]


def check_gene_names(genes: Sequence[str] | None) -> None:
    if genes is not None and (isinstance(genes, str) or not len(genes)):
        raise InputError("genes must be a list of gene names, with at least one.")


def _fingerprint(genes: GeneList) -> str:
    return hashlib.sha256(json.dumps(genes.names.tolist()).encode()).hexdigest()


@dataclass(frozen=True)
class Genes:
    """A model's genes, as they are saved."""

    names: list[str]
    # Where they were in the training data, so that it can be read again even if names repeat.
    columns: list[int]
    fingerprint: str
    ids: list[str] | None = None
    symbols: list[str] | None = None

    @classmethod
    def at(cls, columns: Columns, genes: GeneList) -> "Genes":
        own = genes[columns]
        others = (None if keys is None else keys.tolist() for keys in (own.ids, own.symbols))
        return cls(own.names.tolist(), columns.tolist(), _fingerprint(genes), *others)

    @classmethod
    def named(cls, names: Sequence[str], genes: GeneList, owner: str = "The data") -> "Genes":
        wanted = pd.Index(names)
        columns = genes.find(GeneList(wanted))
        if (columns < 0).any():
            raise InputError(
                f"{owner} lacks {(columns < 0).sum():,} of the genes asked for: "
                f"{listing(wanted[columns < 0], 5)}. Its genes start with "
                f"{listing(genes.names[:3])}."
            )
        return cls.at(columns, genes)

    @property
    def var(self) -> pd.DataFrame:
        columns = {_IDS[0]: self.ids, _SYMBOLS[1]: self.symbols}
        return pd.DataFrame({k: v for k, v in columns.items() if v is not None}, index=self.names)

    @cached_property
    def _list(self) -> GeneList:
        return GeneList.of(self.var)

    def locate_available(self, genes: GeneList) -> Columns:
        """The column of each gene in other data, or -1 where it is missing or ambiguous."""
        if genes.agrees(self._list):
            return np.arange(len(genes))
        return genes.find(self._list, skip_repeated=True)

    def locate(self, genes: GeneList, min_overlap: float) -> Columns:
        """The column of each gene in other data, or -1 where it is missing."""
        if not 0 < min_overlap <= 1:
            raise InputError(f"min_overlap must be above 0 and at most 1, not {min_overlap!r}.")
        columns = np.array(self.columns)
        if _fingerprint(genes) == self.fingerprint and genes[columns].agrees(self._list):
            return columns
        if genes.agrees(self._list):
            return np.arange(len(genes))
        if len(genes._keys) == 1 and genes.names.equals(pd.RangeIndex(len(genes)).astype(str)):
            raise InputError(
                f"The data's {len(genes):,} genes have only their positions for names, and "
                "training had others or another number of them. Give the genes their names."
            )
        columns = genes.find(self._list)
        found = int((columns >= 0).sum())
        overlap = f"The data has {found:,} of the model's {columns.size:,} genes"
        missing = listing(np.array(self.names)[columns < 0], 5)
        if found < min_overlap * columns.size:
            if pd.Index(self.names).str.lower().isin(genes.names.str.lower()).mean() >= min_overlap:
                overlap += " in the same letter case, which tells one species from another"
            raise InputError(
                f"{overlap}; it lacks {missing}, and its own start with "
                f"{listing(genes.names[:3])}. Name the genes as the training data did, or lower "
                f"--min-overlap (min_overlap=) from {min_overlap} to count those it lacks as zero."
            )
        if found < columns.size:
            warnings.warn(f"{overlap}; {missing} count as zero.", stacklevel=1)
        return columns
