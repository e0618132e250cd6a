"""The forwarded cases and sensor health as Prometheus metrics."""

import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from fedids_detection.cases.repository import count_findings
from fedids_detection.fleet.sites import SiteRecord, count_site_cases, list_sites
from fedids_detection.records import STATES
from fedids_detection.store import SensorStore
from fedids_server.metrics import MAX_LABELLED_SITES, make_family

_HEALTH_METRICS = {
    "flow_count": (CounterMetricFamily, "read_flows", "Flows examined."),
    "skipped_count": (CounterMetricFamily, "skipped_rows", "Broken rows."),
    "backlog_bytes": (GaugeMetricFamily, "backlog_bytes", "What is yet to be read of its logs."),
    "device_count": (GaugeMetricFamily, "devices", "Devices known."),
    "learning_count": (GaugeMetricFamily, "learning_devices", "Devices still being learnt."),
}


class FleetCollector(Collector):
    def __init__(self, directory: Path) -> None:
        self._directory = directory

    def collect(self) -> Iterator[Metric]:
        with SensorStore(self._directory) as store, store.snapshot():
            sites, counts = list_sites(store), count_site_cases(store)
            signals = count_findings(store)
        if not sites:
            return
        now, states = time.time(), Counter(dict.fromkeys(STATES, 0))
        for (_, state), count in counts.items():
            states[state] += count
        up_count = sum(site.is_sensor_up(now) for site in sites)
        sensors = {"up": up_count, "down": len(sites) - up_count}
        yield make_family("cases", "Forwarded cases.", "state", states)
        yield make_family("findings", "Forwarded findings.", "signal", signals)
        yield make_family("sensors", "Sensors of the sites that forward.", "state", sensors)

        # Each metric labels the sites that need attention first, so that its rule can name them.
        cases = GaugeMetricFamily("fedids_site_cases", "Its cases.", labels=["site", "state"])
        for state in ("open", "infected"):
            for site in _limit_sites([s for s in sites if (s.name, state) in counts] + sites):
                cases.add_metric([site.name, state], counts.get((site.name, state), 0))
        yield cases
        down = [site for site in sites if not site.is_sensor_up(now)]
        is_up = {site.name: site.is_sensor_up(now) for site in _limit_sites(down + sites)}
        yield make_family("site_sensor_up", "1 while its sensor reports.", "site", is_up)
        for field, (family_class, name, text) in _HEALTH_METRICS.items():
            values = {site.name: getattr(site.health, field) for site in _limit_sites(sites)}
            yield make_family(f"site_{name}", text, "site", values, family_class)


def _limit_sites(sites: list[SiteRecord]) -> list[SiteRecord]:
    return list({site.name: site for site in sites}.values())[:MAX_LABELLED_SITES]
