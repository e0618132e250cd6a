"""The federation's run, members and models, which the server stores for a console to read."""

from pydantic import BaseModel

from fedids_detection.store import SensorStore


class Member(BaseModel):
    is_connected: bool
    role: str
    model: int
    problem: str


class RunSummary(BaseModel):
    phase: str = "waiting"
    waiting_for: str = ""
    round: int = 0
    rounds: int = 0
    model: int = 0
    is_synthetic: bool = False
    members: dict[str, Member] = {}


class AlertRates(BaseModel):
    alert_recall: float | None = None
    alert_fpr: float | None = None


class ModelSummary(AlertRates):
    model: int
    state: str
    reason: str
    created: str | None
    sites: int | None
    evaluated_on: str | None
    site_scores: dict[str, AlertRates]


class ModelList(BaseModel):
    models: list[ModelSummary] = []  # The latest first.


def save_summary(store: SensorStore, summary: RunSummary | ModelList) -> None:
    store.set_metadata(type(summary).__name__, summary.model_dump_json())


def read_summary[T: RunSummary | ModelList](store: SensorStore, summary_class: type[T]) -> T:
    document = store.get_metadata(summary_class.__name__) or "{}"
    return summary_class.model_validate_json(document)  # type: ignore[return-value]
