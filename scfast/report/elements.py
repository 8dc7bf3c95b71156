"""What the page's template renders. It escapes all text."""

from collections.abc import Sequence
from typing import NamedTuple


class Image(NamedTuple):
    caption: str
    png: str  # in base64
    legend: Sequence[tuple[str, str]] = ()  # names, with their colours


class Row(NamedTuple):
    cells: Sequence[str]
    is_highlighted: bool = False


class Table(NamedTuple):
    header: Sequence[str]
    rows: Sequence[Row]
    omitted_row_count: int = 0


class Section(NamedTuple):
    title: str
    note: str = ""
    images: Sequence[Image] = ()
    table: Table | None = None
    warning: str = ""
