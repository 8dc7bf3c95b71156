"""The public functions, as they are timed: `python -m scfast_bench.features.functions`.

Each is listed with its peer, and with what it takes, which decides the cases that it runs on.
"""

from collections import deque
from collections.abc import Callable, Iterable
from io import BytesIO
from typing import Any, NamedTuple

import scfast as s
from scfast_bench.features.fixtures import Fixtures
from scfast_bench.peers import gauge

EPOCHS, KEYS = 2, {"batch_key": "batch", "device": "cpu"}
# What a case must vary for a function to be timed on it.
FILE, EMBEDDING = ("cells", "counts", "batches"), ("cells", "latent")
MIXING, MODEL = (*EMBEDDING, "batches"), (*FILE, "latent")


class Feature(NamedTuple):
    function: Callable[..., Any]
    varied: tuple[str, ...]
    peer: str = ""
    on_backend: bool = False


def _drain(chunks: Iterable[Any]) -> None:
    deque(chunks, 0)


def _drawn(figure: Any) -> None:
    figure.savefig(BytesIO(), format="png")


def _train(path: Any, latent: int) -> None:
    s.train(path, epochs=EPOCHS, n_latent=latent, **KEYS)  # type: ignore[arg-type]


def _sweep(path: Any, out: Any) -> None:
    s.sweep(path, KEYS | {"epochs": 1, "seeds": 2, "grid": [{"dropout": [0.1]}]}, out)


def _small_plots(model: Any, z: Any, obs: Any, factors: Any) -> None:
    _drawn(s.pl.curves(model.history))
    _drawn(s.pl.clusters_against_labels(obs["leiden"], obs["cell_type"]))
    _drawn(s.pl.factors(z, factors))
    _drawn(s.pl.latent_against(z, obs["scfast_library"]))
    _drawn(s.pl.lisi({"library": obs["scfast_library"].to_numpy() % 3 + 1}))
    _drawn(s.pl.stages({"train": 1.0}))


def _gene_plots(model: Any, halves: Any, markers: Any) -> None:
    _drawn(s.pl.counterfactual(halves[0], halves[1], model.var_names))
    _drawn(s.pl.dots(dict(zip("ab", halves, strict=True)), model.var_names, markers[0][:10]))


def _of_model(function: Callable[..., Any], peer: str = "") -> Feature:
    return Feature(function, MODEL, peer, on_backend=True)


SCVI, _SKLEARN = "scvi-tools", "scikit-learn"
FUNCTIONS = {
    "simulate": Feature(
        lambda out, case: s.simulate(out, case["cells"], case["genes"], depth=case["depth"]), FILE
    ),
    "open_counts, to_csr": Feature(lambda path: s.open_counts(path).to_csr(), FILE, "anndata"),
    "pack": Feature(lambda path, out: s.pack(path, out, batch_key="batch"), FILE, "scanpy"),
    "ops.Minibatches": Feature(lambda chosen: _drain(s.ops.Minibatches(chosen, 256)), FILE),
    "train": _of_model(_train, SCVI),
    "sweep": _of_model(_sweep),
    "sklearn.Embedder": _of_model(
        lambda chosen: s.sklearn.Embedder(epochs=1, device="cpu").fit_transform(chosen.X)
    ),
    "embed": _of_model(lambda model, chosen: model.embed(chosen), SCVI),
    "posterior": _of_model(lambda model, chosen: model.posterior(chosen), SCVI),
    "components": _of_model(lambda model, chosen: model.components(chosen)),
    "elbo": _of_model(lambda model, chosen: model.elbo(chosen), SCVI),
    "predict": _of_model(
        lambda model, chosen, markers: model.predict(chosen, genes=markers[0]), SCVI
    ),
    "likelihood": _of_model(lambda model, chosen: _drain(model.stream(chosen, "likelihood")), SCVI),
    "adapt": _of_model(lambda model, query: model.adapt(query, epochs=EPOCHS), SCVI),
    "annotate": _of_model(lambda model, query: model.annotate(query), SCVI),
    "save, load": Feature(lambda model, out: (model.save(out), s.load(out)), MODEL, SCVI),
    "export": Feature(lambda model, out: s.export(model, out), MODEL),
    "analysis.de, model": _of_model(
        lambda model, chosen: s.analysis.de(chosen, "cell_type", model), SCVI
    ),
    "analysis.de, Wilcoxon": Feature(
        lambda whole: s.analysis.de(whole, "cell_type"), FILE, "scanpy"
    ),
    "analysis.counterfactual": Feature(
        lambda model, chosen: s.analysis.counterfactual(model, chosen, {"batch": "batch_0"}),
        ("cells", "counts", "latent"),
        on_backend=True,
    ),
    "analysis.reconstruction": _of_model(
        lambda model, chosen: s.analysis.reconstruction(model, chosen)
    ),
    "analysis.check_integration": _of_model(
        lambda model, chosen: s.analysis.check_integration(chosen, model)
    ),
    "metrics.score_populations": Feature(
        lambda cells: s.metrics.score_populations(cells.z, cells.labels, cells.batches), MIXING
    ),
    "analysis.compare": Feature(lambda halves: s.analysis.compare(*halves, *halves[:1]), FILE),
    "analysis.cell_cycle": Feature(
        lambda whole, markers: s.analysis.cell_cycle(whole, *markers), FILE, "scanpy"
    ),
    "analysis.correlations": Feature(
        lambda z, factors: s.analysis.correlations(z, factors), EMBEDDING, "NumPy"
    ),
    "analysis.disentanglement": Feature(
        lambda z, factors: s.analysis.disentanglement(z, factors), EMBEDDING
    ),
    "tl.neighbors": Feature(
        lambda result: s.tl.neighbors(result, key_added="again", device="cpu"), EMBEDDING, "scanpy"
    ),
    "tl.leiden": Feature(
        lambda result: s.tl.leiden(result, 1.0, key_added="again", device="cpu"),
        EMBEDDING,
        "scanpy",
    ),
    "tl.louvain": Feature(lambda result: s.tl.louvain(result, device="cpu"), EMBEDDING, "igraph"),
    "tl.umap": Feature(lambda result: s.tl.umap(result, device="cpu"), EMBEDDING, "umap-learn"),
    "graph.knn": Feature(lambda z: s.graph.knn(z), EMBEDDING, "SciPy or faiss"),
    "graph.connectivities": Feature(
        lambda neighbors: s.graph.connectivities(*neighbors), EMBEDDING, "umap-learn"
    ),
    "graph.grid": Feature(lambda z: s.graph.grid(z), EMBEDDING),
    "graph.modularity": Feature(
        lambda cells, clusters: s.graph.modularity(cells.graph, clusters), EMBEDDING, "igraph"
    ),
    "metrics.ari, ami, nmi": Feature(
        lambda cells, clusters: [
            score(clusters, cells.batches)
            for score in (s.metrics.ari, s.metrics.ami, s.metrics.nmi)
        ],
        MIXING,
        _SKLEARN,
    ),
    "metrics.silhouette": Feature(
        lambda cells: s.metrics.silhouette(cells.z, cells.labels), EMBEDDING, _SKLEARN
    ),
    "metrics.calinski_harabasz": Feature(
        lambda z, clusters: s.metrics.calinski_harabasz(z, clusters), EMBEDDING, _SKLEARN
    ),
    "metrics.davies_bouldin": Feature(
        lambda z, clusters: s.metrics.davies_bouldin(z, clusters), EMBEDDING, _SKLEARN
    ),
    "metrics.GeneSpace": Feature(
        lambda chosen, cells: s.metrics.davies_bouldin(
            s.metrics.GeneSpace(chosen.X, cells.batches), cells.labels
        ),
        FILE,
        _SKLEARN,
    ),
    "metrics.lisi": Feature(
        lambda cells: s.metrics.lisi(cells.z, cells.batches), MIXING, "harmonypy"
    ),
    "metrics.pcr": Feature(
        lambda cells: s.metrics.pcr(cells.z, cells.batches), MIXING, "scib-metrics"
    ),
    "metrics.scib": Feature(
        lambda cells: s.metrics.scib(*cells[:3], unintegrated=cells.unintegrated),
        MIXING,
        "scib-metrics",
    ),
    "pl.embedding": Feature(
        lambda z, obs: _drawn(s.pl.embedding(z[:, :2], obs["batch"])), MIXING, "scanpy"
    ),
    "pl.counterfactual, dots": Feature(_gene_plots, FILE),
    "pl, six others": Feature(_small_plots, MIXING),
}

if __name__ == "__main__":
    gauge.serve({name: feature.function for name, feature in FUNCTIONS.items()}, Fixtures)
