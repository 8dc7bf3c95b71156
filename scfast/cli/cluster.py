"""`scfast cluster` and `scfast evaluate`."""

from contextlib import closing
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from scfast.cli import options as shared
from scfast.errors import InputError

Source = Annotated[
    Path, Argument(metavar="INPUT", help="An h5ad file with an embedding, or a run.")
]


def _file(source: Path) -> Path:
    from scfast.run_files import EMBEDDING

    return source / EMBEDDING if source.is_dir() else source


def _protected(source: Path) -> list[Path]:
    from scfast.run_files import files_of

    return files_of(source) if source.is_dir() else [source]


def _parse_resolution(text: str) -> float | str:
    try:
        return float(text)
    except ValueError:
        return text.lower()


def cluster(
    source: Source,
    output: Annotated[
        Path, Option("--output", "-o", metavar="OUT.h5ad", help="A copy, with the results.")
    ],
    use_rep: Annotated[str, Option(help="The embedding in obsm.")] = "X_scfast",
    n_neighbors: Annotated[int, Option(help="The cell itself counts.")] = 15,
    resolution: Annotated[
        list[str] | None,
        Option(help="auto (the default) or a number. Repeat it for a column each, as leiden_0.5."),
    ] = None,
    algorithm: Annotated[str, Option(help="leiden or louvain.")] = "leiden",
    key_added: Annotated[str | None, Option(help="The obs column. Default: the algorithm.")] = None,
    metric: Annotated[str, Option(help="euclidean or cosine.")] = "euclidean",
    exact: Annotated[bool, Option("--exact", help="Never approximate the neighbours.")] = False,
    umap: Annotated[bool, Option(help="Lay out a UMAP too.")] = True,
    seed: shared.Seed = 0,
    engine: Annotated[str, Option(help="scfast or rapids.")] = "scfast",
    device: shared.Device = "auto",
    overwrite: shared.Overwrite = False,
    quiet: shared.Quiet = False,
) -> None:
    """Add the neighbour graph, clusters and a UMAP of any embedding, in scanpy's slots."""
    from scfast.clustering import Clustering, cluster_file
    from scfast.console import make_monitor
    from scfast.files import check_not_input

    check_not_input(output, _protected(source))
    resolutions = [*map(_parse_resolution, resolution or ["auto"])]
    clustering = shared.record(Clustering, locals())
    with closing(make_monitor(not quiet)) as monitor:
        cluster_file(_file(source), output, clustering, overwrite, monitor)
    monitor.note(f"Wrote {output}")


def evaluate(
    source: Source,
    use_rep: Annotated[
        list[str] | None, Option(help="An embedding in obsm (default X_scfast); may be repeated.")
    ] = None,
    labels_key: Annotated[str | None, Option(help="Cell types. Default: a run's own.")] = None,
    unlabelled: Annotated[
        str | None, Option(help="A value of that column that means no label. Default: a run's own.")
    ] = None,
    batch_key: Annotated[str | None, Option(help="Batches. Default: a run's own.")] = None,
    clusters_key: Annotated[
        str | None, Option(help="Clusters to score. Default: Leiden's, of each embedding.")
    ] = None,
    resolution: Annotated[
        str, Option(help="For those Leiden clusters: auto or a number.")
    ] = "auto",
    unintegrated: Annotated[
        str | None, Option(help="In obsm, for PCR. Default: a PCA of --counts, or else X_pca.")
    ] = None,
    counts: Annotated[
        list[Path] | None, Option(help="The same cells' raw counts, for scores in gene space.")
    ] = None,
    layer: shared.Layer = None,
    fractional: shared.Fractional = False,
    genome: shared.Genome = None,
    orientation: shared.Orientation = None,
    cell_names: shared.CellNames = None,
    seed: shared.Seed = 0,
    device: shared.Device = "auto",
    output: shared.Json = None,
    overwrite: shared.Overwrite = False,
    quiet: shared.Quiet = False,
) -> None:
    """Score embeddings: their clusters and, given labels and batches, the scIB panel."""
    from scfast.console import make_monitor, show_table
    from scfast.evaluation import Evaluation, as_json
    from scfast.files import check_not_input, check_output, write_json
    from scfast.model import load
    from scfast.run_files import read_metrics

    if output:
        check_not_input(output, [*_protected(source), *(counts or [])])
        check_output(output, overwrite)
    if source.is_dir():
        origin = load(source).origin
        if unlabelled is None and labels_key in (None, origin.labels_key):
            unlabelled = read_metrics(source).get("unlabelled")
        labels_key, batch_key = labels_key or origin.labels_key, batch_key or origin.batch_key
        layer, fractional = layer or origin.layer, fractional or origin.fractional
    if unlabelled is not None and labels_key is None:
        raise InputError("--unlabelled is a value of the column that --labels-key names.")
    use_rep, counts, reading = use_rep or ["X_scfast"], counts or [], shared.reading(locals())
    evaluation = shared.record(Evaluation, locals() | {"resolution": _parse_resolution(resolution)})
    with closing(make_monitor(not quiet)) as monitor:
        results = evaluation.run(_file(source), monitor)
    names = next(iter(results.values()))
    header = ["", *(title for key in results for title in (key, "worst population"))]
    rows = [[name] for name in names]
    for row in rows:
        for scores in results.values():
            row += scores[row[0]].text(), scores[row[0]].format_worst()
    show_table(f"Scores of {source}", header, rows)
    notes = (f"{n}: {s.reason}" for each in results.values() for n, s in each.items() if s.reason)
    for note in dict.fromkeys(notes):
        print(note)
    if output:
        write_json(output, as_json(results))
