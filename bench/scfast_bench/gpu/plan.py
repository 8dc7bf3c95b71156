"""The jobs of `scfast bench gpu`. A job's name starts with that of its part."""

import math
import shutil
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from scfast_bench.gpu import atlas, baselines, clustering, kernel, training, verification
from scfast_bench.gpu.datasets import BATCH_KEY, Dataset, write_dataset, write_store
from scfast_bench.gpu.scheduler import Job
from scfast_bench.peer import Peer, PeerError
from scfast_bench.protocols import Kang
from scfast_bench.throughput import DEPTH, PEER_SETUPS

_BATCH_SIZES = (1024, 2048, 4096, 8192, 16_384, 32_768)
_LARGE_BASELINE_BATCH_SIZE = 16_384
_MIN_STEPS_PER_EPOCH = 25
_WIDE_NETWORK = {"n_hidden": 512, "n_layers": 2, "n_latent": 50}
_MAX_DRY_RUN_CELLS = 9999
_CACHE_VARIABLES = ("SCFAST_CACHE", "CUPY_CACHE_DIR", "CUDA_CACHE_PATH")
_TRAINING_KERNELS = "setup/training-kernels"
_GRAPH_KERNELS = "setup/graph-kernels"
_STORE = "setup/store"
_FLOAT32_ENVIRONMENT = {"JAX_DEFAULT_MATMUL_PRECISION": "highest", "NVIDIA_TF32_OVERRIDE": "0"}


@dataclass(frozen=True)
class Plan:
    cell_count: int
    directory: Path
    device: str
    peer: Peer | None
    data_directory: Path | None

    @property
    def is_dry_run(self) -> bool:
        """A dry run has a tenth of the genes and a twentieth of each default schedule."""
        return self.cell_count <= _MAX_DRY_RUN_CELLS

    @property
    def _duration(self) -> float:
        return 0.05 if self.is_dry_run else 1.0

    @cached_property
    def _datasets(self) -> dict[str, Dataset]:
        gene_count = 200 if self.is_dry_run else 2000
        shapes = {
            "train": (self.cell_count, gene_count, DEPTH),
            "wide": (self.cell_count // 8, 4 * gene_count, DEPTH),
            "genes": (self.cell_count // 8, 10 * gene_count, 1),
            "atlas": (self.cell_count, 10 * gene_count, 1),
        }
        return {
            name: Dataset(self.directory / f"{name}.h5ad", *shape) for name, shape in shapes.items()
        }

    @cached_property
    def _batch_sizes(self) -> list[int]:
        largest = max(self.cell_count // _MIN_STEPS_PER_EPOCH, _BATCH_SIZES[0])
        return [size for size in _BATCH_SIZES if size <= largest]

    def _create_job(
        self,
        name: str,
        function: Any,
        timeout_seconds: float,
        gigabytes: float,
        runs_selftests: bool = False,
        **options: Any,
    ) -> Job:
        """`timeout_seconds` and `gigabytes` are for 1,000,000 cells on a GPU.

        Each shape would start a self-test process, so most jobs leave correctness to `tests`.
        """
        if not runs_selftests:
            options["environment"] = options.get("environment", {}) | {"SCFAST_SELFTEST": "off"}
        scale = max(self.cell_count / 1e6, 1)
        slowdown = 1 if self.device == "cuda" else 5
        return Job(name, function, timeout_seconds * scale * slowdown, gigabytes * scale, **options)

    def _create_keywords(self, **keywords: Any) -> dict[str, Any]:
        return {"batch_key": BATCH_KEY, "device": self.device} | keywords

    def _create_store_job(self, name: str, function: Callable[..., Any], **keywords: Any) -> Job:
        path = self._datasets["train"].store_path
        bound = partial(function, path, self._create_keywords(**keywords))
        return self._create_job(name, bound, 120, 4, prerequisites=(_STORE, _TRAINING_KERNELS))

    def _iter_setup_jobs(self) -> Iterator[Job]:
        for name, workload in ((_TRAINING_KERNELS, "nb"), (_GRAPH_KERNELS, "graph")):
            function = partial(verification.run_workload, workload, self.device)
            options = {"is_background": True, "is_optional": True}
            # Their self-tests compile the kernels in parallel.
            yield self._create_job(name, function, 120, 3, runs_selftests=True, **options)
        for name, dataset in self._datasets.items():
            function = partial(write_dataset, dataset, self.device)
            yield self._create_job(f"setup/{name}-data", function, 150, 4)
        function = partial(write_store, self._datasets["train"])
        yield self._create_job(_STORE, function, 120, 0, prerequisites=("setup/train-data",))

    def _create_test_job(self) -> Job:
        can_run = verification.TEST_DIRECTORY.is_dir() and find_spec("pytest")
        reason = None if can_run else "the tests need a checkout and pytest"
        function = partial(verification.run_tests, self.device)
        options: dict[str, Any] = {"is_background": True, "skip_reason": reason}
        return self._create_job("tests", function, 300, 5, runs_selftests=True, **options)

    def _iter_sanitizer_jobs(self) -> Iterator[Job]:
        can_run = self.device == "cuda" and shutil.which(verification.SANITIZER)
        for tool in ("memcheck", "racecheck"):
            for workload in verification.WORKLOADS:
                yield self._create_job(
                    f"sanitizer/{tool}/{workload}",
                    partial(verification.run_sanitizer, tool, workload, self.device),
                    150,
                    1,
                    prerequisites=(_GRAPH_KERNELS if workload == "graph" else _TRAINING_KERNELS,),
                    is_background=True,
                    skip_reason=None if can_run else "it needs a GPU and compute-sanitizer on PATH",
                )

    def _iter_baseline_jobs(self, part: str, **keywords: Any) -> Iterator[Job]:
        keywords = self._create_keywords(**keywords)
        arguments = self.peer or Peer(None), self._datasets[part], keywords
        size = keywords["batch_size"]
        options: dict[str, Any] = {
            "prerequisites": (f"setup/{part}-data",),
            "environment": {"TORCHINDUCTOR_COMPILE_THREADS": "1"},
        }
        function = partial(baselines.measure_pytorch, *arguments)
        yield self._create_job(f"{part}/pytorch/{size}", function, 180, 6, **options)
        for setup in PEER_SETUPS[self.device]:
            if part == "train" or "compile" not in setup:
                name = f"{part}/scvi-tools/{size}/{'+'.join(setup) or 'sparse'}"
                function = partial(baselines.measure_scvi, *arguments, setup)
                yield self._create_job(name, function, 180, 1 + size / 8192, **options)

    def _iter_throughput_jobs(self) -> Iterator[Job]:
        measure = training.measure_throughput
        for size in self._batch_sizes:
            yield self._create_store_job(f"train/scfast/{size}", measure, batch_size=size)
        end_sizes = sorted(
            {_BATCH_SIZES[0], min(_LARGE_BASELINE_BATCH_SIZE, self._batch_sizes[-1])}
        )
        for size in end_sizes:
            yield self._create_store_job(f"profile/{size}", training.profile_step, batch_size=size)
        dataset = self._datasets["train"]
        kernel_sizes = sorted({self._batch_sizes[-1], min(8192, self._batch_sizes[-1])})[::-1]
        function = partial(kernel.measure_kernel, dataset, kernel_sizes, self.device)
        prerequisites = "setup/train-data", _TRAINING_KERNELS
        yield self._create_job("kernel", function, 120, 5, prerequisites=prerequisites)
        for size in end_sizes:
            yield from self._iter_baseline_jobs("train", batch_size=size)
        for name, is_streamed in (("resident", False), ("streamed", True)):
            yield self._create_store_job(f"stream/{name}", measure, stream=is_streamed)
        for part, network in (("wide", _WIDE_NETWORK), ("genes", {})):
            keywords = self._create_keywords(batch_size=1024, **network)
            function = partial(measure, self._datasets[part].path, keywords)
            prerequisites = f"setup/{part}-data", _TRAINING_KERNELS
            name = f"{part}/scfast/1024"
            yield self._create_job(name, function, 120, 4, prerequisites=prerequisites)
        yield from self._iter_baseline_jobs("wide", batch_size=1024, **_WIDE_NETWORK)

    def _iter_graph_jobs(self) -> Iterator[Job]:
        store_path = self._datasets["train"].store_path
        everything = _STORE, _TRAINING_KERNELS, _GRAPH_KERNELS
        for kind in clustering.EMBEDDING_KINDS:
            arguments = kind, self._datasets["train"], self.device, self._duration
            function = partial(clustering.measure_clustering, *arguments)
            prerequisites = everything if kind == "trained" else (_GRAPH_KERNELS,)
            timeout_seconds = 120 if kind == "trained" else 70
            name = f"graph/{kind}"
            yield self._create_job(name, function, timeout_seconds, 6, prerequisites=prerequisites)
        function = partial(training.measure_stopping_check, store_path, self._create_keywords())
        yield self._create_job("check", function, 150, 9, prerequisites=everything)
        for size in self._batch_sizes[:5]:
            multiples = (0.5, 1, 2) if size <= 2048 else (1, 2, 4)
            durations = [multiple * self._duration for multiple in multiples]
            keywords = self._create_keywords(batch_size=size)
            function = partial(training.measure_quality, store_path, keywords, durations)
            yield self._create_job(f"quality/{size}", function, 180, 5, prerequisites=everything)

    def _iter_precision_jobs(self) -> Iterator[Job]:
        path = Path(self.data_directory or "", Kang.file)
        reason = None
        if not (self.data_directory and path.exists()):
            reason = f"--data (SCFAST_DATA) has no {Kang.file}"
        for name, environment in (("tf32", {}), ("float32", _FLOAT32_ENVIRONMENT)):
            yield self._create_job(
                f"precision/{name}",
                partial(training.measure_kang_scores, path, self.device),
                180,
                1,
                prerequisites=(_TRAINING_KERNELS, _GRAPH_KERNELS),
                is_background=True,
                environment=environment,
                skip_reason=reason,
            )

    def _iter_atlas_jobs(self) -> Iterator[Job]:
        arguments = self._datasets["atlas"].path, self.device, self._duration
        function = partial(atlas.measure_long_run, *arguments)
        prerequisites = "setup/atlas-data", _TRAINING_KERNELS, _GRAPH_KERNELS
        options: dict[str, Any] = {"prerequisites": prerequisites, "is_background": True}
        yield self._create_job("atlas/long", function, 240, 8, **options)
        function = partial(atlas.measure_default_run, *arguments)
        empty_caches = {name: str(self.directory / name.lower()) for name in _CACHE_VARIABLES}
        options = {"prerequisites": prerequisites[:1], "environment": empty_caches}
        yield self._create_job(
            "atlas/default", function, 300, math.inf, runs_selftests=True, **options
        )

    def create_jobs(self) -> list[Job]:
        """In order of priority."""
        long_run, default_run = self._iter_atlas_jobs()
        return [
            *self._iter_setup_jobs(),
            self._create_test_job(),
            *self._iter_throughput_jobs(),
            long_run,
            *self._iter_sanitizer_jobs(),
            *self._iter_precision_jobs(),
            *self._iter_graph_jobs(),
            default_run,
        ]

    def find_missing_baselines(self) -> dict[str, str]:
        """Map the name of each baseline that cannot run to the reason. It may install them."""
        modules = {"pytorch": "torch", "scvi-tools": "scvi"}
        if self.peer is None:
            return dict.fromkeys(modules, "--no-peer was given")
        try:
            missing = [name for name in modules if not self.peer.has_module(modules[name])]
        except PeerError as error:
            return dict.fromkeys(modules, f"the installation failed: {error}")
        return {name: f"the baselines' interpreter has no {modules[name]}" for name in missing}
