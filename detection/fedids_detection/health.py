"""A sensor's health, which it writes to its store for a console to read."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from pydantic import TypeAdapter

from fedids_detection.cases.model_report import describe_training
from fedids_detection.sensor import Sensor
from fedids_detection.store import SensorStore

CHANGE_SECONDS, IDLE_SECONDS = 2, 30  # between reports; an idle sensor spares its flash memory


@dataclass(frozen=True)
class ServerLink:
    server: str
    site: str
    connected: bool
    refusal: str | None = None  # why the server rejects this site


@dataclass(frozen=True, kw_only=True)
class Health:
    noted: float = 0  # when it was reported
    running: bool
    following: bool
    logs: list[str]
    newest: float | None  # the end of the latest flow
    backlog: int
    skipped: int
    model: int | None
    synthetic_model: bool
    calibrated: bool
    link: ServerLink | None
    model_training: str = ""  # what the model was trained on

    def is_silent(self, now: float) -> bool:
        """Return whether the sensor has missed its reports without reporting that it stopped."""
        return self.running and now - self.noted > 3 * IDLE_SECONDS


_HEALTH_ADAPTER = TypeAdapter(Health)


def read_health(store: SensorStore) -> Health | None:
    document = store.get_metadata("health")
    return _HEALTH_ADAPTER.validate_json(document) if document else None


class HealthReporter:
    def __init__(
        self,
        sensor: Sensor,
        logs: Sequence[Path],
        *,
        following: bool,
        get_link: Callable[[], ServerLink] | None = None,
    ) -> None:
        self._sensor, self._following, self._get_link = sensor, following, get_link
        self._logs = [bytes(path).decode(errors="replace") for path in logs]
        self._previous, self._reported_at = read_health(sensor.store), -math.inf

    def report(self, *, running: bool = True) -> None:
        """Write the health if a report is due. Call it often."""
        elapsed = time.monotonic() - self._reported_at
        if running and elapsed < CHANGE_SECONDS:
            return
        if (health := self._get_health(running)) != self._previous or elapsed >= IDLE_SECONDS:
            document = _HEALTH_ADAPTER.dump_json(replace(health, noted=time.time()))
            self._sensor.store.set_metadata("health", document)
            self._previous, self._reported_at = health, time.monotonic()

    def _get_health(self, running: bool) -> Health:
        counts, scorer = self._sensor.counts, self._sensor.scorer
        return Health(
            running=running,
            following=self._following,
            logs=self._logs,
            newest=counts.newest,
            backlog=counts.backlog,
            skipped=counts.read.skipped,
            model=scorer.model.header.number if scorer else None,
            synthetic_model=bool(scorer and scorer.model.header.provenance.get("synthetic")),
            model_training=describe_training(scorer.model) if scorer else "",
            calibrated=bool(scorer and scorer.calibrated),
            link=self._get_link() if self._get_link else None,
        )
