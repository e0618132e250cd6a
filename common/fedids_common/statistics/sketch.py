"""A site's sketch: the k-means centroids and cluster sizes of its benign and its attack flows."""

import numpy as np

from fedids_common.plan import MIN_ROWS
from fedids_common.tensors import Array, Tensors

CLUSTER_COUNTS = 32, 16  # benign flows get more, so that a few mislabelled ones form clusters
_SAMPLE_SIZE = 4096
_MAX_DEVIATIONS = 3
_CANDIDATE_COUNT = 4  # for each initial centre


def make_empty_sketch(width: int) -> Tensors:
    """Return zeros, indexed by label (benign first) and cluster. A cluster of 0 rows is unused."""
    shape = 2, max(CLUSTER_COUNTS)
    return {"centres": np.zeros((*shape, width), np.float32), "rows": np.zeros(shape, np.float32)}


def compute_sketch(x: Array, is_attack: Array, rng: np.random.Generator) -> Tensors:
    sketch = make_empty_sketch(x.shape[1])
    for label, indices in enumerate((np.flatnonzero(~is_attack), np.flatnonzero(is_attack))):
        if len(indices) < MIN_ROWS:
            continue
        rows = x[rng.permutation(indices)[:_SAMPLE_SIZE]]
        cluster_count = min(CLUSTER_COUNTS[label], len(rows) // MIN_ROWS)
        assignments = _assign_clusters(clip_deviations(rows), cluster_count, rng)
        for index in np.flatnonzero(np.bincount(assignments) >= MIN_ROWS):
            cluster = rows[assignments == index]
            sketch["centres"][label, index] = cluster.mean(0, np.float64)
            sketch["rows"][label, index] = len(cluster) * len(indices) // len(rows)
    return sketch


def clip_deviations(x: Array) -> Array:
    """Clip the scaled rows `x`, in which a rare flag would otherwise dominate every distance."""
    return np.asarray(x.clip(-_MAX_DEVIATIONS, _MAX_DEVIATIONS))


def compute_squared_distances(first: Array, second: Array) -> Array:
    products = np.einsum("ik,jk->ij", first, second)  # BLAS's sums depend on the thread count
    return np.asarray((first**2).sum(1)[:, None] + (second**2).sum(1) - 2 * products)


def _assign_clusters(rows: Array, cluster_count: int, rng: np.random.Generator) -> Array:
    """Return the cluster index of each of `rows`, from k-means on the distinct rows."""
    keys = np.einsum("ij,j->i", rows, rng.random(rows.shape[1]))
    _, first, inverse, weights = np.unique(keys, True, True, True)
    rows = rows[first]
    centres = rows[_select_initial_rows(rows, weights, cluster_count, rng)]
    for min_rows in (1, 1, MIN_ROWS):  # the rows of a small cluster finally join another
        nearest = compute_squared_distances(rows, centres).argmin(1)
        sizes = np.bincount(nearest, weights)
        kept = np.flatnonzero(sizes >= min_rows)
        sums = [(rows[nearest == i] * weights[nearest == i, None]).sum(0) for i in kept]
        centres = (np.array(sums) / sizes[kept, None]).astype(np.float32)
    return np.asarray(compute_squared_distances(rows, centres).argmin(1)[inverse])


def _select_initial_rows(
    rows: Array, weights: Array, count: int, rng: np.random.Generator
) -> list[int]:
    """Select up to `count` of `rows` by greedy k-means++ (Arthur and Vassilvitskii, 2007)."""
    selected = [int(weights.argmax())]
    distances = ((rows - rows[selected]) ** 2).sum(1, np.float64)
    while len(selected) < min(count, len(rows)) and (costs := weights * distances).any():
        candidates = rng.choice(len(rows), _CANDIDATE_COUNT, p=costs / costs.sum())
        options = compute_squared_distances(rows[candidates], rows).clip(0, distances)
        selected.append(candidates[best := (options * weights).sum(1).argmin()])
        distances = options[best]
    return selected
