"""How each real data set is split, trained on and scored."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import anndata
import numpy as np
import pandas as pd

from scfast.analysis import counterfactual
from scfast.errors import InputError
from scfast.model import Model
from scfast.training import train
from scfast_bench import scores
from scfast_bench.peer import Peer
from scfast_bench.results import Results

Scores = dict[str, float]


def half_of(n_cells: int, part: str) -> Any:
    return (np.random.default_rng(0).permutation(n_cells) % 2 == 0) == (part == "test")


class Evaluation(Protocol):
    @property
    def split(self) -> str: ...

    def ours(self, folder: Path, part: str, keywords: dict[str, Any]) -> Scores: ...

    def score_harmony(self, folder: Path, part: str) -> Scores:
        """Empty for a data set with no batches."""

    def run_peer(self, folder: Path, peer: Peer, device: str) -> Results: ...

    def score_peer(self, folder: Path, result: Results) -> Scores:
        """On the test cells."""


class Kang:
    """Integration of control and stimulated cells, scored on held-out cells."""

    file = "real/kang_ifnb.h5ad"
    split = "kang_split.csv.gz (60/20/20) and kang_genes.txt"

    def check_folder(self, folder: Path) -> None:
        if not (folder / self.file).exists():
            raise InputError(f"{folder} is not the folder of reference data: it lacks {self.file}.")

    def read(self, folder: Path) -> anndata.AnnData:
        adata = anndata.read_h5ad(folder / self.file)
        adata = adata[:, (folder / "reference/kang_genes.txt").read_text().split()].copy()
        adata.obs["split"] = pd.read_csv(folder / "reference/kang_split.csv.gz", index_col=0)[
            "split"
        ]
        return adata

    def _score(self, z: Any, obs: pd.DataFrame) -> Scores:
        return {
            "iLISI": scores.lisi(z, obs["condition"]),
            "iLISI ceiling": scores.lisi_ceiling(z, obs["condition"], obs["cell_type"]),
            "cLISI": scores.lisi(z, obs["cell_type"]),
            "fine purity": float(scores.purity(z, obs["cell_type_fine"]).mean()),
        }

    def ours(self, folder: Path, part: str, keywords: dict[str, Any]) -> Scores:
        adata = self.read(folder)
        model = self._train(adata, adata.obs["split"] == "train", keywords)
        held = adata[adata.obs["split"] == part].copy()
        return {"ELBO": float(model.elbo(held).mean())} | self._score(model.embed(held), held.obs)

    def score_harmony(self, folder: Path, part: str) -> Scores:
        """Harmony cannot embed new cells, so it is fitted on all of them."""
        adata = self.read(folder)
        is_scored = (adata.obs["split"] == part).to_numpy()
        embedding = scores.run_harmony(adata, "condition", adata.var_names)
        return self._score(embedding[is_scored], adata.obs[is_scored])

    def _train(self, adata: anndata.AnnData, cells: Any, keywords: dict[str, Any]) -> Model:
        """Only a paper's schedule sees the validation cells, on which it stops."""
        stops = keywords.get("schedule") == "paper"
        held = adata[adata.obs["split"] == "validation"].copy() if stops else 0
        return train(
            adata[cells].copy(),
            batch_key="condition",
            n_top_genes=None,
            validation=held,
            **keywords,
        )

    def counterfactual(self, folder: Path, part: str, keywords: dict[str, Any]) -> Scores:
        """The mean over cell types, each from a model that never saw its stimulated cells."""
        adata, rows = self.read(folder), []
        types, split, change = (
            adata.obs["cell_type"],
            adata.obs["split"],
            {"condition": "stimulated"},
        )
        for name in types.unique():
            seen = adata[(types != name) | (adata.obs["condition"] != "stimulated")]
            model = self._train(seen, seen.obs["split"] == "train", keywords)
            held = adata[(types == name) & (split == part)].copy()
            rows.append(counterfactual(model, held, change).iloc[0])
        means = pd.DataFrame(rows).mean()
        return {
            f"{n}_{genes}": means[f"{n}_{genes}"]
            for n in ("r2", "no_change")
            for genes in ("all", "top")
        }

    def run_peer(self, folder: Path, peer: Peer, device: str) -> Results:
        adata = self.read(folder)
        job = {"genes": adata.var_names.tolist(), "split": adata.obs["split"].tolist()}
        return peer.run("held_out", folder / self.file, batch_key="condition", device=device, **job)

    def score_peer(self, folder: Path, result: Results) -> Scores:
        obs = self.read(folder).obs
        return {"ELBO": result["elbo"]} | self._score(result["latent"], obs[obs["split"] == "test"])


@dataclass(frozen=True)
class Defaults:
    """Each program's defaults on a whole file. Settings are chosen on one half of the labels."""

    file: str
    batch_key: str | None
    split = "all cells embedded; scored within a random half (seed 0)"

    def _score(self, folder: Path, z: Any, part: str) -> Scores:
        obs = anndata.read_h5ad(folder / self.file, backed="r").obs
        half = half_of(len(obs), part)
        z, obs = z[half], obs[half]
        labels = obs["cell_type"]
        purity = scores.purity(z, labels)
        result = {
            "purity": float(purity.mean()),
            **scores.leiden_ari(z, labels),
            "silhouette": scores.silhouette(z, labels),
        }
        if self.batch_key:
            batches = obs[self.batch_key]
            result["iLISI"] = scores.lisi(z, batches)
            held_by = batches.groupby(labels, observed=True).transform("nunique")
            if (partial := (held_by < batches.nunique()).to_numpy()).any():
                result["purity, types that some batches lack"] = float(purity[partial].mean())
        return result

    def ours(self, folder: Path, part: str, keywords: dict[str, Any]) -> Scores:
        model = train(folder / self.file, batch_key=self.batch_key, **keywords)
        return self._score(folder, model.embed(folder / self.file), part)

    def score_harmony(self, folder: Path, part: str) -> Scores:
        import scanpy

        if self.batch_key is None:
            return {}
        adata = anndata.read_h5ad(folder / self.file)
        options: dict[str, Any] = {"flavor": "seurat_v3", "n_top_genes": 2000}
        scanpy.pp.highly_variable_genes(adata, batch=f"obs.{self.batch_key}", **options)
        embedding = scores.run_harmony(adata, self.batch_key, adata.var["highly_variable"])
        return self._score(folder, embedding, part)

    def run_peer(self, folder: Path, peer: Peer, device: str) -> Results:
        return peer.run("defaults", folder / self.file, batch_key=self.batch_key, device=device)

    def score_peer(self, folder: Path, result: Results) -> Scores:
        return self._score(folder, result["latent"], "test")


EVALUATIONS: dict[str, Evaluation] = {
    "kang": Kang(),
    "zheng_facs_pbmc": Defaults("real/zheng_facs_pbmc.h5ad", None),
    "baron_mouse": Defaults("real/baron_mouse.h5ad", "batch"),
    "mixology": Defaults("real/mixology.h5ad", "batch"),
    "pbmc3k": Defaults("real/pbmc3k.h5ad", None),
}
