"""How a model does at one site, which needs no labels to measure."""

from collections.abc import Mapping, Sequence
from contextlib import closing
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from fedids_common.model.file import Model
from fedids_detection.cases.model_report import build_model_report
from fedids_detection.enrichment.columns import REQUIRED_COLUMNS
from fedids_detection.health import read_health
from fedids_detection.options import SensorOptions
from fedids_detection.service import DetectionJob, run_sensor
from fedids_detection.store import SensorStore
from fedids_flows.read_stats import ReadStats
from fedids_flows.reading import stream_flows


def needs_site_report(model: Model, logs: Sequence[str | Path], mapping: Mapping[str, str]) -> bool:
    """Return whether a sensor can read `logs`, and no flow classifier can be scored on them."""
    if not all(Path(log).is_file() or Path(log).is_dir() for log in logs):
        return False  # a pipe can be read only once
    for flows in stream_flows(logs, mapping=mapping, stats=ReadStats(quiet=True)):
        is_scorable = model.has_classifier and flows["label"].count()
        if is_scorable or not set(REQUIRED_COLUMNS) <= {*flows.columns}:
            return False
    return True


def evaluate_at_site(
    model: Model, logs: Sequence[str | Path], mapping: Mapping[str, str]
) -> dict[str, Any]:
    """Run a new sensor with `model` over `logs`, and return its report."""
    with TemporaryDirectory(prefix="fedids-") as directory:
        options, state = SensorOptions(mapping=mapping), Path(directory)
        run_sensor(DetectionJob(list(map(Path, logs)), options, model, state), lambda _: None)
        return read_site_report(state)


def read_site_report(state: Path) -> dict[str, Any]:
    """Return the report of the sensor whose state directory is `state`."""
    with closing(SensorStore.open_existing(state)) as store:
        health = read_health(store)
        model = {"model": health and health.model, "trained_on": health and health.model_training}
        return model | dict(build_model_report(store))
