"""What a model has contributed at one site: its alert rate, and the verdicts on its findings."""

from typing import Any, TypedDict

from fedids_common.model.file import Model
from fedids_detection.records import STATES
from fedids_detection.signals import SIGNALS
from fedids_detection.store import SensorStore
from fedids_detection.times import DAY

MAX_LISTED_FINDINGS = 20
_MODEL_NAMES = ("dropper", "classifier", "beacon", "novelty", "conversation")
MODEL_SIGNALS = tuple(signal.number for signal in SIGNALS if signal.name in _MODEL_NAMES)


class ModelReport(TypedDict):
    device_days: float
    alerts: int
    alerts_per_device_day: float | None
    model_alerts_per_device_day: float | None
    model_only: dict[str, int]  # the findings in cases that no rule has a finding in, by state
    model_only_findings: list[dict[str, Any]]  # the latest of them


def describe_training(model: Model) -> str:
    """Say what `model` was trained on, from the fields of its header that are validated."""
    found, nested, sentences = model.header.plan.found, model.conversation_model, []
    if summary := nested and nested.header.conversation_summary:
        sentences.append(
            f"The conversation model was trained on {summary.device_days:,.0f} device-days of "
            f"healthy traffic at {summary.sites:,} site{'s' * (summary.sites != 1)}, and on "
            "generated callbacks."
        )
    else:
        sentences.append("The model has no conversation model.")
    if model.header.plan.is_anomaly:
        sentences.append("The flow classifier is an autoencoder, trained on benign flows.")
    elif model.has_classifier:
        share = f", {1 - found.prior[0]:.0%} of them attacks" if found.prior else ""
        sentences.append(f"The flow classifier was trained on labelled flows{share}.")
    return " ".join(sentences)


def count_device_days(store: SensorStore) -> float:
    """Sum the time for which the devices were seen, apart from those that stay in the site."""
    [(seconds,)] = store.query(
        """SELECT total(last_seen - first_seen) FROM devices
        WHERE first_answer NOTNULL OR id IN (SELECT device_id FROM findings)"""
    )
    return float(seconds / DAY)


def build_model_report(store: SensorStore) -> ModelReport:
    is_model = f"signal IN ({', '.join(map(str, MODEL_SIGNALS))})"
    model_only = f"""FROM findings WHERE {is_model}
        AND case_id NOT IN (SELECT case_id FROM findings WHERE NOT {is_model})"""
    with store.snapshot():
        days = count_device_days(store)
        count, model_count = store.query(f"SELECT count(*), total({is_model}) FROM findings")[0]
        by_state = dict(map(tuple, store.query(f"SELECT state, count(*) {model_only} GROUP BY 1")))
        latest = store.query(
            f"SELECT case_id, time, state, reason {model_only} ORDER BY time DESC LIMIT ?",
            (MAX_LISTED_FINDINGS,),
        )
    return ModelReport(
        device_days=days,
        alerts=count,
        alerts_per_device_day=count / days if days else None,
        model_alerts_per_device_day=model_count / days if days else None,
        model_only={state: by_state.get(state, 0) for state in STATES},
        model_only_findings=list(map(dict, latest)),
    )
