"""Helpers for tests of cases, the console and the sensor's commands."""

import json
import re
import subprocess
from contextlib import closing, contextmanager

import requests

from fedids_detection.cases.repository import extend_finding
from fedids_detection.store import SensorStore
from support.monitoring import FEDIDS
from support.traffic import DEVICE, detect_alerts, make_sensor, merge_flows


def detect_with_state(state, *parts, name_records=None, **options):
    """Run a new sensor with `options` on `parts`, and return the `fedids` keys of its alerts."""
    sensor = make_sensor(state=state, **options)
    with closing(sensor.store):
        alerts = detect_alerts(merge_flows(*parts), sensor=sensor, name_records=name_records)
    return [alert["fedids"] for alert in alerts]


def add_finding_peer(state, finding_id, address, port="tcp/6667"):
    """Add the host `address` to a finding, as a running sensor's commit does."""
    with SensorStore(state) as store, store.transaction() as db:
        extend_finding(db, finding_id, 1, 0, [], [(address, port, DEVICE, address, None)])


@contextmanager
def start_process(directory, name, *arguments):
    """Run `fedids NAME`, and yield the process and a function that parses its JSON lines."""
    stdout_path, stderr_path = directory / f"{name}.out", directory / f"{name}.err"
    with stdout_path.open("a") as stdout, stderr_path.open("a") as stderr:
        command = [*FEDIDS, name, *map(str, arguments)]
        process = subprocess.Popen(command, cwd=directory, stdout=stdout, stderr=stderr)
    try:
        yield process, lambda: list(map(json.loads, stdout_path.read_text().split("\n")[:-1]))
    finally:
        process.kill()
        process.wait()
        print(stderr_path.read_text())


class ConsoleSession(requests.Session):
    """An HTTP session that has opened the console's `link`. It takes paths in place of URLs."""

    def __init__(self, link):
        super().__init__()
        self.trust_env, self.link, self.origin = False, link, link.partition("/?")[0]
        super().request("GET", link).raise_for_status()

    def request(self, method, url, headers=None, **options):
        headers = ({"Origin": self.origin} if method == "POST" else {}) | (headers or {})
        return super().request(method, self.origin + url, headers=headers, **options)


def list_row_titles(response):
    assert response.ok
    return re.findall(r'class="who"><strong>(.*?)</strong>', response.text)
