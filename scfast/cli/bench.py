"""`scfast bench`."""

from pathlib import Path
from typing import Annotated

from typer import Option, Typer

from scfast.cli import options as shared
from scfast.errors import InputError

app = Typer(no_args_is_help=True, help="Measure scfast beside its peers.")

PeerPython = Annotated[
    Path | None,
    Option(
        envvar="SCFAST_PEER_PYTHON",
        help="An interpreter that has scvi-tools. Default: this one if it has, or else one "
        "installed in scfast's cache.",
    ),
]


@app.command()
def train(
    cells: Annotated[int, Option(help="Simulated cells.")] = 20_480,
    genes: Annotated[int, Option(help="Simulated, or chosen from --data.")] = 2_000,
    data: Annotated[Path | None, Option(help="An h5ad file, in place of simulated cells.")] = None,
    batch_key: Annotated[str | None, Option(help="The obs column of batches in --data.")] = None,
    batch_size: Annotated[list[int] | None, Option(help="Default: 128 and 1024.")] = None,
    n_hidden: Annotated[int, Option(help="The width of a layer.")] = 128,
    n_layers: Annotated[int, Option(help="Hidden layers of each network.")] = 1,
    n_latent: Annotated[int, Option(help="Latent dimensions.")] = 10,
    device: shared.Device = "auto",
    peer: Annotated[
        bool, Option(help="Time scvi-tools as well and, on a GPU, the PyTorch baseline.")
    ] = True,
    peer_python: PeerPython = None,
    profile: Annotated[
        bool, Option("--profile", help="Split scfast's time by stage and by kernel.")
    ] = False,
    output: shared.Json = None,
    overwrite: shared.Overwrite = False,
) -> None:
    """Cells a second in training, on the same data, network, batch size and threads."""
    from scfast_bench import throughput
    from scfast_bench.peer import Peer
    from scfast_bench.results import reporting

    network = {"n_hidden": n_hidden, "n_layers": n_layers, "n_latent": n_latent}
    sizes = tuple(batch_size or (128, 1024))
    workload = throughput.Workload(cells, genes, data, batch_key, sizes, network, device)
    with reporting(output, overwrite) as results:
        results |= throughput.measure(workload, Peer(peer_python) if peer else None, profile)
        throughput.show(results)


@app.command()
def quality(
    data: Annotated[Path, Option(envvar="SCFAST_DATA", help="The folder of reference data.")],
    only: Annotated[
        list[str] | None, Option(help="Data sets, time, clusters, confined or check. Default: all.")
    ] = None,
    cells: Annotated[str, Option(help="test, or validation when choosing settings.")] = "test",
    seeds: Annotated[int, Option(help="Fits for each median.")] = 3,
    assignments: shared.Assignments = None,
    device: shared.Device = "auto",
    rerun_peer: Annotated[
        bool, Option("--rerun-peer", help="Train scvi-tools again, which takes hours.")
    ] = False,
    peer_python: PeerPython = None,
    output: shared.Json = None,
    overwrite: shared.Overwrite = False,
) -> None:
    """Embedding quality and whole time with defaults, beside stored runs of scvi-tools."""
    from scfast_bench import quality as suite
    from scfast_bench.peer import Peer
    from scfast_bench.results import reporting

    keywords = shared.read_assignments(assignments) | {"device": device}
    with reporting(output, overwrite) as results:
        peer = Peer(peer_python) if rerun_peer else None
        results |= suite.measure(data, only, cells, seeds, keywords, peer)
        suite.show(results)


@app.command()
def graph(
    only: Annotated[
        list[str] | None,
        Option(help="knn, leiden, silhouette, lisi, umap, scib or check. Default: all."),
    ] = None,
    data: Annotated[list[str] | None, Option(help="blobs or trained. Default: both.")] = None,
    cells: Annotated[list[int] | None, Option(help="Default: 10,000 to 1,000,000.")] = None,
    dimensions: Annotated[list[int] | None, Option(help="Default: 10, 30 and 50.")] = None,
    peer: Annotated[bool, Option(help="Time the peers as well.")] = True,
    cutoff: Annotated[float, Option(min=1, help="Seconds after which a peer is stopped.")] = 120,
    device: shared.Device = "auto",
    output: shared.Json = None,
    overwrite: shared.Overwrite = False,
) -> None:
    """Neighbours, clusters, UMAP, scores and a whole stopping check, beside warm peers."""
    from scfast_bench import graph as suite
    from scfast_bench.results import reporting

    work = only or suite.NAMES, data or suite.KINDS, cells or [], dimensions or []
    plan = suite.Plan(*work, cutoff if peer else None, device)
    with reporting(output, overwrite) as results:
        results |= suite.measure(plan)
        suite.show(results)


@app.command()
def stopping(
    data: Annotated[Path, Option(envvar="SCFAST_DATA", help="The folder of reference data.")],
    only: Annotated[list[str] | None, Option(help="Cases. Default: all.")] = None,
    seeds: Annotated[int, Option(help="Fits for each case.")] = 5,
    assignments: shared.Assignments = None,
    device: shared.Device = "auto",
    output: shared.Json = None,
    overwrite: shared.Overwrite = False,
) -> None:
    """Test ARI of the delivered clusters after stopping on each metric, and after not stopping."""
    from scfast_bench import stopping as suite
    from scfast_bench.results import reporting

    keywords = shared.read_assignments(assignments) | {"device": device}
    with reporting(output, overwrite) as results:
        results |= suite.measure(data, only, seeds, keywords)
        suite.show(results)


@app.command()
def stream(
    only: Annotated[
        list[str] | None,
        Option(help="training, loading, preparation, scale or limit. Default: all."),
    ] = None,
    cells: Annotated[
        int, Option(min=300, help="scale and limit take ten times as many.")
    ] = 300_000,
    genes: Annotated[int, Option(min=1, help="Simulated genes.")] = 20_000,
    folder: Annotated[
        Path | None,
        Option(help="On the disk to measure, with 40 GB free; simulated files are kept there."),
    ] = None,
    max_memory: Annotated[str, Option(metavar="SIZE", help="For limit.")] = "3GB",
    peer: Annotated[bool, Option(help="Time annbatch and scanpy as well.")] = True,
    device: shared.Device = "auto",
    output: shared.Json = None,
    overwrite: shared.Overwrite = False,
) -> None:
    """Training from disk; loading and preparation beside annbatch; time and memory at scale."""
    from scfast_bench import stream as suite
    from scfast_bench.results import reporting

    with reporting(output, overwrite) as results:
        plan = only or suite.NAMES, folder, (cells, genes), max_memory, device, peer
        results |= suite.measure(*plan)
        suite.show(results)


@app.command()
def gpu(
    only: Annotated[
        list[str] | None,
        Option(
            help="tests, sanitizer, train, kernel, profile, stream, wide, genes, graph, check, "
            "quality, precision or atlas; or a job's prefix, such as train/scfast. Default: all."
        ),
    ] = None,
    cells: Annotated[int, Option(min=2000, help="Of the largest simulated sets.")] = 1_000_000,
    folder: Annotated[Path | None, Option(help="For scratch files; it needs 20 GB.")] = None,
    data: Annotated[
        Path | None, Option(envvar="SCFAST_DATA", help="The reference data, for precision.")
    ] = None,
    peer: Annotated[bool, Option(help="Time scvi-tools and the PyTorch baseline too.")] = True,
    peer_python: PeerPython = None,
    device: shared.Device = "cuda",
    timeout: Annotated[
        float | None,
        Option(min=1, help="Seconds for the whole command. Each job also has its own timeout."),
    ] = None,
    output: shared.Json = None,
    resume: Annotated[
        bool, Option("--resume", help="Run only the jobs that have not passed in --output.")
    ] = False,
    overwrite: shared.Overwrite = False,
) -> None:
    """Run the GPU tests, compute-sanitizer, every GPU benchmark and a kernel-level profile.

    The output is updated after each job, and the jobs' log is written beside it as a .log file.
    """
    from scfast_bench.gpu.suite import SuiteOptions, run_suite
    from scfast_bench.peer import Peer

    if resume and not output:
        raise InputError("--resume needs the --output of the earlier run.")
    options = SuiteOptions(
        selectors=only or [],
        cell_count=cells,
        scratch_directory=folder,
        data_directory=data,
        peer=Peer(peer_python) if peer else None,
        device=device,
        timeout_seconds=timeout,
    )
    run_suite(options, output, resume=resume, overwrite=overwrite)


@app.command()
def answers(
    data: Annotated[Path, Option(envvar="SCFAST_DATA", help="The folder of reference data.")],
    only: Annotated[
        list[str] | None,
        Option(
            help="transfer, novelty, composition, applying, wilcoxon, truth, report, splits, "
            "paired, donors or atlas. Default: all."
        ),
    ] = None,
    cells: Annotated[str, Option(help="test, or validation when choosing settings.")] = "test",
    rerun_peer: Annotated[
        bool, Option("--rerun-peer", help="Train scANVI again, for about half an hour.")
    ] = False,
    peer_python: PeerPython = None,
    device: shared.Device = "auto",
    output: shared.Json = None,
    overwrite: shared.Overwrite = False,
) -> None:
    """Label transfer, embedding, differential expression and the report, beside their peers."""
    from scfast_bench.answers import suite
    from scfast_bench.peer import Peer
    from scfast_bench.results import reporting

    with reporting(output, overwrite) as results:
        peer = Peer(peer_python)
        results |= suite.measure(only or suite.NAMES, data, cells, peer, rerun_peer, device)


@app.command()
def features(
    only: Annotated[
        list[str] | None, Option(help="A name or pattern, such as embed or 'tl.*'. Default: all.")
    ] = None,
    case: Annotated[list[str] | None, Option(help="Such as '500 genes'. Default: all.")] = None,
    backend: Annotated[list[str] | None, Option(help="tensorflow or jax. Default: both.")] = None,
    folder: Annotated[
        Path | None, Option(exists=True, help="To keep the simulated files and their runs in.")
    ] = None,
    peer: Annotated[bool, Option(help="Time the peers as well.")] = True,
    peer_python: PeerPython = None,
    cutoff: Annotated[float, Option(min=1, help="Seconds after which a peer is stopped.")] = 120,
    output: Annotated[
        Path | None, Option("--output", "-o", metavar="OUT.csv", help="Save the table.")
    ] = None,
    resume: Annotated[
        bool, Option("--resume", help="Add the rows that the output lacks, with its --folder.")
    ] = False,
    overwrite: shared.Overwrite = False,
) -> None:
    """Time and peak memory of every command and function on the CPU, by size and shape.

    The whole takes hours, and installs scvi-tools (several GB) unless --no-peer.
    """
    import pandas as pd

    from scfast.files import check_output, write_csv
    from scfast_bench.features import suite
    from scfast_bench.peer import Peer
    from scfast_bench.results import reporting

    if resume and not (output and folder):
        raise InputError("--resume needs the --output and --folder of the earlier run.")
    if output:
        check_output(output, overwrite or resume)
    earlier = pd.read_csv(output) if resume and output and output.exists() else None
    with reporting(None, overwrite):
        chosen, other = (only or [], case or [], backend or []), Peer(peer_python) if peer else None
        for table in suite.measure(*chosen, folder, other, cutoff, earlier):
            if output:  # after each case, as the whole takes hours
                write_csv(output, table.round(4))
        suite.show(table)


@app.command()
def papers(
    data: Annotated[Path, Option(envvar="SCFAST_DATA", help="The folder of reference data.")],
    only: Annotated[
        list[str] | None,
        Option(help="integration, counterfactual, clusters, stopping, cycle, schedules or speed."),
    ] = None,
    cells: Annotated[str, Option(help="test, or validation when choosing settings.")] = "test",
    seeds: Annotated[int | None, Option(min=1, help="At most so many for a row.")] = None,
    peer: Annotated[bool, Option(help="Time scvi-tools as well, for speed.")] = True,
    peer_python: PeerPython = None,
    device: shared.Device = "auto",
    output: shared.Json = None,
    overwrite: shared.Overwrite = False,
) -> None:
    """The tables of the papers whose models scfast has, beside the published figures."""
    from scfast_bench.papers import tables
    from scfast_bench.peer import Peer
    from scfast_bench.results import reporting

    with reporting(output, overwrite) as results:
        other = Peer(peer_python) if peer else None
        results |= tables.measure(data, only or [], cells, seeds, device, other)
        tables.show(results)
