"""What the sensor finds and how often it is wrong, with default settings.

Run: python benchmarks/sensor.py DATA [--model | --without names|history] [--devices NAME...]

DATA holds healthy/{lsif,fit}, computers, infected and iot23/captures. A spliced log is real flows
in an invented order: an infection's malicious flows, moved to a healthy device's address and to
noon of each of its days from the third. With --model, each log is scored by a default model that
was trained on the IoT-23 captures, less the one that its infection comes from.
"""

import argparse
import json
import logging
import shutil
import statistics
import tempfile
from collections.abc import Iterator
from contextlib import closing
from datetime import datetime
from functools import cache
from pathlib import Path

import polars as pl

import fedids
from fedids_detection.cases.outbox import Outbox
from fedids_detection.enrichment.columns import FLOW_END
from fedids_detection.enrichment.reorder import ReorderBuffer
from fedids_detection.rules.scores import FlowScorer
from fedids_detection.sensor import Sensor
from fedids_detection.state import conversations
from fedids_detection.store import SensorStore
from fedids_detection.times import DAY
from fedids_flows.discovery import find_logs, find_name_logs
from fedids_flows.read_stats import ReadStats
from fedids_flows.reading import read_flows, stream_records
from fedids_flows.schema import Records

COMPUTERS = {"ubuntu": "192.168.1.109", "windows-public": "147.32.83.234"}
INFECTED = {"botnet-4": "10.0.2.19", "simda": "192.168.1.116"}


def report(job: str, **figures: object) -> None:
    print(json.dumps({"job": job} | figures), flush=True)


def get_busiest_source(flows: pl.DataFrame) -> str:
    calls = flows.filter(pl.col("id.resp_p") != 68, pl.col("id.orig_h") != "0.0.0.0")
    return calls["id.orig_h"].mode().sort()[0]


def get_delay_minutes(alerts: list[dict], start: float) -> float | None:
    times = [datetime.fromisoformat(alert["timestamp"]).timestamp() for alert in alerts]
    return round((min(times) - start) / 60, 1) if times else None


def select_period(records: Records, start: float, end: float) -> Records:
    flows, names = records
    is_inside = pl.col("ts").is_between(start, end, "left")
    return Records(flows.filter(FLOW_END.is_between(start, end, "left")), names.filter(is_inside))


class Benchmark:
    def __init__(self, arguments: argparse.Namespace) -> None:
        self.arguments, self.get_scorer = arguments, cache(self.train_scorer)
        self.captures = {
            path.name.partition("Capture-")[2]: path
            for path in sorted((arguments.data / "iot23/captures").iterdir())
        }

    def train_scorer(self, held_out: str | None) -> FlowScorer | None:
        if not self.arguments.model:
            return None
        paths = [path for name, path in self.captures.items() if name != held_out]
        return FlowScorer.from_model(fedids.train(paths, partition="by-file").model)

    def read_records(self, directory: Path) -> Records:
        logs = find_logs([directory])
        logs += [] if self.arguments.without == "names" else find_name_logs(logs)
        stats = ReadStats(ignores_labels=True)
        blocks = [block for path in logs for block in stream_records(path, {}, stats)]
        return Records._make(
            pl.concat(tables, how="diagonal") for tables in zip(*blocks, strict=True)
        )

    def detect(
        self, records: Records, held_out: str | None = None, state: Path | None = None
    ) -> list[dict]:
        lines, buffer = [], ReorderBuffer()
        with closing(SensorStore(state)) as store:
            sensor = Sensor(store)
            sensor.scorer = self.get_scorer(held_out)
            buffer.add(records)
            sensor.process_batch(buffer.release())
            sensor.commit()
            Outbox(store, lines.append, rate_limited=False).flush()
        return list(map(json.loads, lines))

    def splice_each_day(
        self, healthy: Records, infections: dict[str, pl.DataFrame]
    ) -> Iterator[tuple[str, float | None]]:
        """Yield each infection and its delay, from a copy of the sensor's state on each day."""
        first_day, last_day = (int(day) for day in (healthy.flows["ts"] // DAY).sort()[[0, -1]])
        source = pl.lit(get_busiest_source(healthy.flows)).alias("id.orig_h")
        with tempfile.TemporaryDirectory() as directory:
            state, copy, previous = Path(directory, "state"), Path(directory, "copy"), 0
            state.mkdir()
            for start in range((first_day + 2) * DAY + DAY // 2, last_day * DAY + DAY, DAY):
                self.detect(select_period(healthy, previous, start), state=state)
                flows, names = select_period(healthy, previous := start, start + 2 * DAY)
                for name, infection in infections.items():
                    moved = infection.with_columns(pl.col("ts") - pl.min("ts") + start, source)
                    shutil.copytree(state, copy)
                    spliced = Records(pl.concat([flows, moved], how="diagonal"), names)
                    uids, alerts = set(infection["uid"]), self.detect(spliced, name, copy)
                    shutil.rmtree(copy)
                    yield name, get_delay_minutes([a for a in alerts if a["uid"] in uids], start)

    def run(self) -> None:
        data = self.arguments.data
        paths = sorted(
            path for kind in ("lsif", "fit") for path in (data / "healthy" / kind).iterdir()
        )
        selected = self.arguments.devices or [path.name for path in paths]
        healthy = {path.name: self.read_records(path) for path in paths if path.name in selected}
        counts = {name: len(self.detect(records)) for name, records in healthy.items()}
        days = sum(flows["ts"].max() - flows["ts"].min() for flows, _ in healthy.values()) / DAY
        report(
            "healthy", false_alerts=sum(counts.values()), device_days=round(days), by_device=counts
        )
        for name, address in COMPUTERS.items():
            alerts = self.detect(self.read_records(data / "computers" / name))
            report(name, alerts=len(alerts), outsiders=sum(a["src_ip"] != address for a in alerts))

        infections = {
            n: read_flows([p]).filter(label="malicious") for n, p in self.captures.items()
        }
        infections = {name: flows for name, flows in infections.items() if flows.height}
        trials = [
            (name, device, delay)
            for device, records in healthy.items()
            for name, delay in self.splice_each_day(records, infections)
        ]
        for infection in (*infections, "all"):
            own = [(device, delay) for name, device, delay in trials if infection in (name, "all")]
            delays = [delay for _, delay in own if delay is not None]
            report(
                f"{infection}, spliced",
                named=len(delays),
                of=len(own),
                median_minutes=statistics.median(delays) if delays else None,
                missed_in=sorted({device for device, delay in own if delay is None}),
            )

        logs = {n: (self.captures[n], get_busiest_source(flows)) for n, flows in infections.items()}
        logs |= {name: (data / "infected" / name, address) for name, address in INFECTED.items()}
        for name, (path, address) in logs.items():
            records = self.read_records(path)
            alerts = self.detect(records, name if name in infections else None)
            own = [alert for alert in alerts if alert["src_ip"] == address]
            report(
                f"{name}, from the first flow",
                signals=sorted({alert["fedids"]["signal"] for alert in own}),
                alerts=len(alerts),
                minutes=get_delay_minutes(own, infections.get(name, records.flows)["ts"].min()),
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--model", action="store_true")
    parser.add_argument("--without", choices=["names", "history"])
    parser.add_argument("--devices", nargs="*")
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)
    if arguments.without == "history":  # a device that is never learnt has no baseline
        conversations.LEARNING_DAYS = conversations.BASELINE_DAYS = 10**6
    Benchmark(arguments).run()


if __name__ == "__main__":
    main()
