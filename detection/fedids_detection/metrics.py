"""A sensor's Prometheus metrics. No label holds an address.

A scrape runs on another thread, which is safe because the sensor replaces frames whole.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import polars as pl
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from fedids_detection.cases.outbox import Outbox
from fedids_detection.notifications.notifier import count_pending
from fedids_detection.sensor import Sensor
from fedids_detection.signals import SIGNALS
from fedids_detection.store import SensorStore
from fedids_detection.times import DAY


class UpkeepCollector(Collector):
    """The age of the `lists`, by type, and the notification queue of a sensor or server."""

    def __init__(self, state: Path | None, lists: Mapping[str, Sequence[Path]]) -> None:
        self._state, self._lists = state, lists

    def collect(self) -> Iterator[Metric]:
        name = "fedids_list_modified_timestamp_seconds"
        ages = GaugeMetricFamily(name, "When a list's oldest file was changed.", labels=["list"])
        for list_type, paths in self._lists.items():
            with suppress(OSError, ValueError):  # A list that the server has not sent has time 0.
                ages.add_metric([list_type], min(filter(None, (p.stat().st_mtime for p in paths))))
        yield ages
        with SensorStore(self._state) as store:
            count = count_pending(store)
        yield GaugeMetricFamily("fedids_notifications_pending", "Events not delivered.", count)


class SensorCollector(Collector):
    def __init__(self, sensor: Sensor, outbox: Outbox) -> None:
        self._sensor, self._outbox = sensor, outbox
        sensor.scores_all = True  # for the shares of flagged and novel flows

    def collect(self) -> Iterator[Metric]:
        sensor, counts = self._sensor, self._sensor.counts
        state = sensor.store.path.parent if sensor.store.path else None
        yield from UpkeepCollector(state, sensor.options.list_paths).collect()
        evicted_count = sum(table.evicted_count for table in sensor.tables)
        undecoded_count = counts.read.undecoded_packets.total()
        for name, description, count in (
            ("flows", "Flows examined.", counts.flows),
            ("flagged_flows", "Flows over the classifier's threshold.", counts.flagged),
            ("novel_flows", "Flows over the novelty threshold.", counts.novel),
            ("skipped_rows", "Broken rows.", counts.read.skipped),
            ("dropped_packets", "Packets lost to a full ring.", counts.read.dropped_packets),
            ("undecoded_packets", "Packets not decoded.", undecoded_count),
            ("evicted_rows", "Rows of state dropped at a table's limit.", evicted_count),
            ("new_devices", "Devices new to a learnt site.", sensor.inventory.new_device_count),
            ("raised_findings", "Findings owed to the federation.", counts.raised),
            ("spared_alerts", "Alerts prevented by the federation.", counts.spared),
            ("held_back_alerts", "Alerts delayed by the rate limit.", self._outbox.delayed_count),
        ):
            yield CounterMetricFamily(f"fedids_detect_{name}", description, count)
        alerts = CounterMetricFamily("fedids_detect_alerts", "Alerts raised.", labels=["signal"])
        for name in dict.fromkeys(signal.name for signal in SIGNALS):
            alerts.add_metric([name], counts.alerts[name])
        yield alerts
        is_recent = pl.max_horizontal("last_seen", "raised_at") > (counts.newest or 0) - DAY
        suspects = set(sensor.engine.get_active_scopes().filter(is_recent)["device"]) - {0}
        model = sensor.scorer.model.header.number if sensor.scorer else 0
        devices = sensor.inventory.devices.frame
        for name, description, value in (
            ("open_cases", "Cases that await a verdict.", counts.open_cases),
            ("suspect_devices", "Devices with a finding in the log's last day.", len(suspects)),
            (
                "controllers",
                "Confirmed controllers received.",
                len(sensor.indicators.intel.controllers),
            ),
            ("devices", "Devices known.", len(devices)),
            ("learning_devices", "Devices still being learnt.", int(devices["is_learning"].sum())),
            ("model_version", "The model in use, or 0 for none.", model),
            ("backlog_bytes", "What is yet to be read of the followed logs.", counts.backlog),
            ("last_flow_timestamp_seconds", "When the latest flow ended.", counts.newest),
        ):
            if value is not None:
                yield GaugeMetricFamily(f"fedids_detect_{name}", description, value)
