"""Jobs that time scvi-tools and the PyTorch baseline."""

from collections.abc import Iterator
from typing import Any

from scfast.options import Options, planned
from scfast_bench import throughput
from scfast_bench.gpu.datasets import Dataset
from scfast_bench.peer import Peer
from scfast_bench.results import Results

_SCVI_EPOCHS = 3
_SCVI_MIN_CELLS_PER_EPOCH = 32_768


def measure_scvi(
    peer: Peer, dataset: Dataset, keywords: dict[str, Any], setup: tuple[str, ...]
) -> Iterator[Results]:
    """One of `throughput.PEER_SETUPS`, with the network size and batch size of `keywords`."""
    options, settings = planned(Options.from_keywords(keywords))
    batch_size = keywords["batch_size"]
    # Resident steps are short, so it takes more of them to amortise the overhead of an epoch.
    min_step_count = 16 if "resident" in setup else 2
    cell_count = max(_SCVI_MIN_CELLS_PER_EPOCH, min_step_count * batch_size)
    (result,) = throughput.theirs(
        peer,
        dataset.path,
        min(cell_count, dataset.cell_count),
        [batch_size],
        [setup],
        _SCVI_EPOCHS,
        network={name: getattr(settings, name) for name in ("n_hidden", "n_layers", "n_latent")},
        batch_key=options.batch_key,
        device=options.device,
    )
    yield {"cells_per_second": result["median"], "versions": result["versions"]}


def measure_pytorch(peer: Peer, dataset: Dataset, keywords: dict[str, Any]) -> Iterator[Results]:
    result = throughput.measure_pytorch(peer, dataset.path, keywords, epoch_count=10)
    yield {"cells_per_second": result.pop("median")} | result
