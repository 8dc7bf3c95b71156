"""The `scfast` command. Commands import the library when they run, so that `--help` is instant."""

import gc
import signal
import sys
import warnings

import typer

from scfast import __version__
from scfast.cli import answers, apply, bench, cluster, integration, sweep, tools, train
from scfast.errors import InputError, Terminated, TrainingError

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
_MODELS = tools.demo, train.train, apply.embed, apply.predict, apply.annotate
_ANALYSES = answers.de, cluster.cluster, cluster.evaluate, integration.check_integration
_RESULTS = *_ANALYSES, answers.report, answers.export
for command in (*_MODELS, *_RESULTS, sweep.sweep, train.pack, tools.simulate, tools.doctor):
    app.command()(command)
app.add_typer(bench.app, name="bench")


def _version(asked: bool) -> None:
    if asked:
        print(f"scfast {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    _: bool = typer.Option(False, "--version", callback=_version, help="Show the version."),
) -> None:
    """Fast generative models of single-cell RNA-seq counts."""


def _terminate(number: int, _: object) -> None:
    """As an exception, so that training saves its checkpoint and scratch files are removed."""
    raise Terminated(128 + number)


def main() -> None:
    warnings.showwarning = lambda message, *_, **__: print(f"Warning: {message}", file=sys.stderr)
    gc.set_threshold(100_000)  # importing a framework makes a million objects and no garbage
    before = signal.signal(signal.SIGTERM, _terminate)
    try:
        app(prog_name="scfast")
    except (InputError, TrainingError, OSError) as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)
    finally:
        signal.signal(signal.SIGTERM, before)
        gc.freeze()  # nor is there any to collect on the way out
