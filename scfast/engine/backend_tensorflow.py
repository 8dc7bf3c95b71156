"""The TensorFlow back end; `backend.Backend` describes each function.

TensorFlow has no public route to XLA's FFI. Handlers are registered through XLA's stable C entry
point, and called from a one-line StableHLO module.
"""

import ctypes
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.compiler.tf2xla.python import xla

from scfast.engine.backend import Buffer
from scfast.models.interface import Tensor, Weights
from scfast_kernels.ffi.register import register_handler

NAME = "tensorflow"
_DEVICES = {"cpu": "/CPU:0", "cuda": "/GPU:0"}
_ELEMENTS = {"float32": "f32", "uint32": "ui32", "uint8": "ui8"}


def gpu_name() -> str | None:
    gpus = tf.config.get_visible_devices("GPU")
    if not gpus:
        return None
    return str(tf.config.experimental.get_device_details(gpus[0]).get("device_name", "GPU"))


def get_gpu_ordinal() -> int:
    return int(tf.config.get_visible_devices("GPU")[0].name.rpartition(":")[2])


def use_device(device: str) -> AbstractContextManager[Any]:
    context: AbstractContextManager[Any] = tf.device(_DEVICES[device])
    return context


@contextmanager
def disable_tf32() -> Iterator[None]:
    previous = tf.config.experimental.tensor_float_32_execution_enabled()
    tf.config.experimental.enable_tensor_float_32_execution(False)
    try:
        yield
    finally:
        tf.config.experimental.enable_tensor_float_32_execution(previous)


def put(array: Any, device: str) -> Tensor:
    with use_device(device):
        return tf.identity(array)


def adopt(array: Any) -> Tensor:
    return tf.experimental.dlpack.from_dlpack(array.__dlpack__())


def wait_until_ready(tensor: Tensor) -> None:
    tf.experimental.dlpack.to_dlpack(tensor)  # it synchronizes the tensor's device


def export(tensor: Tensor) -> Any:
    # A tensor's own __dlpack__ refuses the stream that CuPy names.
    def create_capsule(*, copy: bool | None = None, **_: Any) -> Any:
        with tf.device(tensor.device):
            return tf.experimental.dlpack.to_dlpack(
                tf.raw_ops.DeepCopy(x=tensor) if copy else tensor
            )

    wait_until_ready(tensor)
    return SimpleNamespace(__dlpack__=create_capsule, __dlpack_device__=tensor.__dlpack_device__)


def jit(function: Callable[..., Any], device: str) -> Callable[..., Any]:
    # One trace for each set of shapes is intended; left to itself, TensorFlow warns of them.
    polymorphic = tf.function(function, jit_compile=True, autograph=False)
    traces: dict[tuple[Any, ...], Any] = {}

    def run(*arguments: Any) -> Any:
        with use_device(device):
            flat = [x if tf.is_tensor(x) else tf.constant(x) for x in tf.nest.flatten(arguments)]
            key = tuple((x.shape, x.dtype) for x in flat)
            if key not in traces:
                tensors = tf.nest.pack_sequence_as(arguments, flat)
                traces[key] = polymorphic.get_concrete_function(*tensors)
            # An ordinary call would spend milliseconds on checking what the key has settled.
            trace = traces[key]
            return trace.inference_fn.call_preflattened(flat + trace.captured_inputs)

    return run


def trace(function: Callable[..., Any], *arguments: Any) -> Any:
    specs = tf.nest.map_structure(lambda x: tf.TensorSpec(x.shape, x.dtype), arguments)
    results = (
        tf.function(function, autograph=False).get_concrete_function(*specs).structured_outputs
    )
    return tf.nest.map_structure(lambda x: np.zeros(x.shape, x.dtype.as_numpy_dtype), results)


def loop(steps: Tensor, body: Callable[[Tensor, Any], Any], state: Any) -> Any:
    return tf.while_loop(lambda i, _: i < steps, lambda i, s: (i + 1, body(i, s)), (0, state))[1]


def gradient(
    function: Callable[[Weights], tuple[Tensor, Any]], weights: Weights
) -> tuple[Weights, Any]:
    with tf.GradientTape() as tape:
        tape.watch(weights)
        loss, extras = function(weights)
    return tf.nest.map_structure(tf.convert_to_tensor, tape.gradient(loss, weights)), extras


def with_gradient(function: Callable[..., Any]) -> Callable[..., Any]:
    wrapped: Callable[..., Any] = tf.custom_gradient(function)
    return wrapped


def register(name: str, handler: int, device: str) -> None:
    library = ctypes.CDLL(str(next(Path(tf.__file__).parent.glob("libtensorflow_cc.*"))))
    library.XLA_FFI_GetApi.restype = ctypes.c_void_p
    register_handler(
        library.XLA_FFI_GetApi(), name, "CUDA" if device == "cuda" else "Host", handler
    )


def _type(buffer: Buffer) -> str:
    shape, dtype = buffer
    return f"tensor<{'x'.join([*map(str, shape), _ELEMENTS[dtype]])}>"


def _row_major(buffers: Sequence[Buffer]) -> str:
    ranks = (len(shape) for shape, _ in buffers)
    return ", ".join(f"dense<{list(range(rank))[::-1]}> : tensor<{rank}xindex>" for rank in ranks)


def ffi_call(
    name: str,
    device: str,
    plan: Sequence[int],
    operands: Sequence[Tensor],
    results: Sequence[Buffer],
    aliases: Mapping[int, int],
) -> Sequence[Tensor]:
    given = [(tuple(operand.shape), operand.dtype.name) for operand in operands]
    inputs, outputs = list(map(_type, given)), ", ".join(map(_type, results))
    shared = ", ".join(
        f"#stablehlo.output_operand_alias<output_tuple_indices = "
        f"[{result if len(results) > 1 else ''}], operand_index = {operand}, "
        "operand_tuple_indices = []>"
        for operand, result in aliases.items()
    )
    arguments = [f"%in{i}" for i in range(len(operands))]
    names = ", ".join(f"%out{i}" for i in range(len(results)))
    parameters = ", ".join(map(": ".join, zip(arguments, inputs, strict=True)))
    module = f"""module {{ func.func public @main({parameters}) -> ({outputs}) {{
        {names} = "stablehlo.custom_call"({", ".join(arguments)}) {{
            call_target_name = "{name}", api_version = 4 : i32,
            backend_config = {{plan = array<i64: {", ".join(map(str, plan))}>}},
            operand_layouts = [{_row_major(given)}], result_layouts = [{_row_major(results)}],
            output_operand_aliases = [{shared}]
        }} : ({", ".join(inputs)}) -> ({outputs})
        return {names} : {outputs}
    }} }}"""
    tensors: Sequence[Tensor] = xla.call_module(
        operands,
        version=9,
        module=module,
        Tout=[tf.as_dtype(dtype) for _, dtype in results],
        Sout=[shape for shape, _ in results],
        platforms=[device.upper()],
    )
    return tensors
