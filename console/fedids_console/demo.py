"""A week of synthetic traffic, run through the real sensor. Its peers are reserved examples."""

import json
import random
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from fedids_detection.cases.search import CaseFilter, list_cases
from fedids_detection.cases.verdicts import VerdictRequest, record_verdicts
from fedids_detection.options import SensorOptions
from fedids_detection.service import DetectionJob, run_sensor
from fedids_detection.state.edits import name_device
from fedids_detection.state.queries import find_device
from fedids_detection.store import SensorStore
from fedids_detection.times import DAY, HOUR, MINUTE

# Host name, MAC prefix, days on the network, and the hours between calls to each service.
_DEVICES: tuple[tuple[str, str, float, dict[str, float]], ...] = (
    ("cam-lobby", "00:e0:4c", 7, {"camera-cloud": 0.5, "camera-video": 2, "camera-updates": 60}),
    ("recorder", "00:e0:4c", 7, {"camera-cloud": 1, "camera-updates": 50}),
    ("thermostat", "00:80:e1", 7, {"climate": 1, "weather": 6}),
    ("plug-kitchen", "24:0a:c4", 7, {"plugs": 1}),
    ("signage", "b8:27:eb", 7, {"signs": 1, "weather": 3, "news": 12}),
    ("door-lock", "00:0b:57", 7, {"locks": 2}),
    ("light-bridge", "00:12:4b", 7, {"lights": 1, "light-updates": 40}),
    ("air-monitor", "24:0a:c4", 0.6, {"air-quality": 0.5}),
)
_ANSWERED = {"conn_state": "SF", "history": "ShADadFf", "orig_pkts": 9, "resp_pkts": 8}
_UNANSWERED = {"conn_state": "S0", "history": "S", "orig_pkts": 1, "resp_pkts": 0}


class _LogBuilder:
    def __init__(self) -> None:
        self.logs: dict[str, list[dict[str, Any]]] = defaultdict(list)
        self.rng, self._now, self._services = random.Random(0), time.time(), list[str]()

    def add_row(self, kind: str, age: float, **row: Any) -> None:
        uid = f"C{self.rng.getrandbits(64):016x}"
        self.logs[kind].append({"_path": kind, "ts": self._now - age, "uid": uid} | row)

    def add_call(self, device: int, age: float, peer: str, port: int, *, answered: bool) -> None:
        source_port = self.rng.randrange(32768, 61000)
        endpoints = {"id.orig_h": _get_address(device), "id.orig_p": source_port}
        endpoints |= {"id.resp_h": peer, "id.resp_p": port, "proto": "tcp"}
        sizes = {"duration": self.rng.uniform(0.2, 2)}
        sizes |= {key: self.rng.randrange(200, 3000) for key in ("orig_bytes", "resp_bytes")}
        self.add_row("conn", age, **endpoints, **(_ANSWERED | sizes if answered else _UNANSWERED))

    def add_named_call(self, device: int, age: float, service: str) -> None:
        self._services += [service] * (service not in self._services)
        peer = f"198.51.100.{10 + self._services.index(service)}"
        lookup = {"id.orig_h": _get_address(device), "id.resp_h": "192.168.1.1", "id.resp_p": 53}
        lookup |= {"trans_id": 1, "query": f"{service}.example", "answers": [peer]}
        self.add_row("dns", age + 1, **lookup)
        self.add_call(device, age, peer, 443, answered=True)

    def iter_ages(self, oldest: float, gap: float, newest: float = 0) -> Iterator[float]:
        while (oldest := oldest - gap * self.rng.uniform(0.9, 1.1)) > newest:
            yield oldest


@contextmanager
def create_demo_state() -> Iterator[Path]:
    """Yield a temporary state directory that holds the demo."""
    with TemporaryDirectory(prefix="fedids-demo-") as directory:
        state, logs = Path(directory, "state"), Path(directory, "logs")
        logs.mkdir()
        for kind, rows in _build_week().logs.items():
            rows.sort(key=lambda row: row["ts"])
            (logs / f"{kind}.log").write_text("".join(json.dumps(row) + "\n" for row in rows))
        job = DetectionJob([logs], SensorOptions(home=["192.168.1.0/24"]), state=state)
        run_sensor(job, lambda _: None)
        with SensorStore(state) as store:
            for host, name in (("cam-lobby", "Lobby camera"), ("recorder", "Video recorder")):
                name_device(store, find_device(store, host).id, name)
            [case] = list_cases(store, CaseFilter(device="thermostat"))
            note = "New firmware uses a new service."
            record_verdicts(store, VerdictRequest(case.id, "harmless", note, "demo"))
        yield state


def _build_week() -> _LogBuilder:
    builder = _LogBuilder()
    for device, (host, mac_prefix, days, services) in enumerate(_DEVICES):
        mac = f"{mac_prefix}:00:00:{device + 1:02x}"
        lease = {"mac": mac, "assigned_addr": _get_address(device)}
        builder.add_row("dhcp", days * DAY + MINUTE, **lease, host_name=host, msg_types=["ACK"])
        for service, hours in services.items():
            for age in (days * DAY, *builder.iter_ages(days * DAY, hours * HOUR)):
                builder.add_named_call(device, age, service)
    for age in builder.iter_ages(40 * HOUR, 10 * MINUTE):  # The camera is infected, and then scans.
        builder.add_call(0, age, "203.0.113.66", 6667, answered=True)
    for index, age in enumerate(builder.iter_ages(5 * HOUR, 60, 1 * HOUR), 1):
        builder.add_call(0, age, f"192.0.2.{index % 250 + 1}", 23, answered=False)
    for age in builder.iter_ages(9 * HOUR, 20 * MINUTE):  # The recorder calls the same controller.
        builder.add_call(1, age, "203.0.113.66", 6667, answered=True)
    for age in builder.iter_ages(3 * DAY, 2 * HOUR):  # The thermostat has been updated.
        builder.add_named_call(2, age, "energy-reports")
    for age in builder.iter_ages(3 * HOUR, 15 * MINUTE):  # The plug redials a dead host.
        builder.add_call(3, age, "203.0.113.140", 50050, answered=False)
    return builder


def _get_address(device: int) -> str:
    return f"192.168.1.{20 + 3 * device}"
