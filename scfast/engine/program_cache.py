"""Keep JAX's compiled programs in scfast's cache.

JAX's own persistent cache is one setting for the whole process, so it is left to the caller. A
program is still traced in every process, which loads its kernels and assigns their slots. Its
executable is keyed by the traced module, in the directory of the current kernel source.
"""

import copyreg
import hashlib
import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax._src.layout import AutoLayoutSingleton
from jax.experimental import serialize_executable

from scfast_kernels.jit import cache_folder, write_cache_file

# JAX compares this singleton by identity, so it is pickled by name. With a copy of it, a loaded
# executable's results would have types that equal no other, and could not be passed back in.
copyreg.pickle(AutoLayoutSingleton, lambda _: "AutoLayout")


def _get_cache_path(lowered: Any, device: Any, compiler_options: Mapping[str, Any]) -> Path:
    target = device.id, device.device_kind, device.client.platform_version, jax.__version__
    flags = sorted(compiler_options.items()), os.environ.get("XLA_FLAGS")
    digest = hashlib.sha256(repr((lowered.as_text(), target, flags)).encode())
    # JAX 0.12 keeps large constants out of the module, and serializes them with the executable.
    for constant in lowered._lowering.const_args:
        digest.update(np.asarray(constant).tobytes())
    return cache_folder() / "xla" / digest.hexdigest()[:32]


def load_or_compile(lowered: Any, device: Any, compiler_options: Mapping[str, Any]) -> Any:
    """The executable of `lowered`, which was lowered for `device` with `compiler_options`."""
    path = _get_cache_path(lowered, device, compiler_options)
    with suppress(Exception):  # the file is missing or damaged, and unpickling may raise anything
        trees = lowered.in_tree, lowered.out_tree
        return serialize_executable.deserialize_and_load(
            path.read_bytes(), *trees, backend=device.client, execution_devices=[device]
        )
    compiled = lowered.compile()
    with suppress(Exception):  # not every executable can be serialized
        write_cache_file(path, serialize_executable.serialize(compiled)[0])
    return compiled
