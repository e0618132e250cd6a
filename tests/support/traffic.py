"""Made-up flows of known kinds, on addresses that are private or set aside for examples."""

import itertools
import json
from compression import bz2, gzip, lzma, zstd

import polars as pl

from fedids_detection.cases.outbox import Outbox
from fedids_detection.enrichment.reorder import ReorderBuffer
from fedids_detection.options import SensorOptions
from fedids_detection.sensor import Sensor
from fedids_detection.store import SensorStore
from fedids_detection.times import DAY
from fedids_flows.schema import FLOW_COLUMNS, LABEL_COLUMNS, NAME_COLUMNS, SITE_COLUMNS, Records
from fedids_flows.writing import write_labelled_log

START = 1_700_006_400  # a midnight
DEVICE, SERVER, VENDOR = "192.168.1.5", "203.0.113.9", "198.51.100.7"
UNANSWERED = {"conn_state": "S0", "history": "S", "orig_pkts": 1, "resp_pkts": 0, "duration": None}
ANSWERED = {"conn_state": "SF", "history": "ShADadFf", "orig_pkts": 8, "resp_pkts": 7}
ANSWERED |= {"duration": 0.5, "orig_bytes": 300, "resp_bytes": 900}
_serial = itertools.count()


def get_host_address(number):
    return f"198.{18 + (number >> 16) % 2}.{number >> 8 & 255}.{number & 255}"


def make_flows(
    count, port, gap=1.0, *, device=DEVICE, peer=SERVER, start=0, like=UNANSWERED, **more
):
    """Any value may be a function of the flow's number."""
    serial = next(_serial)
    values = {"ts": lambda n: START + start + n * gap, "uid": lambda n: f"C{serial}x{n:04}"}
    values |= {"id.orig_h": device, "id.resp_h": peer, "id.resp_p": port}
    values["id.orig_p"] = lambda n: 40000 + n % 20000
    values |= {"proto": "tcp"} | like | more
    schema = {k: v for k, v in (FLOW_COLUMNS | LABEL_COLUMNS).items() if k != "flow_gap"}
    schema |= {name: kind for name, kind in SITE_COLUMNS.items() if name in more}
    columns = {name: values.get(name) for name in schema}
    return pl.DataFrame(
        {k: list(map(v, range(count))) if callable(v) else [v] * count for k, v in columns.items()},
        schema,
    )


def merge_flows(*parts):
    return pl.concat(parts, how="diagonal").sort("ts", maintain_order=True)


def make_name_records(count, name, answers=SERVER, gap=1.0, *, device=DEVICE, start=0, **more):
    """Look-ups, or with `log` another kind of row of the name table."""
    values = {"ts": lambda n: START + start + n * gap, "id.orig_h": device, "id.orig_p": 5000}
    values |= {"id.resp_h": "192.168.1.1", "id.resp_p": 53, "proto": "udp", "log": "dns"}
    values |= {"name": name, "answers": answers, "unknown": False} | more
    columns = {key: values.get(key) for key in NAME_COLUMNS}
    return pl.DataFrame(
        {k: list(map(v, range(count))) if callable(v) else [v] * count for k, v in columns.items()},
        NAME_COLUMNS,
    )


def make_healthy_flows(days=5, **options):
    """A device that calls its vendor every hour."""
    usual = {"peer": VENDOR, "like": ANSWERED, "service": "ssl"}
    return make_flows(24 * days, 443, DAY / 24, **usual | options)


def make_sensor(scorer=None, state=None, **options):
    sensor = Sensor(SensorStore(state), SensorOptions(**options))
    sensor.scorer = scorer
    return sensor


def detect_alerts(table, scorer=None, batch_size=10**6, sensor=None, name_records=None, **options):
    sensor, lines = sensor or make_sensor(scorer, **options), []
    buffer = ReorderBuffer()
    for rows in table.iter_slices(batch_size) if len(table) else [table]:
        buffer.add(Records(rows) if name_records is None else Records(rows, name_records))
        sensor.process_batch(buffer.release())
        name_records = None
    sensor.commit()
    Outbox(sensor.store, lines.append, rate_limited=False).flush()
    return list(map(json.loads, lines))


def detect_signals(*parts, **options):
    return [alert["fedids"]["signal"] for alert in detect_alerts(merge_flows(*parts), **options)]


def format_zeek_log(table, directory):
    """A Zeek log's header as one string of bytes, and its rows."""
    write_labelled_log(table, directory / "made.tmp")
    lines = (directory / "made.tmp").read_bytes().splitlines(keepends=True)
    (directory / "made.tmp").unlink()
    return b"".join(lines[: -len(table)]), lines[-len(table) :]


def compress_bytes(content, suffix):
    return {".gz": gzip, ".bz2": bz2, ".xz": lzma, ".zst": zstd}[suffix].compress(content)
