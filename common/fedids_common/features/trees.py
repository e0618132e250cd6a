"""Gradient-boosted trees, fitted from summed histograms. Their class scores feed the network.

The sums equal those of the pooled rows, so skew has no effect. Each query to the sites adds a
level to one tree for each class. Trees are complete, and node n has the children 2n+1 and 2n+2.
"""

from dataclasses import dataclass, field
from typing import Self

import numpy as np

from fedids_base.errors import FedidsError
from fedids_common.features.base import Stage
from fedids_common.tensors import Array, Tensors, compute_softmax

_BOOSTING_ROUNDS, TREE_DEPTH = 24, 6
TREE_QUERY_COUNT = _BOOSTING_ROUNDS * TREE_DEPTH
_LEARNING_RATE, _L2_PENALTY = 0.3, 3.0
_LEAF_COUNT = 2**TREE_DEPTH
_MIN_LEAF_HESSIAN, _MAX_LEAF_VALUE = 0.1, 3.0
_QUANTUM = 2**-12  # its multiples add up exactly, in any order
_NO_SPLIT = 1e6  # a threshold that sends every row left
_MAX_REPLY_VALUES = 1_500_000


@dataclass(frozen=True, eq=False)
class BoostedTrees(Stage):
    """A stage that reads quantile ranks. During fitting, it is the query for the next level."""

    state: Tensors = field(default_factory=dict)
    bin_counts: Array = field(default_factory=lambda: np.empty(0, int))  # per column

    @classmethod
    def from_state(cls, state: Tensors, limits: Array, class_count: int) -> Self:
        """Return the query that follows `state`, or the first query if `state` is empty."""
        bin_counts, tree_count = limits.astype(int) + 1, _BOOSTING_ROUNDS * class_count
        if _LEAF_COUNT * class_count * bin_counts.sum() > _MAX_REPLY_VALUES:
            cause = f"The table has too many columns and classes ({len(limits)} and {class_count})"
            raise FedidsError(f"{cause} for trees", "use other --features.")
        empty = {
            "columns": np.zeros((tree_count, _LEAF_COUNT - 1), np.float32),
            "cuts": np.full((tree_count, _LEAF_COUNT - 1), _NO_SPLIT, np.float32),
            "leaves": np.zeros((tree_count, _LEAF_COUNT), np.float32),
            "shape": np.array([class_count, 0], np.float32),  # the second counts finished queries
        }
        if state and (
            any(state[name].shape != empty[name].shape for name in empty)
            or state["shape"][0] != class_count
            or not 0 <= state["shape"][1] < TREE_QUERY_COUNT
        ):
            raise ValueError(f"state does not hold unfinished trees for {class_count} classes")
        return cls(state or empty, bin_counts)

    def summarize(self, x: Array, y: Array | int = 0) -> Tensors:
        """Sum the loss's gradients and Hessians for each class, current node and bin."""
        trees, level = self._get_current_level()
        p = compute_softmax(_compute_scores(x, self.state, trees.start))
        derivatives = np.array([p - np.eye(p.shape[1])[y], p * (1 - p)])
        derivatives = np.rint(derivatives / _QUANTUM) * _QUANTUM
        nodes, width = _find_nodes(x, self.state, trees, level), self.bin_counts.sum()
        bins = x.astype(int) + self.bin_counts.cumsum() - self.bin_counts
        sums = np.empty((2, p.shape[1], 2**level * width))
        for index, node in enumerate(nodes.T):
            cells = (bins + node[:, None] * width).ravel()
            for total, values in zip(sums, derivatives[:, :, index], strict=True):
                total[index] = np.bincount(cells, values.repeat(x.shape[1]), total.shape[1])
        gradients, hessians = sums.reshape(2, -1, width)
        return {"slopes": gradients, "curvatures": hessians}

    def is_plausible(self, summary: Tensors, row_count: int, limits: Array) -> bool:
        """Check that each row adds at most 2 to a column's gradients and 1 to its Hessians."""
        offsets, keys = self.bin_counts.cumsum() - self.bin_counts, ("slopes", "curvatures")
        gradients, hessians = (np.add.reduceat(abs(summary[key]).sum(0), offsets) for key in keys)
        in_range = (gradients <= 2.02 * row_count) & (hessians <= 1.01 * row_count)
        return bool(in_range.all() and (summary["curvatures"] >= 0).all())

    def finalize(self, total: Tensors, row_count: int) -> Tensors:
        """Split each node of the current level where a Newton step gains most."""
        trees, level = self._get_current_level()
        offsets = self.bin_counts.cumsum() - self.bin_counts
        column = np.arange(len(self.bin_counts)).repeat(self.bin_counts)
        sums = np.array([total["slopes"], total["curvatures"]])
        cumulative = sums.cumsum(2)
        left = cumulative - (cumulative - sums)[:, :, offsets[column]]
        right = np.add.reduceat(sums, offsets, 2)[:, :, column] - left
        gain = left[0] ** 2 / (left[1] + _L2_PENALTY) + right[0] ** 2 / (right[1] + _L2_PENALTY)
        allowed = np.minimum(left[1], right[1]) >= _MIN_LEAF_HESSIAN
        allowed[:, self.bin_counts[0] - 1] = True  # the first column's last bin splits nothing
        best = np.where(allowed, gain, -1).argmax(1)

        state = {name: array.copy() for name, array in self.state.items()}
        nodes = slice(2**level - 1, 2 ** (level + 1) - 1)
        state["columns"][trees, nodes] = column[best].reshape(-1, 2**level)
        state["cuts"][trees, nodes] = (best - offsets[column[best]]).reshape(-1, 2**level)
        if level == TREE_DEPTH - 1:
            gradient, hessian = np.stack([left, right], 3)[:, np.arange(len(best)), best]
            values = (-_LEARNING_RATE * gradient / (hessian + _L2_PENALTY)).reshape(-1, _LEAF_COUNT)
            state["leaves"][trees] = values.clip(-_MAX_LEAF_VALUE, _MAX_LEAF_VALUE)
        state["shape"][1] += 1
        return state

    def apply(self, x: Array, fitted: Tensors) -> Array:
        return _compute_scores(x, fitted, len(fitted["leaves"]))

    def get_output_limits(self, limits: Array, fitted: Tensors) -> Array:
        maxima = np.abs(fitted["leaves"]).max(1).reshape(-1, int(fitted["shape"][0]))
        return np.asarray(maxima.sum(0, np.float64))

    def _get_current_level(self) -> tuple[slice, int]:
        """Return the slice of the trees that are being fitted, and the level to split."""
        class_count, query_count = map(int, self.state["shape"])
        iteration, level = divmod(query_count, TREE_DEPTH)
        return slice(iteration * class_count, (iteration + 1) * class_count), level


def _compute_scores(x: Array, state: Tensors, tree_count: int) -> Array:
    """Sum the leaf values of the first `tree_count` trees for each row and class."""
    class_count, leaves = int(state["shape"][0]), state["leaves"]
    if not 0 < class_count <= len(leaves):
        raise ValueError(f"class_count must be between 1 and {len(leaves)}, got {class_count}")
    scores, depth = np.zeros((len(x), class_count)), leaves.shape[1].bit_length() - 1
    for start in range(0, tree_count, class_count):
        trees = slice(start, start + class_count)
        scores += leaves[trees][np.arange(class_count), _find_nodes(x, state, trees, depth)]
    return scores


def _find_nodes(x: Array, state: Tensors, trees: slice, depth: int) -> Array:
    """Return the index that each row reaches in each tree, among the nodes at `depth`."""
    columns, cuts = state["columns"][trees].astype(int), state["cuts"][trees]
    roots, rows = np.arange(len(cuts)) * cuts.shape[1], np.arange(len(x))[:, None] * x.shape[1]
    columns, index = columns.clip(0, x.shape[1] - 1), np.zeros((len(x), len(cuts)), int)
    for level in range(depth):
        node = index + (roots + 2**level - 1)
        index = 2 * index + (x.take(rows + columns.take(node)) > cuts.take(node))
    return index
