"""What a model keeps of its labelled cells' counts, to label a query and to find novel types."""

from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np
from scipy.sparse import csr_matrix, vstack

from scfast.data.counts import Counts
from scfast.data.genes import Genes
from scfast.data.labels import representatives
from scfast.data.packed import Packed
from scfast.data.preparation import pack_view
from scfast.data.tables import mask_first_rows
from scfast.labeling.cell_graph import build_cell_graph
from scfast.labeling.classifier import Classifier
from scfast.labeling.fingerprints import Fingerprints
from scfast.labeling.novelty import RATE_FLOOR
from scfast.labeling.profiles import Profiles, estimate_profiles
from scfast_kernels.jit import Array

MAX_LABEL_COUNT = 500
_MAX_SAMPLE_SIZE = 20_000  # cells
_MAX_SAMPLE_VALUE_COUNT = 10_000_000  # non-zero counts of the model's genes
_MIN_PROTOTYPE_SIZE = 20  # cells of one label in one cluster
_MAX_CLUSTER_PROTOTYPE_COUNT = 200
_MIN_STORED_RATE = RATE_FLOOR / 10  # a gene under this in every prototype is stored as 0


@dataclass(frozen=True)
class ExpressionReference:
    genes: Genes  # all that the training data had
    model_columns: Array  # of the model's genes among those
    expressed_columns: Array  # of the genes of `prototypes` among those
    label_codes: Array  # of the classifier's labels: the model's that have a usable cell
    prototype_labels: Array  # among the classifier's
    classifier: Classifier
    prototypes: Profiles
    fingerprints: Fingerprints

    def to_arrays(self) -> dict[str, Array]:
        """Everything but `genes`."""
        arrays = {name: value for name, value in vars(self).items() if type(value) is np.ndarray}
        parts = {
            "classifier": asdict(self.classifier),
            "prototypes": self.prototypes._asdict(),
            "fingerprints": self.fingerprints._asdict(),
        }
        for prefix, part in parts.items():
            arrays |= {f"{prefix}.{name}": array for name, array in part.items()}
        return arrays

    @classmethod
    def from_arrays(cls, genes: Genes, arrays: Mapping[str, Array]) -> "ExpressionReference":
        parts: dict[str, dict[str, Any]] = {}
        for key, array in arrays.items():
            prefix, _, name = key.rpartition(".")
            parts.setdefault(prefix, {})[name] = array
        return cls(
            genes,
            classifier=Classifier(**parts["classifier"]),
            prototypes=Profiles(**parts["prototypes"]),
            fingerprints=Fingerprints(**parts["fingerprints"]),
            **parts[""],
        )


def _sample_labels(codes: Array, sample_size: int) -> Array:
    """A mask of the first rows of each code, up to the one limit that gives `sample_size`."""
    sizes = np.sort(np.bincount(codes))
    smaller_totals = np.cumsum(sizes) - sizes
    limits = (sample_size - smaller_totals) // np.arange(len(sizes), 0, -1)
    return mask_first_rows(codes, max(int(limits.max()), _MIN_PROTOTYPE_SIZE))


def _assign_prototypes(labels: Array, clusters: Array) -> tuple[Array, Array]:
    """Each cell's two prototypes (its label, and a large part of it or -1), and their labels."""
    label_count = labels.max() + 1
    keys, inverse, sizes = np.unique(
        clusters * label_count + labels, return_inverse=True, return_counts=True
    )
    part_labels = keys % label_count
    is_proper_part = sizes < np.bincount(labels)[part_labels]
    parts = np.flatnonzero((sizes >= _MIN_PROTOTYPE_SIZE) & is_proper_part)
    parts = parts[np.argsort(-sizes[parts], kind="stable")[:_MAX_CLUSTER_PROTOTYPE_COUNT]]
    part_codes = np.full(len(keys), -1)
    part_codes[parts] = label_count + np.arange(len(parts))
    prototype_labels = np.concatenate([np.arange(label_count), part_labels[parts]])
    return np.column_stack([labels, part_codes[inverse]]), prototype_labels


def _estimate_prototypes(counts: Counts, input_rows: Array, groupings: Array) -> Profiles:
    """On all genes. The cells wait in scratch space, so that the input is read once."""
    mask = np.zeros(counts.shape[0], bool)
    mask[input_rows] = True
    sample = pack_view(replace(counts.view(), mask=mask))
    groupings = groupings[np.argsort(input_rows)][sample.rows]

    def read_chunks() -> Iterator[tuple[Array, csr_matrix]]:
        start = 0
        for chunk in sample.chunks(np.arange(len(groupings))):
            stop = start + chunk.shape[0]
            yield groupings[start:stop], chunk
            start = stop

    group_sizes = np.bincount(groupings[groupings >= 0])
    return estimate_profiles(read_chunks, group_sizes, counts.shape[1])


def build_expression_reference(
    counts: Counts, model_genes: Genes, packed: Packed, codes: Array
) -> ExpressionReference | None:
    """None with under two labelled cells, or too many labels.

    `packed` has the cells of `counts` on `model_genes`. `codes` are their labels in the order of
    packing, with -1 for a cell that has none or is not usable.
    """
    indices = representatives(codes)
    label_codes, labels = np.unique(codes[indices], return_inverse=True)
    if len(indices) < 2 or len(label_codes) > MAX_LABEL_COUNT:
        return None
    fingerprints = Fingerprints.from_chunks(packed.chunks(indices), labels.astype(np.int32))
    affordable_count = int(_MAX_SAMPLE_VALUE_COUNT / packed.lengths(indices).mean())
    is_sampled = _sample_labels(labels, min(_MAX_SAMPLE_SIZE, affordable_count))
    indices = indices[is_sampled]
    labels = labels[is_sampled]

    sample = vstack(list(packed.chunks(indices)), "csr")
    graph = build_cell_graph(sample, seed=0)
    label_sizes = np.bincount(codes[codes >= 0])[label_codes]
    classifier = Classifier.fit(sample, labels, label_sizes, graph.neighbors)
    del sample
    groupings, prototype_labels = _assign_prototypes(labels, graph.clusters)
    prototypes = _estimate_prototypes(counts, packed.rows[indices], groupings)
    expressed_columns = np.flatnonzero(prototypes.rates.max(axis=0) >= _MIN_STORED_RATE)
    return ExpressionReference(
        genes=Genes.at(np.arange(counts.shape[1]), counts.genes),
        model_columns=model_genes.locate(counts.genes, min_overlap=1),
        expressed_columns=expressed_columns,
        label_codes=label_codes,
        prototype_labels=prototype_labels,
        classifier=classifier,
        prototypes=prototypes.select_genes(expressed_columns),
        fingerprints=fingerprints,
    )
