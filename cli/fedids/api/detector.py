"""`fedids.Detector`, and the functions that load flows and models."""

from __future__ import annotations  # keeps inspect.signature from resolving deferred names

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import numpy as np
import polars as pl

from fedids.api import inputs
from fedids.api.inputs import Frame, Paths, Table, to_path_list
from fedids_base.errors import FedidsError
from fedids_base.files import write_atomically
from fedids_common.features.columns import Features, map_extra_columns
from fedids_common.model.file import FORMAT, Model
from fedids_common.model.inference import map_chunks
from fedids_common.plugins import deserialize_plugins, register_plugin, serialize_plugins
from fedids_common.tensors import Array
from fedids_flows.operations import FlowGapTracker
from fedids_flows.reading import read_flows, stream_flows
from fedids_flows.sampling import sample_flows

if TYPE_CHECKING:
    from torch import nn


@dataclass(frozen=True, repr=False)
class Detector:
    """A trained model, which scores flows without torch."""

    model: Model
    metrics: dict[str, Any] | None = None  # the content of metrics.json; None after load_model
    site_detectors: dict[str, Detector] = field(default_factory=dict)  # of a personalised run

    @property
    def classes(self) -> tuple[str, ...]:
        return self.model.classes

    def predict(self, flows: Frame | Array) -> Frame:
        """Return each flow's predicted `class`, and `score`, its probability of being malicious.

        The result is a pandas frame if `flows` is one, and a polars frame otherwise. Both values
        are null for a flow whose features cannot be computed.
        """
        probabilities = self.predict_proba(flows)
        use_integers = isinstance(flows, np.ndarray) or inputs.has_integer_classes(self.classes)
        classes = (use_integers and inputs.parse_class_numbers(self.classes)) or self.classes
        if isinstance(flows, np.ndarray):
            classes = self.model.header.provenance.get("labels", classes)
        score = pl.Series("score", 1 - probabilities[:, 0], nan_to_null=True)
        predicted = pl.Series("class", classes).gather(np.nan_to_num(probabilities).argmax(1))
        result = pl.DataFrame([predicted.set(score.is_null(), None), score])
        if isinstance(flows, pl.DataFrame | np.ndarray):
            return result
        return result.to_pandas().set_axis(flows.index)

    def predict_proba(self, data: Frame | Array) -> Array:
        """Return each row's probability of each of `classes`, or NaN if it has no features."""
        return self.model.predict_probabilities(self._to_flows(data))

    def transform(self, data: Frame | Array) -> Array:
        """Return the network's float32 input for each row, or NaN if it has no features."""
        flows, pipeline = FlowGapTracker()(self._to_flows(data)), self.model.pipeline
        usable = self.model.get_usable_mask(flows)
        features = np.full((len(flows), pipeline.width), np.nan, np.float32)
        features[usable.to_numpy()] = map_chunks(pipeline.transform, flows.filter(usable))
        return features

    def score_samples(self, data: Frame | Array) -> Array:
        """Return an autoencoder's negated error on each row of `data`; lower is more anomalous."""
        return -self.model.compute_reconstruction_errors(self._to_flows(data))

    def evaluate(
        self, flows: Paths | Table, *, columns: Mapping[str, str] | None = None
    ) -> dict[str, Any]:
        """Return the metrics of `fedids evaluate --json` on `flows`. Paths are read in batches."""
        mapping = {**(columns or {}), **map_extra_columns(self.model.header.plan.extra)}
        data = cast("Any", flows)
        if inputs.is_paths(data):
            from fedids.api import site_report

            if site_report.needs_site_report(self.model, to_path_list(data), mapping):
                return site_report.evaluate_at_site(self.model, to_path_list(data), mapping)
            metrics = self.model.evaluate(stream_flows(to_path_list(data), mapping=mapping))
        else:
            metrics = self.model.evaluate([self._to_labelled_flows(data, mapping)])
        is_synthetic = bool(self.model.header.provenance.get("synthetic"))
        return {**metrics, "trained_on_synthetic": is_synthetic}

    def fine_tune(
        self,
        flows: Paths | Table,
        *,
        epochs: int | None = None,
        columns: Mapping[str, str] | None = None,
        **options: Any,
    ) -> Detector:
        """Return a copy that is trained further on the labelled `flows`, for `epochs`.

        `options` replace the model's settings of local training, such as `learning_rate`.
        """
        from fedids.api.planning import convert_options
        from fedids_client.fine_tuning import MAX_ROWS, fine_tune_model

        mapping = {**(columns or {}), **map_extra_columns(self.model.header.plan.extra)}
        data = cast("Any", flows)
        if inputs.is_paths(data):
            data = sample_flows(stream_flows(to_path_list(data), mapping=mapping), MAX_ROWS, 0)
        else:
            data = FlowGapTracker()(self._to_labelled_flows(data, mapping))
        return Detector(fine_tune_model(self.model, data, epochs, **convert_options(options)))

    def save(self, path: str | Path, *, overwrite: bool = False) -> None:
        _write_file(Path(path), self.model.to_bytes(), overwrite)

    def export_onnx(self, path: str | Path, *, overwrite: bool = False) -> None:
        """Write a graph that maps the result of `transform` to probabilities and logits."""
        from fedids_common.training.conversion import convert_to_onnx

        _write_file(Path(path), convert_to_onnx(self.model), overwrite)

    def to_torch(self, *, network: Callable[..., nn.Module] | None = None) -> nn.Module:
        """Return a copy of the network, which maps the result of `transform` to logits.

        Pass `network` if `train` was given it as an object, in another process.
        """
        from fedids_common.training.conversion import convert_to_torch

        return convert_to_torch(self.model, network)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the model file, because an ONNX Runtime session cannot be pickled."""
        plugins = serialize_plugins([self.model.header.plan.features])
        return _restore_detector, (
            self.model.to_bytes(),
            self.metrics,
            plugins,
            self.site_detectors,
        )

    def _to_flows(self, data: Frame | Array) -> pl.DataFrame:
        self._check_array_width(data[0] if isinstance(data, tuple) else data)
        return inputs.to_flows(data, map_extra_columns(self.model.header.plan.extra), quiet=True)

    def _to_labelled_flows(self, data: Any, mapping: Mapping[str, str]) -> pl.DataFrame:
        self._check_array_width(data[0] if isinstance(data, tuple) else data)
        integers = inputs.has_integer_classes(self.classes) or inputs.has_multiclass_labels(
            data, mapping
        )
        return inputs.to_flows(data, mapping, integer_classes=integers)

    def _check_array_width(self, rows: object) -> None:
        """Reject an array of another width, since its columns have no names to match."""
        width = len(self.model.header.plan.found.columns)
        if isinstance(rows, np.ndarray) and rows.ndim == 2 and width not in (0, rows.shape[1]):
            raise FedidsError(f"The model needs {width} columns, got an array of {rows.shape[1]}.")


def _write_file(path: Path, content: bytes, overwrite: bool) -> None:
    if path.exists() and not overwrite:
        raise FedidsError(f"{path} exists already; pass overwrite=True to replace it.")
    write_atomically(path, content)


def _restore_detector(
    content: bytes,
    metrics: dict[str, Any] | None,
    plugins: bytes,
    site_detectors: dict[str, Detector],
) -> Detector:
    deserialize_plugins(plugins)
    return Detector(Model.from_bytes(content), metrics, site_detectors)


def load_flows(paths: Paths, *, columns: Mapping[str, str] | None = None) -> pl.DataFrame:
    """Read the files or directories in `paths`. `columns` maps their column names to Zeek's."""
    return read_flows(to_path_list(paths), mapping=columns)


def load_model(path: str | Path, *, features: Features | None = None) -> Detector:
    """Load the model at `path`. Pass `features` if `train` was given them as an object."""
    if features is not None:
        header, _ = FORMAT.unpack(Path(path).read_bytes(), path)
        if "~" in (name := str(header.get("plan", {}).get("features"))):
            register_plugin(name, features)
    return Detector(Model.load(path))
