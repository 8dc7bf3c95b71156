"""How much memory a job may take, and how much of that is left."""

import ctypes
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import psutil

from scfast.errors import InputError

_MEMBERSHIP, _CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
_SAFE_SHARE = 0.9
_IMPORTS = 300 * 10**6  # of what a process holds at the start, this much is counted as scfast's


def size_text(n_bytes: float) -> str:
    return f"{n_bytes / 1e9:,.1f} GB" if n_bytes >= 1e9 else f"{n_bytes / 1e6:,.0f} MB"


def read_size(size: object) -> int:
    """Bytes, or text such as "3GB", "500M" or "1.5 GiB"."""
    found = re.fullmatch(r"(\d+\.?\d*(?:e\+?\d+)?) *(?:([kmgt])(i?))?b?", str(size).strip().lower())
    if not found:
        raise InputError(f"max_memory must be a size such as 8GB or 500MB, not {size!r}.")
    power = " kmgt".index(found[2] or " ")
    return int(float(found[1]) * (1024 if found[3] else 1000) ** power)


def cgroup_limits() -> Iterator[int]:
    """Those of this process's groups and their ancestors, in both versions of cgroups."""
    for line in _MEMBERSHIP.read_text().splitlines() if _MEMBERSHIP.exists() else ():
        _, controllers, name = line.split(":", 2)
        if "memory" in controllers.split(","):
            root, files = _CGROUPS / "memory", ["memory.limit_in_bytes"]
        elif not controllers:
            root, files = _CGROUPS, ["memory.max", "memory.high"]
        else:
            continue
        group = Path(name.lstrip("/"))
        for path in (root / folder / file for folder in (group, *group.parents) for file in files):
            if path.exists() and (text := path.read_text().strip()).isdigit():
                yield int(text)


def held() -> int:
    return int(psutil.Process().memory_info().rss)


def release() -> None:
    """Give freed memory back to the system. glibc would keep it, each thread's for that thread."""
    getattr(ctypes.CDLL(None), "malloc_trim", int)(0)


@dataclass(frozen=True)
class Budget:
    limit: int
    callers: int  # what the calling program held already, which does not count

    @classmethod
    def choose(cls, max_memory: object = None) -> "Budget":
        now = held()
        callers, most = max(now - _IMPORTS, 0), list(cgroup_limits())
        if max_memory is None:
            most.append(now + psutil.virtual_memory().available)
        limits = [int(_SAFE_SHARE * (limit - callers)) for limit in most]
        return cls(min(limits + ([] if max_memory is None else [read_size(max_memory)])), callers)

    @property
    def room(self) -> int:
        release()
        return self.limit + self.callers - held()

    def require(self, n_bytes: float, what: str, cure: str = "") -> None:
        if n_bytes > (room := self.room):
            raise InputError(
                f"{what} needs about {size_text(self.limit - room + n_bytes)} of memory, and the "
                f"limit is {size_text(self.limit)}. Allow more with --max-memory (max_memory=) on "
                f"a machine that has it{cure and ', or ' + cure}."
            )
