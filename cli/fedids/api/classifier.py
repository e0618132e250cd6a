"""`fedids.FederatedClassifier`, which is `fedids.train` as a scikit-learn estimator."""

import logging
from collections.abc import Mapping
from typing import Any, Self

import numpy as np
import polars as pl
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import (
    check_consistent_length,
    check_is_fitted,
    column_or_1d,
    validate_data,
)

from fedids.api.inputs import parse_class_numbers
from fedids.api.training import train
from fedids_base.errors import FedidsError
from fedids_common.tensors import Array
from fedids_flows.schema import LABEL_COLUMNS
from fedids_local.partitioning import PartitionConfig
from fedids_local.splitting import MIN_SITE_ROWS

log = logging.getLogger(__name__)
_COLUMN_OPTIONS = ("columns", "extra", "partition_by")  # which name columns of a DataFrame


class FederatedClassifier(ClassifierMixin, BaseEstimator):  # type: ignore[misc]
    """A classifier that trains a federation. `options` are those of `fedids.train`."""

    def __init__(self, **options: Any) -> None:
        self._options = options  # scikit-learn allows only named parameters as public attributes

    def __getattr__(self, name: str) -> Any:
        if name not in vars(self).get("_options", ()):
            raise AttributeError(f"FederatedClassifier has no attribute {name!r}")
        return self._options[name]

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        return self._options | {k: value for k, value in vars(self).items() if k == k.strip("_")}

    def set_params(self, **options: Any) -> Self:
        """Set `options`. Plug-ins add their own, so only `fit` can reject an unknown name."""
        for name, value in options.items():
            setattr(self, name, value)
        return self

    def fit(self, X: Any, y: Any) -> Self:
        """Train on all rows of `X`. The first of the sorted labels in `y` is treated as benign."""
        options = self.get_params()
        if names := options.keys() & {"task", "test"}:
            raise FedidsError(f"FederatedClassifier has no option {min(names)}; use fedids.train.")
        rows, labels = self._validate_rows(X, reset=True), column_or_1d(y, warn=True)
        check_consistent_length(rows, labels)
        check_classification_targets(labels)
        self.classes_, codes = np.unique(labels, return_inverse=True)
        if len(self.classes_) < 2:
            raise ValueError(f"y must have two or more classes, got one class, {self.classes_}.")
        options["task"] = "binary" if len(self.classes_) == 2 else "family"
        if (random_state := options.pop("random_state", None)) is not None:
            options["seed"] = random_state
        if isinstance(weights := options.get("class_weight"), Mapping):
            if unknown := [label for label in weights if label not in self.classes_.tolist()]:
                raise FedidsError(f"class_weight has the label {unknown[0]!r}, which y lacks.")
            options["class_weight"] = {i: weights.get(c, 1) for i, c in enumerate(self.classes_)}
        site_limit = max(len(codes) // MIN_SITE_ROWS, 1)
        default_count = PartitionConfig.from_preset(options.get("preset", "default")).clients
        if site_limit < default_count and not options.keys() & {"clients", "partition_by"}:
            log.warning("%d rows are enough for only %d sites.", len(codes), site_limit)
            options["clients"] = site_limit
        # A test set is passed so that `train` withholds no rows.
        self.detector_ = train((rows, codes), test=(rows, codes), **options)
        return self

    def predict_proba(self, X: Any) -> Array:
        check_is_fitted(self, "detector_")
        probabilities = self.detector_.predict_proba(self._validate_rows(X, reset=False))
        if len(indices := np.flatnonzero(np.isnan(probabilities[:, 0]))):
            raise FedidsError(f"The model's features cannot describe row {indices[0]} of X.")
        # A class that no site has enough rows of is missing from the model.
        result = np.zeros((len(probabilities), len(self.classes_)))
        result[:, parse_class_numbers(self.detector_.classes)] = probabilities
        return result

    def predict(self, X: Any) -> Array:
        indices = self.predict_proba(X).argmax(1)
        return np.asarray(self.classes_[indices])

    def _validate_rows(self, X: Any, *, reset: bool) -> Any:
        """Return `X` as an array, unless it is a DataFrame whose column names have a meaning."""
        if reset:
            options = self.get_params()
            has_plugin = not isinstance(options.get("features"), str | None)
            is_named = has_plugin or any(options.get(name) for name in _COLUMN_OPTIONS)
            self._uses_frame = hasattr(X, "columns") and (is_named or _has_text(X))
        X = validate_data(self, X, reset=reset, skip_check_array=self._uses_frame)
        return X[[n for n in X.columns if n not in LABEL_COLUMNS]] if self._uses_frame else X


def _has_text(frame: Any) -> bool:
    if isinstance(frame, pl.DataFrame):
        return not all(dtype.is_numeric() or dtype == pl.Boolean for dtype in frame.dtypes)
    return any(dtype.kind not in "biuf" for dtype in frame.dtypes)
