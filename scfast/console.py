"""What is shown in a terminal: notes, a progress bar, and tables."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

from rich import box
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TimeRemainingColumn
from rich.table import Table

from scfast.monitor import Monitor


def plain_console(*, stderr: bool = False) -> Console:
    """A console on which users' names stay text, whatever brackets or colons they hold."""
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False, soft_wrap=True)


class ConsoleMonitor(Monitor):
    """A live bar on a terminal; in a log, a line for each tenth of the training."""

    def __init__(self) -> None:
        super().__init__()
        self._console = plain_console(stderr=True)
        self._bar = Progress(
            "{task.description}",
            BarColumn(bar_width=20),
            TaskProgressColumn(),
            "{task.fields[figures]}",
            TimeRemainingColumn(),
            console=self._console,
            transient=True,
            refresh_per_second=4,
            disable=not self._console.is_terminal,
        )
        self._task = self._bar.add_task("", total=None, figures="")
        self._tenths = 0

    @contextmanager
    def stage(self, name: str) -> Iterator[None]:
        if name != "validate":  # too brief and frequent to read
            self._bar.update(self._task, description=name)
        self._bar.start()
        with super().stage(name):
            yield

    def note(self, text: str) -> None:
        self._console.print(text)

    def advance(self, steps: int, total: int, cells_per_second: float, loss: float) -> None:
        figures = f"{cells_per_second:,.0f} cells/s  loss {loss:,.1f}"
        self._bar.update(self._task, completed=steps, total=total, figures=figures)
        if self._bar.disable and 10 * steps // total > self._tenths:
            self._tenths = 10 * steps // total
            left = self._bar.tasks[0].time_remaining or 0
            self.note(f"train {steps / total:4.0%}  {figures}  {left:,.0f} s left")

    def close(self) -> None:
        if not self._bar.disable:
            self._bar.stop()


def make_monitor(visible: bool) -> Monitor:
    return ConsoleMonitor() if visible else Monitor()


def show_table(title: str, header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    table = Table(box=box.SIMPLE_HEAD)
    for i, name in enumerate(header):
        table.add_column(name, justify="right" if i else "left")
    for row in rows:
        table.add_row(*row)
    console = plain_console()
    console.print(title)
    console.print(table)
