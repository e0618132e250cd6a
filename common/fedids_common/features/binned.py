"""Piecewise-linear bins at the pooled quantiles, which let a small network split as trees do."""

from itertools import pairwise

import numpy as np

from fedids_common.features.base import Stage
from fedids_common.features.linear import Scaler
from fedids_common.tensors import Array, Tensors

BIN_COUNT = 24
_TARGET_WIDTH = 1024  # a wide table gets as few as half the bins, because sites send covariances
_RANK_COUNT = 64
_STEPS_PER_BIN = 4
# Sites histogram their values on this fixed grid, which suits log-scaled, mostly positive columns.
_GRID = np.concatenate([np.arange(-200, 0) / 4, np.arange(4001) / 80])
_UNUSED_EDGE = 1e30  # larger than any value


class QuantileBins(Stage):
    def summarize(self, x: Array) -> Tensors:
        counts = [np.histogram(column.clip(_GRID[0], _GRID[-1]), _GRID)[0] for column in x.T]
        return {"counts": np.array(counts, np.float64)}

    def is_plausible(self, summary: Tensors, row_count: int, limits: Array) -> bool:
        counts = summary["counts"]
        return bool((counts >= 0).all() and (counts.sum(1) == row_count).all())

    def finalize(self, total: Tensors, row_count: int) -> Tensors:
        bins: list[tuple[int, float, float]] = []
        bin_count = np.clip(_TARGET_WIDTH // len(total["counts"]), BIN_COUNT // 2, BIN_COUNT)
        for column, frequencies in enumerate(total["counts"] / row_count):
            cells = _find_quantile_cells(frequencies, bin_count)
            edges = (_GRID[cells] + _GRID[cells + 1]) / 2
            bins += [(column, low, high) for low, high in pairwise(edges)]
        return {"bins": np.array(bins if bins else [(0, 0, 1)], np.float64)}

    def apply(self, x: Array, fitted: Tensors) -> Array:
        column, low, high = fitted["bins"].T.astype(np.float32)
        return np.asarray(((x[:, column.astype(int)] - low) / (high - low)).clip(0, 1))

    def get_output_limits(self, limits: Array, fitted: Tensors) -> Array:
        return np.ones(len(fitted["bins"]))


class RoundedQuantileBins(QuantileBins):
    """Bins with a few levels each, so that no statistic of them reveals a row's exact values."""

    def apply(self, x: Array, fitted: Tensors) -> Array:
        return np.asarray(np.rint(super().apply(x, fitted) * _STEPS_PER_BIN) / _STEPS_PER_BIN)


class BinScaler(Scaler):
    """A scaler with one scale for all bins. A per-bin scale would inflate the rare bins."""

    def finalize(self, total: Tensors, row_count: int) -> Tensors:
        fitted = super().finalize(total, row_count)
        return fitted | {"scale": fitted["scale"].clip(0.5)}  # a bin's largest possible deviation


class QuantileRanks(QuantileBins):
    """A stage that replaces each value by the index of its bin, for trees to split on."""

    def finalize(self, total: Tensors, row_count: int) -> Tensors:
        upper_edges = np.full((len(total["counts"]), _RANK_COUNT + 1), _UNUSED_EDGE)
        for edges, frequencies in zip(upper_edges, total["counts"] / row_count, strict=True):
            cells = _find_quantile_cells(frequencies, _RANK_COUNT)
            edges[: len(cells)] = _GRID[cells + 1]
        return {"tops": upper_edges}

    def apply(self, x: Array, fitted: Tensors) -> Array:
        pairs = zip(fitted["tops"], x.T, strict=True)
        return np.column_stack([np.searchsorted(*pair, "right") for pair in pairs]).astype("f4")

    def get_output_limits(self, limits: Array, fitted: Tensors) -> Array:
        return np.asarray((fitted["tops"] < _UNUSED_EDGE).sum(1))


def _find_quantile_cells(frequencies: Array, bin_count: int) -> Array:
    return np.unique(frequencies.cumsum().searchsorted(np.linspace(0.001, 0.999, bin_count + 1)))
