"""The sketches stored with a model, which represent sites that are absent from later runs."""

from collections.abc import Collection
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

from fedids_common.features import Pipeline, feature_groups
from fedids_common.features.behaviour import round_amounts
from fedids_common.features.binned import QuantileBins
from fedids_common.model.file import Model
from fedids_common.storage import bundle
from fedids_common.tensors import Array
from fedids_server.guards.reference_set import MAX_REFERENCE_SITES, ReferenceSet

FORMAT = bundle.BundleFormat("evidence", 1)


@dataclass(frozen=True)
class RegressionSet:
    """A reference set with unscaled centres, since each run fits its own scaler."""

    features: tuple[str, ...] = ()
    reference: ReferenceSet = ReferenceSet({})  # noqa: RUF009

    @classmethod
    def from_reference_set(cls, reference: ReferenceSet, pipeline: Pipeline) -> Self:
        if not all(isinstance(stage, QuantileBins) for stage in pipeline.stages[:-1]):
            return cls()
        sketches = {
            name: sketch | {"centres": _invert_transform(pipeline, sketch["centres"])}
            for name, sketch in reference.sketches.items()
        }
        return cls(pipeline.extractor.names, ReferenceSet(sketches))

    @classmethod
    def load(cls, path: Path) -> Self:
        if not path.exists():
            return cls()
        header, groups = FORMAT.unpack(path.read_bytes(), path)
        return cls(tuple(header["features"]), ReferenceSet.from_groups(groups))

    def to_bytes(self) -> bytes:
        reference = deepcopy(self.reference)
        for sketch in reference.sketches.values():  # one from an older run may hold exact flows
            round_amounts(sketch["centres"], self.features)
        return FORMAT.pack({"features": self.features}, reference.to_groups())

    def select(self, model: Model, site_names: Collection[str]) -> RegressionSet:
        """Keep the sketches of `site_names`, or none if `model` has other features."""
        if self.features != model.pipeline.extractor.names:
            return RegressionSet()
        others = self.reference.sketches.keys() - site_names
        return RegressionSet(self.features, self.reference.exclude(others))

    def merge(self, older: RegressionSet) -> RegressionSet:
        """Add the sites that only `older` has, so that a sketch outlasts many missed runs."""
        absent = list(older.reference.exclude(self.reference.sketches).sketches.items())
        sketches = dict(absent[:MAX_REFERENCE_SITES]) | self.reference.sketches
        return RegressionSet(self.features or older.features, ReferenceSet(sketches))

    def compare_models(self, old: Model, new: Model) -> Array:
        """Score both models by site and label, in the layout that `acceptance` defines."""
        scores = np.zeros((len(self.reference.sketches), 2, 3))
        if self.reference.sketches:
            site_index, is_attack, row_counts, centres = self.reference.centroids
            correct = [row_counts * (_predict_alerts(m, centres) == is_attack) for m in (old, new)]
            counts = np.stack([row_counts, *correct], 1)
            np.add.at(scores, (site_index, is_attack.astype(int)), counts)
        return scores


def _invert_transform(pipeline: Pipeline, centres: Array) -> Array:
    *encodings, scaler = pipeline.fitted
    x = centres * scaler["scale"] + scaler["mean"]
    if pipeline.takes_any_columns:  # the last features are flags, which are not scaled
        x[..., -len(feature_groups.FEATURE_GROUPS) :] = feature_groups.get_active_groups(centres)
    for encoding in encodings:
        column, low, high = encoding["bins"].T
        is_first_bin = np.diff(column, prepend=-1) > 0
        bins_to_features = np.eye(len(pipeline.extractor.names))[column.astype(int)]
        x = (x * (high - low) + is_first_bin * low) @ bins_to_features
    return np.asarray(x, np.float32)


def _predict_alerts(model: Model, x: Array) -> Array:
    for stage, fitted in zip(model.pipeline.stages, model.pipeline.fitted, strict=True):
        x = stage.apply(x, fitted)
    return np.asarray(1 - model.classify(x.astype(np.float32))[:, 0] > model.header.threshold)
