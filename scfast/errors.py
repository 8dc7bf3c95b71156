"""The errors that scfast raises on purpose, and help with wording them."""

import math
import os
import warnings
from collections.abc import Collection, Iterable
from numbers import Integral, Real


class InputError(ValueError):
    """A mistake in the data or the options. The message names the cause and the cure."""


class TrainingError(RuntimeError):
    """Training did not give a usable model."""


class TeamError(TrainingError):
    """Another process of the run was lost."""


class WriteError(OSError):
    """A file could not be written, as when the disk is full. The message names it."""


class Terminated(SystemExit):
    """The process was asked to end."""


def warn_caller(message: str) -> None:
    """Issue a `UserWarning` at the first stack frame outside scfast."""
    warnings.warn(message, skip_file_prefixes=(os.path.dirname(__file__) + os.sep,), stacklevel=2)


def listing(names: Iterable[object], most: int = 20) -> str:
    """Names for a message, quoted, and cut short if there are many."""
    quoted = [repr(str(name)) for name in names]
    more = f" and {len(quoted) - most:,} more" if len(quoted) > most else ""
    return ", ".join(quoted[:most]) + more if quoted else "none"


def check_whole(name: str, value: object, least: int = 1) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise InputError(f"{name} must be a whole number of at least {least}, not {value!r}.")


def check_flag(name: str, value: object) -> None:
    if not isinstance(value, bool):
        raise InputError(f"{name} must be true or false, not {value!r}.")


def check_positive(name: str, value: object) -> None:
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 < float(value) < math.inf:
        raise InputError(f"{name} must be a number above 0, not {value!r}.")


def check_choice(name: str, value: object, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise InputError(f"{name} must be one of {listing(choices)}, not {value!r}.")
