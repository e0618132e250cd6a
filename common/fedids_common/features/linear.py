"""Standardisation and PCA of the pooled rows, fitted from each site's moments alone."""

import numpy as np

from fedids_common.features.base import Stage
from fedids_common.statistics.moments import RawMoments
from fedids_common.tensors import Array, Tensors

PCA_COMPONENT_COUNT = 10  # the width of the amino encoding


def compute_scale(mean: Array, variance: Array) -> Array:
    """Return the standard deviation, or 1 for a column that is constant apart from rounding."""
    scale = np.sqrt(variance)
    return np.where(scale <= 1e-9 * np.maximum(np.abs(mean), 1e-9), 1.0, scale)


class Scaler(RawMoments, Stage):
    def finalize(self, total: Tensors, row_count: int) -> Tensors:
        mean, variance, _ = self.decode_moments(total, row_count)
        return {"mean": mean, "scale": compute_scale(mean, variance)}

    def apply(self, x: Array, fitted: Tensors) -> Array:
        scaled: Array = x - fitted["mean"].astype(x.dtype)
        scaled /= fitted["scale"].astype(x.dtype)
        return scaled

    def get_output_limits(self, limits: Array, fitted: Tensors) -> Array:
        return np.asarray((limits + np.abs(fitted["mean"])) / fitted["scale"])


class Pca(RawMoments, Stage):
    has_covariance = True

    def finalize(self, total: Tensors, row_count: int) -> Tensors:
        mean, variance, covariance = self.decode_moments(total, row_count)
        scale = compute_scale(mean, variance)
        variances, axes = np.linalg.eigh(covariance / np.outer(scale, scale))
        # An axis with no variance holds only rounding error, which the scaler would amplify.
        axes = axes[:, ::-1][:, : np.clip((variances > 1e-8).sum(), 1, PCA_COMPONENT_COUNT)]
        signs = np.sign(axes[np.abs(axes).argmax(0), range(axes.shape[1])])
        return {"mean": mean, "axes": np.ascontiguousarray(axes * signs / scale[:, None])}

    def apply(self, x: Array, fitted: Tensors) -> Array:
        return np.asarray(np.einsum("ni,ij->nj", x - fitted["mean"], fitted["axes"]))

    def get_output_limits(self, limits: Array, fitted: Tensors) -> Array:
        return np.asarray((limits + np.abs(fitted["mean"])) @ np.abs(fitted["axes"]))
