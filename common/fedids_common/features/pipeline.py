"""The feature pipeline: an extractor, an optional encoding, and then the shared scaler."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import compress
from typing import Self

import numpy as np
import polars as pl

from fedids_base.errors import FedidsError, get_choice
from fedids_common.features import behaviour, columns, feature_groups
from fedids_common.features.asinh import Asinh
from fedids_common.features.base import FeatureExtractor, Stage
from fedids_common.features.binned import (
    BinScaler,
    QuantileBins,
    QuantileRanks,
    RoundedQuantileBins,
)
from fedids_common.features.conversation import CONVERSATION
from fedids_common.features.feature_groups import FEATURE_GROUPS, get_trained_groups
from fedids_common.features.linear import Pca, Scaler
from fedids_common.features.paper import raw
from fedids_common.features.paper.amino import Amino, AminoAscii
from fedids_common.features.trees import BoostedTrees
from fedids_common.plan import CONVERSATION_PRESET, Plan
from fedids_common.tensors import Array, TensorGroups, Tensors
from fedids_flows.operations import find_absent_columns, find_rows_missing_columns
from fedids_flows.schema import is_flow_log

MAX_WIDTH = 3072

FLOW_EXTRACTORS = {
    "behaviour": behaviour.BEHAVIOUR,
    "basic": behaviour.BASIC,
    "paper": raw.PAPER,
    "paper-code": raw.PAPER_CODE,
}
TABLE_EXTRACTORS: dict[str, Callable[[tuple[str, ...]], FeatureExtractor]] = {
    "numeric": columns.make_numeric_extractor,
    "numeric-log": columns.make_log_extractor,
}
EXTRACTORS = FLOW_EXTRACTORS | TABLE_EXTRACTORS
# Each encoding, with its default extractor. The name ENCODING:EXTRACTOR selects another.
ENCODINGS: dict[str, tuple[Stage, str]] = {
    "amino": (Amino(), "paper"),
    "amino-ascii": (AminoAscii(), "paper-code"),
    "pca": (Pca(), "paper"),
    "binned": (QuantileBins(), "behaviour"),
    "asinh": (Asinh(), "numeric"),
    "trees": (BoostedTrees(), "numeric-log"),
}


def parse_features(name: str) -> tuple[Stage | None, str]:
    """Return the encoding, if any, and the name of the extractor that `name` selects."""
    prefix, _, suffix = name.partition(":")
    extractors: dict[str, object] = dict(EXTRACTORS)
    if not {prefix, suffix} <= {*EXTRACTORS, *ENCODINGS, ""}:  # plug-in discovery is slow
        candidates = *columns.FEATURES, prefix, suffix
        extractors |= {key: None for key in candidates if key in columns.FEATURES}
    if "~" in (suffix or prefix) and (suffix or prefix) not in extractors:
        cause = f"The features {suffix or prefix} were passed to fedids.train as an object"
        raise FedidsError(cause, "pass the same object to fedids.load_model as features=.")
    get_choice("feature set", prefix, extractors | ENCODINGS)
    if name in extractors:
        return None, name
    encoding, default_extractor = get_choice("encoding", prefix, ENCODINGS)
    get_choice("feature source", suffix or default_extractor, extractors)
    return encoding, suffix or default_extractor


def get_table_features(name: str) -> str:
    """Return `name`, but make a bare encoding of flows read a table's numeric columns."""
    reads_flows = name in ENCODINGS and ENCODINGS[name][1] in FLOW_EXTRACTORS
    return f"{name}:numeric" if reads_flows else name


@dataclass(frozen=True)
class Pipeline:
    name: str
    extractor: FeatureExtractor
    stages: tuple[Stage, ...]
    fitted: tuple[Tensors, ...] = ()  # the parameters of the stages that are fitted so far
    rounds_amounts: bool = False
    needs_universal_groups: bool = False  # an autoencoder would flag every flow that lacks one

    @classmethod
    def from_plan(cls, plan: Plan, groups: TensorGroups | None = None) -> Self:
        """Build the pipeline of `plan`, with the fitted stages that `groups` holds."""
        if plan.preset == CONVERSATION_PRESET:
            return cls(CONVERSATION_PRESET, CONVERSATION, ())
        encoding, name = parse_features(plan.features)
        if name in TABLE_EXTRACTORS:
            extractor = TABLE_EXTRACTORS[name](plan.found.columns)
        else:
            extractor = FLOW_EXTRACTORS.get(name) or columns.make_custom_extractor(name, plan.own)
            if plan.extra:  # a table extractor reads every column already
                extractor = columns.add_extra_columns(extractor, plan.extra)
        stages: tuple[Stage, ...] = (encoding, Scaler()) if encoding else (Scaler(),)
        if isinstance(encoding, BoostedTrees):
            stages = QuantileRanks(), *stages
        elif isinstance(encoding, QuantileBins):
            stages = RoundedQuantileBins() if plan.found.rounds_features else encoding, BinScaler()
        if plan.found.any_columns:
            scaler = (
                feature_groups.AnomalyScaler if plan.is_anomaly else feature_groups.MaskedScaler
            )
            extractor, stages = feature_groups.ANY_COLUMNS, (scaler(),)
        keys = [f"stage{index}" for index in range(len(stages))]
        fitted = tuple(groups[key] for key in keys if key in groups) if groups else ()
        return cls(
            plan.features, extractor, stages, fitted, plan.found.rounds_features, plan.is_anomaly
        )

    @property
    def groups(self) -> TensorGroups:
        return {f"stage{index}": tensors for index, tensors in enumerate(self.fitted)}

    @property
    def limits(self) -> Array:
        limits = self.extractor.limits
        for stage, fitted in zip(self.stages, self.fitted, strict=False):
            limits = stage.get_output_limits(limits, fitted)
        return limits

    @property
    def width(self) -> int:
        return len(self.limits)

    @property
    def next_stage(self) -> Stage:
        return self.stages[len(self.fitted)]

    @property
    def takes_any_columns(self) -> bool:
        return self.extractor is feature_groups.ANY_COLUMNS

    @property
    def description(self) -> str:
        """The name of a fitted pipeline, with its feature groups if the data lacked some."""
        if len(trained := self._get_trained_group_names()) in (0, len(FEATURE_GROUPS)):
            return self.name
        missing = (name for name in FEATURE_GROUPS if name not in trained)
        return f"{self.name} ({', '.join(trained)}; the data has no {', '.join(missing)})"

    def find_missing_columns(self, flows: pl.DataFrame) -> list[str]:
        """Return the columns that the model was trained on and that some of `flows` lack."""
        groups = (FEATURE_GROUPS[name] for name in self._get_trained_group_names())
        trained_columns = (column for group in groups for column in group.columns)
        return find_absent_columns(flows, (*self.extractor.required_columns, *trained_columns))

    def with_fitted(self, tensors: Tensors) -> Self:
        return replace(self, fitted=(*self.fitted, tensors))

    def get_usable_mask(self, flows: pl.DataFrame) -> pl.Series:
        """Return which `flows` can be transformed. Raise if a required column is missing."""
        required_columns = self.extractor.required_columns
        if missing := ", ".join([n for n in required_columns if n not in flows.columns][:12]):
            cause = f"The {self.name} features need columns that the data lacks ({missing})"
            raise FedidsError(cause, "name them with --column, or use other features.")
        if self.takes_any_columns:
            return self._has_informative_group(flows)
        is_complete = ~find_rows_missing_columns(flows, required_columns)
        if self.extractor.row_filter is None:
            return is_complete
        return is_complete & flows.select(self.extractor.row_filter.fill_null(False)).to_series()

    def transform(self, flows: pl.DataFrame) -> Array:
        """Pass usable `flows` through the fitted stages, giving float32 once all are fitted."""
        extractor = self.extractor
        x = extractor.extract(flows) if len(flows) else np.empty((0, len(extractor.names)))
        if self.rounds_amounts:
            behaviour.round_amounts(x, extractor.names)
        for stage, fitted in zip(self.stages, self.fitted, strict=False):
            x = stage.apply(x, fitted)
        return np.ascontiguousarray(x, np.float32) if len(self.fitted) == len(self.stages) else x

    def validate(self) -> None:
        """Raise ValueError unless the fitted stages, which are untrusted, are compatible."""
        x = np.zeros((1, len(self.extractor.names)), np.float32)
        with np.errstate(all="ignore"):
            for stage, fitted in zip(self.stages, self.fitted, strict=True):
                for name, array in fitted.items():
                    if array.size > MAX_WIDTH**2 or array.ndim > 2:
                        raise ValueError(f"the stage tensor {name!r} is too large: {array.shape}")
                x = stage.apply(x, fitted)
            if x.shape != (1, self.width) or self.width > MAX_WIDTH or not np.isfinite(x).all():
                raise ValueError(f"the stages give an invalid row, of shape {x.shape}")
        if self.takes_any_columns and len(get_trained_groups(self.fitted[0])) < len(FEATURE_GROUPS):
            raise ValueError(f"the scaler does not cover all {len(FEATURE_GROUPS)} feature groups")

    def _get_trained_group_names(self) -> list[str]:
        mask = list(get_trained_groups(self.fitted[0])) if self.takes_any_columns else []
        return list(compress(FEATURE_GROUPS, mask))

    def _has_informative_group(self, flows: pl.DataFrame) -> pl.Series:
        if not is_flow_log(flows.columns):
            raise FedidsError(
                f"The {self.name} features need a flow log, and the data has neither addresses "
                "nor connection states",
                "name them with --column, or train a model on this table.",
            )
        trained = get_trained_groups(self.fitted[0]) if self.fitted else True
        usable = feature_groups.get_present_groups(flows) & trained
        if self.needs_universal_groups and self.fitted:
            usable &= usable[:, feature_groups.get_universal_groups(self.fitted[0])].all(1)[:, None]
        return pl.Series(usable[:, 1:].any(1))  # the destination alone says nothing of behaviour
