"""What a model is given: a minibatch, and the operations that do the heavy work."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

Tensor = Any  # of whichever back end is running
Weights = dict[str, Tensor]
Products = Sequence[tuple[Tensor, Tensor]]  # (input, kernel) pairs, whose products are summed
Parameters = tuple[Weights, Weights]  # trainable weights, and statistics that have no gradient


class State(NamedTuple):
    weights: Weights
    statistics: Weights
    means: Weights  # Adam's two moments, for each phase
    squares: Weights


class Minibatch(NamedTuple):
    """Some rows of a CSR matrix that stays whole on the device."""

    indptr: Tensor
    indices: Tensor
    values: Tensor
    rows: Tensor  # (cells,) uint32
    codes: Tensor  # (cells, categorical covariates) int32, into one table of all categories
    numeric: Tensor  # (cells, numeric covariates)
    weights: Tensor  # (cells,) each one's share of the loss; 0 for filler
    keys: Tensor  # (cells,) uint32, the source of each one's noise

    @property
    def counts(self) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        return self.indptr, self.indices, self.values, self.rows


class CountForm(NamedTuple):
    poisson: bool
    inflated: bool  # each row of logits then goes on with a gate for each gene
    constrained: bool  # the mean is the library times a softmax, and not just exp


class Scaling(NamedTuple):
    """Makes a minibatch's counts into log1p(counts * by_cell) * by_gene - factors @ centres."""

    by_cell: Tensor
    by_gene: Tensor
    factors: Tensor
    centres: Tensor


class Likelihood(NamedTuple):
    loss: Tensor  # the weighted sum of negative log-likelihoods
    each: Tensor  # each cell's log-likelihood, with no gradient


class Dropout(NamedTuple):
    """A layer's dropout mask, which is a function of these fields."""

    keys: Tensor  # (cells,) uint32
    stream: str
    rate: float


class MixtureParameters(NamedTuple):
    """A mixture of diagonal normals. Each field may have a leading axis of cells."""

    means: Tensor  # (components, dimensions)
    log_stds: Tensor  # (components, dimensions), before clipping
    logits: Tensor  # (components,)


class Operations(Protocol):
    """The costly operations. The engine supplies fused kernels, or their twins."""

    def totals(self, cells: Minibatch, marks: Tensor) -> Tensor:
        """Two columns: each cell's sum of counts, and counts @ marks."""

    def gather(self, cells: Minibatch, scales: Tensor, n_genes: int) -> Tensor:
        """log1p(counts * scales), as a dense matrix."""

    def project(self, cells: Minibatch, scales: Tensor | None, weights: Tensor) -> Tensor:
        """log1p(counts * scales) @ weights, with a scale for each cell. None means 1."""

    def dense(self, x: Tensor, weights: Tensor, bias: Tensor) -> Tensor:
        """x @ weights + bias. Exact zeros of x, as from a ReLU, may be given no gradient."""

    def squares(self, x: Tensor, centres: Tensor, scales: Tensor) -> Tensor:
        """Each row's squared distance to each centre, whose dimensions have their own scales."""

    def sum_products(self, addend: Tensor | None, products: Products) -> Tensor:
        """`addend`, unless it is None, plus each input times its kernel."""

    def hidden_layer(
        self,
        addend: Tensor | None,
        products: Products,
        scale: Tensor,
        shift: Tensor,
        negative_slope: float,
        dropout: Dropout,
        features: Tensor | None = None,
    ) -> Sequence[Tensor]:
        """Batch norm, leaky ReLU and dropout of `sum_products(addend, products)`, in training.

        Returns the output, followed by any `features` as more columns, and with no gradient the
        minibatch's mean and variance.
        """

    def mixture_kl(self, z: Tensor, posterior_std: Tensor, prior: MixtureParameters) -> Tensor:
        """Each cell's KL divergence to a prior that all cells share, scored at the sample `z`."""

    def count_loss(
        self, cells: Minibatch, form: CountForm, logits: Tensor, log_theta: Tensor
    ) -> Likelihood:
        """`log_theta` has one row, or a row for each cell."""

    def count_layer_loss(
        self,
        cells: Minibatch,
        form: CountForm,
        hidden: Tensor,
        kernel: Tensor,
        bias: Tensor,
        log_theta: Tensor,
    ) -> Likelihood:
        """`count_loss` of the logits `hidden @ kernel + bias`."""

    def normal_loss(
        self, cells: Minibatch, scaling: Scaling, means: Tensor, log_std: Tensor
    ) -> Likelihood:
        """`log_std` has a value for each gene."""
