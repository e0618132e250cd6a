"""The server's status as Prometheus metrics, which docs/server.md lists.

A scrape runs in another thread, so each mapping is copied before iteration.
"""

import asyncio
import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from typing import Any, cast, get_args

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from fedids_common.tensors import RejectionReason
from fedids_server.status import Phase, ServerStatus, SiteStatus

log = logging.getLogger(__name__)
MAX_LABELLED_SITES = 200
LAST_SCRAPE_SECONDS = 20  # covers the usual interval of 15 s
PHASES = get_args(Phase)
# Known series start at zero, or `increase` would miss their first event.
OUTCOMES = "sampled", "completed", "dropped"
REASONS = (*get_args(RejectionReason), "denied", "rate", "quota")
_SCORES = {
    "accuracy": ("accuracy_ratio", "Accuracy"),
    "precision": ("precision_ratio", "Precision"),
    "recall": ("recall_ratio", "Recall"),
    "f1": ("f1_ratio", "F1"),
    "auc": ("auc_ratio", "ROC AUC"),
    "mcc": ("mcc", "Matthews correlation"),
    "benign_fpr": ("false_positive_ratio", "Share of benign flows flagged"),
}
_SITE_GAUGES = {
    "last_seen": ("last_seen_timestamp_seconds", "When the site last sent a message."),
    "training_seconds": ("training_seconds", "How long its last round took, as it reports."),
    "rows": ("rows", "Rows that it trained on in its last round."),
    "model": ("model", "The number of the model that it stores."),
}
_SENSOR_GAUGES = {
    "newest_flow": ("last_flow_timestamp_seconds", "When the latest flow in its log began."),
    "open_cases": ("open_cases", "Its cases that await a verdict, if it shares."),
    "raised": ("raised_findings", "Findings raised by shared intel, if it shares."),
    "spared": ("spared_alerts", "Alerts suppressed by shared intel, if it shares."),
}


class ServerCollector(Collector):
    def __init__(self, status: ServerStatus) -> None:
        self._status = status
        self._on_scrape: Callable[[], object] = lambda: None

    async def wait_for_scrape(self) -> None:
        """Wait for one more scrape, so that a run that ends between two still shows its result."""
        log.warning("Waiting up to %d s for a last scrape of the metrics.", LAST_SCRAPE_SECONDS)
        loop, scraped = asyncio.get_running_loop(), asyncio.Event()
        self._on_scrape = partial(loop.call_soon_threadsafe, scraped.set)
        with suppress(TimeoutError):
            await asyncio.wait_for(scraped.wait(), LAST_SCRAPE_SECONDS)
        await asyncio.sleep(0.2)  # for the response to be sent

    def collect(self) -> Iterator[Metric]:
        self._on_scrape()
        for iter_metrics in _COLLECTORS:
            yield from (family for family in iter_metrics(self._status) if family.samples)


def _iter_progress(status: ServerStatus) -> Iterator[Metric]:
    yield _make_gauge("round", "Rounds finished in this run.", status.round)
    yield _make_gauge("planned_rounds", "Rounds that this run will take.", status.rounds)
    phases = {phase: phase == status.phase for phase in PHASES}
    yield make_family("phase", "1 for the current phase.", "phase", phases)
    yield _make_gauge("deadline_seconds", "How long a site may take over a task.", status.deadline)
    yield _make_gauge("model", "The number of the published model, or 0.", status.model)
    yield _make_gauge("synthetic", "1 if the sites train on synthetic traffic.", status.synthetic)
    yield _make_gauge("privacy_epsilon", "The run's maximum spent by a site.", status.epsilon)
    progressed, saved = status.progressed_at or None, status.checkpoint_at or None
    yield _make_gauge("progress_timestamp_seconds", "When the run last advanced.", progressed)
    yield _make_gauge("checkpoint_timestamp_seconds", "When the last checkpoint was saved.", saved)


def _iter_round(status: ServerStatus) -> Iterator[Metric]:
    if not (record := status.last_round):
        return
    seconds = {"evaluate": 0, "save": status.save_seconds} | record.seconds
    yield make_family("round_duration_seconds", "The last round's time.", "phase", seconds)
    sampled, completed = len(record.sampled), len(record.completed)
    counts = dict(zip(OUTCOMES, (sampled, completed, sampled - completed), strict=True))
    yield make_family("round_sites", "Sites in the last round.", "outcome", counts)
    yield _make_gauge("loss", "The last round's training loss, weighted by rows.", record.loss)


def _iter_totals(status: ServerStatus) -> Iterator[Metric]:
    updates = dict.fromkeys(OUTCOMES, 0) | dict(status.updates)
    refused = dict.fromkeys(REASONS, 0) | dict(status.refused)
    traffic = {"sent": status.bytes_sent, "received": status.bytes_received}
    models = {"published": status.models_published, "withheld": status.models_withheld}
    for name, text, label, values in (
        ("updates", "Updates requested from sites.", "outcome", updates),
        ("refused", "Replies and calls refused.", "reason", refused),
        ("message_bytes", "Tasks sent and replies received.", "direction", traffic),
        ("models", "Models published, or withheld.", "outcome", models),
    ):
        yield make_family(f"{name}_total", text, label, values, CounterMetricFamily)


def _iter_scores(status: ServerStatus) -> Iterator[Metric]:
    if not (metrics := status.metrics):
        return
    for key, (name, text) in _SCORES.items():
        yield _make_gauge(name, f"{text}, at the last evaluation.", cast(float, metrics.get(key)))
    recalls = {name: c["recall"] for name, c in metrics["per_class"].items() if c["rows"]}
    yield make_family("class_recall_ratio", "Recall of each class.", "class", recalls)


def _iter_sites(status: ServerStatus) -> Iterator[Metric]:
    sites = dict(status.sites)
    online = [site for site in sites.values() if site.connected]
    yield _make_gauge("sites_enrolled", "Sites that have joined and are not revoked.", len(sites))
    yield _make_gauge("sites_connected", "Sites that are connected.", len(online))
    yield _make_gauge("sites_trainable", "Connected, with data.", sum(s.trains for s in online))
    yield _make_gauge("quorum", "Sites that a round needs.", status.quorum)
    labelled = _limit_sites(sites)
    connected = {name: site.connected for name, site in labelled.items()}
    yield make_family("site_connected", "1 while the site is connected.", "site", connected)
    excluded = {name: site.set_aside for name, site in sorted(sites.items()) if site.set_aside}
    yield _make_gauge("sites_set_aside", "Sites excluded from the latest run.", len(excluded))
    count = sum(bool(site.kept) for site in sites.values())
    yield _make_gauge("sites_keeping_model", "Sites that found the published model worse.", count)
    reasons = {(name, excluded[name].reason): 1 for name in list(excluded)[:MAX_LABELLED_SITES]}
    yield make_family("site_set_aside", "1 if excluded.", "site reason", reasons)
    for field, (name, text) in _SITE_GAUGES.items():
        known = {n: value for n, site in labelled.items() if (value := getattr(site, field))}
        yield make_family(f"site_{name}", text, "site", known)


def _iter_intel(status: ServerStatus) -> Iterator[Metric]:
    labelled = _limit_sites(dict(status.sites))
    flows = {(n, key): count for n, site in labelled.items() for key, count in site.labels.items()}
    text = "Flows by label, at the site's last unmasked survey."
    yield make_family("site_flows", text, "site label", flows)
    roles = {(name, site.role): 1 for name, site in labelled.items()}
    yield make_family("site_role", "What the site does.", "site role", roles)
    uses = {n: site.model_in_use == status.model for n, site in labelled.items() if status.model}
    yield make_family("site_uses_model", "1 if it uses the published model.", "site", uses)
    for field, (name, text) in _SENSOR_GAUGES.items():
        values = {n: getattr(site.sensor, field, None) for n, site in labelled.items()}
        known = {n: value for n, value in values.items() if value is not None}
        yield make_family(f"site_{name}", text, "site", known)
    yield _make_gauge("controllers", "Published confirmed controllers.", status.controllers)
    yield _make_gauge("sighted_sites", "Sites in the published sightings.", status.sighted_sites)


_COLLECTORS = _iter_progress, _iter_round, _iter_totals, _iter_scores, _iter_sites, _iter_intel


def _limit_sites(sites: Mapping[str, SiteStatus]) -> dict[str, SiteStatus]:
    return {name: sites[name] for name in sorted(sites)[:MAX_LABELLED_SITES]}


def _make_gauge(name: str, text: str, value: float | None) -> Metric:
    """Create a gauge. A `value` of None gives no sample, which differs from zero."""
    return GaugeMetricFamily(f"fedids_{name}", text, value)


def make_family(
    name: str, text: str, labels: str, values: Mapping[Any, float], kind: Any = GaugeMetricFamily
) -> Metric:
    """Create a family of `kind`. With several space-separated `labels`, each key is a tuple."""
    family = kind(f"fedids_{name}", text, labels=labels.split())
    for key, value in values.items():
        family.add_metric(key if isinstance(key, tuple) else [key], value)
    return cast(Metric, family)
