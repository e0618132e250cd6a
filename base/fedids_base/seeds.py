"""Random generators that are seeded by a key, so that no result depends on earlier draws."""

import hashlib

import numpy as np


def create_rng(*key: int | str) -> np.random.Generator:
    """Create a generator that depends only on `key`, such as `(seed, "train", round, site)`."""
    digest = hashlib.sha256(repr(key).encode()).digest()
    return np.random.default_rng(int.from_bytes(digest))
