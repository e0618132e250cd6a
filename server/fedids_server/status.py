"""The server's current state, as the terminal, `fedids status` and Prometheus show it.

The field names of these classes are the keys of the status JSON.
"""

import time
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from fedids_common.model.scoring import Metrics

Phase = Literal["waiting", "agreeing", "training", "judging", "idle"]


class Exclusion(NamedTuple):
    """The cause of a site's exclusion from a run."""

    reason: str  # a constant of a guard; also a stored value and a metric label
    detail: str = ""  # the site's own figures

    def __str__(self) -> str:
        return ": ".join(filter(None, self))


@dataclass(frozen=True)
class SensorStatus:
    """A sensor's state as its site reports it. The counts are None unless `shares` is set."""

    shares: bool
    model: int  # the number of the model in use
    newest_flow: float | None
    open_cases: int | None = None
    raised: int | None = None  # findings raised by shared intel
    spared: int | None = None  # alerts suppressed by shared intel


@dataclass
class SiteStatus:
    connected: bool = False
    trains: bool = True
    device: str = ""
    last_seen: float = 0
    rows: int = 0
    training_seconds: float = 0
    loss: float | None = None
    model: int = 0  # the number of the model that the site stores
    problem: str = ""  # why its last task failed
    declines: bool = False  # whether it declined its last survey or training task
    set_aside: Exclusion | None = None  # from the latest run
    kept: str = ""  # why it rejected the published model
    labels: dict[str, int] = field(default_factory=dict)  # flow counts from an unmasked survey
    sensor: SensorStatus | None = None

    @property
    def role(self) -> str:
        sensor_role = ("shares" if self.sensor.shares else "watches") if self.sensor else ""
        training_role = ("declines" if self.declines else "trains") if self.trains else ""
        return ", ".join(filter(None, (training_role, sensor_role))) or "watches"

    @property
    def model_in_use(self) -> int:
        return self.sensor.model if self.sensor else self.model

    def mark_connected(self, device: str, *, trains: bool) -> None:
        self.connected, self.trains, self.sensor = True, trains, None  # a sensor reports later
        self.device = "cuda" if device == "cuda" else "cpu"
        self.update_last_seen()

    def update_last_seen(self) -> None:
        self.last_seen = time.time()

    def record_training(self, row_count: int, loss: float, seconds: float) -> None:
        self.rows, self.loss, self.training_seconds = row_count, loss, seconds

    def record_labels(self, class_counts: Mapping[str, int]) -> None:
        benign = class_counts.get("benign", 0)
        label_counts = {"benign": benign, "malicious": sum(class_counts.values()) - benign}
        self.labels = label_counts if class_counts else {}

    def to_report(self) -> dict[str, Any]:
        derived = {"role": self.role, "model_in_use": self.model_in_use}
        return vars(self) | {"set_aside": str(self.set_aside or "")} | derived


@dataclass(frozen=True)
class RoundRecord:
    round: int
    sampled: list[str]
    completed: list[str]
    loss: float
    seconds: dict[str, float]  # by phase: train, aggregate, evaluate
    metrics: Metrics | None = None
    staleness: dict[str, int] = field(default_factory=dict)  # in rounds, of the late updates


@dataclass
class ServerStatus:
    phase: Phase = "waiting"
    waiting_for: str = ""
    run: str = ""
    round: int = 0
    rounds: int = 0
    quorum: int = 1
    deadline: float = 0
    sites: dict[str, SiteStatus] = field(default_factory=dict)
    last_round: RoundRecord | None = None
    metrics: Metrics | None = None
    model: int = 0  # the published model's number
    epsilon: float | None = None  # the maximum that any site spends on this run
    synthetic: bool = False
    models_published: int = 0
    models_withheld: int = 0
    latest_withheld: str = ""  # the reason, if the latest model was withheld
    rolled_back: bool = False  # whether a rollback is in effect
    unguarded: str = ""  # which guards this run cannot apply
    controllers: int = 0  # the number of published controllers
    sighted_sites: int = 0  # the number of sites in the published sightings
    progressed_at: float = 0  # when the run started or last finished a round
    checkpoint_at: float = 0
    save_seconds: float = 0
    bytes_sent: int = 0
    bytes_received: int = 0
    updates: Counter[str] = field(default_factory=Counter)  # sampled, completed, dropped
    refused: Counter[str] = field(default_factory=Counter)  # by reason

    def get_site(self, name: str) -> SiteStatus:
        return self.sites.setdefault(name, SiteStatus())

    def set_phase(self, phase: Phase) -> None:
        self.phase = phase
        if phase == "agreeing":
            self.progressed_at = time.time()
        elif phase == "idle":
            self.waiting_for = ""

    def set_waiting_for(self, condition: str) -> bool:
        """Store `condition` and return whether it differs from the previous one."""
        has_changed, self.waiting_for = condition != self.waiting_for, condition
        return has_changed

    def record_run_start(self, round_count: int, epsilon: float | None) -> None:
        self.rounds, self.epsilon, self.progressed_at = round_count, epsilon, time.time()

    def record_sampled(self, site_count: int) -> None:
        self.updates["sampled"] += site_count

    def record_completed(self, site_count: int, pending_count: int) -> None:
        self.updates["completed"] += site_count
        self.updates["dropped"] = (
            self.updates["sampled"] - self.updates["completed"] - pending_count
        )

    def record_round(self, record: RoundRecord) -> None:
        self.round, self.progressed_at = record.round, time.time()
        self.last_round, self.metrics = record, record.metrics or self.metrics

    def record_rejection(self, reason: str) -> None:
        self.refused[reason] += 1

    def set_metrics(self, metrics: Metrics) -> None:
        self.metrics = metrics if "accuracy" in metrics else None

    def set_exclusions(self, exclusions: Mapping[str, Exclusion], unguarded: str) -> None:
        self.unguarded = unguarded
        for name, site in self.sites.items():
            site.set_aside = exclusions.get(name)

    def to_report(self) -> dict[str, Any]:
        return vars(self) | {"sites": {name: site.to_report() for name, site in self.sites.items()}}
