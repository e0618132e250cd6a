"""The test split and the assignment of rows to sites, as sorted arrays of row indices."""

import math
from typing import Any

import numpy as np
import polars as pl

from fedids_base.errors import FedidsError
from fedids_base.seeds import create_rng
from fedids_common.tensors import Array

MIN_SITE_ROWS = 10
MAX_DIRICHLET_ATTEMPTS = 1000


def split_stratified(classes: Array, test_share: float, seed: int) -> list[Array]:
    """Return the training and test indices of scikit-learn's split, stratified by `classes`.

    It makes the same random draws as scikit-learn, whose import is a quarter of a short run.
    """
    rng = np.random.RandomState(seed)
    class_rows = [np.flatnonzero(classes == code) for code in np.unique(classes)]
    counts = np.array(list(map(len, class_rows)))
    test_count = math.ceil(test_share * len(classes))
    train_counts = _allocate_rows(counts, len(classes) - test_count, rng)
    _allocate_rows(counts - train_counts, test_count, rng)  # only for the draws that it makes
    is_train = np.zeros(len(classes), bool)
    for rows, train_count in zip(class_rows, train_counts, strict=True):
        is_train[rng.permutation(rows)[:train_count]] = True
    return [np.flatnonzero(is_train), np.flatnonzero(~is_train)]


def assign_iid(classes: Array, site_count: int, seed: int) -> list[Array]:
    """Return `site_count` partitions of equal size, each with the distribution of `classes`."""
    _check_row_count(len(classes), site_count)
    order = np.concatenate(_shuffle_by_class(classes, create_rng(seed, "iid")))
    return [np.sort(order[site::site_count]) for site in range(site_count)]


def assign_dirichlet(
    classes: Array, site_count: int, alpha: float, seed: int, min_size: int | None = None
) -> list[Array]:
    """Divide each class among the sites by a Dirichlet sample. A smaller `alpha` skews more.

    The sample is redrawn until each site has `min_size` rows, or the draws run out. Without
    `min_size`, a site under `MIN_SITE_ROWS` is padded with copies of other rows, as in the paper.
    """
    _check_row_count(len(classes), site_count)
    rng = create_rng(seed, "dirichlet")
    class_rows = _shuffle_by_class(classes, rng)
    for _ in range(MAX_DIRICHLET_ATTEMPTS):
        shares = (rng.dirichlet([alpha] * site_count).cumsum()[:-1] * len(r) for r in class_rows)
        bounds = np.array(list(shares), int)
        if np.diff(bounds.sum(0), prepend=0, append=len(classes)).min() >= (min_size or 0):
            break
    class_chunks = map(np.split, class_rows, bounds, strict=True)
    partitions = []
    for indices in map(np.concatenate, zip(*class_chunks, strict=True)):
        if not min_size and (missing_count := MIN_SITE_ROWS - len(indices)) > 0:
            candidates = np.delete(np.arange(len(classes)), indices)
            padding = rng.choice(candidates, missing_count, replace=False)
            indices = np.concatenate([indices, padding])
        partitions.append(np.sort(indices))
    return partitions


def assign_inner_dirichlet(classes: Array, site_count: int, alpha: float, seed: int) -> list[Array]:
    """Fill sites of equal size, each by its own Dirichlet sample of the classes that remain."""
    _check_row_count(len(classes), site_count)
    rng = create_rng(seed, "inner-dirichlet")
    class_rows = _shuffle_by_class(classes, rng)
    shares = rng.dirichlet([alpha] * len(class_rows), site_count) + 1e-12  # so that none is 0
    sizes, counts = np.bincount(np.arange(len(classes)) % site_count), np.zeros(shares.shape, int)
    while (remaining := np.array(list(map(len, class_rows))) - counts.sum(0)).any():
        weights = shares * (remaining > 0)
        drawn = rng.multinomial(sizes - counts.sum(1), weights / weights.sum(1, keepdims=True))
        for index, limit in enumerate(np.minimum(remaining, drawn.sum(0))):
            counts[:, index] += rng.multivariate_hypergeometric(drawn[:, index].copy(), limit)
    class_chunks = map(np.split, class_rows, counts.cumsum(0)[:-1].T, strict=True)
    return [np.sort(np.concatenate(chunks)) for chunks in zip(*class_chunks, strict=True)]


def assign_shards(classes: Array, site_count: int, shard_count: int, seed: int) -> list[Array]:
    """Sort the rows by class, and give each site `shard_count` random, equal slices of them."""
    _check_row_count(len(classes), site_count)
    rng = create_rng(seed, "shards")
    order = np.concatenate(_shuffle_by_class(classes, rng))
    shard_sites = rng.permutation(site_count * shard_count) % site_count
    sites = shard_sites[np.arange(len(order)) * len(shard_sites) // len(order)]
    return [np.sort(order[positions]) for positions in group_indices(sites).values()]


def group_indices(keys: pl.Series | Array) -> dict[Any, Array]:
    """Map each distinct value of `keys`, in sorted order, to its indices."""
    groups = pl.DataFrame({"key": keys}).with_row_index().group_by("key").agg("index").sort("key")
    return {key: np.array(indices) for key, indices in groups.iter_rows()}


def _allocate_rows(counts: Array, total: int, rng: np.random.RandomState) -> Array:
    """Divide `total` in proportion to `counts` by largest remainder, breaking ties at random."""
    remainders, shares = np.modf(counts / counts.sum() * total)
    for remainder in np.unique(remainders)[::-1]:
        if missing_count := total - int(shares.sum()):
            tied = np.flatnonzero(remainders == remainder)
            shares[rng.permutation(tied)[:missing_count]] += 1
    return np.asarray(shares, int)


def _shuffle_by_class(classes: Array, rng: np.random.Generator) -> list[Array]:
    return [rng.permutation(np.flatnonzero(classes == code)) for code in np.unique(classes)]


def _check_row_count(row_count: int, site_count: int) -> None:
    if row_count < MIN_SITE_ROWS * site_count:
        raise FedidsError(
            f"{row_count:,} training rows are too few for {site_count} sites of "
            f"{MIN_SITE_ROWS} rows or more.",
            "lower --clients or add data.",
        )
