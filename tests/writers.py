"""Write counts (cells by genes) in each format, with none of scfast's code."""

import gzip
from functools import partial

import anndata
import h5py
import numpy as np
import pandas as pd
from scipy import io, sparse


def barcodes(n):
    return ["".join("ACGT"[i >> 2 * k & 3] for k in range(16)) + "-1" for i in range(n)]


def ids(n):
    return [f"ENSG{i:011d}" for i in range(n)]


def symbols(n):
    return [f"G{i}" for i in range(n)]


def annotated(x):
    var = pd.DataFrame({"gene_ids": ids(x.shape[1])}, index=symbols(x.shape[1]))
    return anndata.AnnData(x, obs=pd.DataFrame(index=barcodes(x.shape[0])), var=var)


def h5ad(x, folder, form=sparse.csr_matrix, **options):
    annotated(form(x)).write_h5ad(folder / "a.h5ad", **options)
    return folder / "a.h5ad"


def tiled_h5ad(x, folder):
    with h5py.File(path := h5ad(x, folder), "a") as file:
        del file["X"]
        file.create_dataset("X", data=x, chunks=(len(x), 1))
    return path


def zarr(x, folder, form=sparse.csr_matrix):
    annotated(form(x)).write_zarr(folder / "a.zarr")
    return folder / "a.zarr"


def old_h5ad(x, folder):
    csr = sparse.csr_matrix(x)
    with h5py.File(folder / "old.h5ad", "w") as file:
        cells = [(name, i % 2) for i, name in enumerate(barcodes(len(x)))]
        file["obs"] = np.array(cells, [("index", "S18"), ("donor", "i1")])
        file["var"] = np.array([(name,) for name in symbols(x.shape[1])], [("index", "S9")])
        file["uns/donor_categories"] = np.array(["b", "a"], "S")
        for key in ("data", "indices", "indptr"):
            file[f"X/{key}"] = getattr(csr, key)
        file["X"].attrs.update(h5sparse_format="csr", h5sparse_shape=x.shape)
    return folder / "old.h5ad"


def tenx_h5(x, folder, group="matrix", **features):
    csr, n_genes = sparse.csr_matrix(x[:, ::-1]), x.shape[1]  # Cell Ranger's indices fall
    with h5py.File(folder / "a.h5", "a") as file:
        out = file.create_group(group)
        vectors = {"data": csr.data.astype("i4"), "indices": n_genes - 1 - csr.indices.astype("i8")}
        for key, values in vectors.items():
            out.create_dataset(
                key, data=values, chunks=(7,), maxshape=(None,), compression="gzip", shuffle=True
            )
        out["indptr"], out["shape"] = csr.indptr, x.shape[::-1]
        out["barcodes"] = np.array(barcodes(len(x)), "S")
        names = ("features/id", "features/name") if group == "matrix" else ("genes", "gene_names")
        texts = dict(zip(names, (ids(n_genes), symbols(n_genes)), strict=True))
        for key, values in (texts | {f"features/{k}": v for k, v in features.items()}).items():
            out[key] = np.array(values, "S")
    return folder / "a.h5"


def lines(path, rows):
    with (gzip.open if path.suffix == ".gz" else open)(path, "wt") as file:
        file.writelines("\t".join(row) + "\n" for row in rows)


def market(x, folder, name="features", ending=".gz", columns=3, prefix="", types=None):
    folder.mkdir(parents=True, exist_ok=True)
    entries = sparse.coo_matrix(x.T.astype(int))
    order = np.random.default_rng(0).permutation(entries.nnz)
    arrays = entries.data[order], (entries.row[order], entries.col[order])
    with (gzip.open if ending else open)(folder / f"{prefix}matrix.mtx{ending}", "wb") as file:
        io.mmwrite(file, sparse.coo_matrix(arrays, entries.shape), symmetry="general")
    n = x.shape[1]
    table = [ids(n), symbols(n), types or ["Gene Expression"] * n][:columns]
    lines(folder / f"{prefix}{name}.tsv{ending}", zip(*table, strict=True))
    lines(folder / f"{prefix}barcodes.tsv{ending}", zip(barcodes(len(x))))
    return folder


def kallisto(x, folder):
    io.mmwrite(folder / "cells_x_genes.mtx", sparse.coo_matrix(x.astype(float)), symmetry="general")
    lines(folder / "cells_x_genes.genes.txt", zip(f"{name}.7" for name in ids(x.shape[1])))
    lines(folder / "cells_x_genes.genes.names.txt", zip(symbols(x.shape[1])))
    lines(folder / "cells_x_genes.barcodes.txt", zip(barcodes(len(x))))
    return folder


def loom(x, folder, cells="CellID", genes="Gene"):
    with h5py.File(folder / "a.loom", "w") as file:
        file.create_dataset("matrix", data=x.T, chunks=tuple(min(n, 3) for n in x.T.shape))
        file["layers/spliced"] = 2 * x.T
        file[f"col_attrs/{cells}"] = np.array(barcodes(len(x)), "S")
        file[f"row_attrs/{genes}"] = np.array(symbols(x.shape[1]), "S")
    return folder / "a.loom"


def table(x, folder, name="a.csv", transposed=False, **options):
    frame = pd.DataFrame(x, barcodes(len(x)), symbols(x.shape[1]))
    (frame.T if transposed else frame).to_csv(folder / name, **options)
    return folder / name


WRITERS = {
    "h5ad": h5ad,
    "h5ad gzip": partial(h5ad, compression="gzip"),
    "h5ad lzf": partial(h5ad, compression="lzf"),
    "h5ad CSC": partial(h5ad, form=sparse.csc_matrix),
    "h5ad dense": partial(h5ad, form=np.asarray),
    "h5ad by columns": tiled_h5ad,
    "h5ad 0.6": old_h5ad,
    "zarr": zarr,
    "zarr CSC": partial(zarr, form=sparse.csc_matrix),
    "zarr dense": partial(zarr, form=np.asarray),
    "10x v2": partial(tenx_h5, group="hg19"),
    "10x v3": tenx_h5,
    "10x folder": market,
    "STARsolo": partial(market, ending="", columns=2),
    "kallisto": kallisto,
    "loom": loom,
    "CSV": table,
    "TSV from R": partial(table, name="a.tsv.gz", transposed=True, sep="\t", index_label=False),
}
