"""The sketches that a run keeps in order to check every site's labels and updates."""

import hashlib
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from fedids_common.tensors import Array, TensorGroups, Tensors

MAX_REFERENCE_SITES = 32  # bounds the guards' memory and time for any number of sites
SKETCH_GROUP = "sketches"  # the key in a checkpoint's fitted groups


class Centroids(NamedTuple):
    """Parallel arrays with one entry for each non-empty cluster of a set of sketches."""

    site_index: Array
    is_attack: Array
    row_count: Array
    centres: Array


def shuffle_sites(names: Iterable[str], *seed: object) -> list[str]:
    """Return `names` in an order that depends on `seed` and not on the order of the input."""
    return sorted(names, key=lambda name: hashlib.sha256(f"{seed} {name}".encode()).digest())


@dataclass(frozen=True)
class ReferenceSet:
    sketches: dict[str, Tensors]  # by site

    @classmethod
    def from_sketches(cls, sketches: Mapping[str, Tensors], seed: int) -> Self:
        """Sample `sketches`, reserving half of the set for the often rare sites with attacks."""
        names = shuffle_sites((name for name in sketches if sketches[name]["rows"].any()), seed)
        attacked = [name for name in names if sketches[name]["rows"][1].any()]
        names = list(dict.fromkeys([*attacked[: MAX_REFERENCE_SITES // 2], *names]))
        return cls({name: sketches[name] for name in sorted(names[:MAX_REFERENCE_SITES])})

    @classmethod
    def from_groups(cls, groups: TensorGroups) -> Self:
        sketches: dict[str, Tensors] = {}
        for key, array in groups.get(SKETCH_GROUP, {}).items():
            tensor_name, site_name = key.split(" ", 1)
            sketches.setdefault(site_name, {})[tensor_name] = array
        return cls(dict(sorted(sketches.items())))

    def to_groups(self) -> TensorGroups:
        pairs = self.sketches.items()
        tensors = {f"{key} {name}": sketch[key] for name, sketch in pairs for key in sketch}
        return {SKETCH_GROUP: tensors} if tensors else {}

    def exclude(self, names: Collection[str]) -> ReferenceSet:
        return ReferenceSet({n: sketch for n, sketch in self.sketches.items() if n not in names})

    def get_site_index(self, name: str) -> int:
        return list(self.sketches).index(name) if name in self.sketches else -1

    @cached_property
    def centroids(self) -> Centroids:
        parts = []
        for index, sketch in enumerate(self.sketches.values()):  # older ones have fewer clusters
            used = np.nonzero(counts := sketch["rows"].astype(np.float64))
            site_index = np.full(len(used[0]), index)
            parts.append((site_index, used[0] == 1, counts[used], sketch["centres"][used]))
        return Centroids(*map(np.concatenate, zip(*parts, strict=True)))
