"""The guard against model poisoning, which evaluates an update on the reference set.

However skewed a site's data is, honest training improves the fit on its own flows and does not
invert the other sites' labels.
"""

from collections import Counter
from collections.abc import Collection, Mapping
from functools import cached_property

import numpy as np

from fedids_common.model.anomaly import LOG_THRESHOLD, set_log_threshold
from fedids_common.plan import MIN_GUARDED_SITES, PRIOR_ROWS
from fedids_common.tensors import Array, Weights, compute_l2_norm, compute_softmax
from fedids_common.training.model_spec import ModelSpec
from fedids_common.updates.update import Update
from fedids_server.checkpoint import Checkpoint, RunProgress
from fedids_server.guards.exclusion import keep_if_minority
from fedids_server.guards.reference_set import MAX_REFERENCE_SITES, ReferenceSet, shuffle_sites
from fedids_server.status import Exclusion

SPOT_CHECK_COUNT = 8  # updates checked in a large round, until one is harmful
MAX_STRIKES = 3  # harmful updates minus harmless ones
MAX_FIT_DROP = 0.05  # in the mean probability of the true label on the site's own flows
MAX_LOSS_RISE = 0.1  # in the cross-entropy on those flows, for an update of large norm
# The only limit under a strategy such as SCAFFOLD, whose shared vectors correct each gradient
# towards the other sites' data, so that an honest site's own fit often drops.
MAX_CORRECTED_LOSS_RISE = 0.3
MIN_FIT = 0.001  # bounds one centroid's share of the cross-entropy
MIN_RECALL = 1 / 3  # on the other sites' flows, in the better of the two classes
MAX_ACCURACY_DROP = 0.4  # in balanced accuracy on the other sites' flows: nearly a whole class


class PoisoningFilter:
    """The checks of one attempt at a round. Their results do not depend on the reply order."""

    def __init__(self, model_spec: ModelSpec, state: Checkpoint, sampled: Collection[str]) -> None:
        progress, self._model_spec, self.state = state.progress, model_spec, state
        self._reference = ReferenceSet.from_groups(state.fitted).exclude(progress.exclusions)
        if len(self._reference.sketches) < MIN_GUARDED_SITES - bool(progress.exclusions):
            sampled = []
        elif len(sampled) > MAX_REFERENCE_SITES and not (progress.exclusions or progress.strikes):
            sampled = shuffle_sites(sampled, progress.plan.seed, progress.round)[:SPOT_CHECK_COUNT]
        self.sites_to_check = set(sampled)

    def find_harm(self, name: str, update: Update) -> Exclusion | None:
        before = self._initial_scores
        after = self._score(Weights(update.parameters, update.buffers))
        if not np.isfinite(after).all():
            return Exclusion("its updates give scores that are not numbers")
        centroids, context = self._reference.centroids, self.state.next_round
        is_local = centroids.site_index == self._reference.get_site_index(name)
        is_large = compute_l2_norm(update.parameters - context.parameters) > context.max_norm / 2
        # BatchNorm's buffers vary under skew, and so do the scores of honest sites.
        has_batch_norm = self._model_spec.buffers.spans.keys() - {LOG_THRESHOLD}
        can_compare = is_local.any() and not has_batch_norm
        if can_compare and self._is_worse(before, after, is_local, is_large):
            return Exclusion("its updates make the model worse on the site's own flows")
        if len(set(centroids.is_attack[~is_local])) < 2:
            return None
        old_recalls, new_recalls = (self._compute_recalls(s, ~is_local) for s in (before, after))
        if new_recalls.max() < MIN_RECALL:
            return Exclusion("its updates reverse the other sites' labels")
        # A single-class site also lowers the accuracy, but with updates of small norm.
        if is_large and (old_recalls - new_recalls).mean() > MAX_ACCURACY_DROP:
            return Exclusion("its updates ruin the model on the other sites' flows")
        return None

    @cached_property
    def _initial_scores(self) -> Array:
        return self._score(self.state.weights)

    def _score(self, weights: Weights) -> Array:
        """Return each centroid's attack probability under `weights`."""
        weights = set_log_threshold(self._model_spec.buffers, weights, 0)  # a site could forge it
        logits = self._model_spec.compute_logits(weights, self._reference.centroids.centres)
        with np.errstate(invalid="ignore"):
            return 1 - compute_softmax(logits)[:, 0]

    def _is_worse(self, before: Array, after: Array, mask: Array, is_large: bool) -> bool:
        old_fit, new_fit = self._compute_fit(before, mask), self._compute_fit(after, mask)
        row_counts = self._reference.centroids.row_count[mask]
        log_ratios = np.log(old_fit.clip(MIN_FIT) / new_fit.clip(MIN_FIT))
        loss_rise = is_large * np.average(log_ratios, weights=row_counts)
        if self.state.model.shared:
            return bool(loss_rise > MAX_CORRECTED_LOSS_RISE)
        fit_drop = np.average(old_fit - new_fit, weights=row_counts)
        return bool(fit_drop > MAX_FIT_DROP or loss_rise > MAX_LOSS_RISE)

    def _compute_fit(self, scores: Array, mask: Array) -> Array:
        """Return the true label's probability, shifted by the site's prior under `balance`."""
        plan, centroids = self.state.progress.plan, self._reference.centroids
        is_attack, scores = centroids.is_attack[mask], scores[mask]
        if plan.local.balance:
            prior = np.array([plan.found.prior[0], sum(plan.found.prior[1:])])
            class_rows = np.bincount(is_attack, centroids.row_count[mask], 2)
            benign, attack = class_rows / prior + PRIOR_ROWS
            scores = scores * attack / (scores * attack + (1 - scores) * benign)
        return np.where(is_attack, scores, 1 - scores)

    def _compute_recalls(self, scores: Array, mask: Array) -> Array:
        """Return the benign and attack recall within `mask`, weighting all sites equally."""
        site_index, is_attack, row_counts, _ = self._reference.centroids
        group = 2 * site_index + is_attack
        weights = mask * row_counts / np.bincount(group, row_counts)[group]
        is_correct = (scores > 0.5) == is_attack
        return np.bincount(is_attack, weights * is_correct) / np.bincount(is_attack, weights)


def record_strikes(progress: RunProgress, checked: Mapping[str, Exclusion | None]) -> RunProgress:
    """Update the strikes from `checked`, and exclude the sites that reach MAX_STRIKES."""
    harmful = {name: harm for name, harm in sorted(checked.items()) if harm}
    strikes = Counter(progress.strikes) + Counter(list(harmful)) - Counter(checked.keys() - harmful)
    at_limit = {name: harm for name, harm in harmful.items() if strikes[name] >= MAX_STRIKES}
    exclusions = progress.exclusions | keep_if_minority(at_limit, len(progress.available_sites))
    changes = {"strikes": dict(sorted(strikes.items())), "exclusions": exclusions}
    return progress.model_copy(update=changes)
