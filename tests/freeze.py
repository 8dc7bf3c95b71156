"""Write what a release stores, for `test_frozen.py`: `python tests/freeze.py tests/frozen/NAME`.

Add a directory when a format changes, and never rewrite one. The cells are simulated. The default
model is always written; further arguments name other presets whose weights are new.
"""

import os
import sys
from contextlib import suppress
from pathlib import Path

import anndata
import numpy as np

import scfast
from scfast.data.h5ad import write_h5ad
from scfast.monitor import Monitor
from scfast.options import Options
from scfast.runs import Run

SMALL = {"n_hidden": 6, "n_latent": 3, "batch_key": "batch", "epochs": 8, "batch_size": 40}


def interrupt(end):
    if end.epoch == 4:
        raise KeyboardInterrupt


def add_one_count(cells):
    """Cells that a model does not recognise as its reference's own."""
    counts = cells.X.toarray()
    counts[:, 0] += 1
    return anndata.AnnData(counts, cells.obs, cells.var)


def freeze(presets):
    cells = anndata.read_h5ad(
        scfast.simulate("cells.h5ad", 80, 30, n_types=2, n_batches=2, depth=20)
    )
    Path("cells.h5ad").unlink()
    write_h5ad(cells, Path("cells.h5ad"))  # with no room to grow, it is far smaller
    models = {name: scfast.train(cells, name, **SMALL) for name in presets}
    options = Options.from_keywords(SMALL | {"labels_key": "cell_type"})
    Run(Path("run"), [Path("cells.h5ad")], options, True, Monitor()).make()
    known = cells[cells.obs["batch"] == "batch_0"].copy()
    models["adapted"] = scfast.train(known, **SMALL).adapt(cells, epochs=5)
    for name, model in models.items():
        model.save(name)
    models["run"] = scfast.load("run")
    expected = {f"{name}/embed": model.embed(cells) for name, model in models.items()}
    expected |= {f"{name}/predict": model.predict(cells[:4]) for name, model in models.items()}
    expected["labels"] = models["run"].annotate(cells)["predicted_label"].to_numpy(str)
    new_labels = models["run"].annotate(add_one_count(cells))["predicted_label"]
    expected["new labels"] = new_labels.to_numpy(str)
    np.savez_compressed("expected.npz", **expected)
    scfast.pack(cells, "store.h5", n_top_genes=None)
    with suppress(KeyboardInterrupt):
        scfast.train(cells, checkpoint="checkpoint.npz", callbacks=[interrupt], **SMALL)


if __name__ == "__main__":
    Path(sys.argv[1]).mkdir(parents=True)
    os.chdir(sys.argv[1])
    freeze(sys.argv[2:])
