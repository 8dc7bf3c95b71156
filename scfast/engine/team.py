"""The devices and processes that train one model. Here is the usual team, of one device."""

from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from scfast.data.rows import Room
from scfast.engine import backend
from scfast.engine.runtime import Runtime, select_runtime
from scfast.engine.spread import Spread
from scfast.errors import InputError
from scfast.models.interface import Parameters, State
from scfast_kernels.jit import Array

if TYPE_CHECKING:
    from scfast.engine.feed import Feed, Window
    from scfast.models.phases import Family


@dataclass(frozen=True)
class Team:
    runtime: Runtime
    spread: Spread

    @property
    def leads(self) -> bool:
        return self.spread.rank == 0

    @property
    def n_devices(self) -> int:
        return self.spread.size * self.spread.n_devices

    def __str__(self) -> str:
        return str(self.runtime)

    def program(self, family: "Family") -> Callable[..., tuple[State, Any]]:
        from scfast.engine.step import training_program

        return training_program(family, self.runtime)

    def put(self, state: State) -> State:
        """From the host to every device."""
        return State(*map(self.runtime.put_all, state))

    def local(self, state: State) -> Parameters:
        """The copy on this process's first device."""
        return state[:2]

    def serve(self, feed: "Feed", requests: Iterable[Array], room: Room) -> Generator["Window"]:
        """A request has a row for each step. `room` is for one device's part of it."""
        return feed.serve(requests, room)

    def gather[Plain](self, value: Plain) -> list[Plain]:
        """Each process's small value, which JSON must hold, in their order. All must call it."""
        return [value]

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Raise TeamError if another process is lost meanwhile."""
        yield


@contextmanager
def joined(spread: Spread, device: str) -> Iterator[Team]:
    """The team's kernels are yet to be verified."""
    if spread.size == spread.n_devices == 1:
        yield Team(select_runtime(device, is_training=True), spread)
        return
    if not find_spec("jax") or backend.choose("jax") != "jax":
        raise InputError(
            "Several devices or processes need the JAX back end. Install it, and set "
            "SCFAST_BACKEND=jax before anything loads Keras."
        )
    from scfast.engine.connection import connected

    with connected(spread, device):
        backend.load("jax")
        from scfast.engine.sharding import ShardedTeam

        yield ShardedTeam(select_runtime(device, is_training=True), spread)
