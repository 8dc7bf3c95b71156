"""Kernel-level profiles."""

import pytest

from scfast_bench import profiling
from scfast_bench.profiling import KernelEvent, summarise_kernels

_GPU_TRACE = """
planes {
  name: "/device:GPU:0"
  lines {
    name: "Stream #13(Compute)" timestamp_ns: 1000
    events { metadata_id: 1 offset_ps: 2000000 duration_ps: 500000 }
  }
  lines { name: "XLA Ops" events { metadata_id: 1 duration_ps: 900000 } }
  event_metadata { key: 1 value { id: 1 name: "scfast_gather" } }
}
planes {
  name: "/host:CPU"
  lines { name: "Stream #13(Compute)" events { metadata_id: 1 duration_ps: 700000 } }
  event_metadata { key: 1 value { id: 1 name: "cuGraphLaunch" } }
}
"""


@pytest.mark.parametrize("backend_name", ["jax", "tensorflow"])
def test_only_the_streams_of_a_gpu_count_as_kernels(backend_name, tmp_path):
    pytest.importorskip(backend_name)
    profile_data = pytest.importorskip("jax.profiler").ProfileData
    path = tmp_path / "trace.xplane.pb"
    path.write_bytes(profile_data.text_proto_to_serialized_xspace(_GPU_TRACE))
    events = list(profiling.read_kernel_events(path, backend_name, "cuda"))
    assert events == [KernelEvent("scfast_gather", 3000, 500)]


def test_idle_time_excludes_overlap_between_streams():
    events = [
        KernelEvent("a", 1000, 4000),
        KernelEvent("a", 11_000, 2000),
        KernelEvent("copy", 2000, 1000),
        KernelEvent("b", 4000, 3000),
    ]
    profile = summarise_kernels(events, step_count=2)
    assert (profile["step_microseconds"], profile["idle_microseconds"]) == (6, 2)
    assert profile["launch_count"] == 2
    assert profile["kernels"][0] == {"name": "a", "microseconds": 3, "launch_count": 1}


def test_a_profile_counts_the_launches_of_one_step(small_file, capsys):
    profile = profiling.profile_training(small_file, {"batch_size": 100, "device": "cpu"})
    assert profile["step_count"] == 6
    launch_counts = [kernel["launch_count"] for kernel in profile["kernels"]]
    assert max(launch_counts, key=launch_counts.count) == 1
    profiling.show_profile("One step", profile)
    assert "idle" in capsys.readouterr().out
