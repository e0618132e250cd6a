"""A mergeable statistic: sites summarise rows, and the server validates and merges the results."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from functools import reduce

from fedids_common.tensors import Array, Tensors


class Statistic(ABC):
    """Unless a subclass overrides `merge`, summaries are additive and can be securely summed."""

    @abstractmethod
    def summarize(self, x: Array) -> Tensors:
        """Return a site's float64 summary of `x`, whose shapes depend only on the column count."""

    @abstractmethod
    def is_plausible(self, summary: Tensors, row_count: int, limits: Array) -> bool:
        """Return whether `row_count` rows, each within `limits`, could have given `summary`."""

    def merge(self, first: Tensors, second: Tensors) -> Tensors:
        return {name: first[name] + second[name] for name in first}

    @property
    def is_additive(self) -> bool:
        return type(self).merge is Statistic.merge

    @abstractmethod
    def finalize(self, total: Tensors, row_count: int) -> Tensors:
        """Return the tensors for the model file from `total`, the merged summary of all rows."""

    def aggregate(self, summaries: Iterable[Tensors], row_count: int) -> Tensors:
        return self.finalize(reduce(self.merge, summaries), row_count)

    def fit(self, *partitions: Array) -> Tensors:
        """Compute the statistic from `partitions` that are all available locally."""
        return self.aggregate(map(self.summarize, partitions), sum(map(len, partitions)))
