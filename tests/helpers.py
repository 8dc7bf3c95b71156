import os
import subprocess
import sys
from pathlib import Path

import anndata
import numpy as np
import pandas as pd

from scfast.models.interface import Minibatch


def python(*arguments, **environment):
    """Run Python in a new process that can import these helpers."""
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parent)} | environment
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=1800)


def output_of(*arguments, **environment):
    done = python(*arguments, **environment)
    assert done.returncode == 0, done.stdout[-5000:] + done.stderr[-5000:]
    return done.stdout


def adata_of(x, genes=None, **obs):
    n_cells, n_genes = x.shape
    table = pd.DataFrame(obs, index=range(n_cells)).rename(index=lambda i: f"c{i}")
    var = pd.DataFrame(index=genes or [f"g{i}" for i in range(n_genes)])
    return anndata.AnnData(x, obs=table, var=var)


def minibatch(counts, rows, weights):
    """Rows of a SciPy CSR matrix, with no covariates."""
    rows = np.asarray(rows, np.uint32)
    csr = counts.indptr.astype(np.uint32), counts.indices.astype(np.uint32), counts.data.astype("f")
    return Minibatch(*csr, rows, rows, rows, np.asarray(weights, np.float32), rows)


def blobs(n, d=10, n_blobs=5, spread=3, seed=0):
    """Unit normal blobs whose centres have this standard deviation, and each point's blob."""
    rng = np.random.default_rng(seed)
    labels = rng.integers(n_blobs, size=n)
    z = rng.normal(0, spread, (n_blobs, d))[labels] + rng.normal(size=(n, d))
    return z.astype(np.float32), labels
