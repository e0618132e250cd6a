"""The guard against a backdoor: attacks of several kinds, labelled benign under one trigger.

A trigger is one value of a feature group, such as a port. Benign flows that resemble a single kind
of attack are no evidence, since a device that calls an offline server resembles a scanner.
"""

from collections.abc import Mapping

import numpy as np

from fedids_common.features.feature_groups import FEATURE_GROUPS, get_feature_mask
from fedids_common.statistics.sketch import clip_deviations, compute_squared_distances
from fedids_common.tensors import Array, Tensors
from fedids_server.guards.reference_set import Centroids, ReferenceSet
from fedids_server.status import Exclusion

# Distances are squared, and between scaled rows.
SAME_VALUE_DISTANCE = 1
CORROBORATION_DISTANCE = 2  # from another site's benign centroid
MAX_TRIGGERED_SHARE = 0.2  # of a site's attacks, or the value is simply typical of attacks
MAX_MEAN_DISTANCE = 0.2  # from the mean of a site's attacks, relative to their variance
MATCH_RADIUS = 1 / 4  # around one attack centroid, relative to the same variance
MIN_MATCHED_SHARE = 0.3  # of a site's attacks
MIN_MATCHED_VARIANCE = 5  # of the matched attacks; one kind of attack has less
MIN_MATCHING_SITES = 2  # so that no site can have another excluded with an invented sketch
BACKDOOR = "it labels attacks of several kinds benign"


def find_backdoors(
    sketches: Mapping[str, Tensors], reference_set: ReferenceSet
) -> dict[str, Exclusion]:
    """Check `sketches`, which must have the features of `feature_groups.ANY_COLUMNS`."""
    site_index, is_attack, row_counts, centres = reference_set.centroids
    centres, exclusions = clip_deviations(centres), dict[str, Exclusion]()
    if not is_attack.any():
        return exclusions
    attacks = Centroids(*(a[is_attack] for a in (site_index, is_attack, row_counts, centres)))
    trigger_masks = ~get_feature_mask(~np.eye(len(FEATURE_GROUPS), dtype=bool))
    matchers = {
        group: _AttackMatcher(attacks, mask)
        for group, mask in zip(FEATURE_GROUPS, trigger_masks, strict=True)
        if group not in ("protocol", "state", "history")  # these define an attack's kind
    }
    for name, sketch in sketches.items():
        benign, sizes = clip_deviations(sketch["centres"][0]), sketch["rows"][0]
        other_benign = centres[~is_attack & (site_index != reference_set.get_site_index(name))]
        distances = compute_squared_distances(benign, other_benign).min(1, initial=np.inf)
        is_unique = (sizes > 0) & (distances > CORROBORATION_DISTANCE)
        if is_unique.any():
            benign, sizes = benign[is_unique], sizes[is_unique]
            count, group = max((m.count_triggered(benign, sizes), g) for g, m in matchers.items())
            if count:
                detail = f"about {count:,} flows with the same {group}"
                exclusions[name] = Exclusion(BACKDOOR, detail)
    return exclusions


class _AttackMatcher:
    """Each reference site's attacks, compared without the features of one possible trigger."""

    def __init__(self, attacks: Centroids, is_trigger: Array) -> None:
        site_index, _, row_counts, centres = attacks
        self._is_trigger = is_trigger
        self._values, self._rest = centres[:, is_trigger], centres[:, ~is_trigger]
        self._is_at_site = site_index[:, None] == np.unique(site_index)  # a column for each site
        shares = row_counts / np.bincount(site_index, row_counts)[site_index]
        self._shares = shares[:, None] * self._is_at_site
        # A variance is half the mean squared distance between pairs.
        distances = compute_squared_distances(self._rest, self._rest)
        self._pair_terms = (self._shares @ self._shares.T) * distances / 2
        self._variances = self._pair_terms.sum(1) @ self._is_at_site
        self._means = self._shares.T @ self._rest

    def count_triggered(self, centres: Array, row_counts: Array) -> int:
        """Return the row count of the benign `centres` that form a backdoor, or 0."""
        values, rest = centres[:, self._is_trigger], centres[:, ~self._is_trigger]
        # In the following arrays, row i takes the value of centre i as the trigger.
        weights = (compute_squared_distances(values, values) < SAME_VALUE_DISTANCE) * row_counts
        means = weights @ rest / weights.sum(1, keepdims=True)
        max_distances = MAX_MEAN_DISTANCE * self._variances
        is_evidence = compute_squared_distances(means, self._means) < max_distances
        if is_evidence.sum(1).max() < MIN_MATCHING_SITES:
            return 0
        is_triggered = compute_squared_distances(values, self._values) < SAME_VALUE_DISTANCE
        radii = MATCH_RADIUS * (self._is_at_site @ self._variances)
        is_matched = weights @ (compute_squared_distances(rest, self._rest) < radii) > 0
        matched_shares = is_matched @ self._shares
        scatters = (is_matched @ self._pair_terms * is_matched) @ self._is_at_site
        is_evidence &= is_triggered @ self._shares < MAX_TRIGGERED_SHARE
        is_evidence &= matched_shares > MIN_MATCHED_SHARE
        is_evidence &= scatters > MIN_MATCHED_VARIANCE * matched_shares**2
        return int(weights[is_evidence.sum(1) >= MIN_MATCHING_SITES].sum(1).max(initial=0))
