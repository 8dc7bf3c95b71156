"""What the fused operations share: calling a kernel from XLA, and giving the result a gradient."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any

import keras
from keras import ops

from scfast.engine import backend
from scfast.engine.backend import Shape
from scfast.engine.ops_plain import PlainOps
from scfast.models.interface import Likelihood, Minibatch, Scaling, Tensor


@cache
def _register(name: str, handler: int, device: str) -> None:
    backend.load().register(name, handler, device)


def with_gradient(
    value: Tensor, inputs: Sequence[Tensor], backward: Callable[[Tensor], Sequence[Tensor]]
) -> Tensor:
    """`backward` maps the value's cotangent to those of `inputs`.

    It may use only tensors that carry no gradient, such as a kernel's results.
    """
    return backend.load().with_gradient(lambda *_: (value, lambda g: tuple(backward(g))))(*inputs)


class FusedOps(PlainOps, ABC):
    device: str

    def call(
        self,
        kernel: Any,
        launch: Sequence[int],
        operands: Sequence[Tensor],
        shapes: Sequence[Shape],
        aliases: Mapping[int, int] | None = None,
    ) -> Sequence[Tensor]:
        """A kernel trusts its buffers, so they are checked here, while the program is traced."""
        given = [(tuple(x.shape), keras.backend.standardize_dtype(x.dtype)) for x in operands]
        dtypes = [str(buffer.dtype) for buffer in kernel.buffers[len(operands) :]]
        results = list(zip(shapes, dtypes, strict=True))
        for (shape, dtype), buffer in zip(given + results, kernel.buffers, strict=True):
            if dtype != str(buffer.dtype) or buffer.ndim not in (1, len(shape)):
                raise TypeError(f"{kernel.name} takes {buffer}, not {dtype} of shape {shape}.")
        _register(kernel.name, kernel.handler, self.device)
        operands = [ops.stop_gradient(operand) for operand in operands]
        plan = kernel.plan(*launch)
        return backend.load().ffi_call(
            kernel.name, self.device, plan, operands, results, aliases or {}
        )

    @abstractmethod
    def normal_kernel(self, operands: Sequence[Tensor]) -> Sequence[Tensor]:
        """Log-likelihoods, the gradient of the means, and terms of that of log std."""

    def normal_loss(
        self, cells: Minibatch, scaling: Scaling, means: Tensor, log_std: Tensor
    ) -> Likelihood:
        results = self.normal_kernel([*cells.counts, *scaling, means, log_std, -cells.weights])
        return build_likelihood(cells, results[0], [means, log_std], results[1:])


def build_likelihood(
    cells: Minibatch, log_prob: Tensor, parameters: Sequence[Tensor], gradients: Sequence[Tensor]
) -> Likelihood:
    """Attach a kernel's gradients of the weighted loss. Those of another shape are partial sums.

    The loss's cotangent is 1 in training, so XLA drops the products with it.
    """
    summed = [
        gradient
        if gradient.shape == parameter.shape
        else ops.reshape(ops.sum(gradient, axis=0), parameter.shape)
        for parameter, gradient in zip(parameters, gradients, strict=True)
    ]
    total = -ops.sum(cells.weights * log_prob)
    loss = with_gradient(total, parameters, lambda cotangent: [cotangent * each for each in summed])
    return Likelihood(loss, log_prob)
