"""Time the PyTorch baseline, in the baseline's interpreter: `python pytorch_job.py JOB.json`.

Counts are resident and dense, products use TF32, the loss is compiled by `torch.compile`, AdamW is
fused, and on a GPU the whole step is one CUDA graph that needs no input from the host.
"""

import json
import math
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import anndata
import torch

if TYPE_CHECKING:
    from scfast_bench.peers import exclusive, pytorch_model
else:
    import exclusive
    import pytorch_model

Tensor = Any
_TRANSFER_ROWS = 16_384
_WARM_UP_STEPS = 3
_LEARNING_RATE_WARM_UP_STEPS = 50


def load_cells(path: str, batch_key: str | None, device: str) -> tuple[Any, Tensor]:
    """Return every cell as one `Minibatch` on `device`, and each gene's total count."""
    adata = anndata.read_h5ad(path, backed="r")
    chunks = []
    gene_totals = torch.zeros(adata.n_vars, device=device)
    for start in range(0, adata.n_obs, _TRANSFER_ROWS):
        csr = adata.X[start : start + _TRANSFER_ROWS]
        arrays = csr.indptr.astype("int64"), csr.indices.astype("int64"), csr.data.astype("f")
        sparse = torch.sparse_csr_tensor(*map(torch.from_numpy, arrays), size=csr.shape)
        dense = sparse.to(device).to_dense()
        gene_totals += dense.sum(0)
        compact = dense.short() if dense.max() < 2**15 else dense
        chunks.append((compact, dense.sum(1), (dense + 1).lgamma().sum(1)))
    counts, libraries, log_factorials = map(torch.cat, zip(*chunks, strict=True))
    codes = adata.obs[batch_key].factorize()[0] if batch_key else [-1] * adata.n_obs
    batch_codes = torch.tensor(codes, device=device)
    return pytorch_model.Minibatch(counts, batch_codes, libraries, log_factorials), gene_totals


class Trainer:
    """Each step reads its rows and hyperparameters at `step_index`, a counter on the device."""

    def __init__(self, job: dict[str, Any]) -> None:
        self.device = device = job["device"]
        self.settings = settings = job["settings"]
        self.cells, gene_totals = load_cells(job["data"], job["batch_key"], device)
        self.model = pytorch_model.Vae(settings, gene_totals, int(self.cells.batch_codes.max()) + 1)
        batch_size = min(job["batch_size"], len(self.cells.counts))
        steps_per_epoch = len(self.cells.counts) // batch_size
        self.total_steps = steps_per_epoch * job["epochs"]
        self.rows = torch.arange(steps_per_epoch * batch_size, device=device).view(-1, batch_size)
        self.step_index = torch.zeros((), dtype=torch.int64, device=device)
        self.learning_rate = torch.zeros((), device=device)
        self.loss_sum = torch.zeros((), device=device)
        weights = self.model.weights
        kernels = [x for name, x in weights.items() if name.endswith(".kernel")]
        others = [x for name, x in weights.items() if not name.endswith(".kernel")]
        self.optimizer = torch.optim.AdamW(
            [{"params": kernels, "weight_decay": settings["weight_decay"]}, {"params": others}],
            lr=self.learning_rate,
            betas=(0.9, 0.99),
            weight_decay=0,
            fused=True,
            capturable=device == "cuda",
        )
        self._compiled_loss = torch.compile(self._compute_loss, fullgraph=True, dynamic=False)
        self._compiled_advance = torch.compile(self._advance_step, fullgraph=True, dynamic=False)

    def _compute_loss(self) -> Tensor:
        rows = self.rows.index_select(0, (self.step_index % len(self.rows)).view(1))[0]
        minibatch = pytorch_model.Minibatch(*(column[rows] for column in self.cells))
        noise = torch.randn(len(rows), self.settings["n_latent"], device=self.device)
        warm_up_steps = max(self.settings["kl_warmup"] * self.total_steps, 1)
        kl_weight = ((self.step_index + 1) / warm_up_steps).clamp(max=1)
        swap_draws = torch.rand(len(rows), 1, device=self.device)
        return self.model.compute_loss(minibatch, noise, swap_draws, kl_weight)

    def _advance_step(self, loss: Tensor, gradient_norms: list[Tensor]) -> Tensor:
        """Update the counters and learning rate, and return the divisor that clips gradients."""
        decay = 0.5 * (1 + torch.cos(math.pi / self.total_steps * self.step_index))
        warm_up = ((self.step_index + 1) / _LEARNING_RATE_WARM_UP_STEPS).clamp(max=1)
        self.learning_rate.copy_(self.settings["learning_rate"] * warm_up * decay)
        self.step_index.add_(1)
        self.loss_sum.add_(loss)
        return (torch.stack(gradient_norms).norm() / self.settings["clip_norm"]).clamp(min=1)

    def _run_step(self) -> None:
        self.optimizer.zero_grad(set_to_none=True)
        loss = self._compiled_loss()
        loss.backward()
        norms = torch._foreach_norm([x.grad for x in self.model.weights.values()])
        # The fused kernel divides by `grad_scale`, so clipping needs no pass of its own.
        self.optimizer.grad_scale = self._compiled_advance(loss.detach(), list(norms))
        self.optimizer.step()

    def build_step(self) -> Callable[[], None]:
        if self.device != "cuda":
            return self._run_step
        stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            for _ in range(_WARM_UP_STEPS):
                self._run_step()
        torch.cuda.synchronize()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=stream):
            self._run_step()
        self.step_index.zero_()
        replay: Callable[[], None] = graph.replay
        return replay

    def run_epoch(self, run_step: Callable[[], None]) -> float:
        """Return the mean loss, which is the epoch's only synchronisation."""
        permutation = torch.randperm(len(self.cells.counts), device=self.device)
        self.rows.view(-1).copy_(permutation[: self.rows.numel()])
        self.loss_sum.zero_()
        for _ in range(len(self.rows)):
            run_step()
        return float(self.loss_sum) / len(self.rows)


def main(path: str) -> None:
    job = json.loads(Path(path).read_text())
    torch.manual_seed(job["seed"])
    torch.set_num_threads(job["threads"])
    torch.set_float32_matmul_precision("high")
    trainer = Trainer(job)
    run_step = trainer.build_step()
    epoch_seconds = []
    epoch_losses = []
    for epoch in range(job["epochs"]):
        if epoch == 1:
            exclusive.acquire_machine()
        start = time.perf_counter()
        epoch_losses.append(trainer.run_epoch(run_step))
        epoch_seconds.append(time.perf_counter() - start)
    if not all(map(math.isfinite, epoch_losses)):
        raise RuntimeError(f"Training diverged: the epochs' losses are {epoch_losses}")
    result = {
        "cells_per_epoch": trainer.rows.numel(),
        "epoch_seconds": epoch_seconds,
        "epoch_losses": epoch_losses,
        "versions": {"torch": torch.__version__},
    }
    (Path(job["output"]) / "result.json").write_text(json.dumps(result))


if __name__ == "__main__":
    main(sys.argv[1])
