"""An encoding that is linear within each column's typical magnitude, and logarithmic beyond it."""

import numpy as np

from fedids_common.features.base import Stage
from fedids_common.statistics.moments import RawMoments
from fedids_common.tensors import Array, Tensors

_MIN_SCALE = 1e-6


class Asinh(RawMoments, Stage):
    """A stage that gives asinh(x / scale), where `scale` is about the geometric mean of |x|.

    A plain logarithm would split a centred column in two by its sign, and a linear scale would
    hide all but the largest values of a heavy-tailed one.
    """

    def summarize(self, x: Array) -> Tensors:
        return super().summarize(_to_log_magnitude(x))

    def is_plausible(self, summary: Tensors, row_count: int, limits: Array) -> bool:
        return super().is_plausible(summary, row_count, _to_log_magnitude(limits))

    def finalize(self, total: Tensors, row_count: int) -> Tensors:
        return {"scale": _MIN_SCALE * np.cosh(self.decode_moments(total, row_count)[0])}

    def apply(self, x: Array, fitted: Tensors) -> Array:
        return np.asarray(np.arcsinh(x / fitted["scale"]))

    def get_output_limits(self, limits: Array, fitted: Tensors) -> Array:
        return self.apply(limits, fitted)


def _to_log_magnitude(x: Array) -> Array:
    return np.asarray(np.arcsinh(np.abs(x) / _MIN_SCALE))
