"""The novelty model: a Gaussian over benign flows' features, pooled exactly from site moments."""

import numpy as np

from fedids_base.errors import FedidsError
from fedids_common.statistics.moments import Moments
from fedids_common.tensors import Array, Tensors

RIDGE = 0.05  # added to each variance, so that a constant feature cannot dominate the distance


class MahalanobisDistance:
    """The squared distance from benign traffic, scaled so that the fitted rows average 1."""

    def __init__(self, fitted: Tensors, width: int) -> None:
        shapes = {name: array.shape for name, array in fitted.items()}
        if shapes != {"mean": (width,), "covariance": (width, width)}:
            cause = f"The model file's novelty model is damaged: it does not have {width} features"
            raise FedidsError(cause, "copy the file again.")
        eigenvalues, axes = np.linalg.eigh(fitted["covariance"])
        variances = eigenvalues.clip(0) + RIDGE
        expected = max(float((eigenvalues.clip(0) / variances).sum()), 1.0)
        self._mean = fitted["mean"].astype(np.float32)
        # ZCA whitening keeps each whitened column closest to its original feature.
        self._whitening = ((axes / np.sqrt(variances * expected)) @ axes.T).astype(np.float32)

    def __call__(self, x: Array) -> Array:
        whitened = self.apply_whitening(x)
        return np.asarray(np.einsum("ij,ij->i", whitened, whitened))

    def split_by_feature(self, x: Array) -> Array:
        """Return each feature's contribution to the distance of each row of `x`."""
        return self.apply_whitening(x) ** 2

    def apply_whitening(self, x: Array) -> Array:
        whitened: Array = x @ self._whitening
        whitened -= self._mean @ self._whitening
        return whitened


def merge_local_rows(fitted: Tensors, x: Array) -> Tensors:
    """Merge the federation's model `fitted` with a site's benign rows `x`, at equal weight."""
    mean, row_count = fitted["mean"], len(x)
    products = row_count * (fitted["covariance"] + np.outer(mean, mean))
    summaries = {"sum": row_count * mean, "products": products}, Moments().summarize(x)
    return Moments().aggregate(summaries, 2 * row_count)
