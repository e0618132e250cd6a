"""Synthetic rows (the plan's `stand_ins`) for the classes that a site has too few of.

Under heavy label skew, no site may have both of two classes, and then none learns their boundary.
The features are binned, and so mostly 0 or 1, which a Gaussian copula of each class reproduces.
"""

from collections.abc import Sequence
from statistics import NormalDist

import numpy as np

from fedids_common.plan import Plan
from fedids_common.tensors import Array, Tensors
from fedids_common.training.examples import Examples

_MAX_VALUES = 500_000  # in all the principal axes, because each training task carries them
_compute_normal_quantiles = np.vectorize(NormalDist().inv_cdf)


def fit_class_copulas(class_moments: Sequence[Tensors | None], scaler: Tensors) -> Tensors:
    """Fit a copula to each class's scaled mean and covariance, skipping those that are None."""
    copulas = {"ends": (np.array([[0], [1]]) - scaler["mean"]) / scaler["scale"]}
    rank = max(1, _MAX_VALUES // (len(class_moments) * len(scaler["mean"])))
    for index, moments in enumerate(class_moments):
        if moments:
            variance = moments["covariance"].diagonal().clip(0)
            mean = moments["mean"] * scaler["scale"] + scaler["mean"]
            thresholds = _compute_thresholds(mean.clip(0, 1), variance * scaler["scale"] ** 2)
            std = np.sqrt(variance) + 1e-6
            eigenvalues, axes = np.linalg.eigh(moments["covariance"] / np.outer(std, std))
            factors = (axes * np.sqrt(eigenvalues.clip(0))).T[-rank:]
            factors = factors / (np.linalg.norm(factors, axis=0) + 1e-9)
            copulas[str(index)] = np.vstack([thresholds, factors])
    return {name: array.astype(np.float32) for name, array in copulas.items()}


def oversample_classes(
    examples: Examples, plan: Plan, copulas: Tensors, rng: np.random.Generator
) -> Examples:
    """Add rows until each class has the fraction `stand_ins` of its rows at an unskewed site."""
    xs, ys = [examples.x], [examples.y]
    for index, prior in enumerate(plan.found.prior):
        target = int(np.ceil(plan.local.stand_ins * prior * len(examples)))
        if (deficit := target - int((examples.y == index).sum())) > 0 and str(index) in copulas:
            zero, one = copulas["ends"]  # the scaled values of 0 and 1
            xs.append(zero + (one - zero) * _sample_copula(copulas[str(index)], deficit, rng))
            ys.append(np.full(deficit, index))
    return Examples(np.concatenate(xs, dtype=np.float32), np.concatenate(ys))


def _compute_thresholds(mean: Array, variance: Array) -> Array:
    """Return the standard normal values below which a feature is 0, and above which it is 1."""
    # Values that are uniform between 0 and 1 add a sixth of their mass to the mean of x(1 - x).
    between = (6 * (mean * (1 - mean) - variance)).clip(0, 2 * np.minimum(mean, 1 - mean))
    levels = np.array([1 - mean - between / 2, 1 - mean + between / 2]).clip(1e-9, 1 - 1e-9)
    return np.asarray(_compute_normal_quantiles(levels) + np.array([[0], [1e-4]]))


def _sample_copula(copula: Array, row_count: int, rng: np.random.Generator) -> Array:
    low, high, factors = copula[0], copula[1], copula[2:][: copula.shape[1]]
    normal = rng.standard_normal((row_count, len(factors)), np.float32)
    latent = np.einsum("ij,jk->ik", normal, factors)  # BLAS's sums depend on the thread count
    return np.asarray(((latent - low) / (high - low)).clip(0, 1))
