"""Stacks of hidden layers, and the normal distributions that they give, on named weights."""

from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
from keras import ops

from scfast.models import noise, transform
from scfast.models.conditions import Conditions
from scfast.models.interface import (
    Dropout,
    Minibatch,
    Operations,
    Products,
    Scaling,
    Tensor,
    Weights,
)
from scfast_kernels.cpu.activation import EPSILON

# Training leaves about a third of the units active. Starting there fits as well, and the CPU
# kernels skip the rest.
_FIRST_SHIFT = -0.5
_MOST_ONE_HOT = 256  # categories; past this, looking rows up beats a product
_LEAST_STD = 1e-4


@dataclass(frozen=True)
class Pass:
    """One minibatch's trip through a model."""

    weights: Weights
    statistics: Weights  # of the data, and of batch norm, which a training pass ignores
    cells: Minibatch
    operations: Operations
    training: bool
    adapting: bool = False  # only the tables learn
    annealing: Tensor = 0.0  # in training, it falls from 1 to 0 along a cosine
    library: Tensor = None  # this and the next are there only if the model needs them
    scaling: Scaling | None = None
    observed: Weights = field(default_factory=dict)  # this minibatch's statistics

    def repeated(self, times: int, stream: int = 0) -> "Pass":
        """Each cell so many times, with its share of the loss and with other noise each time."""
        if times == 1:
            return self

        def tiled(x: Tensor) -> Tensor:
            return None if x is None else ops.concatenate([x] * times, axis=0)

        c, s = self.cells, self.scaling
        keys = [c.keys, *(noise.other_keys(c.keys, stream + i) for i in range(1, times))]
        cells = c._replace(rows=tiled(c.rows), codes=tiled(c.codes), numeric=tiled(c.numeric))
        cells = cells._replace(weights=tiled(c.weights / times), keys=ops.concatenate(keys))
        scaling = s and s._replace(by_cell=tiled(s.by_cell), factors=tiled(s.factors))
        return replace(self, cells=cells, library=tiled(self.library), scaling=scaling)

    def thinned(self, stride: int) -> "Pass":
        """Every so many cells, which share the whole loss. It must not be measured yet."""
        c = self.cells
        names = "rows", "codes", "numeric", "weights", "keys"
        c = c._replace(**{name: getattr(c, name)[::stride] for name in names})
        return replace(self, cells=c._replace(weights=c.weights / ops.sum(c.weights)))


def random_kernel(rng: np.random.Generator, inputs: int, outputs: int) -> Tensor:
    return rng.uniform(-1, 1, (inputs, outputs)) / np.sqrt(inputs)


def new_layer(rng: np.random.Generator, name: str, inputs: int, bias: Tensor) -> Weights:
    return {f"{name}.kernel": random_kernel(rng, inputs, bias.size), f"{name}.bias": bias}


def layer(run: Pass, name: str, x: Tensor) -> Tensor:
    return run.operations.dense(x, run.weights[f"{name}.kernel"], run.weights[f"{name}.bias"])


def new_tables(name: str, conditions: Conditions, width: int) -> Weights:
    sizes = {"categories": conditions.n_categories, "numeric": conditions.n_numeric}
    return {f"{name}.{kind}": np.zeros((size, width)) for kind, size in sizes.items() if size}


def codes_of(run: Pass, conditions: Conditions) -> Tensor:
    pairs = zip(conditions.categorical, conditions.shifts, strict=True)
    return ops.stack([run.cells.codes[:, column] + shift for column, shift in pairs], axis=1)


def encode_one_hot(codes: Tensor, category_count: int) -> Tensor:
    """(cells, categories), with a 1 for each of a cell's `codes`."""
    is_chosen = codes[:, :, None] == ops.arange(category_count, dtype="int32")
    return ops.sum(ops.cast(is_chosen, "float32"), axis=1)


def _append_covariates(
    run: Pass, name: str, conditions: Conditions, addend: Tensor | None, products: Products
) -> tuple[Tensor | None, Products]:
    """Add the covariates times their tables to the arguments of `sum_products`.

    A product has the quicker gradient, but a GPU rounds it by its shape. So a finished model looks
    its rows up, and known cells keep their results as categories are added.
    """
    products = list(products)
    if conditions.n_categories:
        codes = codes_of(run, conditions)
        table = run.weights[f"{name}.categories"]
        if (run.training or run.adapting) and conditions.n_categories <= _MOST_ONE_HOT:
            products.append((encode_one_hot(codes, conditions.n_categories), table))
        else:
            table_rows = ops.sum(ops.take(table, codes, axis=0), axis=1)
            addend = table_rows if addend is None else addend + table_rows
    if conditions.n_numeric:
        columns = [run.cells.numeric[:, column] for column in conditions.numeric]
        if conditions.library:
            columns.append(transform.library_score(run.statistics, run.library))
        products.append((ops.stack(columns, axis=1), run.weights[f"{name}.numeric"]))
    return addend, products


def add_covariate_effects(
    run: Pass, name: str, conditions: Conditions, addend: Tensor | None = None
) -> Tensor:
    """`addend` plus each covariate times its table among the weights of layer `name`."""
    return run.operations.sum_products(*_append_covariates(run, name, conditions, addend, []))


@dataclass(frozen=True)
class Stack:
    """Layers of product, batch norm, ReLU and dropout. Covariates join the first."""

    name: str
    n_inputs: int
    widths: tuple[int, ...]
    dropout: float
    leak: float
    conditions: Conditions
    input: str = "counts"  # how it takes the counts, if it does

    def _layers(self) -> dict[str, int]:
        return {f"{self.name}.{i}": width for i, width in enumerate(self.widths)}

    def initial(self, rng: np.random.Generator) -> Weights:
        weights, inputs = {}, self.n_inputs
        for name, width in self._layers().items():
            weights[f"{name}.kernel"], inputs = random_kernel(rng, inputs, width), width
            weights[f"{name}.scale"] = np.ones(width)
            weights[f"{name}.shift"] = np.full(width, 0 if self.leak else _FIRST_SHIFT)
        return weights | new_tables(self.name, self.conditions, self.widths[0])

    def initial_statistics(self) -> Weights:
        return {
            f"{name}.{kind}": np.full(width, start)
            for name, width in self._layers().items()
            for kind, start in (("mean", 0), ("variance", 1))
        }

    def __call__(self, run: Pass, x: Tensor | None = None) -> Tensor:
        """With no `x`, the input is the minibatch's counts."""
        return self.apply_layers(run, x)

    def apply_layers(self, run: Pass, x: Tensor | None, features: Tensor | None = None) -> Tensor:
        """The last layer's output, followed by any `features` as more columns."""
        for index, name in enumerate(self._layers()):
            kernel = run.weights[f"{name}.kernel"]
            terms = self._project_counts(run, kernel) if x is None else (None, [(x, kernel)])
            if index == 0:
                terms = _append_covariates(run, self.name, self.conditions, *terms)
            is_last = index == len(self.widths) - 1
            x = self._apply_layer(run, name, *terms, features if is_last else None)
        return x

    def _apply_layer(
        self,
        run: Pass,
        name: str,
        addend: Tensor | None,
        products: Products,
        features: Tensor | None,
    ) -> Tensor:
        affine = run.weights[f"{name}.scale"], run.weights[f"{name}.shift"]
        names = f"{name}.mean", f"{name}.variance"
        if not run.training:
            x = run.operations.sum_products(addend, products)
            mean, variance = (run.statistics[name] for name in names)
            x = rectify(batch_norm(x, mean, variance, *affine), self.leak)
            return append_columns(x, features)
        dropout = Dropout(run.cells.keys, name, self.dropout)
        x, *moments = run.operations.hidden_layer(
            addend, products, *affine, self.leak, dropout, features
        )
        run.observed.update(zip(names, moments, strict=True))
        return x

    def _project_counts(self, run: Pass, kernel: Tensor) -> tuple[Tensor | None, Products]:
        scaling = run.scaling
        products = []
        if scaling and self.input == "standardised":  # the dense part is of low rank
            products.append((-scaling.factors, scaling.centres @ kernel))
            kernel = kernel * scaling.by_gene[:, None]
        scales = scaling.by_cell if scaling else None
        return run.operations.project(run.cells, scales, kernel), products


class Normal(NamedTuple):
    mean: Tensor
    std: Tensor

    def sample(self, keys: Tensor, name: str) -> Tensor:
        return self.mean + self.std * noise.normal(keys, name, self.mean.shape[1])

    def energies(self, z: Tensor) -> Tensor:
        """Each dimension's negative log-density, less log(2 pi) / 2."""
        return 0.5 * ops.square((z - self.mean) / self.std) + ops.log(self.std)

    def entropy(self) -> Tensor:
        """Less the same constant."""
        return ops.sum(ops.log(self.std) + 0.5, axis=1)


@dataclass(frozen=True)
class Gaussian:
    """A network that gives a diagonal normal."""

    stack: Stack
    name: str
    size: int
    std: float | None = None  # learnt unless given
    first_spread: float = 0

    def initial(self, rng: np.random.Generator) -> Weights:
        bias = np.repeat([0, self.first_spread] if self.std is None else [0], self.size)
        return self.stack.initial(rng) | new_layer(rng, self.name, self.stack.widths[-1], bias)

    def __call__(self, run: Pass, x: Tensor | None = None) -> tuple[Normal, Tensor]:
        """With the last hidden layer."""
        hidden = self.stack(run, x)
        out = layer(run, self.name, hidden)
        if self.std is not None:
            return Normal(out, ops.full(out.shape, self.std, "float32")), hidden
        mean, spread = ops.split(out, 2, axis=1)
        return Normal(mean, ops.softplus(spread) + _LEAST_STD), hidden  # exp could overflow


def append_columns(x: Tensor, columns: Tensor | None) -> Tensor:
    return x if columns is None else ops.concatenate([x, columns], axis=1)


def batch_norm(x: Tensor, mean: Tensor, variance: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    return (x - mean) * (scale * ops.rsqrt(variance + float(EPSILON))) + shift


def rectify(x: Tensor, leak: float) -> Tensor:
    return ops.leaky_relu(x, leak) if leak else ops.relu(x)
