"""A site's Prometheus metrics, which docs/server.md lists."""

from collections.abc import Iterator

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, InfoMetricFamily, Metric
from prometheus_client.registry import Collector

from fedids_client.site import Site


class SiteCollector(Collector):
    """A collector that labels each series with the site's name: an address does not identify it."""

    def __init__(self, site: Site) -> None:
        self._site = site

    def collect(self) -> Iterator[Metric]:
        site, stats = self._site, self._site.stats
        labels = {"site": site.name, "device": site.device}
        yield InfoMetricFamily("fedids_client", "The device that the site trains on.", labels)
        rounds = CounterMetricFamily("fedids_client_rounds", "Rounds trained.", labels=["site"])
        rounds.add_metric([site.name], stats.rounds)
        yield rounds
        for name, description, value in (
            ("connected", "1 while connected to the server.", stats.connected),
            ("rows", "Training rows; a noisy count in a private run.", stats.rows),
            ("model", "The number of the site's model, or 0.", stats.model),
            ("training_seconds", "Duration of the last round.", stats.training_seconds or None),
            ("rows_per_second", "Throughput in the last round.", stats.rows_per_second or None),
            ("loss", "Local loss in the last round.", stats.loss),
            ("privacy_epsilon", "Privacy budget spent.", stats.epsilon),
        ):
            if value is not None:
                gauge = GaugeMetricFamily(f"fedids_client_{name}", description, labels=["site"])
                gauge.add_metric([site.name], value)
                yield gauge
