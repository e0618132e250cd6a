"""The graph of sites that share pairwise masks, and the threshold for removing a mask."""

import hashlib
from collections.abc import Sequence

MIN_SITES = 3  # with two, each could subtract its own vector from the sum
DEGREE = 64
# If a random third of 1,000 sites drop out, about 1 sum in 10^5 has a secret with too few shares.
SPARSE_THRESHOLD = 22


class NeighborGraph:
    """A complete graph or, above `DEGREE + 1` sites, the nearest neighbors on a shuffled ring."""

    def __init__(self, session_id: bytes, site_names: Sequence[str]) -> None:
        size = len(site_names)
        self.digest = hashlib.sha256(repr((session_id, list(site_names))).encode()).digest()
        self.is_complete = size <= DEGREE + 1
        self.min_survivors = max(MIN_SITES, size - size // 3)
        # It counts a site and its neighbors. Above half, two survivor lists cannot both reach it.
        self.threshold = size - size // 3 if self.is_complete else SPARSE_THRESHOLD
        sort_keys = hashlib.shake_256(self.digest).digest(8 * size)
        self._ring = sorted(range(size), key=lambda site: sort_keys[8 * site : 8 * site + 8])

    def get_neighbors(self, site: int) -> set[int]:
        if self.is_complete:
            return set(self._ring) - {site}
        center, radius = self._ring.index(site), DEGREE // 2
        indices = range(center - radius, center + radius + 1)
        return {self._ring[index % len(self._ring)] for index in indices} - {site}
