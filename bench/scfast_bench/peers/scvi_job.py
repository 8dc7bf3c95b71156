"""One job for scvi-tools, run by the peer's own interpreter: `python scvi_job.py JOB.json`.

It imports nothing of scfast. The job names its `kind` and an `output` folder, which gets
`result.json` and, where there is an embedding, `latent.npy`.
"""

import json
import sys
import time
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Any

import anndata
import numpy as np
import scanpy
import scvi
import torch
from lightning.pytorch.callbacks import LambdaCallback

if TYPE_CHECKING:
    from scfast_bench.peers import exclusive
else:
    import exclusive

Job = dict[str, Any]


def throughput(job: Job) -> Job:
    """For each of the job's `runs`, a batch size and a way of setting scvi-tools up."""
    inputs = {False: anndata.read_h5ad(job["data"], backed="r")[: job["cell_count"]].to_memory()}
    if any(run["dense"] for run in job["runs"]):
        inputs[True] = anndata.AnnData(inputs[False].X.toarray(), inputs[False].obs)
    runs: list[Job] = []
    for run in job["runs"]:
        try:
            runs.append(_timed(inputs[run["dense"]], job | run))
        except Exception as error:  # such as a missing compiler; the other setups still count
            runs.append({"failed": f"{type(error).__name__}: {error}".splitlines()[0]})
    return {"runs": runs}


def _timed(adata: anndata.AnnData, job: Job) -> Job:
    """Seconds of each epoch, with no validation or logs. An epoch stops at so many steps."""
    torch.compiler.reset()
    torch.set_float32_matmul_precision("high")  # TF32 on a GPU; no effect on a CPU
    scvi.model.SCVI.setup_anndata(adata, batch_key=job["batch_key"])
    model = scvi.model.SCVI(adata, **{"gene_likelihood": "nb"} | job["network"])
    marks: list[float] = []

    def mark(*_: object) -> None:
        if job["device"] == "cuda":
            torch.cuda.synchronize()
        if len(marks) == 1:  # the end of the warm-up epoch
            exclusive.acquire_machine()
        marks.append(time.perf_counter())

    splitter_options = {}
    if job["resident"]:
        model._data_splitter_cls = scvi.dataloaders.DeviceBackedDataSplitter
        splitter_options = {"accelerator": job["device"], "shuffle": True}
    model.train(
        datasplitter_kwargs=splitter_options,
        max_epochs=job["epochs"],
        batch_size=job["batch_size"],
        train_size=1.0,
        limit_train_batches=job["steps"],
        accelerator=job["device"],
        load_sparse_tensor=job["sparse_transfer"],
        plan_kwargs={"compile": job["compile"]},
        enable_progress_bar=False,
        logger=False,
        callbacks=[LambdaCallback(on_train_start=mark, on_train_epoch_end=mark)],
    )
    return {"epoch_seconds": np.diff(marks).tolist()}


def defaults(job: Job) -> Job:
    """What a user of scvi-tools does with a file: choose genes, train, embed and save."""
    output = Path(job["output"])
    adata = anndata.read_h5ad(job["data"])
    if adata.n_vars > 2000:
        scanpy.pp.highly_variable_genes(
            adata, flavor="seurat_v3", n_top_genes=2000, batch_key=job["batch_key"], subset=True
        )
    scvi.model.SCVI.setup_anndata(adata, batch_key=job["batch_key"])
    model = scvi.model.SCVI(adata)
    model.train(accelerator=job["device"], enable_progress_bar=False)
    np.save(output / "latent.npy", model.get_latent_representation())
    model.save(str(output / "model"))
    return {"epochs": len(model.history["elbo_train"])}


def held_out(job: Job) -> Job:
    """Train with defaults on the given genes and training cells; score the test cells."""
    adata = anndata.read_h5ad(job["data"])[:, job["genes"]].copy()
    part = np.asarray(job["split"])
    train, test = adata[part == "train"].copy(), adata[part == "test"].copy()
    scvi.model.SCVI.setup_anndata(train, batch_key=job["batch_key"])
    model = scvi.model.SCVI(train)
    model.train(train_size=1.0, accelerator=job["device"], enable_progress_bar=False)
    np.save(Path(job["output"]) / "latent.npy", model.get_latent_representation(test))
    return {"epochs": len(model.history["elbo_train"]), "elbo": float(model.get_elbo(test))}


def transfer(job: Job) -> Job:
    """scVI, scANVI and scArches, with the settings of scvi-tools' tutorial on reference mapping."""
    reference, query = anndata.read_h5ad(job["data"]), anndata.read_h5ad(job["query"])
    scanpy.pp.highly_variable_genes(
        reference, flavor="seurat_v3", n_top_genes=2000, batch_key=job["batch_key"], subset=True
    )
    quiet = {"accelerator": job["device"], "enable_progress_bar": False}
    scvi.model.SCVI.setup_anndata(reference, batch_key=job["batch_key"])
    layers = {"use_layer_norm": "both", "use_batch_norm": "none", "n_layers": 2}
    first = scvi.model.SCVI(reference, encode_covariates=True, dropout_rate=0.2, **layers)
    first.train(**quiet)
    second = scvi.model.SCANVI.from_scvi_model(first, "Unknown", labels_key=job["labels_key"])
    second.train(max_epochs=20, n_samples_per_label=100, **quiet)
    query.obs[job["labels_key"]] = "Unknown"
    scvi.model.SCANVI.prepare_query_anndata(query, second)
    third = scvi.model.SCANVI.load_query_data(query, second)
    third.train(100, plan_kwargs={"weight_decay": 0.0}, check_val_every_n_epoch=10, **quiet)
    return {"labels": list(map(str, third.predict()))}


def applying(job: Job) -> Job:
    """Seconds to embed, at its best batch size, and to find markers. Neither depends on the fit."""
    adata = anndata.read_h5ad(job["data"])
    scvi.model.SCVI.setup_anndata(adata, batch_key=job["batch_key"])
    model = scvi.model.SCVI(adata, **job["network"])
    model.train(max_epochs=1, accelerator=job["device"], enable_progress_bar=False)

    def seconds(function: Any, **options: Any) -> float:
        start = time.perf_counter()
        function(**options)
        return time.perf_counter() - start

    def embedding(cells: anndata.AnnData) -> float:
        embed, sizes = model.get_latent_representation, (128, 1024, 4096) * 2
        return min(seconds(embed, adata=cells, batch_size=size) for size in sizes)

    many = anndata.concat([adata] * job["copies"], index_unique="-")
    times = {"embed": embedding(adata), "embed, many copies": embedding(many)}
    options = {"groupby": job["labels_key"], "mode": "change", "batch_correction": True}
    return times | {"de": seconds(model.differential_expression, **options, silent=True)}


def main(path: str) -> None:
    job = json.loads(Path(path).read_text())
    scvi.settings.seed = job["seed"]
    torch.set_num_threads(job["threads"])
    kinds = throughput, defaults, held_out, transfer, applying
    result = {kind.__name__: kind for kind in kinds}[job["kind"]](job)
    result["versions"] = {name: version(name) for name in ("scvi-tools", "torch", "lightning")}
    (Path(job["output"]) / "result.json").write_text(json.dumps(result))


if __name__ == "__main__":
    main(sys.argv[1])
