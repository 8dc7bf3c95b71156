"""Delimited text as people save it: find the separator and the header."""

import csv
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from statistics import mode
from typing import IO, Any, NamedTuple

from xopen import xopen

from scfast.data.formats.source import blaming
from scfast.errors import InputError

COMPRESSION = r"(\.(gz|bz2|xz))?"
_SEPARATORS = "\t;,|"
_CONTENT = re.compile(r'[^\s;,|"]')
_SAMPLE = 30  # lines


@contextmanager
def opened(path: Path, mode: Any = "rt") -> Iterator[IO[Any]]:
    encoding: Any = "utf-8-sig"
    with blaming(path), xopen(path, mode, encoding=encoding, threads=0) as file:
        yield file


def filled_lines(file: IO[str]) -> Iterator[tuple[int, str]]:
    """Each line that is not blank, with its number."""
    return ((number, line) for number, line in enumerate(file, 1) if _CONTENT.search(line))


def fields(line: str, separator: str) -> list[str]:
    """Without the spaces round them, or empty ones at the end."""
    try:
        found = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
    except csv.Error:  # a very long field, as the wrong separator gives
        return [line]
    found = [text.strip() for text in found]
    while found and not found[-1]:
        found.pop()
    return found


def are_row_numbers(texts: Sequence[str]) -> bool:
    """As R and pandas write them, from 1 or 0."""
    first = int(len(texts) > 0 and texts[0] == "1")
    return all(text == str(i) for i, text in enumerate(texts, first))


def _width(line: str, separator: str) -> int:
    """With any empty fields at the end."""
    return len(fields(line.rstrip("\n") + separator + "end", separator)) - 1


class Layout(NamedTuple):
    separator: str
    header: list[str]  # a name for every column
    header_line: int
    sample: list[list[str]]  # the first rows under it


def _separator(lines: list[str]) -> str:
    def merit(separator: str) -> tuple[int, int]:
        widths = [_width(line, separator) for line in lines]
        usual = mode(reversed(widths))
        return (sum(usual - 1 <= n <= usual for n in widths), usual) if usual > 1 else (0, 0)

    merits = {separator: merit(separator) for separator in _SEPARATORS}
    best = max(merits, key=merits.__getitem__)
    return best if merits[best][0] else " "


def find_layout(path: Path) -> Layout:
    with opened(path) as file:
        lines = dict(islice(filled_lines(file), _SAMPLE))
    if len(lines) < 2:
        raise InputError(f"{path} needs a header and at least one row under it.")
    separator = _separator(list(lines.values()))
    rows = {number: fields(line, separator) for number, line in lines.items()}
    lower = list(lines)[len(lines) // 2 :]
    usual = mode(_width(lines[number], separator) for number in lower)
    width = min(max(len(rows[number]) for number in lower), usual)  # one row may have a stray comma
    # A title or comment has fewer fields. R writes a header with no name for the first column.
    least = max(width - 1, min(width, 2))
    for number, header in rows.items():
        below = [row for later, row in rows.items() if later > number]
        named = sum(map(bool, header))
        if below and re.fullmatch(r"#\S*", header[0]) and below[0][0][:1] != "#":
            header = [header[0][1:], *header[1:]] if len(header) == width else header
        wide = len(header) >= least and (named > 1 or not header[0]) and header[0][:1] != "#"
        if below and (wide or (width == 2 and named == 1 and '"' in lines[number])):
            return Layout(separator, [""] * (width - len(header)) + header, number, below)
    raise InputError(f"{path} is not a table: no line near its top is a header for those below.")
