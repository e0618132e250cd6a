"""Means and covariances, computed from sums that are additive across sites."""

import numpy as np

from fedids_common.statistics.base import Statistic
from fedids_common.tensors import Array, Tensors

ROUNDING_TOLERANCE = 1 + 1e-6
_ONE = 2**64  # in fixed point
_BASE = 2**32
_MAX_DIGIT = 4096 * _BASE  # after the digits of all the sites have been added
_DIGIT_WEIGHTS = np.array([_BASE**exponent for exponent in range(8)], object)
_to_integers = np.frompyfunc(int, 1, 1)


class Moments(Statistic):
    """The mean and covariance of scaled rows."""

    def summarize(self, x: Array) -> Tensors:
        rows = x.astype(np.float64)
        return {"sum": rows.sum(0), "products": rows.T @ rows}

    def is_plausible(self, summary: Tensors, row_count: int, limits: Array) -> bool:
        mean, products = summary["sum"] / row_count, summary["products"] / row_count
        bound = limits * 1.001
        if (np.abs(mean) > bound).any() or (np.abs(products) > np.outer(bound, bound)).any():
            return False
        low, high = np.linalg.eigvalsh(products - np.outer(mean, mean))[[0, -1]]
        return np.allclose(products, products.T) and bool(low >= -1e-6 * (1 + high))

    def finalize(self, total: Tensors, row_count: int) -> Tensors:
        mean = total["sum"] / row_count
        return {"mean": mean, "covariance": total["products"] / row_count - np.outer(mean, mean)}


class RawMoments(Statistic):
    """The mean and variance of unscaled rows and, if `has_covariance`, their covariance.

    A floating-point sum of squares would lose the variance of a column such as an address, which
    is tiny relative to its mean. The sums are therefore big integers, sent as base-2**32 digits.
    """

    has_covariance = False

    def summarize(self, x: Array) -> Tensors:
        mean = x.mean(0, np.float64)
        # einsum avoids BLAS, whose sums depend on the thread count.
        scatter = np.einsum("ni,nj->ij" if self.has_covariance else "ni,ni->i", *[x - mean] * 2)
        return self.encode_moments(mean, scatter, len(x))

    def encode_moments(self, mean: Array, scatter: Array, row_count: int) -> Tensors:
        """Return the summary of rows whose products about their `mean` sum to `scatter`."""
        fixed_mean = _to_integers(mean * float(_ONE))
        products = _to_integers(scatter * float(_ONE**2)) + row_count * self._to_square(fixed_mean)
        return {"sum": _to_digits(row_count * fixed_mean), "products": _to_digits(products)}

    def is_plausible(self, summary: Tensors, row_count: int, limits: Array) -> bool:
        if any(((np.abs(a) > _MAX_DIGIT) | (a % 1 != 0)).any() for a in summary.values()):
            return False
        mean, variance, covariance = self.decode_moments(summary, row_count)
        std = np.sqrt(np.abs(variance))
        return bool(
            (variance >= 0).all()
            and (np.hypot(mean, std) <= limits * ROUNDING_TOLERANCE).all()
            and (np.abs(covariance) <= self._to_square(std + 1e-18) * ROUNDING_TOLERANCE).all()
        )

    def decode_moments(self, total: Tensors, row_count: int) -> tuple[Array, Array, Array]:
        """Return the mean, the variance, and the covariance if any (else the variance again)."""
        sums, products = (_to_integers(total[key]) @ _DIGIT_WEIGHTS for key in ("sum", "products"))
        divisor = row_count * _ONE
        covariance = ((row_count * products - self._to_square(sums)) / divisor**2).astype(float)
        variance = covariance.diagonal() if self.has_covariance else covariance
        return (sums / divisor).astype(float), variance, covariance

    def _to_square(self, values: Array) -> Array:
        return np.outer(values, values) if self.has_covariance else values * values


def _to_digits(integers: Array) -> Array:
    digits = np.abs(integers)[..., None] // _DIGIT_WEIGHTS % _BASE
    return np.asarray(np.sign(integers)[..., None] * digits, np.float64)
