"""The accumulation of a round's updates, in any order, into the next global model."""

import math
from collections import defaultdict

import numpy as np

from fedids_common.plan import Plan
from fedids_common.strategies.base import Global, Round, SiteVectors, Strategy
from fedids_common.tensors import Array
from fedids_common.updates.update import Update


class UpdateAccumulator:
    """Running sums of updates. Whole updates are kept only for a strategy with `combine`."""

    def __init__(self, strategy: Strategy, plan: Plan, model: Global) -> None:
        self._strategy, self._plan, self._model = strategy, plan, model
        self.site_weights: dict[str, int] = {}
        self._updates: dict[str, Update] = {}
        self._weighted_sum = ExactSum()
        self._sums: defaultdict[str, ExactSum] = defaultdict(ExactSum)

    def add(self, site: str, update: Update) -> None:
        self.site_weights[site] = weight = self._plan.get_update_weight(update.rows)
        if self._strategy.combine:
            self._updates[site] = update
        else:
            vector = np.concatenate([update.parameters, update.buffers], dtype=np.float64)
            self._weighted_sum.add(vector * weight)
        for name, term in self._strategy.summands(self._plan, self._model, update).items():
            self._sums[name].add(term)

    def finish(self, population: int) -> tuple[Global, Array]:
        """Return the next model and its buffers, which bypass the server optimiser."""
        weight = sum(self.site_weights.values())
        average, buffers = self._combine(weight)
        sums = {name: total.get_total() for name, total in self._sums.items()}
        totals = Round(self._plan, average, sums, len(self.site_weights), weight, population)
        return self._strategy.advance(self._model, totals), buffers

    def _combine(self, weight: int) -> list[Array]:
        if not (combine := self._strategy.combine):
            mean = (self._weighted_sum.get_total() / weight).astype(np.float32)
            return np.split(mean, [len(self._model.parameters)])
        names = sorted(self._updates)
        updates, rows = [self._updates[n] for n in names], [self._updates[n].rows for n in names]
        return [
            combine(self._plan, SiteVectors(arrays, names, rows)) if arrays[0].size else arrays[0]
            for arrays in ([u.parameters for u in updates], [u.buffers for u in updates])
        ]


_MIN_EXPONENT = -60  # each term is truncated at this power of two
_DIGIT_BITS = 40  # leaves room in an int64 for millions of terms


class ExactSum:
    """A sum with the same bits in any order of terms, which are split into fixed-point digits."""

    def __init__(self) -> None:
        self._digits: dict[int, Array] = {}

    def add(self, term: Array) -> None:
        _, max_exponent = math.frexp(np.abs(term).max(initial=0))
        powers = range(_MIN_EXPONENT, max(max_exponent, 0), _DIGIT_BITS)[::-1]
        remainder = np.multiply(term, 2.0 ** -powers[0], dtype=np.float64)
        for power in powers:
            digits = remainder.astype(np.int64)
            if power > _MIN_EXPONENT:
                remainder -= digits
                remainder *= 2.0**_DIGIT_BITS
            digits += self._digits.get(power, 0)
            self._digits[power] = digits

    def get_total(self) -> Array:
        return np.asarray(sum(self._digits[power] * 2.0**power for power in sorted(self._digits)))
