"""A model's scores for each flow: the classifier's probability, and the flow's novelty."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

import numpy as np
import polars as pl

from fedids_base.errors import FedidsError
from fedids_common.features.behaviour import BASIC, BEHAVIOUR
from fedids_common.features.feature_groups import ANY_COLUMNS, get_active_groups, get_feature_mask
from fedids_common.model.file import Model
from fedids_common.model.inference import map_chunks
from fedids_common.statistics.novelty import MahalanobisDistance, merge_local_rows
from fedids_common.tensors import Array, Tensors
from fedids_flows.networks import NON_PUBLIC_PATTERN
from fedids_flows.operations import add_flow_gaps, find_distinct_rows
from fedids_flows.sampling import sample_flows
from fedids_flows.schema import ABSENT_COLUMNS, MALICIOUS

NOVELTY_THRESHOLD = 3.0  # times the mean distance, until calibration sets the threshold
MIN_CALIBRATION_FLOWS, MAX_CALIBRATION_FLOWS = 30, 20_000
_OUTPUTS = {"score": pl.Float32, "kind": pl.UInt8, "novelty": pl.Float32}


def sample_calibration_flows(batches: Iterable[pl.DataFrame]) -> pl.DataFrame:
    """Sample the flows of `batches` that are not labelled malicious."""
    is_clean = pl.col("label").ne_missing(MALICIOUS)
    clean = (flows.filter(is_clean) for flows in add_flow_gaps(batches))
    sample = sample_flows(clean, MAX_CALIBRATION_FLOWS, seed=0)
    _check_calibration_size(len(sample))
    return sample


def add_null_scores(flows: pl.DataFrame) -> pl.DataFrame:
    """Add the columns of `FlowScorer.score`, for a site that has no model yet."""
    nulls = {name: pl.lit(None, dtype) for name, dtype in _OUTPUTS.items()}
    return flows.with_columns(**nulls, flagged=False, novel=False, calibrated=False)


def format_scores(flows: pl.DataFrame) -> str:
    """Return a JSON line with the scores of each of `flows`."""
    names = {"id.orig_h": "src_ip", "id.orig_p": "src_port"}
    names |= {"id.resp_h": "dest_ip", "id.resp_p": "dest_port"}
    columns = "ts", "uid", *names, "proto", "score", "flagged", "novelty", "novel"
    return flows[columns].rename(names).write_ndjson()


class PartialDistance(MahalanobisDistance):
    """The distance over the feature groups of a flow that nearly all benign flows had too."""

    def __init__(self, moments: Tensors, width: int) -> None:
        super().__init__(moments, width)
        self._moments, self._common_groups = moments, get_active_groups(moments["mean"])
        self._marginals: dict[int, tuple[Array, MahalanobisDistance]] = {}

    def apply_whitening(self, x: Array) -> Array:
        groups = get_active_groups(x) & self._common_groups
        if groups.all():
            return super().apply_whitening(x)
        whitened, codes = np.zeros_like(x), groups @ (1 << np.arange(groups.shape[1]))
        for code, first_row in zip(*np.unique(codes, return_index=True), strict=True):
            if code not in self._marginals:
                features = np.flatnonzero(get_feature_mask(groups[first_row]))
                covariance = self._moments["covariance"][np.ix_(features, features)]
                moments = {"mean": self._moments["mean"][features], "covariance": covariance}
                self._marginals[code] = features, MahalanobisDistance(moments, len(features))
            features, distance = self._marginals[code]
            cells = np.ix_(codes == code, features)
            whitened[cells] = distance.apply_whitening(x[cells])
        return whitened


@dataclass(frozen=True)
class FlowScorer:
    model: Model
    distance: MahalanobisDistance | None
    threshold: float
    novelty_threshold: float = NOVELTY_THRESHOLD
    calibrated: bool = False

    @classmethod
    def from_model(cls, model: Model, calibration_flows: pl.DataFrame | None = None) -> Self:
        moments, threshold = model.groups.get("novelty"), model.header.threshold
        metric = PartialDistance if model.pipeline.takes_any_columns else MahalanobisDistance
        width = model.pipeline.width
        scorer = cls(model, metric(moments, width) if moments else None, threshold)
        if (
            calibration_flows is None
            or not (usable := scorer.get_usable_mask(calibration_flows)).any()
        ):
            return scorer
        x = model.pipeline.transform(calibration_flows.filter(usable))
        _check_calibration_size(len(x))
        quantile = 1 - model.header.plan.alert_fpr
        if model.has_classifier:
            scores = 1 - model.classify(x)[:, 0]
            threshold = max(threshold, float(np.quantile(scores, quantile, method="higher")))
        if not moments:
            return cls(model, None, threshold, calibrated=True)
        # Each half of the period validates the other, which also measures its drift.
        halves = np.array_split(x, 2)
        pairs = zip(halves, halves[::-1], strict=True)
        distances = np.concatenate(
            [metric(merge_local_rows(moments, a), width)(b) for a, b in pairs]
        )
        limit = max(NOVELTY_THRESHOLD, float(np.quantile(distances, quantile, method="higher")))
        return cls(model, metric(merge_local_rows(moments, x), width), threshold, limit, True)

    def get_usable_mask(self, flows: pl.DataFrame) -> pl.Series:
        """Return which `flows` the model can score, and warn about the columns that it misses."""
        self.model.warn_about_missing_columns(flows)
        try:
            return self.model.pipeline.get_usable_mask(flows)
        except FedidsError:
            return pl.repeat(False, len(flows), eager=True)

    def score(self, flows: pl.DataFrame) -> pl.DataFrame:
        """Add `score`, the likeliest `kind` of malware and `novelty`; null where there is none."""
        if not (usable := self.get_usable_mask(flows)).any():
            return add_null_scores(flows)
        required = self.model.pipeline.extractor.required_columns or BEHAVIOUR.required_columns
        columns = {*required, ABSENT_COLUMNS, "flow_gap"}
        inputs = flows[[name for name in flows.columns if name in columns]].filter(usable)
        firsts, inverse = self._find_distinct_inputs(inputs)
        values = np.full((len(_OUTPUTS), len(flows)), np.nan, np.float32)
        values[:, usable.to_numpy()] = map_chunks(self._compute_outputs, inputs[firsts])[inverse].T
        outputs = zip(_OUTPUTS.items(), values, strict=True)
        return flows.with_columns(
            *(pl.Series(name, v, nan_to_null=True).cast(dtype) for (name, dtype), v in outputs),
            flagged=pl.Series(values[0] > self.threshold),
            novel=pl.Series(values[2] > self.novelty_threshold),
            calibrated=self.calibrated,
        )

    def explain_flow(self, flow: pl.DataFrame) -> list[str]:
        """Return in words the three features that most distinguish the one scored `flow`."""
        pipeline, extractor = self.model.pipeline, self.model.pipeline.extractor
        if not self.get_usable_mask(flow).all():
            return []
        x = pipeline.transform(flow)
        if x.shape[1] != len(extractor.names):  # an encoding, whose columns have no names
            return []
        mean = self.model.groups.get("novelty", {}).get("mean", np.zeros(x.shape[1]))
        if self.distance and not flow["flagged"][0]:
            weights = self.distance.split_by_feature(x)[0]
        elif self.model.has_classifier:
            weights = self._compute_attributions(x, mean)
        else:
            return []
        features = zip(extractor.names, extractor.limits, x[0] > mean, strict=True)
        labels = [
            (name if is_high else "") if limit == 1 else f"{'high' if is_high else 'low'} {name}"
            for name, limit, is_high in features
        ]
        if pipeline.takes_any_columns:  # a column that the log lacks explains nothing
            weights = (weights * get_feature_mask(get_active_groups(x[0])))[: len(BEHAVIOUR.names)]
        ranked = (labels[i] for i in np.argsort(-weights) if labels[i] and weights[i] > 0)
        return list(dict.fromkeys(ranked))[:3]

    def _compute_outputs(self, flows: pl.DataFrame) -> Array:
        x = self.model.pipeline.transform(flows)
        values = np.full((len(x), len(_OUTPUTS)), np.nan, np.float32)
        if self.model.has_classifier:
            classes = self.model.classify(x)
            values[:, 0], values[:, 1] = 1 - classes[:, 0], 1 + classes[:, 1:].argmax(1)
        if self.distance:
            values[:, 2] = self.distance(x)
        return values

    def _find_distinct_inputs(self, flows: pl.DataFrame) -> tuple[Array, Array]:
        """Scans and floods repeat one row of features, so each is scored only once."""
        if not any(self.model.pipeline.extractor is e for e in (BASIC, BEHAVIOUR, ANY_COLUMNS)):
            return np.arange(len(flows)), np.arange(len(flows))
        is_private = flows["id.resp_h"].str.contains(NON_PUBLIC_PATTERN)  # their one use of it
        return find_distinct_rows(flows.drop("flow_gap", strict=False).with_columns(is_private))

    def _compute_attributions(self, x: Array, mean: Array) -> Array:
        """Return how far the log odds of malware fall when each feature is set to its `mean`."""
        variants = np.where(np.eye(x.shape[1] + 1, x.shape[1], dtype=bool), mean, x)
        benign = self.model.classify(variants.astype(np.float32))[:, 0].astype(np.float64)
        odds = np.log(benign.clip(1e-30))
        return np.asarray(odds[:-1] - odds[-1])


def _check_calibration_size(flow_count: int) -> None:
    if flow_count < MIN_CALIBRATION_FLOWS:
        raise FedidsError(
            f"--calibrate needs {MIN_CALIBRATION_FLOWS} clean flows or more, got {flow_count}; "
            "give a longer log."
        )
