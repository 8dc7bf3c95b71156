"""One input, whatever its format: its cells, and its matrices with their genes."""

import lzma
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import h5py
import numpy as np
import pandas as pd
from isal import isal_zlib

from scfast.data.matrix import Matrix
from scfast.errors import InputError, WriteError, check_choice, check_flag

ORIENTATIONS = "cells-by-genes", "genes-by-cells"
Opener = Callable[[], AbstractContextManager[Matrix]]
_DAMAGE: Any = OSError, EOFError, KeyError, ValueError, RuntimeError, IndexError, isal_zlib.error
_DAMAGE += (lzma.LZMAError,)


@dataclass(frozen=True)
class Reading:
    """How to read inputs. `open_counts` explains each option."""

    layer: str | None = None
    fractional: bool = False
    genome: str | None = None
    orientation: str | None = None
    metadata: Any = None
    cell_names: str | None = None
    gene_names: str | None = None

    def __post_init__(self) -> None:
        check_flag("fractional", self.fractional)
        for name in ("layer", "genome", "cell_names", "gene_names"):
            if not isinstance(getattr(self, name), str | None):
                raise InputError(f"{name} must be one name, not {getattr(self, name)!r}.")
        if self.orientation is not None:
            check_choice("orientation", self.orientation, ORIENTATIONS)


class Stored(NamedTuple):
    var: pd.DataFrame
    open: Opener


@dataclass
class Source:
    """Matrices are called "X", "raw", or by their layer's name."""

    name: str
    obs: pd.DataFrame
    matrices: dict[str, Stored]
    files: Sequence[Path] = ()  # none if it is in memory
    has_layers: bool = True  # whether its format could have them
    notes: list[str] = field(default_factory=list)
    origins: Sequence[Path] = ()  # the files that it was made from
    title: str | None = None  # the name of the one input that it stands for


def made_once(make: Callable[[], Matrix]) -> Opener:
    made = cache(make)
    return lambda: nullcontext(made())


@contextmanager
def blaming(name: object) -> Iterator[None]:
    """Libraries raise all sorts of errors for a damaged file."""
    try:
        yield
    except (InputError, WriteError):
        raise
    except UnicodeError as error:
        raise InputError(f"{name} is not text in UTF-8. Save it again as that.") from error
    except PermissionError as error:
        raise InputError(f"{name} cannot be read: {error.strerror}.") from error
    except _DAMAGE as error:
        raise InputError(f"{name} cannot be read, and may be damaged: {error}") from error


@contextmanager
def hdf5(path: Path) -> Iterator[h5py.File]:
    with blaming(path), h5py.File(path, "r") as file:
        yield file


def decoded(values: Any) -> Any:
    """A vector from HDF5, with any bytes as text."""
    values = np.asarray(values)
    if values.dtype.kind in "SO":
        texts = [v.decode() if isinstance(v, bytes) else v for v in values.tolist()]
        return np.array(texts, object)
    return values.astype(values.dtype.newbyteorder("="), copy=False)


def table_of(names: Any, **columns: Any) -> pd.DataFrame:
    return pd.DataFrame(columns, index=pd.Index(names).astype(str))


def stamps(files: Sequence[Path]) -> dict[str, list[int]]:
    """What changes when a file does. Nothing can set ctime back, as `cp -p` does mtime."""
    found = {str(path): os.stat(path) for path in files if path.exists()}
    return {name: [s.st_size, s.st_mtime_ns, s.st_ctime_ns] for name, s in found.items()}
