"""The behaviour features for logs that lack some columns, so that one model serves every site.

The features are grouped by the columns that they need. A missing group takes its mean value, and a
flag marks it as missing. Training masks random groups, so that the network depends on no one group.
"""

from typing import NamedTuple

import numpy as np
import polars as pl

from fedids_common.features.base import FeatureExtractor
from fedids_common.features.behaviour import BEHAVIOUR, FEATURE_COLUMNS
from fedids_common.features.binned import BinScaler
from fedids_common.features.linear import Scaler
from fedids_common.tensors import Array, Tensors
from fedids_flows.operations import find_absent_columns, find_rows_missing_columns
from fedids_flows.schema import FLOW_COLUMNS


class FeatureGroup(NamedTuple):
    columns: tuple[str, ...]
    dropout_rate: float  # higher for groups that more log formats lack
    nullable: bool = False  # otherwise a null value counts as a missing column


FEATURE_GROUPS = {
    "destination": FeatureGroup(("id.resp_h",), 0.05),
    "protocol": FeatureGroup(("proto",), 0.02),
    "port": FeatureGroup(("id.resp_p",), 0.02, nullable=True),
    "packets": FeatureGroup(("orig_pkts", "resp_pkts"), 0.1),
    "duration": FeatureGroup(("duration",), 0.2, nullable=True),
    "IP bytes": FeatureGroup(("orig_ip_bytes", "resp_ip_bytes"), 0.3),
    "payload": FeatureGroup(("orig_bytes", "resp_bytes"), 0.7, nullable=True),
    "state": FeatureGroup(("conn_state",), 0.7),
    "service": FeatureGroup(("service",), 0.7, nullable=True),
    "history": FeatureGroup(("history",), 0.8, nullable=True),
}
_DROPOUT_ROW_FRACTION = 0.5  # the fraction of training rows to which feature dropout applies
_MIN_TRAINED_FRACTION = 0.002  # a group that fewer of the training rows had is never used
_MIN_ACTIVE_FRACTION = 0.95

_FLAGS = slice(-len(FEATURE_GROUPS), None)
_DROPOUT_RATES = np.array([group.dropout_rate for group in FEATURE_GROUPS.values()])
# Whether each feature (column) depends on each group (row).
_DEPENDENCIES = np.array(
    [
        [not set(group.columns).isdisjoint(FEATURE_COLUMNS[name]) for name in BEHAVIOUR.names]
        for group in FEATURE_GROUPS.values()
    ],
    np.float32,
)


def get_present_groups(flows: pl.DataFrame) -> Array:
    """Return whether each flow (row) has each group (column)."""
    present = np.ones((len(FEATURE_GROUPS), len(flows)), bool)
    absent = set(find_absent_columns(flows, FLOW_COLUMNS))
    for row, group in zip(present, FEATURE_GROUPS.values(), strict=True):
        if absent.intersection(group.columns):
            row[:] = ~find_rows_missing_columns(flows, group.columns).to_numpy()
        if not group.nullable and row.any() and flows[group.columns[0]].has_nulls():
            row &= flows[group.columns[0]].is_not_null().to_numpy()
    return present.T


def get_available_groups(flows: pl.DataFrame) -> Array:
    """Return a mask of the groups whose columns `flows` has. It depends on no flow's values."""
    return np.array([set(group.columns) <= set(flows.columns) for group in FEATURE_GROUPS.values()])


def get_feature_mask(group_mask: Array) -> Array:
    """Return a mask of the features, flags last, that the groups in `group_mask` provide."""
    return np.concatenate([(~group_mask).astype("f4") @ _DEPENDENCIES == 0, group_mask], axis=-1)


def get_trained_groups(scaler: Tensors) -> Array:
    """Return a mask of the groups in the training data. The others' weights are untrained."""
    return np.asarray(scaler["mean"][_FLAGS] >= _MIN_TRAINED_FRACTION)


def get_universal_groups(scaler: Tensors) -> Array:
    """Return a mask of the groups that nearly no training row lacked."""
    return np.asarray(scaler["mean"][_FLAGS] > 1 - _MIN_TRAINED_FRACTION)


def get_active_groups(x: Array) -> Array:
    """Return the groups of each scaled row or, for a mean of rows, those that nearly all have."""
    return np.asarray(x[..., _FLAGS] > _MIN_ACTIVE_FRACTION - 1)


def apply_feature_dropout(x: Array, rng: np.random.Generator) -> Array:
    """Copy the scaled rows `x`, masking an independent random set of groups in some of them."""
    x, indices = x.copy(), np.flatnonzero(rng.random(len(x)) < _DROPOUT_ROW_FRACTION)
    rows, kept = x[indices], rng.random((len(indices), len(FEATURE_GROUPS))) >= _DROPOUT_RATES
    x[indices] = _apply_group_mask(rows, get_active_groups(rows) & kept)
    return x


class MaskedScaler(Scaler):
    def apply(self, x: Array, fitted: Tensors) -> Array:
        group_mask = (x[:, _FLAGS] > 0) & get_trained_groups(fitted)
        return _apply_group_mask(super().apply(x, fitted), group_mask)


class AnomalyScaler(MaskedScaler, BinScaler):
    """A scaler under which a rare benign category does not dominate the reconstruction error."""


def _apply_group_mask(scaled: Array, group_mask: Array) -> Array:
    if not group_mask.all():
        scaled *= get_feature_mask(group_mask)
    scaled[:, _FLAGS] = group_mask - 1.0
    return scaled


def _extract_features(flows: pl.DataFrame) -> Array:
    missing = (name for name in BEHAVIOUR.required_columns if name not in flows.columns)
    nulls = {name: pl.lit(None, FLOW_COLUMNS[name]) for name in missing}
    x = BEHAVIOUR.extract(flows.with_columns(**nulls) if nulls else flows)
    return np.concatenate([x, get_present_groups(flows)], axis=1, dtype=np.float32)


ANY_COLUMNS = FeatureExtractor(
    (),
    (*BEHAVIOUR.names, *(f"{name} known" for name in FEATURE_GROUPS)),
    np.concatenate([BEHAVIOUR.limits, np.ones(len(FEATURE_GROUPS))]),
    _extract_features,
)
