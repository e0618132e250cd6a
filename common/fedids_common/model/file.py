"""A trained model and its file, whose format docs/formats.md describes."""

import logging
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Self

import numpy as np
import polars as pl
from pydantic import BaseModel, Field

from fedids_base.errors import FedidsError
from fedids_base.files import write_atomically
from fedids_common.features import Pipeline
from fedids_common.model import scoring
from fedids_common.model.anomaly import LOG_THRESHOLD
from fedids_common.model.inference import OnnxGraph, map_chunks
from fedids_common.model.personalisation import list_tensors, replace_tensors
from fedids_common.plan import CONVERSATION_PRESET, Plan, get_class_names, migrate_v1_plan
from fedids_common.storage import bundle
from fedids_common.tensors import Array, TensorGroups, Tensors, compute_softmax
from fedids_common.wire.versions import FEATURES_VERSION
from fedids_flows.operations import FlowGapTracker, add_flow_gaps

log = logging.getLogger(__name__)
FORMAT = bundle.BundleFormat("model", 3)


class ConversationSummary(BaseModel, frozen=True):
    """What a conversation model was trained on, and how it did on held-out conversations.

    Each pair is for devices whose names are logged, and for those whose names are not.
    """

    sites: int
    device_days: float
    thresholds: tuple[float, float]
    false_alerts_per_device_day: tuple[float | None, float | None]
    recall_of_generated: tuple[float | None, float | None]
    set_aside: dict[str, str]


class ModelHeader(BaseModel, frozen=True):
    plan: Plan
    feature_version: int = FEATURES_VERSION
    number: Annotated[int, Field(ge=0, lt=2**32)] = 1  # its server's publication sequence number
    threshold: Annotated[float, Field(ge=0, le=1)] = 0.5  # on the probability of being malicious
    provenance: dict[str, Any] = {}
    conversation_summary: ConversationSummary | None = None  # only in a conversation model


@dataclass(frozen=True)
class Model:
    header: ModelHeader
    groups: TensorGroups
    _reported_columns: set[str] = field(default_factory=set, init=False, compare=False, repr=False)

    @classmethod
    def load(cls, path: str | Path) -> Self:
        with Path(path).open("rb") as file:
            return cls.from_bytes(file.read(bundle.MAX_BYTES), path)

    @classmethod
    def from_bytes(cls, content: bytes, source: object = "The model") -> Self:
        header, groups = FORMAT.unpack(content, source)
        try:
            if header["version"] == 1:
                header["plan"] = migrate_v1_plan(header["plan"])
            model = cls(ModelHeader.model_validate(header), groups)
            if (version := model.header.feature_version) > FEATURES_VERSION:
                cause = f"{source} needs newer features (version {version}, not {FEATURES_VERSION})"
                raise FedidsError(cause, "upgrade fedids to open it.")
            model.pipeline.validate()
            if not all(np.isfinite(a).all() for group in groups.values() for a in group.values()):
                raise ValueError("a tensor has non-finite values")
            if model.has_classifier and not model._weights:
                raise ValueError("the classifier has no weights")
            if len(set(model.classes)) != len(model.classes) or len(model.classes) < 2:
                raise ValueError(f"classes must be two or more unique names, got {model.classes}")
            model._validate_conversation_model()
        except (ValueError, KeyError, IndexError, TypeError) as error:
            raise bundle.CorruptBundleError(source, FORMAT.kind) from error
        return model

    def to_bytes(self) -> bytes:
        return FORMAT.pack(self.header.model_dump(mode="json"), self.groups)

    def save(self, path: str | Path) -> None:
        write_atomically(Path(path), self.to_bytes())

    def with_tensors(self, tensors: Tensors, **provenance: Any) -> Self:
        """Return a copy whose weights include `tensors`, and whose header has `provenance`."""
        update = {"provenance": self.header.provenance | provenance}
        return type(self)(
            self.header.model_copy(update=update), replace_tensors(self.groups, tensors)
        )

    @property
    def classes(self) -> tuple[str, ...]:
        """The class names, with benign first."""
        return self.header.plan.found.classes

    @property
    def has_classifier(self) -> bool:
        return "graph" in self.groups

    @cached_property
    def conversation_model(self) -> Model | None:
        """The second network, which is stored as a model file within this one."""
        group = self.groups.get("conversation")
        return Model.from_bytes(group["file"].tobytes()) if group else None

    @cached_property
    def pipeline(self) -> Pipeline:
        return Pipeline.from_plan(self.header.plan, self.groups)

    def get_usable_mask(self, flows: pl.DataFrame) -> pl.Series:
        """Return which `flows` the pipeline can transform, and warn about missing columns."""
        usable = self.pipeline.get_usable_mask(flows)
        self.warn_about_missing_columns(flows)
        return usable

    def warn_about_missing_columns(self, flows: pl.DataFrame) -> None:
        """Log one warning for each distinct set of training columns that `flows` lack."""
        missing = ", ".join(self.pipeline.find_missing_columns(flows)[:12])
        if missing and missing not in self._reported_columns:
            self._reported_columns.add(missing)
            effect = (
                "It scores those flows from their other columns, which is less reliable."
                if self.pipeline.takes_any_columns
                else "Those flows are not scored; a newly trained default model accepts them."
            )
            if self.header.plan.is_anomaly:
                effect = "It scores those flows only if some of its training flows lacked them too."
            log.warning("The model was trained with %s, which a log lacks. %s", missing, effect)

    def classify(self, x: Array) -> Array:
        """Return the class probabilities of the rows `x`, which `pipeline` has transformed."""
        if not self.has_classifier:
            cause = "This model was trained on clean traffic alone, so it has no classifier"
            raise FedidsError(cause, "use it with `fedids detect`.")
        try:
            return compute_softmax(self._graph.compute_logits(x).reshape(len(x), len(self.classes)))
        except (ValueError, KeyError) as error:
            raise bundle.CorruptBundleError("The model file", FORMAT.kind) from error

    def predict_probabilities(self, flows: pl.DataFrame) -> Array:
        """Return the class probabilities of each flow, or NaN for a flow that is not usable."""
        flows = FlowGapTracker()(flows)
        usable = self.get_usable_mask(flows)
        probabilities = np.full((len(flows), len(self.classes)), np.nan)
        probabilities[usable.to_numpy()] = map_chunks(self._classify_flows, flows.filter(usable))
        return probabilities

    def compute_reconstruction_errors(self, flows: pl.DataFrame) -> Array:
        """Return an autoencoder's mean squared error on each flow, or NaN if it is not usable."""
        if not (plan := self.header.plan).is_anomaly:
            cause = f"score_samples needs a model of the anomaly task, got task={plan.task!r}"
            raise FedidsError(cause, "use the score column of predict.")
        benign, malicious = self.predict_probabilities(flows).T
        with np.errstate(divide="ignore"):
            return np.asarray(malicious / benign * np.exp(self.groups["buffers"][LOG_THRESHOLD]))

    def evaluate(self, batches: Iterable[pl.DataFrame]) -> scoring.Metrics:
        """Score the labelled flows. A flow of a class that the model lacks counts as an error."""
        labels, scores, skipped_count = [], [], 0
        for flows in add_flow_gaps(batches):
            names = get_class_names(flows, self.header.plan)
            usable = names.is_not_null() & self.get_usable_mask(flows)
            skipped_count += len(flows) - int(usable.sum())
            labels.append(names.filter(usable))
            scores.append(map_chunks(self._classify_flows, flows.filter(usable)))
        if not sum(map(len, labels)):
            raise FedidsError("The data has no labelled flows to score", "add a label column.")
        y, classes = self.encode_classes(pl.concat(labels))
        metrics = scoring.evaluate_scores(y, np.concatenate(scores), classes, self.header.threshold)
        return metrics | {"rows_left_out": skipped_count}

    def encode_classes(self, names: pl.Series) -> tuple[Array, list[str]]:
        """Return the index of each of `names`, and the classes, of which the model's are first."""
        classes = list(dict.fromkeys([*self.classes, *names.unique().sort()]))
        return names.cast(pl.Enum(classes)).to_physical().to_numpy().astype(int), classes

    def _validate_conversation_model(self) -> None:
        if "conversation" not in self.groups:
            return
        # Checked before the nested file is opened, which bounds the depth of nesting.
        content = self.groups["conversation"]["file"].tobytes()
        if "conversation" in FORMAT.unpack(content, "The conversation model")[1]:
            raise ValueError("the conversation model holds another")
        nested = self.conversation_model
        if not (nested and nested.has_classifier and nested.pipeline.name == CONVERSATION_PRESET):
            raise ValueError("the nested model is not a conversation model")
        if not nested.header.conversation_summary:
            raise ValueError("the conversation model has no thresholds")

    def _classify_flows(self, flows: pl.DataFrame) -> Array:
        return self.classify(self.pipeline.transform(flows))

    @property
    def _weights(self) -> Tensors:
        return list_tensors(self.groups)

    @cached_property
    def _graph(self) -> OnnxGraph:
        patterns, provenance = self.header.plan.local_parameters, self.header.provenance
        if patterns and not provenance.keys() & {"site", "fine_tuned"}:
            message = "This shared model lacks the sites' %s; use a site's model, or fine_tune it."
            log.warning(message, ", ".join(patterns))
        return OnnxGraph(self.groups["graph"]["onnx"].tobytes(), self._weights)
