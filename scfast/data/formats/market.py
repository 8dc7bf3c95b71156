"""A Matrix Market file with lists of barcodes and genes: Cell Ranger, STARsolo and kallisto."""

import os
import re
from collections.abc import Iterator
from io import BytesIO
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
import pandas as pd
from scipy.io import mmread

from scfast.data import matrix
from scfast.data.ahead import ahead
from scfast.data.disk import Scratch
from scfast.data.formats.source import (
    ORIENTATIONS,
    Reading,
    Source,
    Stored,
    made_once,
    table_of,
)
from scfast.data.formats.text import COMPRESSION, are_row_numbers, fields, filled_lines, opened
from scfast.data.matrix import Matrix
from scfast.data.rows import Rows
from scfast.data.sorter import Sorter
from scfast.errors import InputError, listing

MATRIX = re.compile(rf"(.*?)(matrix|counts?)?\.mtx{COMPRESSION}", re.IGNORECASE)
_LIST = re.compile(rf"(.*?)(barcodes|features|genes)\.(tsv|txt|csv){COMPRESSION}", re.IGNORECASE)
_MAIN = re.compile(rf"(matrix|cells_x_genes)\.mtx{COMPRESSION}", re.IGNORECASE)
_HEADING = re.compile(r"x|(barcode|cell|gene|feature)s?([ _.]?(id|name|symbol)s?)?|", re.IGNORECASE)
_DEEPEST = 3  # folders under the one given
_BYTES_PER_VALUE = 8  # fewer than a line has


def _matrices(folder: Path) -> list[Path]:
    found = sorted(f for f in folder.iterdir() if MATRIX.fullmatch(f.name) and f.name[0] != ".")
    # Keep one of a file and its compressed copy.
    found = [f for f in found if f.with_suffix("") not in found]
    # Beside a main matrix, the rest are its variants, unless they are named as other samples.
    if any(_MAIN.fullmatch(f.name) for f in found):
        return [f for f in found if _MAIN.search(f.name)]
    return found


def find_matrix(folder: Path, genome: str | None) -> Path:
    """In the folder, or a little under it, as in Cell Ranger's `outs` or STARsolo's `Gene`."""
    found, level = _matrices(folder), [folder]
    for _ in range(0 if found else _DEEPEST):
        level = sorted(f for up in level for f in up.iterdir() if f.is_dir() and f.name[0] != ".")
        found += [file for below in level for file in _matrices(below)]
    names = [os.path.relpath(file, folder) for file in found]
    called = {name: re.sub("raw|unfiltered", "filtered", name) for name in names}
    names = [name for name in names if called[name] == name or called[name] not in names]
    names = [name for name in names if Path(name).parent.name == genome] or names
    if not names:
        raise InputError(
            f"{folder} is a folder with no .mtx file, and is not a zarr store. Name the files "
            "that hold the counts."
        )
    if len(names) > 1:
        raise InputError(
            f"{folder} has several matrices: {listing(names)}. Give the path of the one that you "
            "want as the input, or of each sample to stack them."
        )
    return folder / names[0]


def _companion(path: Path, kinds: tuple[str, ...]) -> Path:
    """The list whose prefix is most of the matrix's name."""

    def words(text: str) -> list[str]:
        return re.findall(r"[^\W_]+", text.lower())

    own, found = words(path.name), []
    for file in path.parent.iterdir():
        match = _LIST.fullmatch(file.name)
        if match and match[2].lower() in kinds and file.name[0] != ".":
            prefix = words(match[1])
            if prefix == own[: len(prefix)]:
                found.append((-len(prefix), kinds.index(match[2].lower()), file))
    if not found:
        names = " or ".join(f"{kind}.tsv" for kind in kinds)
        raise InputError(f"{path} needs a file {names} beside it, with the same prefix.")
    return min(found)[2]


def _read_list(path: Path) -> list[list[str]]:
    separator = "," if ".csv" in path.name.lower() else "\t"
    with opened(path) as file:
        lines = [line for _, line in filled_lines(file)]
    if not any(separator in line or '"' in line for line in lines):
        return [[line.strip()] for line in lines]
    return [fields(line, separator) for line in lines]


def _names(path: Path, shape: tuple[int, int]) -> list[list[str]]:
    """Without any heading or row numbers."""
    rows = _read_list(path)
    headed = rows and len(rows) - 1 in shape and _HEADING.fullmatch(rows[0][0])
    body = rows[1:] if headed else rows
    spare = all(len(row) == 2 for row in body) or (headed and not rows[0][0])
    if spare and are_row_numbers([row[0] for row in body]):
        return [row[1:] or row for row in body]
    return body


class _Header(NamedTuple):
    banner: bytes
    shape: tuple[int, int]
    n_entries: int


def _read_header(file: IO[bytes], path: Path) -> _Header:
    words = file.readline().lower().split()
    if words[:3] != [b"%%matrixmarket", b"matrix", b"coordinate"] or words[4:] != [b"general"]:
        raise InputError(f"{path} is not a general, coordinate Matrix Market file.")
    sizes = next((line for line in file if line.strip() and not line.startswith(b"%")), b"")
    height, width, n_entries = map(int, sizes.split())
    # As reals, because a fraction in a file that claims integers would be cut off unseen.
    kind = b"real" if words[3] == b"integer" else words[3]
    return _Header(
        b"%%MatrixMarket matrix coordinate " + kind + b" general", (height, width), n_entries
    )


def _text_blocks(file: IO[bytes]) -> Iterator[bytes]:
    while block := file.read(_BYTES_PER_VALUE * matrix.CHUNK_VALUES):
        yield block + file.readline()


def _read_entries(path: Path, by_cell: bool, scratch: Scratch) -> Matrix:
    """SciPy parses only whole files, so each block of lines gets a header of its own."""
    with opened(path, "rb") as file:
        header, sorter, done = _read_header(file, path), Sorter(scratch), 0

        def parse(block: bytes) -> tuple[Rows, int]:
            block = block.strip()
            if re.search(rb"\n[\r \t]*\n", block):
                block = re.sub(rb"\n\s*\n", b"\n", block)
            size = np.count_nonzero(np.frombuffer(block, "B") == ord("\n")) + bool(block)
            text = b"%b\n%d %d %d\n%b\n" % (header.banner, *header.shape, size, block)
            try:
                entries = mmread(BytesIO(text), spmatrix=False)
            except ValueError as error:  # its line number is that within the block
                raise ValueError(re.sub(r"^Line \d+: ", "", str(error))) from error
            return Rows.of((entries if by_cell else entries.T).tocsr()), int(size)

        for rows, size in ahead(parse, _text_blocks(file), 2):
            sorter.add(rows)
            done += size
    if done != header.n_entries:
        raise InputError(
            f"{path} has {done:,} entries where its header says {header.n_entries:,}, so it is "
            "truncated or damaged."
        )
    height, width = header.shape
    return sorter.finish((height, width) if by_cell else (width, height))


def _genes(rows: list[list[str]], symbols: Path) -> pd.DataFrame:
    """Lines of an id, and perhaps a name and a type. kallisto has the names in their own file."""
    table: Any = pd.DataFrame(rows)
    if table.shape[1] == 1 and symbols.exists():
        names = [row[0] for row in _read_list(symbols)]
        table = table.assign(names=names) if len(names) == len(rows) else table
    if table.shape[1] == 1:
        return table_of(table[0].to_numpy())
    types = {"feature_types": table[2].to_numpy()} if table.shape[1] > 2 else {}
    names = table.iloc[:, 1].where(table.iloc[:, 1].fillna("") != "", table[0])
    return table_of(names.to_numpy(), gene_ids=table[0].to_numpy(), **types)


def read_market(path: Path, reading: Reading, scratch: Scratch) -> Source:
    files = [path, _companion(path, ("barcodes",)), _companion(path, ("features", "genes"))]
    with opened(path, "rb") as file:
        shape = _read_header(file, path).shape
    cells, genes = (_names(file, shape) for file in files[1:])
    if sorted(shape) != sorted([len(cells), len(genes)]):
        raise InputError(
            f"{path} is {shape[0]:,} x {shape[1]:,}, but {files[1].name} lists {len(cells):,} "
            f"cells and {files[2].name} lists {len(genes):,} genes. One is truncated or misplaced."
        )
    by_cell = shape[0] == len(cells)
    if shape[0] == shape[1]:  # kallisto has cells as rows, and the others have genes
        usual = ORIENTATIONS[".genes.txt" not in files[2].name]
        by_cell = (reading.orientation or usual) == ORIENTATIONS[0]
    symbols = files[2].with_name(files[2].name.partition("genes.txt")[0] + "genes.names.txt")
    stored = Stored(
        _genes(genes, symbols), made_once(lambda: _read_entries(path, by_cell, scratch))
    )
    files += [symbols] if symbols.exists() else []
    return Source(str(path), table_of([row[0] for row in cells]), {"X": stored}, files, False)
