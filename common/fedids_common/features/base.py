"""The two kinds of component in a feature pipeline."""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

import polars as pl

from fedids_common.statistics.base import Statistic
from fedids_common.tensors import Array, Tensors


@dataclass(frozen=True)
class FeatureExtractor:
    """A stateless mapping from flows to a feature matrix."""

    required_columns: tuple[str, ...]
    names: tuple[str, ...]  # readable, because alerts quote them
    limits: Array  # each feature's maximum magnitude, against which statistics are validated
    extract: Callable[[pl.DataFrame], Array]
    row_filter: pl.Expr | None = None  # selects the rows that it supports, if not all


class Stage(Statistic):
    """A transformation that is fitted across sites."""

    @abstractmethod
    def apply(self, x: Array, fitted: Tensors) -> Array: ...

    @abstractmethod
    def get_output_limits(self, limits: Array, fitted: Tensors) -> Array:
        """Return each output column's maximum magnitude, given the input's in `limits`."""
