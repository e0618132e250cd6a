"""The guard against a site whose labels the other sites contradict.

Only flows that other sites also have count against a site, so unique devices, unique attacks
and single-class data never cause an exclusion.
"""

from collections.abc import Mapping

import numpy as np

from fedids_common.statistics.sketch import compute_squared_distances
from fedids_common.tensors import Array, Tensors
from fedids_server.guards.reference_set import ReferenceSet
from fedids_server.status import Exclusion

NEIGHBOR_RADIUS = 1 / 4  # of the median distance between a benign and an attack centroid
MAX_CONTRADICTED_FRACTION = 1 / 4  # of a site's flows
MIN_SKETCH_ROWS = 20
MISLABELLED = "other sites contradict its labels"


def find_mislabelled_sites(
    sketches: Mapping[str, Tensors], reference_set: ReferenceSet
) -> dict[str, Exclusion]:
    _, is_attack, _, centres = reference = reference_set.centroids
    if is_attack.all() or not is_attack.any():
        return {}
    class_distances = compute_squared_distances(centres[is_attack], centres[~is_attack])
    radius, exclusions = NEIGHBOR_RADIUS**2 * float(np.median(class_distances)), {}
    for name, sketch in sketches.items():
        if (row_count := sketch["rows"].sum()) < MIN_SKETCH_ROWS:
            continue
        site = ReferenceSet({name: sketch}).centroids
        distances = compute_squared_distances(site.centres, centres)
        distances[:, reference.site_index == reference_set.get_site_index(name)] = np.inf
        is_outvoted = _count_opposing_votes(site.is_attack, distances, reference_set, radius) >= 2
        counts = [site.row_count[is_outvoted & (site.is_attack == label)].sum() for label in (0, 1)]
        if sum(counts) > MAX_CONTRADICTED_FRACTION * row_count:
            details = (
                f"{count / row_count:.0%} of its flows are wrongly {label}"
                for label, count in zip(("benign", "malicious"), counts, strict=True)
                if count
            )
            exclusions[name] = Exclusion(MISLABELLED, " and ".join(details))
    return exclusions


def _count_opposing_votes(
    is_attack: Array, distances: Array, reference_set: ReferenceSet, radius: float
) -> Array:
    """Add 1 for each site that disagrees within the squared `radius`, and -2 if it agrees."""
    reference, votes = reference_set.centroids, np.zeros(len(is_attack))
    for index in range(len(reference_set.sketches)):
        mask = reference.site_index == index
        site_distances, labels = distances[:, mask], reference.is_attack[mask]
        agrees = labels[site_distances.argmin(1)] == is_attack
        # A site without attack labels has only assumed that its flows are benign.
        votes += (site_distances.min(1) < radius) * np.where(agrees, -2, int(labels.any()))
    return votes
