"""Noise for differential privacy. It comes from the operating system, so no seed reproduces it."""

import os
from dataclasses import dataclass

import numpy as np

from fedids_common.tensors import Array


@dataclass(frozen=True)
class NoiseConfig:
    multiplier: float
    sample_rate: float
    steps: int  # per round


def sample_secure_uniform(count: int) -> Array:
    """Return `count` uniform values from the open interval (0, 1)."""
    return np.asarray(((np.frombuffer(os.urandom(8 * count), np.uint64) >> 12) + 0.5) / 2**52)


def sample_secure_normal(count: int) -> Array:
    from scipy.special import ndtri  # slow to import, and most sites never need it

    return np.asarray(ndtri(sample_secure_uniform(count)))
