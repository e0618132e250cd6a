"""Training examples: the feature matrix and class indices of labelled flows."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import polars as pl

from fedids_common.features import Pipeline
from fedids_common.features.feature_groups import apply_feature_dropout
from fedids_common.plan import Plan, get_class_names
from fedids_common.tensors import Array


@dataclass(frozen=True)
class Examples:
    x: Array
    y: Array  # indices into the plan's classes
    any_columns: bool = False

    @classmethod
    def from_flows(cls, flows: pl.DataFrame, plan: Plan, pipeline: Pipeline) -> Self:
        """Transform the `flows` that `pipeline` can use and whose class is in `plan`."""
        indices = {name: index for index, name in enumerate(plan.found.classes)}
        # Polars queries are avoided, since their fixed cost is most of a small site's work.
        y = np.array([indices.get(name, -1) for name in get_class_names(flows, plan)], np.int64)
        usable = (y >= 0) & pipeline.get_usable_mask(flows).to_numpy()
        x = pipeline.transform(flows if usable.all() else flows.filter(usable))
        # Masked rows would teach an autoencoder that rows unlike any benign one are normal.
        uses_dropout = pipeline.takes_any_columns and not plan.is_anomaly
        return cls(x, y[usable], uses_dropout)

    def with_feature_dropout(self, rng: np.random.Generator) -> Self:
        """Return the examples for one round, with random feature groups masked in some rows."""
        return replace(self, x=apply_feature_dropout(self.x, rng)) if self.any_columns else self

    def __len__(self) -> int:
        return len(self.y)
